"""The forms in which CUDA kernels keep weights, and the partial sums of their gradients."""

from typing import Literal

from convprim_conf.planning import PackedFormat, require
from convprim_conf.problem import Geometry, Problem, nbytes, round_up
from convprim_conf.runtime import WORKING_BYTES, sizes_in

DERIVED_ALIGNMENT = 256
REDUCE_VECTOR = sizes_in("convprim_gpu/reductions/params.h")["kReduceVector"]


def part_pitch(g: Geometry) -> int:
    """The floats in one part of the sums that `weights_reduce` adds up."""
    return round_up(g.weight_count, REDUCE_VECTOR)


def part_bytes(g: Geometry) -> int:
    return part_pitch(g) * 4


def plain_format(problem: Problem) -> PackedFormat:
    return PackedFormat("cuda:plain", nbytes(problem.weights))


def plain_strides(problem: Problem) -> tuple[int, ...]:
    """Of the copy that plain loops read, for (group, k, c, d, h, w)."""
    g = problem.geometry
    row = g.taps[2] * g.x_channels
    return g.y_channels * g.columns, g.columns, 1, g.taps[1] * row, row, g.x_channels


def by_taps(problem: Problem, name: Literal["XIO", "XOI", "XOGI"]) -> tuple[PackedFormat, tuple[int, ...]]:
    """A format whose taps are outermost, and its strides for (group, k, c, d, h, w). G is the group."""
    g = problem.geometry
    channels = {
        "XIO": (g.y_channels, 1, g.groups * g.y_channels),
        "XOI": (g.y_channels * g.x_channels, g.x_channels, 1),
        "XOGI": (g.x_channels, g.groups * g.x_channels, 1),
    }[name]
    tap = g.weight_count // g.tap_count
    strides = (*channels, g.taps[1] * g.taps[2] * tap, g.taps[2] * tap, tap)
    return PackedFormat(f"cuda:{name}", nbytes(problem.weights)), strides


def with_derived(problem: Problem, copy: PackedFormat, name: str, derived_bytes: int) -> tuple[PackedFormat, int]:
    """The format that holds a copy and then the derived weights, and where those start."""
    require(derived_bytes <= nbytes(problem.weights) + WORKING_BYTES // 2, "would pad the weights out too far")
    offset = round_up(copy.nbytes, DERIVED_ALIGNMENT)
    return copy._replace(name=f"{copy.name} and {name}", nbytes=offset + derived_bytes), offset
