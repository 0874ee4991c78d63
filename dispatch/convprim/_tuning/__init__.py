"""Choices that rest on a measurement, and their files in the cache folder."""

import contextlib
import json
import os
import threading
import warnings
from pathlib import Path
from typing import NamedTuple

import convprim
from convprim import _selection
from convprim._environment import Settings
from convprim._request import Request, backends_for
from convprim._selection import Candidate, Choice
from convprim._tuning.race import Race, digest, plan_digest
from convprim_conf.planning import Implementation
from convprim_conf.problem import OutOfMemoryError, Problem, UnsupportedError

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
        is_reference = expected.winner.implementation.only_by_name  # Dask names it to check huge problems
        if not measures and (is_reference or not tunes):
            return self._load(path, expected) or expected
        with _one_at_a_time:
            if not measures and (remembered := self._load(path, expected)):
                return remembered
            try:
                choice = Race(self.problem, expected).run(self.rivals(expected), self.plan)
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
        return digest((convprim.__version__, machine, self.problem, names, self.limit))

    def _load(self, path: Path | None, expected: Choice) -> Choice | None:
        """Whatever is wrong with the file costs only a measurement."""
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            name, runner_up, plan, seconds, verdicts, gain = json.loads(path.read_text() if path else "")
            winner = self.plan({one.name: one for one in self.rivals(expected)}[name], int(runner_up))
            if winner and plan_digest(winner) == plan:
                return Choice(winner._replace(seconds=float(seconds)), dict(verdicts), float(gain))
        return None


def _store(path: Path, choice: Choice) -> None:
    winner = choice.winner
    plan = winner.implementation.name, winner.facts.runner_up, plan_digest(winner)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([*plan, winner.seconds, choice.verdicts, choice.gain]))
    except OSError as error:
        warnings.warn(f"the outcome of tuning can't be kept: {error}", RuntimeWarning, stacklevel=1)
