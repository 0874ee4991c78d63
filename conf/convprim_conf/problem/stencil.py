"""A stencil as both backends take it, and SciPy's order of a filter's terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SUMMATIONS = {0: "sequential", 1: "symmetric_pairs", -1: "antisymmetric_pairs"}  # by mirror
# SciPy takes a weight or a difference of weights up to this for zero. We do too, unless that is most of the filter.
NEGLIGIBLE = float(np.finfo(np.float64).eps)
TINY_FILTER = NEGLIGIBLE**0.5


class Terms(NamedTuple):
    """See convprim.Stencil."""

    # One of SUMMATIONS, or "running_mean". Weights on a GPU stay a "window" or a "line", which each call puts in order.
    summation: str
    axes: Sequence[int]
    reaches: Sequence[tuple[int, int]]  # before and after, on each of `axes`
    padding_mode: str
    padding_value: float
    offsets: NDArray[np.int64]
    weights: Any
    flip: bool = False  # of weights on a GPU

    @property
    def has_weights_on_gpu(self) -> bool:
        return self.summation in ("window", "line")


def window_order(weights: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64], int]:
    """The taps, their weights and the mirror."""
    kept = np.abs(weights) > _tolerance(weights)
    return np.argwhere(kept), weights[kept], 0


def line_order(weights: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64], int]:
    """As `window_order`."""
    mirror = _symmetry(weights)
    first = len(weights) // 2 if mirror else len(weights) - 1
    order = np.arange(-1, first)
    order[0] = first
    return order[:, None], weights[order], mirror


def _tolerance(weights: NDArray[np.float64]) -> float:
    return 0 if np.abs(weights).max() < TINY_FILTER else NEGLIGIBLE


def _symmetry(weights: NDArray[np.float64]) -> int:
    """1 or -1 if the weights on one side of the centre are that times the other's, and else 0."""
    half, tolerance = len(weights) // 2, _tolerance(weights)
    with np.errstate(invalid="ignore", over="ignore"):
        for sign in (1, -1) if len(weights) % 2 else ():
            if not (np.abs(weights[:half] - sign * weights[:half:-1]) > tolerance).any():
                return sign
    return 0
