"""Every form of `padding`, resolved to (before, after) per axis."""

from typing import Any, TypeAlias

from convprim_conf.problem import arguments
from convprim_conf.problem.errors import ArgumentError

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = str | int | tuple[int | Pair, ...]

NAMED = ("valid", "same", "same_lower", "full", "causal")
MODES = ("zeros", "reflect", "symmetric", "edge", "wrap")


def parse(value: Any) -> Padding:
    if isinstance(value, str):
        return arguments.choice("padding", value, NAMED)
    if not arguments.is_sequence(value):
        return arguments.integer("padding", value)
    return tuple(_parse_axis(item) for item in value)


def _parse_axis(value: Any) -> int | Pair:
    if not arguments.is_sequence(value):
        return arguments.integer("padding", value)
    if len(value) != 2:
        raise ArgumentError(f"padding for one axis must be an integer or (before, after), not {value!r}")
    return arguments.integer("padding", value[0]), arguments.integer("padding", value[1])


def resolve(padding: Padding, same_totals: list[int], extents: list[int], transposed: bool) -> tuple[Pair, ...]:
    """`same_totals` is the padding that "same" spreads over the two sides of each axis."""
    if not isinstance(padding, str):
        axes = arguments.per_axis("padding", padding, len(extents))
        return tuple(axis if isinstance(axis, tuple) else (axis, axis) for axis in axes)
    if padding == "valid":
        return ((0, 0),) * len(extents)
    if padding == "same":
        return tuple((total // 2, total - total // 2) for total in same_totals)
    if padding == "same_lower":
        return tuple((total - total // 2, total // 2) for total in same_totals)
    if transposed:
        raise ArgumentError(f'padding={padding!r} has no meaning when transposed; use numbers, "valid" or "same"')
    return tuple((extent - 1, extent - 1 if padding == "full" else 0) for extent in extents)
