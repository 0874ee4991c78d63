// Executes a plan on NumPy arrays. Reading them in Python, and passing them through cffi, takes longer than a small
// layer. Nothing here has a destructor: at exit, Python ends a daemon thread by unwinding it without the GIL.
#include "convprim_cpu/runtime/library.h"
#include "convprim_cpu/runtime/python_abi.h"

namespace convprim {
namespace {

constexpr int64_t kMostCopiedBytes = 64 << 10;  // a smaller view is copied sooner than Python checks it
constexpr int64_t kCacheLineBytes = 64;         // reordering/views.py may want a copy where the last axis steps so far

enum Bound { kPlan, kSpecs, kAxes, kViewBytes, kNdarray, kDtypeName };  // the tuple that CpuKernel binds
enum Spec { kShape, kDtype };                                           // of each slot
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

  bool are_dense() const {
    for (int slot = 0; slot < problem_.slot_count; ++slot) {
      if (buffers_[slot].obj && !is_dense(slot)) return false;
    }
    return true;
  }

  Extent extent_of(int slot) const {
    const Py_buffer& view = buffers_[slot];
    Extent own{static_cast<const char*>(view.buf), view.len};
    if (is_dense(slot)) return own;
    own.bytes = view.itemsize, own.identity = view.obj;
    for (int axis = 0; axis < view.ndim; ++axis) {
      const int64_t reach = (view.shape[axis] - 1) * view.strides[axis];
      own.first += lesser<int64_t>(reach, 0), own.bytes += greater(reach, -reach);
    }
    return own;
  }

  // Copies the small views that are only read, and describes the others.
  bool find_access(cp_access* access) {
    for (int slot = 0; slot < problem_.slot_count; ++slot) {
      access[slot] = problem_.slots[slot].dense;
      if (!buffers_[slot].obj || is_dense(slot)) continue;
      const bool is_copied = !problem_.slots[slot].written && buffers_[slot].len <= kMostCopiedBytes;
      if (!(is_copied ? copy(buffers_[slot]) : slot != CP_WEIGHTS && describe(slot, access[slot]))) return false;
    }
    return true;
  }

  void list_addresses(void** data) const {
    for (int slot = 0; slot < problem_.slot_count; ++slot) {
      if (buffers_[slot].obj) data[slot] = buffers_[slot].buf;
    }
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

  bool is_dense(int slot) const { return PyBuffer_IsContiguous(&buffers_[slot], 'C'); }

  // It takes what slicing makes of a dense array: each step leaps over all of the later axes, and the last is short.
  bool describe(int slot, cp_access& access) const {
    const Py_buffer& view = buffers_[slot];
    int64_t inner_bytes = view.itemsize;
    for (int axis = view.ndim - 1; axis >= 0; --axis) {
      if (view.shape[axis] == 1) continue;
      const int64_t step = greater(view.strides[axis], -view.strides[axis]);
      if (step < inner_bytes || step % view.itemsize || (inner_bytes == view.itemsize && step >= kCacheLineBytes))
        return false;
      inner_bytes += (view.shape[axis] - 1) * step;
    }
    for (int i = kSample; i <= kWidth; ++i) {
      if (!access.stride[i]) continue;  // a unit axis
      PyObject* axis = PyTuple_GetItem(PyTuple_GetItem(bound(kAxes), slot), i);
      access.stride[i] = view.strides[PyLong_AsSsize_t(axis)] / view.itemsize;
    }
    return true;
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
  cp_access access[CP_MAX_SLOTS];
  cp_status status = arrays.hold(packed) ? CP_OK : CP_NEEDS_CHECKS;
  const bool has_views = status == CP_OK && !arrays.are_dense();
  if (has_views) {
    // A copy would hide that its view overlaps what the call writes, so the test comes first.
    const Call call(plan->problem, data, nullptr, packed != nullptr, scratch);
    const bool are_sound = call.arrays_are_sound(1, scratch_bytes, [&](int slot) { return arrays.extent_of(slot); });
    if (!are_sound || !arrays.find_access(access)) status = CP_NEEDS_CHECKS;
  }
  if (status != CP_OK) {
    PyErr_Clear();  // Python's checks meet the fault again, and name it
  } else if (has_views && !arrays.are_dense() && scratch_bytes < PyLong_AsSsize_t(PyTuple_GetItem(bound, kViewBytes))) {
    status = CP_OUT_OF_MEMORY;
  } else {
    arrays.list_addresses(data);
    void* thread = PyEval_SaveThread();
    status = cp_cpu_execute(plan, has_views ? access : nullptr, data, packed != nullptr, scratch, scratch_bytes, 0);
    PyEval_RestoreThread(thread);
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
