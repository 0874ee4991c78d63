"""Takes in NumPy, CuPy, PyTorch and DLPack arrays. It imports no library that the caller does not use."""

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from convprim import _dlpack
from convprim_conf.problem import COMPLEX, ArgumentError, BackendError, DType, OutOfMemoryError, Slot, Spec
from convprim_conf.problem.dtypes import as_dtype
from convprim_conf.runtime import View, ffi
from convprim_gpu.runtime.nvrtc import INSTALL_ADVICE

# Gives the list with pointers in place of its slots' arrays, or None at the least doubt about one of them.
DenseReader = Callable[[list[Any]], list[Any] | None]

_POINTER = ffi.typeof("void*")


class Library(ABC):
    mark_written: Callable[[Any], None] | None = None  # to be called once a result is in an array

    @abstractmethod
    def view(self, name: str, array: Any, stream: int | None = None) -> View: ...

    @abstractmethod
    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        """Shape, type and device, as a Spec takes them but far quicker to make and to hash."""

    def device(self, array: Any) -> str:
        return str(self.signature(array)[2])

    def spec(self, name: str, array: Any) -> Spec:
        shape, dtype, device = self.signature(array)
        return Spec(shape, as_dtype(f"the type of {name}", dtype), device=device)

    @abstractmethod
    def empty(self, spec: Spec, like: Any, stream: int | None) -> Any:
        """A new array on the device of `like`, whose memory is ready for work on `stream`."""

    def dense_reader(self, slots: Mapping[int, Slot], device: str) -> DenseReader | None:
        """None if this library's arrays have no such way to that device."""
        return None

    def current_stream(self, ordinal: int) -> int:
        return 0


class NumPy(Library):
    def view(self, name: str, array: Any, stream: int | None = None) -> View:
        return View.of_numpy(array)

    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        return array.shape, array.dtype, "cpu"

    def empty(self, spec: Spec, like: Any, stream: int | None) -> Any:
        try:
            return np.empty(spec.shape, spec.dtype)
        except MemoryError as error:
            raise OutOfMemoryError(f"no host memory for the result: {error}") from None


class CuPy(Library):
    def __init__(self) -> None:
        self._cupy = import_cupy()

    def view(self, name: str, array: Any, stream: int | None = None) -> View:
        return View(array.data.ptr, array.shape, array.strides, array.dtype, f"cuda:{array.device.id}", True, array)

    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        return array.shape, array.dtype, f"cuda:{array.data.device_id}"

    def empty(self, spec: Spec, like: Any, stream: int | None) -> Any:
        cuda = self._cupy.cuda
        try:
            if stream is None and type(like) is self._cupy.ndarray and like.data.device_id == cuda.runtime.getDevice():
                return self._cupy.ndarray(spec.shape, spec.dtype)
            with cuda.Device(device_ordinal(library_of("src", like).device(like))):
                is_current = stream is None or stream == cuda.get_current_stream().ptr
                with contextlib.nullcontext() if is_current else self._wrap(stream):
                    return self._cupy.empty(spec.shape, spec.dtype)
        except MemoryError as error:
            raise OutOfMemoryError(f"no GPU memory for the result: {error}") from None

    def _wrap(self, stream: int | None) -> Any:
        return self._cupy.cuda.Stream.from_external(_ForeignStream(stream or 0))

    def dense_reader(self, slots: Mapping[int, Slot], device: str) -> DenseReader | None:
        if device == "cpu":
            return None
        wanted = [(index, slot.spec.shape, slot.spec.dtype) for index, slot in slots.items()]
        ordinal, cast, ndarray = device_ordinal(device), ffi._backend.cast, self._cupy.ndarray

        def read(arrays: list[Any]) -> list[Any] | None:
            pointers = arrays.copy()
            for index, shape, dtype in wanted:
                array = arrays[index]
                if type(array) is not ndarray or array.shape != shape or array.dtype != dtype:
                    return None
                memory = array.data
                if memory.device_id != ordinal or not array.flags.c_contiguous:
                    return None
                pointers[index] = cast(_POINTER, memory.ptr)
            return pointers

        return read

    def current_stream(self, ordinal: int) -> int:
        handle: int = self._cupy.cuda.get_current_stream(ordinal).ptr
        return 0 if handle == _dlpack.LEGACY_STREAM else handle


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class Torch(Library):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        # The public way builds a Stream object, which takes longer than all the rest of a call.
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._is_tracing, self._forward_ad = torch._C._is_tracing, torch.autograd.forward_ad
        self._in_forward_mode = torch._C._is_fwd_grad_enabled
        # So that autograd notices if it had saved the tensor.
        self.mark_written = torch.autograd.graph.increment_version

    def view(self, name: str, array: Any, stream: int | None = None) -> View:
        spec = self.spec(name, array)
        if self._is_tracing():
            raise ArgumentError("torch.jit.trace can't see into a primitive, and would record an empty result")
        # unpack_dual fails below autograd, where forward mode is off.
        has_tangent = self._in_forward_mode() and self._forward_ad.unpack_dual(array).tangent is not None
        if has_tangent or (array.requires_grad and self._torch.is_grad_enabled()):
            raise ArgumentError(
                f"{name} requires grad or has a tangent, but primitives are invisible to autograd; "
                "pass its .detach(), or run under torch.no_grad(). For gradients, use convprim.interop.torch"
            )
        is_lazy = array.is_neg() or array.is_conj()
        if is_lazy:
            with self._on(array, stream):
                array = array.resolve_conj().resolve_neg()
        try:
            address = array.data_ptr()
        except RuntimeError as error:
            raise ArgumentError(f"{name} has no memory that can be read: {error}") from None
        if not address and array.numel():
            raise ArgumentError(f"{name} has no memory that can be read; pass a plain tensor")
        strides = tuple(stride * spec.dtype.itemsize for stride in array.stride())
        return View(address, spec.shape, strides, spec.dtype, spec.device, not is_lazy, array)

    def spec(self, name: str, array: Any) -> Spec:
        if array.layout != self._torch.strided or array.is_nested or not (array.is_cpu or array.is_cuda):
            raise ArgumentError(f"{name} must be a dense CPU or CUDA tensor, not {array.layout} on {array.device}")
        return super().spec(name, array)

    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        return None if array.is_nested else array.shape, array.dtype, "cpu" if array.is_cpu else array.device

    def empty(self, spec: Spec, like: Any, stream: int | None) -> Any:
        try:
            with self._on(like, stream):
                return self._torch.empty(spec.shape, dtype=self._dtype(spec.dtype), device=like.device)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise OutOfMemoryError(f"no memory for the result: {error}") from None

    def _on(self, array: Any, stream: int | None) -> Any:
        if stream is None or not array.is_cuda or stream == self.current_stream(array.get_device()):
            return contextlib.nullcontext()
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, array.device) if stream else cuda.default_stream(array.device))

    def _dtype(self, dtype: DType) -> Any:
        return getattr(self._torch, _dtype_name(dtype))

    def dense_reader(self, slots: Mapping[int, Slot], device: str) -> DenseReader | None:
        wanted = [(index, slot.spec.shape, self._dtype(slot.spec.dtype)) for index, slot in slots.items()]
        plain, is_grad_enabled = (self._torch.Tensor, self._torch.nn.Parameter), self._torch.is_grad_enabled
        is_complex = any(slot.spec.dtype in COMPLEX for slot in slots.values())
        is_tracing, forward_ad = self._is_tracing, self._forward_ad
        on_host, ordinal, cast = device == "cpu", device_ordinal(device), ffi._backend.cast

        def read(arrays: list[Any]) -> list[Any] | None:
            if is_tracing() or forward_ad._current_level >= 0:
                return None
            pointers = arrays.copy()
            try:
                for index, shape, dtype in wanted:
                    array = arrays[index]
                    if (
                        type(array) not in plain
                        or array.dtype is not dtype
                        or array.shape != shape
                        or not (array.is_cpu if on_host else array.is_cuda and array.get_device() == ordinal)
                        or not array.is_contiguous()
                        or array.is_neg()
                        or (is_complex and array.is_conj())
                        or (array.requires_grad and is_grad_enabled())
                        or not (address := array.data_ptr())
                    ):
                        return None
                    pointers[index] = cast(_POINTER, address)
            except RuntimeError:  # sparse, nested, or inside a function transform
                return None
            return pointers

        return read

    def current_stream(self, ordinal: int) -> int:
        cuda = self._torch.cuda
        handle: int = self._raw_stream(ordinal) if self._raw_stream else cuda.current_stream(ordinal).cuda_stream
        return handle


class DLPack(Library):
    """Any other array. Its results are NumPy's or CuPy's."""

    def view(self, name: str, array: Any, stream: int | None = None) -> View:
        return _dlpack.view(name, array, stream or 0)

    def device(self, array: Any) -> str:
        return _dlpack.device_of(f"the {type(array).__name__}", array)

    def signature(self, array: Any) -> tuple[Any, Any, Any]:
        device = self.device(array)
        stream = 0 if device == "cpu" else self.current_stream(device_ordinal(device))
        view = self.view(f"the {type(array).__name__}", array, stream)
        return view.shape, view.dtype, view.device

    def empty(self, spec: Spec, like: Any, stream: int | None) -> Any:
        return (NUMPY if self.device(like) == "cpu" else CuPy()).empty(spec, like, stream)

    def current_stream(self, ordinal: int) -> int:
        return CuPy().current_stream(ordinal) if "cupy" in sys.modules else 0


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BackendError(f"new arrays on a GPU need CuPy; {INSTALL_ADVICE}") from error
    return cupy


@functools.cache
def _dtype_name(dtype: DType) -> str:
    """NumPy takes microseconds to spell one."""
    return dtype.name


NUMPY = NumPy()
_BY_TYPE: dict[type, Library] = {np.ndarray: NUMPY}


def library_of(name: str, array: object) -> Library:
    library = _BY_TYPE.get(type(array)) or find_library(array)
    if library is not None:
        return library
    if is_a(array, "numpy.ma", "MaskedArray"):
        raise ArgumentError(f"{name} is a masked array, and the mask would be ignored; pass its .filled(value)")
    found = "None" if array is None else f"a {type(array).__name__}"
    raise ArgumentError(f"{name} must be a NumPy, CuPy, PyTorch or DLPack array, not {found}")


def find_library(array: object) -> Library | None:
    kind = type(array)
    if kind not in _BY_TYPE and not is_a(array, "numpy.ma", "MaskedArray"):
        if isinstance(array, np.ndarray):
            _BY_TYPE[kind] = NUMPY
        elif is_a(array, "cupy", "ndarray"):
            _BY_TYPE[kind] = CuPy()
        elif is_a(array, "torch", "Tensor"):
            _BY_TYPE[kind] = Torch()
        elif hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__") and not isinstance(array, np.generic):
            _BY_TYPE[kind] = DLPack()
    return _BY_TYPE.get(kind)


def is_a(array: object, module: str, attribute: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), attribute, ()))


def view_of(name: str, array: object) -> View:
    return library_of(name, array).view(name, array)


def spec_of(name: str, array: object) -> Spec:
    return array if isinstance(array, Spec) else library_of(name, array).spec(name, array)


def signature_of(name: str, array: object) -> object:
    if type(array) is np.ndarray:  # the commonest, without two more calls
        return array.shape, array.dtype
    return array if array is None or isinstance(array, Spec) else library_of(name, array).signature(array)


def device_ordinal(device: str) -> int:
    return int(device.partition(":")[2] or -1)


def scratchpad_array(scratchpad: Any) -> Any:
    """Any kind of byte buffer, as an array."""
    if find_library(scratchpad):
        return scratchpad
    if is_a(scratchpad, "cupy.cuda", "MemoryPointer"):
        size = scratchpad.mem.ptr + scratchpad.mem.size - scratchpad.ptr
        return import_cupy().ndarray(size, np.uint8, scratchpad)
    try:
        return np.frombuffer(scratchpad, np.uint8)
    except (TypeError, ValueError, BufferError):
        raise ArgumentError(
            f"scratchpad must be an array or a contiguous buffer, not a {type(scratchpad).__name__}"
        ) from None
