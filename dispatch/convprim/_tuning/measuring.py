"""Runs a problem's candidate plans on made-up arrays, to time them and to compare their results."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim._selection import Candidate
from convprim_conf.problem import BYTES, WEIGHTS, Problem, Spec
from convprim_conf.runtime import Device, View, address, ffi
from convprim_conf.runtime.abi import NEEDS_CHECKS

LAPS, LEAST_SECONDS, MOST_LAPS = 3, 0.005, 50  # of one turn
PATTERN_VALUES = 1_000_003  # a prime, so that no two planes of a large array are alike


class Bench:
    """The arrays of one problem on one device. They hold small integers, whose sums are the same in any order."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device, self.seconds_of = problem, device, device.timer()
        self._values = [
            _made_up(slot.spec, seed, problem.scatter_rows if slot.holds_indices else None)
            for seed, slot in enumerate(problem.slots)
        ]
        self.blocks = [device.upload(values) for values in self._values]
        self.views = [
            View.dense(address(block.pointer), Spec(values.shape, values.dtype), device.name)
            for block, values in zip(self.blocks, self._values, strict=True)
        ]

    def results(self, work: Callable[[], object]) -> list[NDArray[Any]]:
        """What `work` writes, starting from the same values each time."""
        device, written = self.device, [index for index, slot in enumerate(self.problem.slots) if slot.written]
        for index in written:
            device.copy(View.of_numpy(self._values[index]), self.views[index], device.own_stream)
        work()
        results = [np.empty_like(self._values[index]) for index in written]
        for index, result in zip(written, results, strict=True):
            device.copy(self.views[index], View.of_numpy(result), device.own_stream)
        return results

    def prepare(self, candidate: Candidate) -> Callable[[], object]:
        """With packed weights, and by the quick way where there is one."""
        device, kernel, stream = self.device, candidate.build(self.problem), self.device.own_stream
        arguments: list[Any] = list(self.views)
        blocks, scratch = list(self.blocks), device.allocate(candidate.scratch.nbytes)
        if packed_format := not self.problem.slots[WEIGHTS].written and candidate.conf.packed_format:
            arguments[WEIGHTS] = blocks[WEIGHTS] = device.allocate(packed_format.nbytes)
            kernel.pack(self.views[WEIGHTS], blocks[WEIGHTS], stream)
        run_dense, pointers = kernel.run_dense, [ffi.cast("void*", block.pointer) for block in blocks]

        def work() -> None:
            quick = run_dense and run_dense(pointers, bool(packed_format), scratch.pointer, scratch.nbytes, stream)
            if quick in (None, NEEDS_CHECKS):
                kernel.run(arguments, scratch.pointer, stream, None)
            elif quick:
                kernel.check(quick)

        return work

    def turn(self, work: Callable[[], object]) -> float:
        times = [self.seconds_of(work)]
        while len(times) < MOST_LAPS and sum(times) < LEAST_SECONDS * (10 if len(times) < LAPS else 1):
            times.append(self.seconds_of(work))
        return statistics.median_low(times)


def _made_up(spec: Spec, seed: int, rows: int | None) -> NDArray[Any]:
    """With `rows`, indices into that many. None comes twice, since the pixels would race."""
    count = math.prod(spec.shape)
    if rows:
        places = np.arange(count).reshape(spec.shape)
        return np.where(places < rows, places, -1)
    # Quantised layers have scales that suit the whole range.
    low, high = (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max) if spec.dtype in BYTES else (-1, 1)
    pattern = np.random.default_rng(seed).integers(low, high, min(count, PATTERN_VALUES), endpoint=True)
    return np.resize(pattern.astype(spec.dtype), spec.shape)
