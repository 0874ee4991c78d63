"""The problem that runs in another's place, for each way to recast one."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from convprim_conf.planning import require
from convprim_conf.problem import FLOATS, Problem, Spec, nbytes
from convprim_conf.problem.problem import kernel_axes


class Recast(NamedTuple):
    kernel: str
    inner: Problem
    copies: dict[str, int]  # the bytes that every call copies
    views: dict[str, int]  # those that only a view needs
    hands_views_on: bool = False
    weights_form: str = ""  # which tells packed weights from those of the problem as it is


def as_real(problem: Problem, samples: int) -> Recast:
    """See complex.cpp."""
    require(not problem.scatters, "does not scatter complex numbers")
    g, rank, real = problem.geometry, problem.rank, f"float{4 * problem.wide.itemsize}"
    channels = {"x": g.groups * g.x_channels, "y": g.groups * g.y_channels}
    x = Spec((samples, *g.x_size[-rank:], 2 * channels["x"]), real)
    y = Spec((samples, *g.y_size[-rank:], 2 * channels["y"]), real)
    has_bias = problem.bias is not None and problem.pass_ == "forward"
    inner = replace(
        problem,
        src=y if problem.transposed else x,
        dst=x if problem.transposed else y,
        weights=Spec((2 * channels["y"], *g.taps[-rank:], 2 * g.x_channels), real),
        bias=Spec(2 * problem.dst_channels, real) if has_bias else None,
        layout="NXC",
        weights_layout="IXO" if problem.transposed else "OXI",
        flip=False,
        accumulate=problem.accumulate and problem.pass_ != "backward_weights",
    )
    sizes = {"x": nbytes(x), "y": nbytes(y)}
    copies = {name: size for name, size in sizes.items() if channels[name] > 1 and not problem.channels_last}
    views = {name: sizes[name] for name in sizes if name not in copies}
    return Recast("as_real", inner, copies, views, weights_form=f"of complex numbers{problem.weights_adjustment}")


def folded(problem: Problem, samples: int) -> Recast:
    """See folded.cpp."""
    _, *rest = problem.src.shape
    channels = rest.pop(-1 if problem.channels_last else 0)
    sizes = [size + max(0, before) + max(0, after) for size, (before, after) in zip(rest, problem.padding, strict=True)]
    src = Spec((samples, *sizes, channels) if problem.channels_last else (samples, channels, *sizes), problem.wide)
    dst = Spec((samples, *problem.dst.shape[1:]), problem.dst.dtype)
    cropping = tuple((min(0, before), min(0, after)) for before, after in problem.padding)
    inner = replace(problem, src=src, dst=dst, padding=cropping, padding_mode="zeros", accumulate=False)
    return Recast("folded", inner, {"x": nbytes(src)}, {"y": nbytes(dst)})


def swapped(problem: Problem, samples: int) -> Recast:
    """See swapped.cpp."""
    g = problem.geometry
    # From the sizes, since only they hold an `output_padding`.
    axes = zip(g.reach, g.pad, g.x_size, g.y_size, strict=True)
    padding = tuple((reach - before, x - y + before) for reach, before, x, y in axes)
    inner = replace(
        problem,
        transposed=not problem.transposed,
        weights=Spec((*g.taps[-problem.rank :], g.y_channels, g.x_channels), problem.weights.dtype),
        weights_layout="XIO",
        padding=padding[-problem.rank :],
        bias=None,
        is_swapped=True,
    )
    return Recast("swapped", inner, {}, {}, hands_views_on=True)


def _spanned_axes(problem: Problem) -> list[bool]:
    """Those on which the filter has one place, and meets every pixel there."""
    g = problem.geometry
    axes = zip(g.taps, g.x_size, g.y_size, g.pad, g.dilation, strict=True)
    return [1 < taps == x and (y, pad, gap) == (1, 0, 1) for taps, x, y, pad, gap in axes]


def flat_layouts(problem: Problem) -> tuple[str, str] | None:
    """In which x and the weights, as they lie in memory, have the spanned axes among their channels."""
    g, weights_layout = problem.geometry, problem.weights_layout
    # A bias or an operand of x goes by its channels as they were.
    finishes_x = problem.transposed and problem.pass_ == "forward" and (problem.epilogue or problem.scatters)
    if g.taps == (1, 1, 1) or problem.wide not in FLOATS or problem.flip or finishes_x:
        return None
    axes = zip(_spanned_axes(problem), g.x_size, g.taps, strict=True)
    spans = [is_spanned for is_spanned, size, taps in axes if max(size, taps) > 1]
    if not any(spans):
        return None
    x_sides = ("NCX", "NXC") if g.groups * g.x_channels == 1 else (problem.layout,)
    taps_lead, taps_trail = weights_layout.startswith("X"), weights_layout.endswith("X")
    spans_trail, spans_lead = spans == sorted(spans), spans == sorted(spans, reverse=True)
    if spans_trail and "NXC" in x_sides and g.groups == 1 and (not taps_trail or g.x_channels == 1):
        return "NXC", "XIO" if taps_lead else "OXI"
    if spans_lead and "NCX" in x_sides and (taps_trail or (g.x_channels == 1 and not taps_lead)):
        return "NXC" if all(spans) else "NCX", "OIX"
    return None


def flattened(problem: Problem, samples: int) -> Recast:
    """See flattened.cpp."""
    g, spanned, layouts = problem.geometry, _spanned_axes(problem)[-problem.rank :], flat_layouts(problem)
    assert layouts is not None
    layout, weights_layout = layouts

    def kept(values: tuple[Any, ...], unit: Any = 1) -> tuple[Any, ...]:
        axes = zip(values[-problem.rank :], spanned, strict=True)
        return tuple(value for value, is_spanned in axes if not is_spanned) or (unit,)

    def laid_out(like: Spec, layout: str, first: int, second: int, size: tuple[int, ...]) -> Spec:
        axes = [axis for axis in kernel_axes(layout, len(kept(size))) if axis is not None]
        return Spec(tuple(side for _, side in sorted(zip(axes, (first, second, *kept(size)), strict=True))), like.dtype)

    inputs, outputs = g.columns // math.prod(kept(g.taps)), g.groups * g.y_channels
    x = laid_out(problem.x, layout, samples, g.groups * inputs, g.x_size)
    y = laid_out(problem.y, layout, samples, outputs, g.y_size)
    inner = replace(
        problem,
        src=y if problem.transposed else x,
        dst=x if problem.transposed else y,
        weights=laid_out(problem.weights, weights_layout, outputs, inputs, g.taps),
        bias=problem.bias if problem.pass_ == "forward" else None,
        layout=layout,
        weights_layout=weights_layout,
        stride=kept(problem.stride),
        padding=kept(problem.padding, (0, 0)),
        dilation=kept(problem.dilation),
    )
    views = {"x": nbytes(x), "weights": nbytes(problem.weights)}
    form = f"as {inner.weights.shape} {weights_layout}"
    return Recast("flattened", inner, {}, views, hands_views_on=True, weights_form=form)


BY_KERNEL = {way.__name__: way for way in (as_real, folded, swapped, flattened)}
