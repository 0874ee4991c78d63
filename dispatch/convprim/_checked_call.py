"""The general way to execute or to pack: check every argument, stage what the kernel can't reach, and run."""

import contextlib
import numbers
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convprim import _binding, _selection, _transfer
from convprim._arrays import library_of
from convprim._descriptor import Descriptor
from convprim._packed import PackedWeights, describe_weights
from convprim._streams import Streams
from convprim_conf.problem import BIAS, WEIGHTS, ArgumentError, BackendError, Problem, Quant, Slot, Spec, nbytes
from convprim_conf.problem.dtypes import cast_advice
from convprim_conf.runtime import Argument, Block, Kernel, View, address, book, ffi, overlap, shared_size
from convprim_cpu.reordering.views import repays_reordering
from convprim_gpu.runtime.quant_tables import brings_tables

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
        with Streams([*arrays, scratchpad], self._device.name, stream) as streams:
            arguments = [self._take(slot, one, streams, quant) for slot, one in zip(self._slots, arrays, strict=True)]
            buffer = None if scratchpad is None else self.as_scratchpad(streams.view("scratchpad", scratchpad))
            self._run_views(arguments, streams, buffer, quant)
        for slot, array in zip(self._slots, arrays, strict=True):
            if slot.written and (mark := library_of(slot.name, array).mark_written):
                mark(array)

    def run_at(self, addresses: Sequence[int | PackedWeights], scratch: int, scratch_bytes: int, where: int) -> None:
        """An entry point's call: of dense arrays that are where the descriptor says."""
        home = self._desc.src.device
        with Streams([], home, None if home == "cpu" else where) as streams:
            arguments: list[Argument] = [
                View.dense(one, slot.spec, slot.spec.device) if isinstance(one, int) else one.block or one.snapshot
                for slot, one in zip(self._slots, addresses, strict=True)
            ]
            self._run_views(arguments, streams, View.dense(scratch, Spec((scratch_bytes,), "uint8"), home), None)

    def pack(self, weights: Any, stream: int | None) -> PackedWeights:
        slot = self._slots[WEIGHTS]
        if slot.written:
            raise ArgumentError("backward-weights reads no weights; pack them with the forward primitive")
        with Streams([weights], self._device.name, stream) as streams:
            stream = streams.on(self._device.name)
            if self._device.is_capturing(stream):
                raise BackendError(
                    "a CUDA graph can't capture pack_weights, whose memory it would outlive. Pack beforehand, or give "
                    "execute the plain weights, which each launch then reads afresh"
                )
            is_packed = isinstance(weights, PackedWeights)
            source = self._snapshot(weights) if is_packed else self._view(slot, weights, streams)
            plain = self._device.allocate(nbytes(slot.spec))
            snapshot = View.dense(address(plain.pointer), slot.spec, self._device.name, plain)
            self._copy(source, snapshot, streams)
            packed_format, block = self._desc.conf.packed_format, None
            if packed_format is not None:
                block = self._device.allocate(packed_format.nbytes)
                self._kernel.pack(snapshot, block, stream)
            self._device.synchronize(stream)  # so that any stream may read them
        return PackedWeights(self._description, snapshot, self.packed_key, block)

    def as_scratchpad(self, view: View) -> View:
        if view.device != self._device.name:
            raise ArgumentError(f"scratchpad is on {view.device} but the primitive runs on {self._device.name}")
        if not (view.writable and view.is_dense) or view.dtype.hasobject:
            raise ArgumentError("scratchpad must be writable, contiguous bytes")
        if view.nbytes < self._desc.scratchpad_bytes:
            raise ArgumentError(
                f"scratchpad has {view.nbytes} bytes but desc.scratchpad_bytes is {self._desc.scratchpad_bytes}"
            )
        return view

    def _take(self, slot: Slot, array: Any, streams: Streams, quant: Quant | None) -> Argument:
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

    def _view(self, slot: Slot, array: Any, streams: Streams) -> View:
        view = streams.view(slot.name, array, written=slot.written)
        check_shape(slot, view.shape)
        if slot.holds_indices:
            check_indices(view, self._desc._problem)
        elif view.dtype != slot.spec.dtype and (view.dtype.isnative or view.dtype.newbyteorder() != slot.spec.dtype):
            advice = cast_advice(view.dtype, slot.spec.dtype)
            raise ArgumentError(f"{slot.name} is {view.dtype} but must be {slot.spec.dtype}; {advice}")
        if view.device != self._device.name and not self._desc._request.permits_copies:
            raise ArgumentError(
                f"{slot.name} is on {view.device} but the primitive runs on {self._device.name}; "
                f'move it, or make the descriptor with backend="{self._desc.backend}" to have it copied'
            )
        if slot.written and not view.writable:
            raise ArgumentError(
                f"{slot.name} is read-only, or a lazily negated or conjugated view; pass a writable array"
            )
        if slot.written and overlap.overlaps_itself(view):
            raise ArgumentError(f"{slot.name} overlaps itself (strides {view.strides}); pass a copy")
        return view

    def _check_overlap(self, arguments: Sequence[Argument], buffer: View | None) -> None:
        views = [(slot, view) for slot, view in zip(self._slots, arguments, strict=True) if isinstance(view, View)]
        for slot, view in views:
            if buffer is not None and overlap.overlap(buffer, view):
                raise ArgumentError(f"scratchpad overlaps {slot.name}; give it memory of its own")
            for other_slot, other in views if slot.written else ():
                if other_slot is slot or not overlap.overlap(view, other):
                    continue
                if not (other_slot.may_be_out and overlap.same_elements(view, other)):
                    raise ArgumentError(
                        f"{slot.name} overlaps {other_slot.name}, and would spoil it before it is read; "
                        "give the result memory of its own"
                    )

    def _run_views(self, arguments: list[Argument], streams: Streams, buffer: View | None, quant: Quant | None) -> None:
        self._check_overlap(arguments, buffer)
        with self._timed(streams.on(self._device.name)):
            self._run_staged(arguments, streams, buffer, quant)

    def _run_staged(
        self, arguments: list[Argument], streams: Streams, buffer: View | None, quant: Quant | None
    ) -> None:
        """Stands dense copies in for arrays that the kernel can't reach, or would reach slowly."""
        stream = streams.on(self._device.name)
        away = {
            index: view
            for index, view in enumerate(arguments)
            if isinstance(view, View) and view.nbytes and self._wants_copy(index, view)
        }
        if not away:
            return self._run_kernel(arguments, stream, buffer, quant)
        layout = book({str(index): view.nbytes for index, view in away.items()})
        with self._device.pool(stream).borrow(layout.nbytes) as memory:
            start = address(memory)
            copies = {
                index: View.dense(start + region.offset, Spec(view.shape, view.dtype), self._device.name)
                for (index, view), region in zip(away.items(), layout.regions, strict=True)
            }
            for index, view in away.items():
                if self._slots[index].is_read:
                    self._copy(view, copies[index], streams)
            self._run_kernel([copies.get(index, own) for index, own in enumerate(arguments)], stream, buffer, quant)
            for index, view in away.items():
                if self._slots[index].written:
                    self._copy(copies[index], view, streams)

    def _copy(self, source: View, target: View, streams: Streams) -> None:
        if source.device == target.device == self._device.name:
            return self._device.copy(source, target, streams.on(self._device.name))
        _transfer.copy(source, target, streams)

    def _wants_copy(self, index: int, view: View) -> bool:
        if view.device != self._device.name or not view.is_addressable:
            return True
        may_reorder = view.device == "cpu" and self._desc._limit is None and index != WEIGHTS
        return may_reorder and repays_reordering(self._desc._problem, self._slots[index], view)

    def _run_kernel(self, arguments: list[Argument], stream: int, buffer: View | None, quant: Quant | None) -> None:
        scratch = self._desc._choice.winner.scratch
        needed = scratch.packed_bytes if isinstance(arguments[WEIGHTS], Block) else scratch.unpacked_bytes
        has_room_for_tables = scratch.quant_bytes > scratch.unpacked_bytes
        if quant is not None and has_room_for_tables and brings_tables(quant, self._desc._problem):
            needed = scratch.quant_bytes
        given = buffer.nbytes if buffer else 0
        alignment = 1 if self._device.name == "cpu" else CUDA_ALIGNMENT
        views = (view for view in arguments[:BIAS] if isinstance(view, View))
        if scratch.view_bytes and any(not view.is_dense or view.address % alignment for view in views):
            needed = scratch.view_bytes
        if needed <= given:
            return self._kernel.run(arguments, ffi.cast("void*", buffer.address if buffer else 0), stream, quant)
        with self._device.pool(stream).borrow(needed) as memory:
            self._kernel.run(arguments, memory, stream, quant)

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


def check_indices(indices: View, problem: Problem) -> None:
    """Those on a GPU go unread, since that would synchronise. Kernels drop what is out of range."""
    if indices.dtype.kind not in "iu":
        raise ArgumentError(f"scatter is {indices.dtype} but must hold integers: each pixel's row in out")
    rows = problem.result.shape[0]
    if indices.device == "cpu" and indices.nbytes and int((values := indices.as_numpy()).max()) >= rows:
        where = tuple(map(int, np.unravel_index(values.argmax(), values.shape)))
        raise ArgumentError(
            f"scatter has {values[where]} at {where}, but out has only {rows} rows; a negative index drops its pixel"
        )


def check_shape(slot: Slot, shape: tuple[int, ...]) -> None:
    if shape != slot.spec.shape:
        raise ArgumentError(f"{slot.name} has shape {shape} but the descriptor's is {slot.spec.shape}")
