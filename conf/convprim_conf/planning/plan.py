"""What a planner gives back."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

from convprim_conf.runtime import Scratch


class Declined(Exception):
    """A planner can't run the problem; the message is the reason."""


class OverLimit(Declined):
    """Even the leanest plan takes too much scratch."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class PackedFormat(NamedTuple):
    """How an implementation keeps its weights. Equal formats of the same weights hold the same bytes."""

    name: str
    nbytes: int
    holds_zero_point: bool = False  # the descriptor's weights_zero_point has been subtracted

    def named_also(self, words: str) -> "PackedFormat":
        return self._replace(name=f"{self.name} {words}")


class Penalty(NamedTuple):
    """Counts against a plan as time does, but is no time that it takes."""

    seconds: float
    reason: str


@dataclass(frozen=True)
class Conf:
    """The fields that every implementation's plan has."""

    seconds: float  # the cost model's estimate
    scratch: Scratch
    packed_format: PackedFormat | None
    penalty: Penalty | None = field(default=None, kw_only=True)
    is_squeezed: bool = field(default=False, kw_only=True)  # planned without some of the problem's unit axes

    @property
    def cost(self) -> float:
        """What plans are compared by."""
        return self.seconds + (self.penalty.seconds if self.penalty else 0)

    def details(self) -> str:
        own = {one.name: getattr(self, one.name) for one in fields(self)[len(fields(Conf)) :] if one.repr}
        return ", ".join(f"{name}={value}" for name, value in own.items() if value is not None)


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def require_within(scratch: Scratch, limit: int | None) -> None:
    if limit is not None and scratch.nbytes > limit:
        raise OverLimit(scratch.nbytes)
