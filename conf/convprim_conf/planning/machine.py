"""What planners know about a machine, as plain data."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from convprim_conf.planning.plan import require

_ISA_FAMILIES = (("generic", "avx2", "avx512"), ("generic", "neon"))
ISAS = tuple(dict.fromkeys(isa for family in _ISA_FAMILIES for isa in family))
_Choice = TypeVar("_Choice")


def isa_family(isa: str) -> tuple[str, ...]:
    """The instruction sets of its architecture. A processor that has one has those before it."""
    return next(family for family in _ISA_FAMILIES if isa in family)


@dataclass(frozen=True)
class Cpu:
    isa: str
    threads: int
    l2_bytes: int
    has_vnni: bool = False  # or Arm's I8MM, which has the same product of four bytes
    has_bfloat16_dots: bool = False
    tile_unit: Literal["amx", "stand_in"] | None = None  # the second is for tests
    runner_up: int = 0  # for tuning: how many plans to pass over that the cost model likes better
    is_xeon: bool = False  # or another of Intel's with AVX-512, whatever `isa` is capped at


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    clock_hz: float
    bytes_per_second: float
    runner_up: int = 0  # as for a Cpu
    rate_factors: tuple[tuple[str, float], ...] = ()  # from a refit; see convprim_gpu/rates/factors.py

    def pick(self, choices: Iterable[_Choice], key: Callable[[_Choice], Any] | None = None) -> _Choice:
        """The least, or the runner-up that is asked for."""
        ranked = heapq.nsmallest(self.runner_up + 1, choices, key)  # type: ignore[arg-type]
        require(len(ranked) > self.runner_up, "has no more plans")
        return ranked[-1]


class Cards(NamedTuple):
    """Those that an implementation runs on."""

    name: str
    least_capability: tuple[int, int]
    and_later: bool = True

    def include(self, gpu: Gpu) -> bool:
        return gpu.capability >= self.least_capability if self.and_later else gpu.capability == self.least_capability

    def require(self, gpu: Gpu) -> None:
        require(self.include(gpu), f"needs {self.name}, which {gpu.name} is not")


ALL_CARDS = Cards("a GPU", (0, 0))
AMPERE_AND_LATER = Cards("a GPU of compute capability 8.0 or more", (8, 0))
HOPPER = Cards("a Hopper GPU", (9, 0), and_later=False)
