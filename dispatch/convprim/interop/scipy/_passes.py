"""What every linear filter comes down to: chains of passes, whose results are joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from convprim import Stencil, StencilFilter
from convprim.interop.scipy._arrays import library_of
from convprim.interop.scipy._borders import Border, Padding

MOST_REMEMBERED_FILTERS, MOST_REMEMBERED_TAPS = 256, 4096
MOST_HELD_BYTES = 1 << 16  # of a GPU's memory, by a remembered filter
_SCALARS = {str, float, int, complex, type(None), np.float64, np.float32, np.int64, np.int32}


class Pass(NamedTuple):
    # SciPy adds the terms of a "window" in another order than those of a "line". A "mean" has no weights.
    kind: Literal["window", "line", "mean"]
    weights: Any  # with an axis for each of `axes`, on the image's device or the host
    axes: tuple[int, ...]  # ascending
    padding: Padding  # for each of `axes`
    border: Border
    flip: bool = False
    permits_fft: bool = False


Chain = Sequence[Pass]  # each reads the one before, rounded to the output's type


@dataclass(init=False)
class Filter:
    """What is derived from it is kept, since that would take longer than filtering a small image."""

    # Dask names its tasks by these fields alone.
    chains: Sequence[Chain]  # each starts from the image
    is_magnitude: bool  # the result is the root of the sum of their squares, and not their sum
    is_complex: bool  # the weights are

    def __init__(self, *chains: Chain, is_magnitude: bool = False, is_complex: bool = False) -> None:
        self.chains, self.is_magnitude, self.is_complex = chains, is_magnitude, is_complex
        self.passes = [step for chain in chains for step in chain]
        self.terms = [Filter(chain) for chain in chains] if len(chains) > 1 or is_magnitude else []  # to be joined
        is_special = any(step.permits_fft or step.border.value for step in self.passes)
        # So that a complex image's parts may be filtered as two colours.
        self.treats_parts_alike = not (is_special or is_complex or is_magnitude)
        self._parts: dict[tuple[str, str], Filter] = {}
        self._stencils: dict[str, StencilFilter] = {}

    def part(self, of_image: str, of_weights: str) -> "Filter":
        """Of a single chain: for the "real" or "imag" part of the image, and of the weights."""
        if (of_image, of_weights) not in self._parts:
            self._parts[of_image, of_weights] = Filter([_part(step, of_image, of_weights) for step in self.passes])
        return self._parts[of_image, of_weights]

    def stencils(self, precision: str) -> StencilFilter | None:
        """There are none if the weights are complex, or a chain has no passes."""
        if precision not in self._stencils and self.chains and all(self.chains) and not self.is_complex:
            chains = ([_stencil(step) for step in chain] for chain in self.chains)
            self._stencils[precision] = StencilFilter(*chains, magnitude=self.is_magnitude, precision=precision)
        return self._stencils.get(precision)


def _part(step: Pass, of_image: str, of_weights: str) -> Pass:
    border = step.border._replace(value=getattr(step.border.value, of_image))
    return step._replace(weights=getattr(step.weights, of_weights, None), border=border)


_filters: dict[Any, Filter] = {}


def remembered(plan: Callable[..., Filter], image: Any, settings: tuple[Any, ...]) -> Filter:
    """`plan(image, *settings)`, which would take longer than filtering a small image."""
    try:
        key = plan, image.ndim, image.dtype, None if library_of(image) is np else image.data.device_id, _key(settings)
    except TypeError:
        return plan(image, *settings)
    if (found := _filters.get(key)) is None:
        found = plan(image, *settings)
        if len(_filters) >= MOST_REMEMBERED_FILTERS:
            _filters.clear()
        # An array on a GPU is known by its address. That suits only weights, which are kept and read at each call.
        weights = [step.weights for step in found.passes]
        is_current = all(library_of(one) is np or any(one is own for own in weights) for one in settings)
        if is_current and sum(map(np.size, weights)) <= MOST_REMEMBERED_TAPS:
            _filters[key] = found
    return found


def _key(value: Any) -> Any:
    if (kind := type(value)) is tuple or kind is list:
        return *map(type, value), *[one if type(one) in _SCALARS else _key(one) for one in value]
    if kind is np.ndarray and value.size <= MOST_REMEMBERED_TAPS and value.dtype.kind != "O":
        return value.dtype, value.shape, value.tobytes()
    if library_of(value) is not np and value.ndim and value.data.mem.size <= MOST_HELD_BYTES:
        return value.dtype, value.shape, value.strides, value.data.ptr
    raise TypeError


def _stencil(step: Pass) -> Stencil:
    kind, weights, axes, padding, border, flip, _ = step
    is_constant = border.mode == "constant"
    beyond: Any = {"padding_value": border.value.real} if is_constant else {"padding_mode": border.mode}
    if kind == "mean":
        return Stencil.mean(axes[0], *padding[0], **beyond)
    if kind == "line":
        return Stencil.line(axes[0], weights, padding[0][0], flip=flip, **beyond)
    return Stencil.window(axes, weights, [before for before, _ in padding], flip=flip, **beyond)
