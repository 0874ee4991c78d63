"""The general way to execute or to pack: check every argument, stage what the kernel can't reach, and run."""

import contextlib
import numbers
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convprim import _binding, _overlap, _selection, _transfer
from convprim._arrays import library_of, view_of
from convprim._descriptor import Descriptor
from convprim._packed import PackedWeights, describe_weights
from convprim.conf.abi import address, ffi, shared_size
from convprim.conf.allocator import Block
from convprim.conf.backend import Argument, Kernel
from convprim.conf.cuda_quant import brings_tables
from convprim.conf.errors import ArgumentError
from convprim.conf.problem import BIAS, WEIGHTS, Slot
from convprim.conf.quant import Quant
from convprim.conf.scratchpad import book
from convprim.conf.spec import Spec, nbytes
from convprim.conf.view import View

CUDA_ALIGNMENT = shared_size("cuda_alignment")


class CheckedCalls:
    def __init__(self, desc: Descriptor, kernel: Kernel) -> None:
        self._desc = desc
        self._kernel = kernel
        self._slots = desc._problem.slots
        self._device = desc._choice.winner.device
        self._description = describe_weights(desc._problem)
        packed_format = desc.conf.packed_format
        self.packed_key = packed_format and f"{self._description} as {packed_format.name} on {self._device.name}"

    def run(self, arrays: Sequence[Any], stream: int | None, scratchpad: Any, given_quant: Any) -> None:
        quant = _binding.call_quant(self._desc._problem, given_quant)
        streams = _transfer.Streams(arrays, self._device.name, stream)
        arguments = [self._take(slot, array, streams, quant) for slot, array in zip(self._slots, arrays, strict=True)]
        buffer = None if scratchpad is None else self.scratchpad_view(scratchpad)
        self._check_overlap(arguments, buffer)
        with self._timed(streams.on(self._device.name)):
            self._run_staged(arguments, streams, buffer, quant)
        for slot, array in zip(self._slots, arrays, strict=True):
            if slot.written and (mark := library_of(slot.name, array).mark_written):
                mark(array)

    def pack(self, weights: Any, stream: int | None) -> PackedWeights:
        slot = self._slots[WEIGHTS]
        if slot.written:
            raise ArgumentError("backward-weights reads no weights; pack them with the forward primitive")
        streams = _transfer.Streams([weights], self._device.name, stream)
        source = self._snapshot(weights) if isinstance(weights, PackedWeights) else self._view(slot, weights, streams)
        plain = self._device.allocate(nbytes(slot.spec))
        snapshot = View.dense(address(plain.pointer), slot.spec, self._device.name, plain)
        _transfer.copy(source, snapshot, streams)
        packed_format, block = self._desc.conf.packed_format, None
        if packed_format is not None:
            block = self._device.allocate(packed_format.nbytes)
            self._kernel.pack(snapshot, block, streams.on(self._device.name))
        if source.device != self._device.name:
            # The caller has no array on this device whose stream a later call would follow.
            self._device.synchronize(streams.on(self._device.name))
        return PackedWeights(self._description, snapshot, self.packed_key, block)

    def scratchpad_view(self, scratchpad: Any) -> View:
        if isinstance(scratchpad, np.ndarray) or hasattr(scratchpad, "device"):
            view = _device_buffer(scratchpad)
        else:
            try:
                view = View.of_numpy(np.frombuffer(scratchpad, np.uint8))
            except (TypeError, ValueError, BufferError):
                raise ArgumentError(
                    f"scratchpad must be an array or a contiguous buffer, not a {type(scratchpad).__name__}"
                ) from None
        if view.device != self._device.name:
            raise ArgumentError(f"scratchpad is on {view.device} but the primitive runs on {self._device.name}")
        if not (view.writable and view.is_dense) or view.dtype.hasobject:
            raise ArgumentError("scratchpad must be writable, contiguous bytes")
        if view.nbytes < self._desc.scratchpad_bytes:
            raise ArgumentError(
                f"scratchpad has {view.nbytes} bytes but desc.scratchpad_bytes is {self._desc.scratchpad_bytes}"
            )
        return view

    def _take(self, slot: Slot, array: Any, streams: _transfer.Streams, quant: Quant | None) -> Argument:
        if isinstance(array, PackedWeights) and slot.name == "weights":
            fits = array.key == self.packed_key and not self._replaces_packed_zero_point(quant)
            return array.block if array.block and fits else self._snapshot(array)
        if slot.spec.shape == () and (scalar := as_scalar(array)) is not None:
            if slot.spec.dtype.kind in "iu":
                limits = np.iinfo(slot.spec.dtype)
                if not (scalar.is_integer() and limits.min <= scalar <= limits.max):
                    raise ArgumentError(f"{slot.name} is {array}, which {slot.spec.dtype} can't hold")
            return scalar
        return self._view(slot, array, streams)

    def _replaces_packed_zero_point(self, quant: Quant | None) -> bool:
        packed_format, planned = self._desc.conf.packed_format, self._desc._problem.quant or Quant()
        holds_it = packed_format is not None and packed_format.holds_zero_point
        return holds_it and quant is not None and quant.weights_zero_point != planned.weights_zero_point

    def _snapshot(self, packed: PackedWeights) -> View:
        if packed.description != self._description:
            raise ArgumentError(
                f"these are packed {packed.description}, but the primitive takes {self._description}; "
                "call its own pack_weights"
            )
        return packed.snapshot

    def _view(self, slot: Slot, array: Any, streams: _transfer.Streams) -> View:
        view = streams.view(slot.name, array)
        check_shape(slot, view.shape)
        if view.dtype != slot.spec.dtype and (view.dtype.isnative or view.dtype.newbyteorder() != slot.spec.dtype):
            raise ArgumentError(f"{slot.name} is {view.dtype} but must be {slot.spec.dtype}; cast it to that")
        if view.device != self._device.name and not self._desc._request.permits_copies:
            raise ArgumentError(
                f"{slot.name} is on {view.device} but the primitive runs on {self._device.name}; "
                f'move it, or make the descriptor with backend="{self._desc.backend}" to have it copied'
            )
        if slot.written and not view.writable:
            raise ArgumentError(
                f"{slot.name} is read-only, or a lazily negated or conjugated view; pass a writable array"
            )
        if slot.written and _overlap.overlaps_itself(view):
            raise ArgumentError(f"{slot.name} overlaps itself (strides {view.strides}); pass a copy")
        return view

    def _check_overlap(self, arguments: Sequence[Argument], buffer: View | None) -> None:
        views = [(slot, view) for slot, view in zip(self._slots, arguments, strict=True) if isinstance(view, View)]
        for slot, view in views:
            if buffer is not None and _overlap.overlap(buffer, view):
                raise ArgumentError(f"scratchpad overlaps {slot.name}; give it memory of its own")
            for other_slot, other in views if slot.written else ():
                if other_slot is slot or not _overlap.overlap(view, other):
                    continue
                if not (other_slot.may_be_out and _overlap.same_elements(view, other)):
                    raise ArgumentError(
                        f"{slot.name} overlaps {other_slot.name}, and would spoil it before it is read; "
                        "give the result memory of its own"
                    )

    def _run_staged(
        self, arguments: list[Argument], streams: _transfer.Streams, buffer: View | None, quant: Quant | None
    ) -> None:
        """Stands dense copies in for arrays that are on another device, misaligned or byte-swapped."""
        stream = streams.on(self._device.name)
        away = {
            index: view
            for index, view in enumerate(arguments)
            if isinstance(view, View) and view.nbytes and not (view.device == self._device.name and view.is_addressable)
        }
        if not away:
            return self._run_kernel(arguments, stream, buffer, quant)
        layout = book({str(index): view.nbytes for index, view in away.items()})
        lease = self._device.lease(stream, "staging")
        with lease.lock:
            start = address(lease.reserve(layout.nbytes))
            copies = {
                index: View.dense(start + region.offset, self._slots[index].spec, self._device.name)
                for index, region in zip(away, layout.regions, strict=True)
            }
            for index, view in away.items():
                if self._slots[index].is_read:
                    _transfer.copy(view, copies[index], streams)
            self._run_kernel([copies.get(index, own) for index, own in enumerate(arguments)], stream, buffer, quant)
            for index, view in away.items():
                if self._slots[index].written:
                    _transfer.copy(copies[index], view, streams)

    def _run_kernel(self, arguments: list[Argument], stream: int, buffer: View | None, quant: Quant | None) -> None:
        scratch = self._desc._choice.winner.scratch
        needed = scratch.packed_bytes if isinstance(arguments[WEIGHTS], Block) else scratch.unpacked_bytes
        if (
            quant is not None
            and scratch.quant_bytes > scratch.unpacked_bytes
            and brings_tables(quant, self._desc._problem)
        ):
            needed = scratch.quant_bytes
        alignment = 1 if self._device.name == "cpu" else CUDA_ALIGNMENT
        views = (view for view in arguments[:BIAS] if isinstance(view, View))
        if scratch.strided_bytes > scratch.quant_bytes and any(not v.is_dense or v.address % alignment for v in views):
            needed = scratch.strided_bytes
        if needed <= (buffer.nbytes if buffer else 0):
            return self._kernel.run(arguments, ffi.cast("void*", buffer.address if buffer else 0), stream, quant)
        lease = self._device.lease(stream)
        with lease.lock:
            self._kernel.run(arguments, lease.reserve(needed), stream, quant)

    @contextlib.contextmanager
    def _timed(self, stream: int) -> Iterator[None]:
        if self._desc._verbose < 2:
            yield
            return
        if self._device.is_capturing(stream):
            yield
            outcome = "captured"
        else:
            self._device.synchronize(stream)
            start = time.perf_counter()
            yield
            self._device.synchronize(stream)
            outcome = _selection.duration(time.perf_counter() - start)
        print(f"convprim: execute {self._desc.impl}, {outcome}: {self._desc._problem}", file=sys.stderr)


def as_scalar(value: Any) -> float | None:
    is_number = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and np.can_cast(value.dtype, float))
    try:
        return float(value) if is_number else None
    except OverflowError:
        raise ArgumentError("a scalar operand is too large for a float") from None


def check_shape(slot: Slot, shape: tuple[int, ...]) -> None:
    if shape != slot.spec.shape:
        raise ArgumentError(f"{slot.name} has shape {shape} but the descriptor's is {slot.spec.shape}")


def _device_buffer(scratchpad: Any) -> View:
    if hasattr(scratchpad, "mem") and hasattr(scratchpad, "ptr"):  # from cupy.cuda.alloc
        size = scratchpad.mem.ptr + scratchpad.mem.size - scratchpad.ptr
        return View.dense(scratchpad.ptr, Spec(size, np.uint8), f"cuda:{scratchpad.device_id}", scratchpad)
    return view_of("scratchpad", scratchpad)
