"""Choices that rest on a measurement, and their files in the cache folder."""

import contextlib
import hashlib
import json
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import convprim
from convprim import _selection
from convprim._environment import Settings
from convprim._request import Request, backends_for
from convprim._selection import Candidate, Choice, duration
from convprim._tuning.measuring import Bench
from convprim_conf.planning import Implementation
from convprim_conf.problem import OutOfMemoryError, Problem, UnsupportedError, dtypes

PLANS_EACH, ROUNDS = 3, 3
HOPELESS = 2  # times the best so far, beyond which an implementation gets no more plans or turns
WINNING_SHARE = 0.97  # of the time of the cost model's choice, so that noise doesn't displace it
POST_OP_ULPS, TRANSFORM_ERROR = 16, 1e-3  # of the largest result, where exact sums are rounded on the way

_one_at_a_time = threading.RLock()
os.register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]


class Job(NamedTuple):
    """The arguments of `_selection.choose`."""

    problem: Problem
    request: Request
    limit: int | None
    threads: int | None
    settings: Settings

    def choose(self, measures: bool) -> Choice:
        expected, tunes, folder = _selection.choose(*self), self.settings.tunes, self.settings.cache_folder
        if not (measures or tunes or (tunes is None and folder and os.path.isdir(folder / "tuned"))):
            return expected
        path = folder and folder / "tuned" / f"{self._key(expected)}.json"
        is_reference = expected.winner.implementation.only_by_name  # which also just describes huge problems
        if not measures and (is_reference or not tunes):
            return self._load(path, expected) or expected
        with _one_at_a_time:
            if not measures and (remembered := self._load(path, expected)):
                return remembered
            try:
                choice = _Race(self, expected).run()
            except MemoryError as error:
                raise OutOfMemoryError(f"no room for the arrays that tuning needs: {error}") from None
            if path and getattr(choice.winner.facts, "threads", 0) <= convprim.get_num_threads():
                _store(path, choice)
        return choice

    def rivals(self, expected: Choice) -> list[Implementation]:
        """Those that are as welcome as the cost model's choice."""
        entry = next(entry for entry in self.request.preferences if expected.winner.implementation in entry)
        return [one for one in entry if one.backend in backends_for(self.request.backend, self.problem.src.device)]

    def plan(self, implementation: Implementation, runner_up: int) -> Candidate | None:
        only = self._replace(request=Request(self.request.backend, [[implementation]]))
        with contextlib.suppress(UnsupportedError):
            return _selection.choose(*only, runner_up).winner
        return None

    def _key(self, expected: Choice) -> str:
        winner, names = expected.winner, [one.name for one in self.rivals(expected)]
        machine = winner.device.model, winner.facts
        return _digest((convprim.__version__, machine, self.problem, names, self.limit))

    def _load(self, path: Path | None, expected: Choice) -> Choice | None:
        """Whatever is wrong with the file costs only a measurement."""
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            name, runner_up, plan, seconds, verdicts, gain = json.loads(path.read_text() if path else "")
            winner = self.plan({one.name: one for one in self.rivals(expected)}[name], int(runner_up))
            if winner and _plan_digest(winner) == plan:
                return Choice(winner._replace(seconds=float(seconds)), dict(verdicts), float(gain))
        return None


class _Entrant(NamedTuple):
    candidate: Candidate
    turn: Callable[[], float]  # times it, and adds the estimate of any copies between devices
    times: list[float]


class _Race:
    def __init__(self, job: Job, expected: Choice) -> None:
        self._job, self._expected, self._verdicts = job, expected, dict(expected.verdicts)
        self._benches: dict[str, Bench] = {}
        self._entrants: list[_Entrant] = []
        self._wanted: list[Any] = []

    def run(self) -> Choice:
        self._enter(self._expected.winner)
        entered = {_plan_digest(self._expected.winner)}
        for runner_up in range(PLANS_EACH):
            hopeful = {one.candidate.implementation.name for one in self._hopeful()}
            for implementation in self._job.rivals(self._expected):
                rival = (runner_up == 0 or implementation.name in hopeful) and self._job.plan(implementation, runner_up)
                if rival and not rival.conf.penalty and _plan_digest(rival) not in entered:
                    entered.add(_plan_digest(rival))
                    with contextlib.suppress(MemoryError):
                        self._enter(rival)
        for _ in range(ROUNDS):
            for entrant in self._hopeful():
                entrant.times.append(entrant.turn())
        return self._outcome()

    def _enter(self, candidate: Candidate) -> None:
        device, name = candidate.device, candidate.implementation.name
        if device.name not in self._benches:
            self._benches[device.name] = Bench(self._job.problem, device)
        bench = self._benches[device.name]
        work = bench.prepare(candidate)
        results = bench.results(work)
        self._wanted = self._wanted or results
        if not all(map(self._agree, results, self._wanted)):
            self._verdicts[name] = f"gave other results than {self._expected.winner.implementation.name}"
            if self._job.problem.algorithm == "direct":  # a post-op such as log may blow up a transform's rounding
                message = f"{name} {self._verdicts[name]}, so tuning leaves it out: {self._job.problem}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            return

        def turn() -> float:
            return bench.turn(work) + candidate.seconds - candidate.conf.seconds

        self._entrants.append(_Entrant(candidate, turn, [turn()]))

    def _agree(self, found: Any, wanted: Any) -> bool:
        problem = self._job.problem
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


def _store(path: Path, choice: Choice) -> None:
    winner = choice.winner
    plan = winner.implementation.name, winner.facts.runner_up, _plan_digest(winner)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([*plan, winner.seconds, choice.verdicts, choice.gain]))
    except OSError as error:
        warnings.warn(f"the outcome of tuning can't be kept: {error}", RuntimeWarning, stacklevel=1)


def _plan_digest(candidate: Candidate) -> str:
    return _digest((candidate.implementation.name, candidate.conf.details()))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
