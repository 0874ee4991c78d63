"""One GPU: its facts, memory, streams and loaded kernels."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim_conf.planning import Gpu
from convprim_conf.problem import BackendError, OutOfMemoryError, Spec, nbytes
from convprim_conf.problem.lazy import lazy
from convprim_conf.runtime import Block, Device, Pool, View, address, ffi
from convprim_gpu.runtime import kernel_cache, nvrtc
from convprim_gpu.runtime.in_flight import InFlight
from convprim_gpu.runtime.library import call, check, lib, query, written

REORDER_SOURCE = '#include "convprim_gpu/runtime/reorder.cu"\n'
# Of CUdevice_attribute, CUfunction_attribute and CUstream_flags.
CLOCK_KHZ, MULTIPROCESSORS, MEMORY_CLOCK_KHZ, MEMORY_BUS_BITS = 13, 16, 36, 37
MAJOR, MINOR, MOST_SHARED_BYTES = 75, 76, 97
MOST_DYNAMIC_SHARED_BYTES, NON_BLOCKING = 8, 1
EVICTION_BYTES = 256 << 20
OPEN_DEVICES: dict[int, "CudaDevice"] = {}


def start() -> int:
    """The number of GPUs. Raises if CUDA can't be used."""
    count: int = query("int", ffi.NULL, "cuDeviceGetCount")
    return count


def current_name() -> str:
    return f"cuda:{written('int', lib.cp_cuda_current_device)}"


def open_device(name: str) -> "CudaDevice":
    ordinal = int(name.removeprefix("cuda:"))
    if ordinal not in OPEN_DEVICES:
        count = start()
        if ordinal >= count:
            raise BackendError(f"there is no {name}: this machine has {count} CUDA device(s)")
        nvrtc.version()
        OPEN_DEVICES.setdefault(ordinal, CudaDevice(ordinal))
    return OPEN_DEVICES[ordinal]


# A forked child then meets the library's refusal in `start`.
os.register_at_fork(after_in_child=OPEN_DEVICES.clear)


def _facts(handle: int) -> Gpu:
    name = ffi.new("char[256]")
    call(ffi.NULL, "cuDeviceGetName", name, len(name), handle)
    attribute = functools.partial(query, "int", ffi.NULL, "cuDeviceGetAttribute")
    memory_khz, bus_bits = attribute(MEMORY_CLOCK_KHZ, handle), attribute(MEMORY_BUS_BITS, handle)
    return Gpu(
        name=ffi.string(name).decode(),
        capability=(attribute(MAJOR, handle), attribute(MINOR, handle)),
        multiprocessors=attribute(MULTIPROCESSORS, handle),
        shared_bytes=attribute(MOST_SHARED_BYTES, handle),
        clock_hz=attribute(CLOCK_KHZ, handle) * 1e3,
        # Memory moves data on both edges of its clock. Integrated GPUs may report no bus.
        bytes_per_second=max(memory_khz * 2e3 * bus_bits / 8, 50e9),
    )


class CudaDevice(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__(f"cuda:{ordinal}")
        handle = query("int", ffi.NULL, "cuDeviceGet", ordinal)
        self.context = query("void*", ffi.NULL, "cuDevicePrimaryCtxRetain", handle)
        self.own_stream = query("cp_stream", self.context, "cuStreamCreate", NON_BLOCKING)
        self.in_flight, self.facts = InFlight(self.context), _facts(handle)
        kernel_cache.target(self.facts.capability)  # refuses a card that can't be compiled for
        self.cache_folder: Path | None = None
        # Modules stay loaded, so a captured graph never outlives its kernels.
        self._modules: dict[str, Any] = {}
        self._compiling: dict[str, threading.RLock] = {}  # so that threads share a compile

    @property
    def model(self) -> str:
        return self.facts.name

    def function(self, source: str, name: str, shared_bytes: int = 0) -> Any:
        with self._compiling.setdefault(source, threading.RLock()):
            if source not in self._modules:
                image = kernel_cache.cubin(source, self.facts.capability, self.cache_folder)
                self._modules[source] = query("void*", self.context, "cuModuleLoadData", ffi.from_buffer(image))
        entry = ffi.new("char[]", name.encode())
        function = query("void*", self.context, "cuModuleGetFunction", self._modules[source], entry)
        if shared_bytes:
            call(self.context, "cuFuncSetAttribute", function, MOST_DYNAMIC_SHARED_BYTES, shared_bytes)
        return function

    @lazy
    def reorder_kernels(self) -> Any:
        functions = [self.function(REORDER_SOURCE, f"reorder_{unit}") for unit in (1, 2, 4, 8)]
        write_words = self.function(REORDER_SOURCE, "write_words")
        return ffi.new("cp_reorder_kernels*", {"by_unit": functions, "write_words": write_words})

    def prepare_copies(self) -> None:
        _ = self.reorder_kernels

    def allocate(self, nbytes: int) -> Block:
        try:
            memory = query("void*", self.context, "cuMemAlloc_v2", max(nbytes, 1))
        except OutOfMemoryError:
            raise OutOfMemoryError(f"could not allocate {nbytes} bytes on {self.name}") from None
        # The driver waits for the work that may still use the memory.
        return Block(ffi.gc(memory, functools.partial(lib.cp_cuda_release, self.context, b"cuMemFree_v2")), nbytes)

    def is_capturing(self, stream: int) -> bool:
        return bool(written("int64_t", lib.cp_cuda_stream_id, self.context, stream) < 0)

    def pool(self, stream: int) -> Pool:
        if (stream_id := written("int64_t", lib.cp_cuda_stream_id, self.context, stream)) >= 0:
            return self.allocator.pool(stream_id)
        return _GraphPool(self.context, stream)

    def order(self, first: int, then: int) -> None:
        """Makes later work on `then` wait for what is on `first` now. In a capture, the order is the caller's."""
        check(lib.cp_cuda_order(self.context, first, then))

    def write(self, values: NDArray[Any], target: int, stream: int) -> None:
        """Of 32-bit values, without waiting for the stream."""
        words = ffi.from_buffer("uint32_t[]", values)
        check(lib.cp_cuda_write(self.context, self.reorder_kernels, words, len(words), target, stream))

    def synchronize(self, stream: int) -> None:
        call(self.context, "cuStreamSynchronize", stream)

    def timer(self) -> Callable[[Callable[[], object]], float]:
        destroy = functools.partial(lib.cp_cuda_release, self.context, b"cuEventDestroy_v2")
        start, end = (ffi.gc(query("void*", self.context, "cuEventCreate", 0), destroy) for _ in range(2))
        ballast, stream = self.allocate(EVICTION_BYTES), self.own_stream

        def seconds(work: Callable[[], object]) -> float:
            # This evicts L2, and lasts until the work is queued behind it.
            call(self.context, "cuMemsetD8Async", ballast.pointer, 0, ballast.nbytes, stream)
            call(self.context, "cuEventRecord", start, stream)
            work()
            call(self.context, "cuEventRecord", end, stream)
            self.synchronize(stream)
            return float(query("float", self.context, "cuEventElapsedTime", start, end)) / 1e3

        return seconds

    def copy(self, source: View, target: View, stream: int) -> None:
        spec = Spec(source.shape, source.dtype)
        if nbytes(spec) == 0:
            return
        if source.device == target.device:
            views = (source.address, source.strides, target.address, target.strides)
            shape = (len(spec.shape), spec.shape, spec.dtype.itemsize)
            check(lib.cp_cuda_copy(self.context, self.reorder_kernels, *shape, *views, stream))
        elif source.device == "cpu":
            source = View.of_numpy(np.asarray(source.as_numpy(), spec.dtype, order="C"))
            self._transfer(source, target, spec, stream)
        elif target.is_dense and target.dtype.isnative:
            self._transfer(source, target, spec, stream)
        else:
            landing = np.empty(spec.shape, spec.dtype)
            self._transfer(source, View.of_numpy(landing), spec, stream)
            target.as_numpy()[...] = landing

    def _transfer(self, source: View, target: View, spec: Spec, stream: int) -> None:
        """Between a dense view on the host and any view here."""
        if self.is_capturing(stream):
            raise BackendError("a CUDA graph can't capture a copy to or from the host; put every array on the GPU")
        uploads = source.device == "cpu"
        if (target if uploads else source).is_dense:
            check(lib.cp_cuda_transfer(self.context, source.address, target.address, nbytes(spec), stream))
            return
        with self.pool(stream).borrow(nbytes(spec)) as memory:
            dense = View.dense(address(memory), spec, self.name)
            self.copy(source, dense, stream)
            self.copy(dense, target, stream)


class _GraphPool(Pool):
    """Memory that the graph which is being captured takes and frees itself at each launch, since a pool's may move."""

    def __init__(self, context: Any, stream: int) -> None:
        super().__init__(lambda nbytes: Block(query("void*", context, "cuMemAllocAsync", nbytes, stream), nbytes))
        self.give_back = lambda block: call(context, "cuMemFreeAsync", block.pointer, stream)
