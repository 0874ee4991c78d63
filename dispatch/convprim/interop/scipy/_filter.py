"""Runs a filter: as stencils on the CPU, and as convolutions on a GPU."""

from typing import Any

import numpy as np

import convprim
from convprim.interop.scipy import _convolution as convolution
from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._passes import Chain, Filter, Pass

LEAST_DENSE_PRODUCTS = 10**6


def apply(image: Any, plan: Filter, output: Any, precision: str) -> None:
    """`output` may share memory with the image or the weights."""
    if len(plan.chains) == 1 and not plan.is_magnitude:
        return _apply_chain(image, plan.chains[0], output, precision)
    if not plan.chains:
        output[...] = image
        return
    xp = library_of(image)
    if _overlap(output, image):
        image = image.copy()
    term = xp.empty(image.shape, output.dtype) if plan.chains[1:] else None
    for number, chain in enumerate(plan.chains):
        result = term if number else output
        _apply_chain(image, chain, result, precision)
        if plan.is_magnitude:
            xp.multiply(result, result, out=result)
        if number:
            xp.add(output, term, out=output)
    if plan.is_magnitude:  # NumPy would take the root of a byte in float16, which is slow
        xp.sqrt(output, out=output, casting="unsafe", dtype=np.float32 if output.itemsize == 1 else None)


def _apply_chain(image: Any, chain: Chain, output: Any, precision: str) -> None:
    if not chain.passes:
        output[...] = image
    elif output.dtype.kind == "c":
        _apply_complex(image, chain, output, precision)
    elif not _takes_stencils(image) or _suits_fft(image, chain.passes[0]):
        convolution.apply(image, chain.passes, output, precision)
    elif precision == "single" and not all(convolution.fits_single(image, step, output) for step in chain.passes):
        _apply_chain(image, chain, output, "double")
    elif precision == "single" and _suits_dense_kernels(image, chain.passes[0]):
        convolution.apply(image, chain.passes, output, precision)
    elif chain.stencils:
        convprim.apply_stencils(image, chain.stencils, out=output, precision=precision)
    else:
        output[...] = 0


def _suits_fft(image: Any, step: Pass) -> bool:
    is_large = step.permits_fft and step.weights.size >= convolution.LEAST_FFT_TAPS
    return bool(is_large and image.ndim <= convolution.MAX_DIMENSIONS)


def _suits_dense_kernels(image: Any, step: Pass) -> bool:
    """They share loads between taps, but need long rows of adjacent values, and cost more to start."""
    if step.kind != "window" or not 1 <= image.ndim <= convolution.MAX_DIMENSIONS:
        return False
    has_rows = image.shape[-1] >= convolution.SHORT_ROW and image.strides[-1] == image.itemsize
    return bool(has_rows and image.size * step.weights.size >= LEAST_DENSE_PRODUCTS)


def _takes_stencils(image: Any) -> bool:
    return isinstance(image, np.ndarray)


def _apply_complex(image: Any, chain: Chain, output: Any, precision: str) -> None:
    """By real parts. Only a chain of one pass has complex weights."""
    xp, weights = library_of(image), chain.passes[0].weights
    is_shared = _overlap(output, image) or (weights is not None and _overlap(output, weights))
    result = xp.empty(image.shape, output.dtype) if is_shared else output

    def multiply(of_image: str, of_weights: str, product: Any) -> Any:
        parts = [
            step._replace(
                weights=getattr(step.weights, of_weights, None),
                border=step.border._replace(value=getattr(step.border.value, of_image)),
            )
            for step in chain.passes
        ]
        _apply_chain(getattr(image, of_image), Chain(parts), product, precision)
        return product

    multiply("real", "real", result.real)
    if image.dtype.kind != "c":
        multiply("real", "imag", result.imag)
    else:
        multiply("imag", "real", result.imag)
        if weights is not None and weights.dtype.kind == "c":
            term = xp.empty(image.shape, result.real.dtype)
            with np.errstate(invalid="ignore", over="ignore"):
                xp.subtract(result.real, multiply("imag", "imag", term), out=result.real)
                xp.add(result.imag, multiply("real", "imag", term), out=result.imag)
    if is_shared:
        output[...] = result


def _overlap(a: Any, b: Any) -> bool:
    xp = library_of(a)
    return xp is library_of(b) and bool(xp.may_share_memory(a, b))
