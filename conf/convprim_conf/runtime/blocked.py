"""Runs a kernel on channels-last copies of blocked arrays, so that planners and kernels need not know of blocks."""

from collections.abc import Sequence
from typing import Any

from convprim_conf.problem import Problem, Quant, dense_strides, nbytes, round_up
from convprim_conf.runtime.abi import address, ffi
from convprim_conf.runtime.allocator import Block
from convprim_conf.runtime.backend import Argument, Device, Kernel
from convprim_conf.runtime.scratchpad import ALIGNMENT, WORKING_BYTES, Scratch, book
from convprim_conf.runtime.view import View


def book_copies(problem: Problem) -> Scratch:
    """A region, named by its index, for each slot that is blocked."""
    slots = enumerate(zip(problem.slots, problem.unblocked.slots, strict=True))
    return book({str(index): nbytes(own.spec) for index, (own, plain) in slots if own.spec != plain.spec})


def limit_behind_copies(problem: Problem, limit: int | None) -> int | None:
    """What is left for the kernel. By default, it may copy the weights, but no image a second time."""
    if problem.channel_block is None:
        return limit
    if limit is None:
        return WORKING_BYTES + problem.wide_weight_bytes
    return limit - book_copies(problem).nbytes


def with_copies(problem: Problem, scratch: Scratch) -> Scratch:
    """The totals of a call, with the copies in front."""
    if problem.channel_block is None:
        return scratch
    copies = book_copies(problem)
    totals = (scratch.packed_bytes, scratch.unpacked_bytes, scratch.quant_bytes, scratch.strided_bytes, scratch.nbytes)
    return Scratch(copies.regions, *(copies.nbytes + total for total in totals))


class BlockedKernel(Kernel):
    def __init__(self, problem: Problem, kernel: Kernel, device: Device) -> None:
        self._problem, self._kernel, self._device = problem, kernel, device
        self._copies = book_copies(problem)
        device.prepare_copies()

    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        start = round_up(address(scratch), ALIGNMENT)
        offsets = {int(region.name): region.offset for region in self._copies.regions}
        unblocked = list(arguments)
        results = []
        for index, (slot, view) in enumerate(zip(self._problem.slots, arguments, strict=True)):
            spec = self._problem.unblocked.slots[index].spec
            if isinstance(view, View) and spec != slot.spec:
                unblocked[index] = copy = View.dense(start + offsets.get(index, 0), spec, self._device.name)
                batch, blocks, *space, block = view.shape
                sample, *steps, block_step, step = dense_strides((batch, *space, blocks, block), spec.dtype.itemsize)
                copy = copy._replace(shape=view.shape, strides=(sample, block_step, *steps, step))
                if slot.is_read:
                    self._device.copy(view, copy, stream)
                if slot.written:
                    results.append((copy, view))
        behind = ffi.cast("void*", address(scratch) + self._copies.nbytes)
        self._kernel.run(unblocked, behind, stream, quant)
        for copy, view in results:
            self._device.copy(copy, view, stream)

    def pack(self, weights: View, target: Block, stream: int) -> None:
        self._kernel.pack(weights, target, stream)
