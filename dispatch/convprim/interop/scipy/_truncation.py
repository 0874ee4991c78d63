"""Makes a GPU's sums of a Gaussian pass truncate to SciPy's integers.

Where the image is flat, a sum is an integer but for rounding, so the order of its additions decides between n and
n - 1. That difference would grow with each pass. So lines that hold such a sum are added again in SciPy's order.
"""

from typing import Any

import numpy as np

from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._borders import extended
from convprim.interop.scipy._passes import Pass, symmetry

CACHED_VALUES = 2**15  # a block of float64 that stays in L2, with its temporaries


def redo_near_steps(image: Any, step: Pass, sums: Any) -> None:
    xp = library_of(image)
    with np.errstate(all="ignore"):
        cval = abs(step.border.value) if step.border.mode == "constant" else 0
        largest = max(-float(image.min()), float(image.max()), cval)
        rounding = 2 * len(step.weights) * np.finfo(np.float64).eps * np.abs(step.weights).sum() * largest
        is_near = _is_near_a_step(sums, rounding)
        # The extra axis makes a 1D image a set of one line.
        lines, line_sums, near = (xp.moveaxis(array[None], step.axes[0] + 1, -1) for array in (image, sums, is_near))
        doubtful = xp.nonzero(near.any(axis=-1))
        for block in _blocks(len(doubtful[0]), lines.shape[-1], xp):
            chosen = tuple(index[block] for index in doubtful)
            line_sums[chosen] = _sum_in_pairs(lines[chosen], step)


def _blocks(count: int, values_each: int, xp: Any) -> list[slice]:
    """Pieces that stay in the CPU's cache. A GPU takes everything at once."""
    size = max(1, CACHED_VALUES // values_each if xp is np else count)
    return [slice(start, start + size) for start in range(0, count, size)]


def _is_near_a_step(sums: Any, rounding: float) -> Any:
    """Truncation steps at every integer but zero. If `rounding` is NaN, all sums are near."""
    xp, flat = library_of(sums), sums.ravel()
    is_far = xp.empty(sums.size, bool)
    for block in _blocks(sums.size, 1, xp):
        sizes = xp.abs(flat[block])
        is_far[block] = xp.abs(xp.maximum(xp.rint(sizes), 1) - sizes) > rounding
    return ~is_far.reshape(sums.shape)


def _sum_in_pairs(lines: Any, step: Pass) -> Any:
    """The centre first, then the taps in mirrored pairs from the outside in."""
    xp, radius, length = library_of(lines), len(step.weights) // 2, lines.shape[1]
    padded = extended(lines, ((0, 0), (radius, radius)), step.border, np.float64)
    combine, weights = xp.subtract if symmetry(step.weights) < 0 else xp.add, step.weights.tolist()
    total = padded[:, radius : radius + length] * weights[radius]
    pair = xp.empty_like(total)
    for tap in range(radius):
        opposite = 2 * radius - tap
        combine(padded[:, tap : tap + length], padded[:, opposite : opposite + length], out=pair)
        pair *= weights[tap]
        total += pair
    return total
