"""The one record by which the dispatcher, the command line and the tests know an implementation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from convprim_conf.planning.machine import ALL_CARDS, Cards
from convprim_conf.planning.plan import Conf
from convprim_conf.planning.repertoire import Repertoire
from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel


class Implementation(NamedTuple):
    name: str
    plan: Callable[[Problem, Any, int | None], Conf]  # from a machine's facts and a limit on scratch
    build: Callable[[Problem, Any, Any], Kernel]  # from the conf and the device
    takes: Repertoire = Repertoire()
    # No plan beats this. It is much quicker to find, and spares the planning where another is already faster.
    least_seconds: Callable[[Problem, Any], float] = lambda problem, facts: 0.0
    cards: Cards = ALL_CARDS
    scatters: bool = False
    only_by_name: bool = False
    yields_to: str | None = None  # where a pattern matches both
    least_gain: float = 1.1  # that is worth a plan, given the error of estimates; 1 among those that share a cost model

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]
