"""Resampling as a strided convolution, whose output channels are neighbouring results."""

import math
from collections.abc import Callable

import numpy as np

from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._products import LEAST_PRODUCTS, Array, filtered

PADDING_MODES = {"constant": "zeros", "symmetric": "symmetric", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}
LEAST_CHANNELS = 32  # which fill the kernel's vectors
MOST_IDLE_TAPS, MOST_WEIGHTS = 24, 2**22  # the first is for each tap that a result needs


def _are_finite(values: Array) -> bool:
    """On the CPU it needs no mask, which would be a quarter of the memory of a float32 result."""
    if not isinstance(values, np.ndarray):
        return bool(library_of(values).isfinite(values).all())
    parts = values.view(values.real.dtype)
    return math.isfinite(parts.min()) and math.isfinite(parts.max())


def resampler(
    length: int, shape: tuple[int, ...], up: int, down: int, axis: int, delay: int, count: int, mode: str
) -> Callable[[Array, Array], Array | None] | None:
    """For an h of `length` and an x of `shape`. Either step gives None where SciPy is to run.

    Result j is the sum of x[i] * h[j * down + delay - i * up].
    """
    common, size, values = math.gcd(up, down), shape[axis], math.prod(shape)
    periods = -(-LEAST_CHANNELS * common // up)
    channels, stride = periods * up // common, periods * down // common
    first, last = -((length - 1 - delay) // up), ((channels - 1) * down + delay) // up
    rows, taps, needed = -(-count // channels), last - first + 1, -(-length // up)
    padding = (-first, (rows - 1) * stride + last + 1 - size)
    is_wasteful = taps > MOST_IDLE_TAPS * (needed + 2) or channels * taps > min(MOST_WEIGHTS, values * needed)
    is_small = values // size * count * needed < 10 * LEAST_PRODUCTS
    if is_wasteful or is_small or (mode != "constant" and max(padding) >= size):
        return None

    def resample(h: Array, x: Array) -> Array | None:
        places = np.arange(channels)[:, None] * down + delay - np.arange(first, last + 1) * up
        xp, own = library_of(x), library_of(h)
        phases = xp.asarray(own.pad(h, 1)[own.asarray(np.clip(places + 1, 0, length + 1))])
        lines = xp.moveaxis(x, axis, -1)
        dtype = np.result_type(h.dtype, x.dtype, np.float32)
        sums = filtered(
            lines.reshape(-1, size), phases, dtype, stride=stride, padding=[padding], padding_mode=PADDING_MODES[mode]
        )
        result = sums.reshape(*lines.shape[:-1], -1)[..., :count]
        # The zeros among the weights carry a NaN or Inf farther than SciPy does.
        return xp.ascontiguousarray(xp.moveaxis(result, -1, axis)) if _are_finite(sums) else None

    return resample
