"""Runs a kernel on channels-last copies of blocked arrays."""

from collections.abc import Sequence
from typing import Any

from convprim_conf.planning.blocked import book_copies
from convprim_conf.problem.geometry import round_up
from convprim_conf.problem.problem import Problem
from convprim_conf.problem.quant import Quant
from convprim_conf.problem.spec import dense_strides
from convprim_conf.runtime.abi import address, ffi
from convprim_conf.runtime.allocator import Block
from convprim_conf.runtime.backend import Argument, Device, Kernel
from convprim_conf.runtime.scratchpad import ALIGNMENT
from convprim_conf.runtime.view import View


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
