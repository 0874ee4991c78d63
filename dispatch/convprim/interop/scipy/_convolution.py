"""Runs a pass as a single-channel convolution, for dense float32 sums or an FFT."""

import operator
from typing import Any, NamedTuple

import numpy as np

import convprim
from convprim.interop.scipy._arrays import copy_order, library_of, on_host
from convprim.interop.scipy._borders import Border, Padding, extended
from convprim.interop.scipy._casts import store
from convprim.interop.scipy._passes import Pass

MAX_DIMENSIONS, LEAST_FFT_TAPS = 3, 100
FFT_ERROR = 2**-46  # at most, over the largest sum that could arise
SHORT_ROW = 16  # a row below this, such as a pixel's colours, leaves most of a vector idle
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_SINGLE_LEAST, _SINGLE_MOST = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)


class Window(NamedTuple):
    weights: Any  # with an axis for each of the image's
    padding: Padding
    flip: bool
    algorithm: str

    @classmethod
    def of(cls, step: Pass, ndim: int) -> "Window":
        reaches = dict(zip(step.axes, step.padding, strict=True))
        padding = tuple(reaches.get(axis, (0, 0)) for axis in range(ndim))
        taps = tuple(before + 1 + after for before, after in padding)
        return cls(step.weights.reshape(taps), padding, step.flip, "auto" if step.permits_fft else "direct")


def apply(image: Any, step: Pass, output: Any, precision: str) -> None:
    dtype = _SINGLE if precision == "single" else _DOUBLE
    sums = output if output.dtype == dtype else library_of(image).empty(image.shape, dtype)
    _sum_windows(image, Window.of(step, image.ndim), step.border, sums)
    if sums is not output:
        store(sums if output.dtype.kind == "f" else _whole_where_near(sums, image, step), output)


def _whole_where_near(sums: Any, image: Any, step: Pass) -> Any:
    """Or else truncation would take 1 from a whole number that an FFT has left just below itself."""
    xp, cval = library_of(sums), abs(step.border.value) * (step.border.mode == "constant")
    largest = xp.maximum(xp.maximum(-image.min().astype(_DOUBLE), image.max().astype(_DOUBLE)), cval)
    largest = largest * abs(step.weights.astype(_DOUBLE)).sum()
    whole = xp.rint(sums)
    return xp.where(abs(sums - whole) <= FFT_ERROR * largest, whole, sums)


def fits_single(image: Any, step: Pass, output: Any) -> bool:
    """Whether the result is float32, and no operand would lose more than a rounding in it."""
    border, weights = step.border, step.weights
    if output.dtype.char != "f" or not np.can_cast(image.dtype, _SINGLE):
        return False
    if border.mode == "constant" and border.value and _is_beyond_single(border.value.real):
        return False
    if np.can_cast(weights.dtype, _SINGLE):
        return True
    return not _is_beyond_single(on_host(weights))


def _is_beyond_single(values: Any) -> bool:
    sizes = np.abs(np.asarray(values, _DOUBLE))
    return bool((((sizes > 0) & (sizes < _SINGLE_LEAST)) | ((sizes > _SINGLE_MOST) & (sizes < np.inf))).any())


def _sum_windows(image: Any, window: Window, border: Border, sums: Any) -> None:
    xp, (weights, padding, flip, algorithm) = library_of(image), window
    while image.shape[-1] < min(SHORT_ROW, max(image.shape)):
        order = (image.ndim - 1, *range(image.ndim - 1))
        image, weights, sums = (array.transpose(order) for array in (image, weights, sums))
        padding = tuple(padding[axis] for axis in order)
    weights = xp.asarray(weights, dtype=sums.dtype, order="C")
    if xp.may_share_memory(sums, weights):
        weights = weights.copy()

    mode = _padding_mode(image, padding, border) if weights.size > 1 else "zeros"
    if mode is None:
        image, padding, mode = extended(image, padding, border, sums.dtype), ((0, 0),) * image.ndim, "zeros"
    elif image.dtype != sums.dtype or xp.may_share_memory(sums, image):
        image = image.astype(sums.dtype, order=copy_order(image))

    if image.ndim == 3 and len(weights) == 1:  # a stack of images is a batch
        image, weights, sums, padding = image[:, None], weights[None], sums[:, None], padding[1:]
    else:
        image, weights, sums = image[None, None], weights[None, None], sums[None, None]
    convprim.conv(image, weights, out=sums, padding=padding, padding_mode=mode, flip=flip, algorithm=algorithm)


def _padding_mode(image: Any, padding: Padding, border: Border) -> str | None:
    """None if the image needs a padded copy: the kernels have no cval, and the GPU's quickest repeats it only once."""
    if border.mode == "constant":
        return "zeros" if border.value == 0 else None
    is_nearby = all(map(operator.lt, map(max, padding), image.shape))
    return border.mode if is_nearby or library_of(image) is np else None
