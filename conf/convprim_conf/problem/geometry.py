"""The one form in which kernels see a problem: a 3D convolution from x to y.

    y[n, k, o] = sum over c and t of x[n, c, o * stride - pad + t * dilation] * w[k, c, t]

1D and 2D get leading unit axes. For a transposed convolution, src is y and dst is x.
"""

import math
from dataclasses import dataclass

from convprim_conf.problem.lazy import lazy

Box = tuple[int, int, int, int]  # samples, d, h, w


@dataclass(frozen=True)
class Geometry:
    batch: int
    groups: int
    x_channels: int  # in one group, like y_channels
    y_channels: int
    x_size: tuple[int, ...]
    y_size: tuple[int, ...]
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pad: tuple[int, ...]  # before; what comes after follows from y_size
    padding_mode: str
    # The part of x that negative padding leaves, which is what the other modes repeat.
    kept_first: tuple[int, ...]
    kept_size: tuple[int, ...]

    @lazy
    def tap_count(self) -> int:
        return math.prod(self.taps)

    @lazy
    def reach(self) -> tuple[int, ...]:
        """From the first tap to the last."""
        return tuple((taps - 1) * gap for taps, gap in zip(self.taps, self.dilation, strict=True))

    @lazy
    def columns(self) -> int:
        """The width of one group's im2col matrix."""
        return self.tap_count * self.x_channels

    @lazy
    def x_pixels(self) -> int:
        return self.batch * math.prod(self.x_size)

    @lazy
    def y_pixels(self) -> int:
        return self.batch * math.prod(self.y_size)

    @lazy
    def weight_count(self) -> int:
        return self.groups * self.y_channels * self.columns

    @lazy
    def flops(self) -> int:
        return 2 * self.y_pixels * self.weight_count

    @lazy
    def share_inside(self) -> float:
        """Of the products, roughly: those that read x and not zeros around it."""
        if self.padding_mode != "zeros":
            return 1
        share = 1.0
        for size, results, taps, step, gap, pad in zip(
            self.x_size, self.y_size, self.taps, self.stride, self.dilation, self.pad, strict=True
        ):
            places = [tap * gap - pad for tap in range(0, taps, ceil_div(taps, 32))]
            inside = (min(results, ceil_div(size - at, step)) - max(0, ceil_div(-at, step)) for at in places)
            share *= sum(max(0, count) for count in inside) / max(1, results * len(places))
        return share

    @lazy
    def is_depthwise(self) -> bool:
        return self.x_channels == self.y_channels == 1

    @lazy
    def is_pointwise(self) -> bool:
        """Whether x is its own im2col matrix."""
        return self.taps == self.stride == (1, 1, 1) and self.pad == (0, 0, 0) and self.x_size == self.y_size


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def phase_period(stride: int, dilation: int) -> int:
    """How far apart the taps are that serve one phase of backward-data."""
    return stride // math.gcd(stride, dilation)


def even_block(count: int, largest: int, step: int = 1) -> int:
    """The block size, at most about `largest`, that cuts `count` into the fewest blocks and makes them alike."""
    count = max(count, 1)
    return min(count, round_up(ceil_div(count, ceil_div(count, max(largest, 1))), step))
