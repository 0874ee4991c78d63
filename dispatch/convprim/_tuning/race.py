"""Times the best few plans of each implementation, and checks them against each other."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from convprim._selection import Candidate, Choice, duration
from convprim._tuning.measuring import Bench
from convprim_conf.planning import Implementation
from convprim_conf.problem import Problem, dtypes

PLANS_EACH, ROUNDS = 3, 3
HOPELESS = 2  # times the best so far, beyond which an implementation gets no more plans or turns
WINNING_SHARE = 0.97  # of the time of the cost model's choice, so that noise doesn't displace it
POST_OP_ULPS, TRANSFORM_ERROR = 16, 1e-3  # of the largest result, where exact sums are rounded on the way


class _Entrant(NamedTuple):
    candidate: Candidate
    turn: Callable[[], float]  # times it, and adds the estimate of any copies between devices
    times: list[float]


class Race:
    def __init__(self, problem: Problem, expected: Choice) -> None:
        self._problem, self._expected, self._verdicts = problem, expected, dict(expected.verdicts)
        self._benches: dict[str, Bench] = {}
        self._entrants: list[_Entrant] = []
        self._wanted: list[Any] = []

    def run(self, rivals: list[Implementation], plan: Callable[[Implementation, int], Candidate | None]) -> Choice:
        self._enter(self._expected.winner)
        entered = {plan_digest(self._expected.winner)}
        for runner_up in range(PLANS_EACH):
            hopeful = {one.candidate.implementation.name for one in self._hopeful()}
            for implementation in rivals:
                rival = (runner_up == 0 or implementation.name in hopeful) and plan(implementation, runner_up)
                if rival and not rival.conf.penalty and plan_digest(rival) not in entered:
                    entered.add(plan_digest(rival))
                    with contextlib.suppress(MemoryError):
                        self._enter(rival)
        for _ in range(ROUNDS):
            for entrant in self._hopeful():
                entrant.times.append(entrant.turn())
        return self._outcome()

    def _enter(self, candidate: Candidate) -> None:
        device, name = candidate.device, candidate.implementation.name
        if device.name not in self._benches:
            self._benches[device.name] = Bench(self._problem, device)
        bench = self._benches[device.name]
        work = bench.prepare(candidate)
        results = bench.results(work)
        self._wanted = self._wanted or results
        if not all(map(self._agree, results, self._wanted)):
            self._verdicts[name] = f"gave other results than {self._expected.winner.implementation.name}"
            if self._problem.algorithm == "direct":  # a post-op such as log may blow up a transform's rounding
                message = f"{name} {self._verdicts[name]}, so tuning leaves it out: {self._problem}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return

        def turn() -> float:
            return bench.turn(work) + (candidate.seconds - candidate.conf.seconds)

        self._entrants.append(_Entrant(candidate, turn, [turn()]))

    def _agree(self, found: Any, wanted: Any) -> bool:
        problem = self._problem
        if np.array_equal(found, wanted):
            return True
        if problem.algorithm == "direct" and not (problem.post_ops or problem.quant):
            return False
        if wanted.dtype.kind in "iu":
            return bool(np.abs(found.astype(np.int64) - wanted).max() <= 1)
        wide = dtypes.wide(wanted.dtype)
        share = TRANSFORM_ERROR if problem.algorithm == "auto" else POST_OP_ULPS * np.finfo(wide).eps
        last_place = float(ml_dtypes.finfo(wanted.dtype).eps)  # type: ignore[no-untyped-call]
        found, wanted = found.astype(wide), wanted.astype(wide)
        largest = np.abs(wanted).max(initial=1, where=np.isfinite(wanted))
        return bool(np.allclose(found, wanted, last_place, share * largest, equal_nan=True))

    def _hopeful(self) -> list[_Entrant]:
        best = min(min(one.times) for one in self._entrants)
        return [one for one in self._entrants if min(one.times) <= HOPELESS * best]

    def _outcome(self) -> Choice:
        timed = [one.candidate._replace(seconds=min(one.times)) for one in self._entrants]
        ranked = sorted(timed, key=lambda one: one.seconds * (WINNING_SHARE if one is timed[0] else 1))
        for one in reversed(ranked):
            self._verdicts[one.implementation.name] = f"was measured at {duration(one.seconds)}"
        del self._verdicts[ranked[0].implementation.name]
        return Choice(ranked[0], self._verdicts, timed[0].seconds / ranked[0].seconds)


def plan_digest(candidate: Candidate) -> str:
    return digest((candidate.implementation.name, candidate.conf.details()))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
