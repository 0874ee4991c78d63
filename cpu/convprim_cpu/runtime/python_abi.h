// What we use of Python's stable ABI, so that a build needs none of its headers. The interpreter defines it all.
#pragma once
#include <sys/types.h>

#pragma GCC visibility push(default)
extern "C" {

struct PyObject;
extern PyObject _Py_NoneStruct;

struct Py_buffer {
  void* buf;
  PyObject* obj;
  ssize_t len, itemsize;
  int readonly, ndim;
  char* format;
  ssize_t *shape, *strides, *suboffsets;
  void* internal;
};

struct PyMethodDef {
  const char* name;
  PyObject* (*fastcall)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
};

enum { PyBUF_WRITABLE = 0x1, PyBUF_STRIDES = 0x18, METH_FASTCALL = 0x80, Py_EQ = 2 };

void Py_DecRef(PyObject* object);
int PyBuffer_IsContiguous(const Py_buffer* buffer, char order);
void PyBuffer_Release(Py_buffer* buffer);
PyObject* PyCFunction_NewEx(PyMethodDef* definition, PyObject* self, PyObject* module);
int PyErr_CheckSignals();
void PyErr_Clear();
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_Restore(PyObject* type, PyObject* value, PyObject* traceback);
void PyEval_RestoreThread(void* thread);
void* PyEval_SaveThread();
int PyGILState_Ensure();
void PyGILState_Release(int state);
PyObject* PyList_GetItem(PyObject* list, ssize_t index);
int PyList_SetItem(PyObject* list, ssize_t index, PyObject* stolen);
ssize_t PyLong_AsSsize_t(PyObject* number);
void* PyLong_AsVoidPtr(PyObject* number);
PyObject* PyLong_FromLong(long value);
PyObject* PyObject_CallMethod(PyObject* object, const char* name, const char* format, ...);
PyObject* PyObject_CallObject(PyObject* callable, PyObject* arguments);
PyObject* PyObject_GetAttr(PyObject* object, PyObject* name);
int PyObject_GetBuffer(PyObject* object, Py_buffer* buffer, int flags);
int PyObject_RichCompareBool(PyObject* a, PyObject* b, int comparison);
PyObject* PyObject_Type(PyObject* object);
PyObject* PyTuple_GetItem(PyObject* tuple, ssize_t index);
ssize_t PyTuple_Size(PyObject* tuple);

}  // extern "C"
#pragma GCC visibility pop
