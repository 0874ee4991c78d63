"""Runs a filter: as stencils, or as a convolution where that is permitted and quicker."""

from typing import Any

import numpy as np

from convprim import StencilFilter
from convprim.interop.scipy import _convolution as convolution
from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._passes import Filter, Pass

LEAST_DENSE_TAPS, LEAST_DENSE_PRODUCTS = 36, 10**7


def apply(image: Any, plan: Filter, output: Any, precision: str) -> None:
    """`output` may share memory with the image or the weights."""
    if image.dtype.kind == "c" and plan.treats_parts_alike:
        image, output = (one[..., None].view(one.real.dtype) for one in (image, output))
    if precision == "single" and output.dtype.kind != "c":
        precision = "single" if all(convolution.fits_single(image, step, output) for step in plan.passes) else "double"
    if stencils := stencils_for(image, plan, output.dtype, precision):
        stencils(image, output)
    elif plan.terms:
        _join_chains(image, plan, output, precision)
    elif not plan.passes:
        output[...] = image
    elif output.dtype.kind == "c":
        _apply_complex(image, plan, output, precision)
    else:
        convolution.apply(image, plan.passes[0], output, precision)


def stencils_for(image: Any, plan: Filter, dtype: np.dtype[Any], precision: str) -> StencilFilter | None:
    # NumPy is to warn of the root of a square that has wrapped.
    if not plan.passes or dtype.kind == "c" or (plan.is_magnitude and dtype.kind == "i" and library_of(image) is np):
        return None
    return None if _suits_convolution(image, plan.passes[0], precision) else plan.stencils(precision)


def _join_chains(image: Any, plan: Filter, output: Any, precision: str) -> None:
    xp = library_of(image)
    if _overlap(output, image):
        image = image.copy()
    term = xp.empty(image.shape, output.dtype) if plan.chains[1:] else None
    for number, part in enumerate(plan.terms):
        result = term if number else output
        apply(image, part, result, precision)
        if plan.is_magnitude:
            xp.multiply(result, result, out=result)
        if number:
            xp.add(output, term, out=output)
    if plan.is_magnitude:  # NumPy would take the root of a byte in float16, which is slow
        xp.sqrt(output, out=output, casting="unsafe", dtype=np.float32 if output.itemsize == 1 else None)


def _suits_convolution(image: Any, step: Pass, precision: str) -> bool:
    is_dense = precision == "single" and _suits_dense_kernels(image, step)
    return is_dense or (step.permits_fft and _suits_fft(image, step))


def _suits_fft(image: Any, step: Pass) -> bool:
    return bool(step.weights.size >= convolution.LEAST_FFT_TAPS and image.ndim <= convolution.MAX_DIMENSIONS)


def _suits_dense_kernels(image: Any, step: Pass) -> bool:
    """They share loads between taps, but need long rows of adjacent values, and cost more to start."""
    if step.kind != "window" or not 1 <= image.ndim <= convolution.MAX_DIMENSIONS:
        return False
    has_rows = image.shape[-1] >= convolution.SHORT_ROW and image.strides[-1] == image.itemsize
    return bool(
        has_rows and step.weights.size >= LEAST_DENSE_TAPS and image.size * step.weights.size >= LEAST_DENSE_PRODUCTS
    )


def _apply_complex(image: Any, plan: Filter, output: Any, precision: str) -> None:
    """By real parts. Only a chain of one pass has complex weights."""
    xp, weights = library_of(image), plan.passes[0].weights
    is_shared = _overlap(output, image) or (weights is not None and _overlap(output, weights))
    result = xp.empty(image.shape, output.dtype) if is_shared else output

    def multiply(of_image: str, of_weights: str, product: Any) -> Any:
        apply(getattr(image, of_image), plan.part(of_image, of_weights), product, precision)
        return product

    multiply("real", "real", result.real)
    if not plan.is_complex:
        multiply("imag", "real", result.imag)
    else:
        multiply("real", "imag", result.imag)
        if image.dtype.kind == "c":
            term = xp.empty(image.shape, np.finfo(image.dtype).dtype)  # SciPy rounds these to the image's type
            with np.errstate(invalid="ignore", over="ignore"):
                xp.subtract(result.real, multiply("imag", "imag", term), out=result.real)
                xp.add(result.imag, multiply("imag", "real", term), out=result.imag)
    if is_shared:
        output[...] = result


def _overlap(a: Any, b: Any) -> bool:
    xp = library_of(a)
    return xp is library_of(b) and bool(xp.may_share_memory(a, b))
