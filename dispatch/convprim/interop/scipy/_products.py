"""scipy.signal's convolutions as windows of the full result. A function gives None where SciPy or CuPy is to run."""

import math
from typing import Any, TypeAlias

import numpy as np

import convprim
from convprim.interop.scipy._arrays import copy_order, device_of, is_plain, library_of, on_host
from convprim.interop.scipy._convolution import LEAST_FFT_TAPS, MAX_DIMENSIONS, SHORT_ROW

Array: TypeAlias = Any  # NumPy's or CuPy's
# Below these, SciPy is done before a descriptor is planned: for lines, which NumPy sums quickly, and for the rest.
LEAST_LINE_PRODUCTS, LEAST_PRODUCTS = 2 * 10**6, 10**5
LEAST_GPU_PRODUCTS = 10**8  # the same for CuPy's direct sums
# Ours gains on SciPy's FFT by direct sums of few real taps, or else by blocks, which need this long a full result.
MOST_QUICK_TAPS, LEAST_LINE_FFT_POINTS, LEAST_FFT_POINTS = 400, 10**5, 3 * 10**5
LEAST_LINE_FILTERS = 4  # the same, in lengths of the filter
# Of a sum of integers: up to here it rounds back to itself after an FFT, and it is exact in float64.
MOST_FFT_INTEGER, MOST_EXACT_INTEGER = 2**40, 2**53
# Where an FFT is wanted but ours can't serve, SciPy's beats direct sums of more taps than this.
MOST_DIRECT_TAPS = 2000
MOST_FETCHED_TAPS = 2**15  # which reach the host sooner than a GPU adds them up
MOST_FFT_BLOCK_BYTES = 40 << 20  # six of them fit the default scratch


def operands(in1: Any, in2: Any) -> tuple[Array, Array] | None:
    a, b = as_array(in1), as_array(in2)
    return (
        (a, b)
        if holds_numbers(a) and holds_numbers(b) and a.ndim == b.ndim > 0 and device_of(a) == device_of(b)
        else None
    )


def as_array(value: Any) -> Array:
    return np.asarray(value) if library_of(value) is np else value


def holds_numbers(array: Array) -> bool:
    return bool(array.size) and is_plain(array)


def window(a: Array, b: Array, mode: Any, axes: tuple[int, ...]) -> list[range] | None:
    """What `mode` keeps of the full result. Axes other than `axes` broadcast."""
    sides = [(n, k if axis in axes or n == 1 else 1) for axis, (n, k) in enumerate(zip(a.shape, b.shape, strict=True))]
    if not isinstance(mode, str) or tuple(k for _, k in sides) != b.shape:
        return None
    if mode == "valid":
        order = {n > k for axis, (n, k) in enumerate(sides) if n != k and axis in axes}
        return [range(min(n, k) - 1, max(n, k)) for n, k in sides] if len(order) < 2 else None
    if mode == "same":
        return [range((k - 1) // 2, (k - 1) // 2 + n) for n, k in sides]
    return [range(n + k - 1) for n, k in sides] if mode == "full" else None


def is_tiny(a: Any, b: Any) -> bool:
    """So small that even the checks would show."""
    return type(a) is type(b) is np.ndarray and a.size * b.size < LEAST_PRODUCTS


def is_small(a: Array, b: Array, kept: list[range], faces_fft: bool = False) -> bool:
    products: int = math.prod(map(len, kept)) * min(a.size, b.size)
    if library_of(a) is not np:
        return products < (LEAST_PRODUCTS if faces_fft else LEAST_GPU_PRODUCTS)
    return products < (LEAST_LINE_PRODUCTS if a.ndim == 1 else LEAST_PRODUCTS)


def has_many_taps(a: Array, b: Array) -> bool:
    return bool(min(a.size, b.size) * (4 if "c" in (a.dtype.kind, b.dtype.kind) else 1) > MOST_QUICK_TAPS)


def _is_one_transform(a: Array, b: Array) -> bool:
    """Which SciPy does sooner, since it keeps its plans."""
    points = math.prod(n + k - 1 for n, k in zip(a.shape, b.shape, strict=True))
    return points < LEAST_FFT_POINTS if a.ndim > 1 else points < max(LEAST_LINE_FFT_POINTS, LEAST_LINE_FILTERS * b.size)


def convolved(
    a: Array, b: Array, kept: list[range], dtype: np.dtype[Any], *, permits_fft: bool, padding_mode: str = "zeros"
) -> Array | None:
    """Integers are summed exactly, and then wrap."""
    if padding_mode == "zeros" and b.size > a.size:
        a, b = b, a
    padding = [(k - 1 - span.start, span.stop - n) for n, k, span in zip(a.shape, b.shape, kept, strict=True)]
    if dtype.kind == "b" or a.ndim - len(_idle_axes(b, padding)) > MAX_DIMENSIONS:
        return None
    xp = library_of(a)
    if xp is np and permits_fft and has_many_taps(a, b) and _is_one_transform(a, b):
        return None
    wide = np.promote_types(np.float64 if dtype.kind in "iu" else dtype, np.float32)
    fits_fft = math.prod(2 * taps - 1 for taps in b.shape) * wide.itemsize <= MOST_FFT_BLOCK_BYTES
    if dtype.kind in "iu":
        largest = _largest_sum(a, b)
        if largest >= MOST_EXACT_INTEGER:
            return None
        fits_fft &= largest < MOST_FFT_INTEGER
    # A NaN in the filter would meet the padding's zeros, as it does in CuPy.
    if (permits_fft and not fits_fft and b.size > MOST_DIRECT_TAPS) or (xp is np and not np.isfinite(b).all()):
        return None
    permits_fft = fits_fft and (permits_fft or dtype.kind in "iu")
    algorithm = "auto" if permits_fft and b.size >= LEAST_FFT_TAPS else "direct"
    sums = _conv(a, b, wide, padding, padding_mode=padding_mode, algorithm=algorithm, flip=True)
    return (xp.rint(sums, out=sums).astype(np.int64) if dtype.kind in "iu" else sums).astype(dtype, copy=False)


def _largest_sum(a: Array, b: Array) -> float:
    """A bound. On a GPU each value that it reads back costs time, so a narrow type's own range serves if it can."""
    sizes = float(abs((on_host(b) if b.size <= MOST_FETCHED_TAPS else b).astype(np.float64)).sum())
    by_type = sizes * 256**a.itemsize
    return float(by_type if by_type < MOST_FFT_INTEGER else sizes * max(int(a.max()), -int(a.min())))


def filtered(images: Array, filters: Array, dtype: np.dtype[Any], algorithm: str = "direct", **options: Any) -> Array:
    """Each of the images by each of the filters, which make the last axis of the result."""
    as_pairs = dtype.kind == "c" and algorithm == "direct"  # a GPU has tuned kernels only for real numbers
    xp, real = library_of(images), np.finfo(dtype).dtype
    src_dtype = real if as_pairs and images.dtype.kind != "c" else dtype
    src = images.astype(src_dtype, order=copy_order(images), copy=False)[..., None]
    weights = filters.astype(dtype, order="C", copy=False)[:, None]
    if as_pairs:
        if src.dtype.kind == "c":
            with np.errstate(invalid="ignore"):
                src, weights = src.view(real), xp.concatenate([weights, weights * 1j], 1)
        weights = xp.stack([weights.real, weights.imag], 1).reshape(-1, *weights.shape[1:])
    return convprim.conv(src, weights, layout="NXC", algorithm=algorithm, **options).view(dtype)


def _idle_axes(weights: Array, padding: list[tuple[int, int]]) -> list[int]:
    return [axis for axis, taps in enumerate(weights.shape) if taps == 1 and padding[axis] == (0, 0)]


def _conv(image: Array, weights: Array, dtype: np.dtype[Any], padding: list[tuple[int, int]], **options: Any) -> Array:
    """Axes that nothing is done to become the batch, unless they already make good rows."""
    if not (idle := _idle_axes(weights, padding)):
        return filtered(image[None], weights[None], dtype, padding=padding, **options)[0, ..., 0]
    if image.ndim <= MAX_DIMENSIONS and image.shape[-1] >= SHORT_ROW:
        idle = [axis for place, axis in enumerate(idle) if axis == place]
    idle = idle[: image.ndim - 1]
    spatial = [axis for axis in range(image.ndim) if axis not in idle]
    image, weights = (one.transpose(*idle, *spatial) for one in (image, weights))
    batch, count = image.shape[: len(idle)], len(idle)
    image, weights = (one.reshape(-1, *one.shape[count:]) for one in (image, weights))
    sums = filtered(image, weights, dtype, padding=[padding[axis] for axis in spatial], **options)
    order = sorted(range(len(idle + spatial)), key=(idle + spatial).__getitem__)
    return library_of(sums).ascontiguousarray(sums.reshape(*batch, *sums.shape[1:-1]).transpose(order))
