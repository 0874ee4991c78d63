"""Resampling as a strided convolution, whose output channels are neighbouring results."""

import math
from typing import Any

import numpy as np

import convprim
from convprim.interop.scipy._products import LEAST_PRODUCTS, Array, by_parts

PADDING_MODES = {"constant": "zeros", "symmetric": "symmetric", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}
LEAST_CHANNELS = 32  # which fill the kernel's vectors
MOST_IDLE_TAPS, MOST_WEIGHTS = 24, 2**22  # the first is for each tap that a result needs


def resampled(h: Array, x: Array, up: int, down: int, axis: int, delay: int, count: int, mode: str) -> Array | None:
    """Result j is the sum of x[i] * h[j * down + delay - i * up]. It is None where SciPy is to run."""
    common, size = math.gcd(up, down), x.shape[axis]
    periods = -(-LEAST_CHANNELS * common // up)
    channels, stride = periods * up // common, periods * down // common
    first, last = -((len(h) - 1 - delay) // up), ((channels - 1) * down + delay) // up
    rows, taps, needed = -(-count // channels), last - first + 1, -(-len(h) // up)
    padding = (-first, (rows - 1) * stride + last + 1 - size)
    is_wasteful = taps > MOST_IDLE_TAPS * (needed + 2) or channels * taps > min(MOST_WEIGHTS, x.size * needed)
    if (
        is_wasteful
        or x.size // size * count * needed < 10 * LEAST_PRODUCTS
        or (mode != "constant" and max(padding) >= size)
    ):
        return None
    wide = np.finfo(np.result_type(h.dtype, x.dtype, np.float32)).dtype
    places = np.arange(channels)[:, None] * down + delay - np.arange(first, last + 1) * up

    def convolve(lines: Array, filter_: Array) -> Array:
        weights = np.pad(filter_.astype(wide), 1).take(places + 1, mode="clip")[:, None]
        options: dict[str, Any] = {"stride": stride, "padding": [padding], "padding_mode": PADDING_MODES[mode]}
        sums = convprim.conv(np.ascontiguousarray(lines, wide).reshape(-1, size, 1), weights, layout="NXC", **options)
        return np.asarray(sums.reshape(*lines.shape[:-1], -1)[..., :count])

    result = by_parts(convolve, np.moveaxis(x, axis, -1), h)
    # The zeros among the weights carry a NaN or Inf farther than SciPy does.
    return np.ascontiguousarray(np.moveaxis(result, -1, axis)) if np.isfinite(result).all() else None
