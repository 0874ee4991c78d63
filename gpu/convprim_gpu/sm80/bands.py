"""Every pass of `cuda:sm80` as one form of product, whose weights are padded out with zeros.

Narrow groups join in a bundle, with zeros between the groups. Neighbouring output pixels fold into the columns of one
row, and share one longer window, the band. Strided backward-data folds the phases of its stride.
"""

import math
from typing import NamedTuple

from convprim_conf.problem import Geometry, ceil_div
from convprim_gpu.common.limits import PIECE_VALUES

MAX_BUNDLED_CHANNELS = 32
MAX_FOLDED_COLUMNS = 32


class Band(NamedTuple):
    """One axis. Row i reads the pixels i * step + first + t * gap for t below `taps`, and writes i * fold + f - shift.

    The filter's tap (first_reach + f * reach_per_fold + t * reach_per_tap) / dilation links them, if there is one.
    """

    pixels: int
    step: int
    first: int
    gap: int
    taps: int
    fold: int
    shift: int
    first_reach: int
    reach_per_fold: int
    reach_per_tap: int


def bundle_groups(g: Geometry) -> int:
    """The fewest groups that make whole pieces on both sides, unless the zeros would cost too much."""
    count = min(g.groups, PIECE_VALUES // math.gcd(PIECE_VALUES, g.x_channels, g.y_channels))
    return count if count * min(g.x_channels, g.y_channels) <= MAX_BUNDLED_CHANNELS else 1


def unfolded_bands(g: Geometry) -> tuple[Band, ...]:
    return tuple(_forward(g, axis, 1) for axis in range(3))


def folded_bands(g: Geometry, backward_data: bool, bundle_outputs: int) -> tuple[Band, ...]:
    """Each fold goes where the band grows least. It must fill an instruction, or let few inputs serve more columns."""
    make = _backward if backward_data else _forward
    has_few_inputs = (g.y_channels if backward_data else g.x_channels) < PIECE_VALUES
    factors = [1, 1, 1]
    bands = [make(g, axis, 1) for axis in range(3)]
    while (columns := 2 * bundle_outputs * math.prod(band.fold for band in bands)) <= MAX_FOLDED_COLUMNS:
        doubled = [make(g, axis, 2 * factor) for axis, factor in enumerate(factors)]
        growth = [new.taps / old.taps if old.pixels > 1 else math.inf for old, new in zip(bands, doubled, strict=True)]
        axis = min((2, 1, 0), key=growth.__getitem__)
        if growth[axis] >= (2 if columns <= PIECE_VALUES else 1.25 if has_few_inputs else 0):
            break
        factors[axis] *= 2
        bands[axis] = doubled[axis]
    return tuple(bands)


def _forward(g: Geometry, axis: int, fold: int) -> Band:
    stride, dilation = g.stride[axis], g.dilation[axis]
    gap = dilation if fold == 1 else 1
    taps = ((fold - 1) * stride + g.reach[axis]) // gap + 1
    return Band(ceil_div(g.y_size[axis], fold), fold * stride, -g.pad[axis], gap, taps, fold, 0, 0, -stride, gap)


def _backward(g: Geometry, axis: int, step: int) -> Band:
    stride, dilation, pad = g.stride[axis], g.dilation[axis], g.pad[axis]
    fold = step * stride
    gap = dilation if fold == 1 else 1

    def shifted(shift: int) -> Band:
        first = ceil_div(pad - shift - g.reach[axis], stride)
        taps = ((fold - 1 + pad - shift) // stride - first) // gap + 1
        pixels = ceil_div(g.x_size[axis] + shift, fold)
        return Band(pixels, step, first, gap, taps, fold, shift, pad - shift - stride * first, 1, -stride * gap)

    # Folds that start where the phases do may need a tap fewer.
    return min(map(shifted, {0, pad % stride}), key=lambda band: (band.taps, band.shift))
