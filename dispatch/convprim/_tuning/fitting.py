"""Fits a card's rates to the times of its kernels."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from convprim._registry import IMPLEMENTATIONS
from convprim_conf.planning import Conf, Declined, Gpu, Implementation
from convprim_conf.problem import Problem
from convprim_gpu.rates import factors, rates_of

CONTENDING = 3  # times the best estimate, beyond which a plan is not worth its timing
NUDGE, LONGEST_STEP = 0.05, 0.7  # of a factor's logarithm: to find a slope, and in one round
USUAL_ERROR = 0.1  # a larger one counts for less, since it shows a gap in a model and not a wrong rate
STIFFNESS = 0.3  # a rate resists a change as much as this many timings that depend wholly on it

Plan = tuple[Implementation, Conf]


class Timing(NamedTuple):
    problem: Problem
    implementation: Implementation
    conf: Conf
    seconds: float

    @property
    def error(self) -> float:
        return math.log(self.seconds / self.conf.seconds)


class Round(NamedTuple):
    """For each problem, the timings of its contenders under one set of rates."""

    gpu: Gpu
    timings: Sequence[Sequence[Timing]]

    @property
    def error(self) -> float:
        """How far an estimate is off, on average and as a share."""
        return math.expm1(statistics.fmean(abs(one.error) for own in self.timings for one in own))

    @property
    def seconds(self) -> float:
        """The geometric mean over the plans that would be picked."""
        return statistics.geometric_mean(min(own, key=lambda one: one.conf.cost).seconds for own in self.timings)


def contenders(problem: Problem, gpu: Gpu) -> list[Plan]:
    plans = []
    for one in IMPLEMENTATIONS:
        with contextlib.suppress(Declined):
            if one.backend == "cuda":
                plans.append((one, one.plan(problem, gpu, None)))
    best = min((conf.cost for _, conf in plans), default=0)
    return [(one, conf) for one, conf in plans if conf.cost <= CONTENDING * best]


def improved(last: Round, progress: Callable[[Sequence[Timing]], Iterable[Timing]]) -> Gpu:
    """One step of Gauss and Newton, on the logarithms of the times and of the rates."""
    names, known = list(factors.numbers(rates_of(last.gpu))), dict(last.gpu.rate_factors)
    nudged = {name: _with(last.gpu, known | {name: known.get(name, 1) * math.exp(NUDGE)}) for name in names}
    timings = [one for own in last.timings for one in own]
    slopes = np.array([[_slope(one, name, gpu) for name, gpu in nudged.items()] for one in progress(timings)])
    errors, step = np.array([one.error for one in timings]), np.zeros(len(names))
    for _ in range(20):
        weighted = slopes.T / np.maximum(1, np.abs(errors - slopes @ step) / USUAL_ERROR)
        step = np.linalg.solve(weighted @ slopes + STIFFNESS * np.eye(len(names)), weighted @ errors)
    changes = zip(names, np.exp(step.clip(-LONGEST_STEP, LONGEST_STEP)).tolist(), strict=True)
    return _with(last.gpu, {name: round(known.get(name, 1) * change, 3) for name, change in changes})


def _with(gpu: Gpu, found: dict[str, float]) -> Gpu:
    return dataclasses.replace(gpu, rate_factors=tuple(pair for pair in found.items() if pair[1] != 1))


def _slope(timing: Timing, name: str, nudged: Gpu) -> float:
    owner = f"cuda:{name.partition('_')[0]}"
    if owner != timing.implementation.name and any(one.name == owner for one in IMPLEMENTATIONS):
        return 0
    return math.log(timing.implementation.plan(timing.problem, nudged, None).seconds / timing.conf.seconds) / NUDGE
