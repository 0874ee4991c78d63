"""Benchmark data and timers, for the host and for a GPU."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convprim import Spec, testing
from convprim._arrays import import_cupy
from convprim_conf.problem import BFLOAT16
from convprim_conf.problem.dtypes import wide
from convprim_gpu.runtime.device import EVICTION_BYTES

Work = Callable[[], object]
ROUNDS = 5


class HostStopwatch:
    device = "cpu"
    xp: Any = np
    PAUSE_SECONDS = 0.03  # idle thread pools spin, and would slow the next contender
    TURN_SECONDS = 0.04

    def random(self, spec: Spec, seed: int) -> Any:
        return testing.fill(spec, seed=seed)

    def prepare(self, work: Work) -> Work:
        return work

    def turn(self, work: Work) -> list[float]:
        time.sleep(self.PAUSE_SECONDS)
        work()  # wakes the threads
        times: list[float] = []
        while sum(times) < self.TURN_SECONDS and len(times) < 200:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return times


def capture(begin: Work, work: Work, end: Work) -> Any:
    """What `end` returns. Collecting an old graph meanwhile would spoil the new one."""
    gc.disable()
    try:
        begin()
        try:
            work()
        finally:
            graph = end()
    finally:
        gc.enable()
    return graph


class CudaStopwatch:
    """Times graph replays with events, each after evicting L2. All work goes on its own stream."""

    device = "cuda"
    REPLAYS = 3
    HEAD_START = 6  # evictions, so that a slow host has queued every replay before the card reaches it

    def __init__(self) -> None:
        self.xp = cupy = import_cupy()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self._ballast = cupy.ones(EVICTION_BYTES // 4, cupy.float32)

    def random(self, spec: Spec, seed: int) -> Any:
        values = self.xp.random.default_rng(seed).standard_normal(spec.shape, wide(spec.dtype))
        if spec.dtype == BFLOAT16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        return values.astype(spec.dtype, copy=False)

    def prepare(self, work: Work) -> Work:
        work()
        graph = capture(self.stream.begin_capture, work, self.stream.end_capture)
        return lambda: graph.launch(self.stream)

    def turn(self, work: Work) -> list[float]:
        cuda = self.xp.cuda
        events = [(cuda.Event(), cuda.Event()) for _ in range(self.REPLAYS)]
        for _ in range(self.HEAD_START):
            self._ballast.sum()
        for start, end in events:
            self._ballast.sum()  # reading leaves no dirty lines to write back
            start.record()
            work()
            end.record()
        self.stream.synchronize()
        return [cuda.get_elapsed_time(start, end) / 1e3 for start, end in events]


Stopwatch = HostStopwatch | CudaStopwatch


def race(stopwatch: Stopwatch, contenders: Sequence[Work]) -> list[float]:
    """The median seconds of each. They take turns, so that a drifting clock speed touches all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for own, work in zip(times, contenders, strict=True):
            own += stopwatch.turn(work)
    return [statistics.median(own) for own in times]
