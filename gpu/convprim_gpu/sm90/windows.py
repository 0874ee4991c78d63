"""A problem's windows as the tensor memory accelerator walks them, and whether it can."""

from typing import NamedTuple

from convprim_conf.planning import require
from convprim_conf.problem import Geometry, ceil_div, phase_period
from convprim_gpu.hopper.tma import require_tma_strides

CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by rank, for the corners and the tap offsets alike


class Taps(NamedTuple):
    """Those of one phase."""

    first: int
    number: int
    first_offset: int  # from the window's corner


class Axis(NamedTuple):
    """Window i starts at first_corner + i * pixel_step."""

    pixels: int
    pixel_step: int
    first_corner: int
    tap_step: int  # between the taps of a phase, in the filter
    offset_step: int  # and in the image
    phases: int
    taps: tuple[Taps, ...]


def windows(g: Geometry, rank: int, backward_data: bool, extra_columns: int) -> tuple[Axis, ...]:
    """`extra_columns` are windows past the end of each row."""
    require(g.padding_mode == "zeros", "TMA pads only with zeros")
    require_tma_strides(g)
    half = 1 << CORNER_BITS[rank] - 1
    axes: list[Axis] = []
    for x, y, taps, stride, dilation, pad in zip(g.x_size, g.y_size, g.taps, g.stride, g.dilation, g.pad, strict=True):
        if backward_data:
            axis = _phased(x, taps, stride, dilation, pad)
        else:
            axis = Axis(y, stride, -pad, 1, dilation, 1, (Taps(0, taps, 0),))
        if len(axes) == 2:
            axis = axis._replace(pixels=axis.pixels + extra_columns)
        last_corner = axis.first_corner + (axis.pixels - 1) * axis.pixel_step - ((y if backward_data else x) - 1)
        reach = max(own.first_offset + max(0, (own.number - 1) * axis.offset_step) for own in axis.taps)
        require(
            -half <= min(axis.first_corner, last_corner)
            and max(axis.first_corner, last_corner) < half
            and reach < 2 * half,
            f"in {rank}D, TMA needs the first and last window to start within {half} of the image's ends, "
            f"and a filter that spans at most {2 * half}",
        )
        axes.append(axis)
    return tuple(axes)


def _phased(size: int, taps: int, stride: int, dilation: int, pad: int) -> Axis:
    """Pixel phase + i * stride of x hears from pixel i + (phase + pad - tap * dilation) / stride of y."""
    period = phase_period(stride, dilation)
    offset_step = -period * dilation // stride
    phases = []
    for phase in range(min(stride, size)):
        first = next((tap for tap in range(period) if (phase + pad - tap * dilation) % stride == 0), taps)
        phases.append(Taps(first, len(range(first, taps, period)), (phase + pad - first * dilation) // stride))
    # The phases share one tensor map, whose corner is the earliest pixel that any of them reads.
    corner = min((own.first_offset + (own.number - 1) * offset_step for own in phases if own.number), default=0)
    shifted = tuple(
        Taps(own.first, own.number, own.first_offset - corner) if own.number else Taps(0, 0, 0) for own in phases
    )
    return Axis(ceil_div(size, stride), 1, corner, period, offset_step, len(phases), shifted)
