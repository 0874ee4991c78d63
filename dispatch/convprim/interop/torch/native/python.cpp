#include "convprim/interop/torch/native/python.h"

#include <memory>

// From Python's stable ABI. The interpreter that loads the library defines them.
#pragma GCC visibility push(default)
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int state);
void* PyObject_CallFunction(void* callable, const char* format, ...);
void Py_DecRef(void* object);
void PyErr_Fetch(void** type, void** value, void** traceback);
void PyErr_Restore(void* type, void* value, void* traceback);
int Py_AddPendingCall(int (*function)(void*), void* argument);
}
#pragma GCC visibility pop

namespace convprim {
namespace {

void* listener;

struct Exception {
  void *type, *value, *traceback;
};

int raise_again(void* erased) {
  const std::unique_ptr<Exception> raised(static_cast<Exception*>(erased));
  PyErr_Restore(raised->type, raised->value, raised->traceback);
  return -1;
}

}  // namespace

void set_listener(void* callable) { listener = callable; }

bool tell_python(cpt_event event, cpt_layer& layer) {
  const int gil = PyGILState_Ensure();
  void* result = PyObject_CallFunction(listener, "iK", int(event), static_cast<unsigned long long>(uintptr_t(&layer)));
  if (!result) {
    auto* raised = new Exception;
    PyErr_Fetch(&raised->type, &raised->value, &raised->traceback);
    Py_AddPendingCall(raise_again, raised);
  }
  Py_DecRef(result);
  PyGILState_Release(gil);
  return result;
}

}  // namespace convprim
