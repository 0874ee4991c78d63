"""Runs one filter over an image as a single-channel convolution."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import convprim
from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._borders import Border, Padding, extended
from convprim.interop.scipy._casts import store

SHORT_ROW = 16  # a row below this, such as a pixel's colours, leaves most of a vector idle
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_SINGLE_LEAST, _SINGLE_MOST = float(np.finfo(np.float32).smallest_normal), float(np.finfo(np.float32).max)


class Window(NamedTuple):
    weights: Any  # with an axis for each of the image's, on its device or the host
    padding: Padding
    flip: bool


class Pass(NamedTuple):
    """A filter along one axis, symmetric about its centre but for the sign."""

    axis: int
    weights: NDArray[np.float64]  # to correlate with
    is_odd: bool  # the weights change sign about their centre
    border: Border

    def window(self, ndim: int) -> Window:
        taps = tuple(len(self.weights) if axis == self.axis else 1 for axis in range(ndim))
        return Window(self.weights.reshape(taps), tuple((count // 2,) * 2 for count in taps), flip=False)


def apply(image: Any, window: Window, border: Border, output: Any) -> None:
    """`output` may share memory with the image or the weights."""
    if output.dtype.kind == "c":
        _apply_complex(image, window, border, output)
        return
    dtype = _sum_type(image.dtype, window.weights, border, output.dtype)
    sums = output if output.dtype == dtype else library_of(image).empty(image.shape, dtype)
    _sum_windows(image, window, border, sums)
    if sums is not output:
        store(sums, output)


def _apply_complex(image: Any, window: Window, border: Border, output: Any) -> None:
    """By real parts, since no tuned kernel takes complex numbers."""
    xp, weights = library_of(image), window.weights
    is_shared = _overlap(output, image) or _overlap(output, weights)
    result = xp.empty(image.shape, output.dtype) if is_shared else output
    real_border, imaginary_border = Border(border.mode, border.value.real), Border(border.mode, border.value.imag)
    real_window = window._replace(weights=weights.real)
    apply(image.real, real_window, real_border, result.real)
    if image.dtype.kind != "c":
        apply(image, window._replace(weights=weights.imag), real_border, result.imag)
    else:
        apply(image.imag, real_window, imaginary_border, result.imag)
        if weights.dtype.kind == "c":
            imaginary_window, term = window._replace(weights=weights.imag), xp.empty(image.shape, result.real.dtype)
            with np.errstate(invalid="ignore", over="ignore"):
                apply(image.imag, imaginary_window, imaginary_border, term)
                xp.subtract(result.real, term, out=result.real)
                apply(image.real, imaginary_window, real_border, term)
                xp.add(result.imag, term, out=result.imag)
    if is_shared:
        output[...] = result


def _sum_type(image: np.dtype[Any], weights: Any, border: Border, output: np.dtype[Any]) -> np.dtype[Any]:
    """float32 for a float32 result, unless an operand would lose more than a rounding."""
    if output.char != "f" or not np.can_cast(image, _SINGLE):
        return _DOUBLE
    if border.mode == "constant" and border.value and _is_beyond_single(border.value.real):
        return _DOUBLE
    if np.can_cast(weights.dtype, _SINGLE):
        return _SINGLE
    return _DOUBLE if _is_beyond_single(weights if library_of(weights) is np else weights.get()) else _SINGLE


def _is_beyond_single(values: Any) -> bool:
    sizes = np.abs(np.asarray(values, _DOUBLE))
    return bool((((sizes > 0) & (sizes < _SINGLE_LEAST)) | ((sizes > _SINGLE_MOST) & (sizes < np.inf))).any())


def _sum_windows(image: Any, window: Window, border: Border, sums: Any) -> None:
    xp, (weights, padding, flip) = library_of(image), window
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
        image = image.astype(sums.dtype, order="C")

    if image.ndim == 3 and len(weights) == 1:  # a stack of images is a batch
        image, weights, sums, padding = image[:, None], weights[None], sums[:, None], padding[1:]
    else:
        image, weights, sums = image[None, None], weights[None, None], sums[None, None]
    convprim.conv(image, weights, out=sums, padding=padding, padding_mode=mode, flip=flip)


def _padding_mode(image: Any, padding: Padding, border: Border) -> str | None:
    """None if the image needs a padded copy: the kernels have no cval, and the GPU's quickest repeats it only once."""
    if border.mode == "constant":
        return "zeros" if border.value == 0 else None
    is_nearby = all(map(operator.lt, map(max, padding), image.shape))
    return border.mode if is_nearby or library_of(image) is np else None


def _overlap(a: Any, b: Any) -> bool:
    xp = library_of(a)
    return xp is library_of(b) and bool(xp.may_share_memory(a, b))
