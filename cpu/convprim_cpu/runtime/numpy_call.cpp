// Executes a plan on NumPy arrays. Reading them in Python, and passing them through cffi, takes longer than a small
// layer. Nothing here has a destructor: at exit, Python ends a daemon thread by unwinding it without the GIL.
#include "convprim_cpu/runtime/library.h"
#include "convprim_cpu/runtime/python_abi.h"

namespace convprim {
namespace {

constexpr int64_t kMostCopiedBytes = 64 << 10;  // a smaller view is copied sooner than Python checks it

enum Bound { kPlan, kSpecs, kNdarray, kDtypeName };  // the tuple that CpuKernel binds
enum Spec { kShape, kDtype };                        // of each slot
enum Argument { kArrays, kPackedWeights, kScratch, kScratchBytes };

// The buffers of one call's arrays. Each method that gives false may leave an exception set.
class Arrays {
 public:
  Arrays(PyObject* bound, PyObject* list, const cp_problem& problem) : bound_(bound), list_(list), problem_(problem) {}

  // Makes the results that are None, and holds each array that is plainly what its slot wants.
  bool hold(bool skips_weights) {
    for (int slot = 0; slot < problem_.slot_count; ++slot) buffers_[slot].obj = nullptr;
    for (int slot = 0; slot < problem_.slot_count; ++slot) {
      if (!(skips_weights && slot == CP_WEIGHTS) && !hold_one(slot)) return false;
    }
    return true;
  }

  // Gives each one's dense memory. A copy would hide that its view overlaps what the call writes, so that comes first.
  bool make_dense(void** data, const void* scratch, int64_t scratch_bytes) {
    for (int slot = 0; slot < problem_.slot_count; ++slot) {
      Py_buffer& buffer = buffers_[slot];
      if (!buffer.obj) continue;
      if (!PyBuffer_IsContiguous(&buffer, 'C')) {
        if (problem_.slots[slot].written || buffer.len > kMostCopiedBytes) return false;
        if (may_meet(buffer, scratch, scratch_bytes) || may_meet_results(buffer) || !copy(buffer)) return false;
      }
      data[slot] = buffer.buf;
    }
    return true;
  }

  void release() {
    for (int slot = 0; slot < problem_.slot_count; ++slot) PyBuffer_Release(&buffers_[slot]);
  }

 private:
  bool hold_one(int slot) {
    PyObject *spec = PyTuple_GetItem(bound(kSpecs), slot), *array = PyList_GetItem(list_, slot);
    const bool is_written = problem_.slots[slot].written;
    if (is_written && array == &_Py_NoneStruct && !problem_.accumulate) {
      array = PyObject_CallObject(bound(kNdarray), spec);
      if (!array || PyList_SetItem(list_, slot, array)) return false;
    } else if (!array || !is_ndarray_of(array, PyTuple_GetItem(spec, kDtype))) {
      return false;
    }
    return PyObject_GetBuffer(array, &buffers_[slot], PyBUF_STRIDES | (is_written ? PyBUF_WRITABLE : 0)) == 0 &&
           has_shape(buffers_[slot], PyTuple_GetItem(spec, kShape));
  }

  bool is_ndarray_of(PyObject* array, PyObject* dtype) const {
    PyObject* type = PyObject_Type(array);
    PyObject* own = type == bound(kNdarray) ? PyObject_GetAttr(array, bound(kDtypeName)) : nullptr;
    const bool fits = own && PyObject_RichCompareBool(own, dtype, Py_EQ) == 1;
    Py_DecRef(type), Py_DecRef(own);
    return fits;
  }

  static bool has_shape(const Py_buffer& buffer, PyObject* shape) {
    if (buffer.ndim != PyTuple_Size(shape)) return false;
    for (int axis = 0; axis < buffer.ndim; ++axis) {
      if (buffer.shape[axis] != PyLong_AsSsize_t(PyTuple_GetItem(shape, axis))) return false;
    }
    return true;
  }

  static bool may_meet(const Py_buffer& view, const void* memory, int64_t bytes) {
    int64_t below = 0, above = view.itemsize;
    for (int axis = 0; axis < view.ndim; ++axis) {
      (view.strides[axis] < 0 ? below : above) += (view.shape[axis] - 1) * view.strides[axis];
    }
    return Call::overlap(static_cast<const char*>(view.buf) + below, above - below, memory, bytes);
  }

  // A result that is not dense is refused anyway.
  bool may_meet_results(const Py_buffer& view) const {
    for (int slot = 0; slot < problem_.slot_count; ++slot) {
      if (problem_.slots[slot].written && may_meet(view, buffers_[slot].buf, buffers_[slot].len)) return true;
    }
    return false;
  }

  static bool copy(Py_buffer& buffer) {
    PyObject* dense = PyObject_CallMethod(buffer.obj, "copy", nullptr);
    if (!dense) return false;
    PyBuffer_Release(&buffer);
    const bool is_held = PyObject_GetBuffer(dense, &buffer, PyBUF_STRIDES) == 0;
    Py_DecRef(dense);
    return is_held;
  }

  PyObject* bound(Bound item) const { return PyTuple_GetItem(bound_, item); }

  PyObject *const bound_, *const list_;
  const cp_problem& problem_;
  Py_buffer buffers_[CP_MAX_SLOTS];
};

PyObject* run_numpy(PyObject* bound, PyObject* const* arguments, ssize_t) {
  const auto* plan = static_cast<const cp_cpu_plan*>(PyLong_AsVoidPtr(PyTuple_GetItem(bound, kPlan)));
  void *packed = PyLong_AsVoidPtr(arguments[kPackedWeights]), *scratch = PyLong_AsVoidPtr(arguments[kScratch]);
  const int64_t scratch_bytes = PyLong_AsSsize_t(arguments[kScratchBytes]);
  void* data[CP_MAX_SLOTS];
  data[CP_WEIGHTS] = packed;

  Arrays arrays(bound, arguments[kArrays], plan->problem);
  cp_status status = CP_NEEDS_CHECKS;
  if (arrays.hold(packed) && arrays.make_dense(data, scratch, scratch_bytes)) {
    void* thread = PyEval_SaveThread();
    status = cp_cpu_execute(plan, nullptr, data, packed != nullptr, scratch, scratch_bytes, 0);
    PyEval_RestoreThread(thread);
  } else {
    PyErr_Clear();  // Python's checks meet the fault again, and name it
  }
  arrays.release();
  return PyLong_FromLong(status);
}

PyMethodDef definition{"run_numpy", run_numpy, METH_FASTCALL, nullptr};

}  // namespace
}  // namespace convprim

void* cp_cpu_bind_numpy(void* bound) {
  return PyCFunction_NewEx(&convprim::definition, static_cast<PyObject*>(bound), nullptr);
}
