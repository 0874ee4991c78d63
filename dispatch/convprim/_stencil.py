"""Stencils: filters whose sums run in a stated order, over arrays of any real type and rank."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convprim import _environment
from convprim_conf.problem import ArgumentError, UnsupportedError, arguments, padding
from convprim_conf.runtime import View, abi, ffi, overlap
from convprim_cpu import stencil as kernels
from convprim_cpu.runtime.library import facts

MOST_WINDOW_VALUES = 2**31 - 1
_TYPE_LETTERS = "?bBhHiIlLqQefd"
_SUMMATIONS = {0: "sequential", 1: "symmetric_pairs", -1: "antisymmetric_pairs"}
_SUM_TYPES = {"double": "float64", "single": "float32"}


class Stencil:
    """A sum of weights times the values at offsets from each element. The terms are added in the order given.

    Parameters
    ----------
    axes : sequence of int
        The filtered axes, counted from 0.
    offsets : array of int
        A row for each term, with a column for each of `axes`.
    weights : array of float
        One for each term.
    mirror : {0, 1, -1}
        With 1, each value after the first is added to its mirror image about the first, before it meets its weight.
        With -1, the mirror image is subtracted.
    padding_mode : str
        As in `ConvDesc`.
    padding_value : float
        What `padding_mode="zeros"` pads with.

    Examples
    --------
    >>> slope = convprim.Stencil([0], [[0], [1]], [0, 0.5], mirror=-1, padding_mode="edge")
    >>> convprim.StencilFilter([slope])(np.array([0.0, 1, 4, 9]))
    array([0.5, 2. , 4. , 2.5])
    """

    def __init__(
        self,
        axes: Sequence[int],
        offsets: ArrayLike,
        weights: ArrayLike,
        *,
        mirror: int = 0,
        padding_mode: str = "zeros",
        padding_value: float = 0.0,
    ) -> None:
        offsets, weights = _numbers("offsets", offsets, np.int64), _numbers("weights", weights, np.float64)
        if weights.ndim != 1 or not weights.size or offsets.shape != (weights.size, np.size(axes)):
            raise ArgumentError(
                f"offsets has shape {offsets.shape} and weights {weights.shape}, but they need (terms, {np.size(axes)})"
                " and (terms,), with one term or more"
            )
        if arguments.integer("mirror", mirror) not in _SUMMATIONS:
            raise ArgumentError(f"mirror must be 0, 1 or -1, not {mirror}")
        ends = zip(offsets[0].tolist(), offsets.min(0).tolist(), offsets.max(0).tolist(), strict=True)
        spans = [(low, high, *(2 * first - end for end in (low, high) if mirror)) for first, low, high in ends]
        reaches = [(-min(0, *span), max(0, *span)) for span in spans]
        self._fill(_SUMMATIONS[mirror], axes, reaches, padding_mode, padding_value, offsets, weights)

    @classmethod
    def mean(
        cls, axis: int, before: int, after: int, *, padding_mode: str = "zeros", padding_value: float = 0.0
    ) -> "Stencil":
        """The mean of a window, by a running sum in float64. So a NaN or Inf spoils the rest of its line.

        Parameters
        ----------
        axis : int
            The filtered axis.
        before, after : int
            How many elements the window reaches each way.
        padding_mode, padding_value
            As in `Stencil`.

        Examples
        --------
        >>> convprim.StencilFilter([convprim.Stencil.mean(0, 1, 0)])(np.array([2, 4, 9]))
        array([1, 3, 6])
        """
        reach = arguments.integer("before", before, 0), arguments.integer("after", after, 0)
        stencil = cls.__new__(cls)
        stencil._fill("running_mean", [axis], [reach], padding_mode, padding_value, np.empty(0), np.empty(0))
        return stencil

    def _fill(self, *fields: Any) -> None:
        summation, axes, reaches, mode, value, offsets, weights = self._fields = fields
        if not arguments.is_sequence(axes) or len(set(axes)) < len(axes):
            raise ArgumentError(f"axes must be a sequence that names no axis twice, not {axes!r}")
        axes = [arguments.integer("each axis", axis, 0) for axis in axes]
        if (size := math.prod(before + 1 + after for before, after in reaches)) > MOST_WINDOW_VALUES:
            raise UnsupportedError(f"a window of {size} values is above the limit of 2**31 - 1")
        self._least_rank = max(axes, default=-1) + 1
        before, after = ([reach[side] for reach in reaches] for side in (0, 1))
        integers = {"axes": [min(axis, 64) for axis in axes], "before": before, "after": after}
        self._arrays = {name: ffi.new("int64_t[]", values) for name, values in integers.items()}
        self._arrays |= {
            "offsets": ffi.from_buffer("int64_t[]", offsets),
            "weights": ffi.from_buffer("double[]", weights),
        }
        is_nan = isinstance(value, float | np.floating) and math.isnan(value)
        settings = {
            "summation": abi.constant("cp_summation", summation),
            "padding_mode": abi.constant("cp_padding_mode", arguments.choice("padding_mode", mode, padding.MODES)),
            "padding_value": value if is_nan else arguments.real("padding_value", value),
        }
        self._struct = ffi.new("cp_stencil*", self._arrays | settings | {"axis_count": len(axes)})
        self._struct.term_count = len(weights)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._fields

    def __setstate__(self, fields: tuple[Any, ...]) -> None:
        self._fill(*fields)


class StencilFilter:
    """Applies chains of stencils to an array on the CPU, and adds their results.

    Parameters
    ----------
    *chains : sequence of Stencil
        Each starts from src, and stores each stencil's result in the output's type. Only its first has several axes.
    magnitude : bool
        Gives the root of the sum of the results' squares, in place of their sum.
    precision : {"double", "single"}
        Whether weighted sums run in float64, with every product rounded, or in float32.

    Examples
    --------
    >>> blur = [convprim.Stencil([axis], [[0], [1]], [0.5, 0.25], mirror=1, padding_mode="edge") for axis in (0, 1)]
    >>> convprim.StencilFilter(blur)(np.array([[0, 160], [0, 0]], np.uint8)).tolist()
    [[30, 90], [10, 30]]
    """

    def __init__(self, *chains: Sequence[Stencil], magnitude: bool = False, precision: str = "double") -> None:
        self._fill([_chain(one) for one in chains or [[]]], arguments.boolean("magnitude", magnitude), precision)

    def _fill(self, *fields: Any) -> None:
        chains, magnitude, precision = self._fields = fields
        self._sum_type = _SUM_TYPES[arguments.choice("precision", precision, [*_SUM_TYPES])]
        stencils = [one for chain in chains for one in chain]
        self._least_rank = max(one._least_rank for one in stencils)
        self._runs_in_place = len(chains) == 1 and stencils[0]._struct.axis_count <= 1
        self._needs_spare = any(len(chain) > 1 for chain in chains[1:])
        self._arrays = (
            ffi.new("int64_t[]", [len(chain) for chain in chains]),
            ffi.new("cp_stencil*[]", [one._struct for one in stencils]),
        )
        self._struct = ffi.new("cp_stencil_filter*", (len(chains), *self._arrays, magnitude))

    def __call__(self, src: NDArray[Any], out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Filters src.

        Parameters
        ----------
        src : NumPy array
            Of bool, an integer type, float16, float32 or float64.
        out : NumPy array, optional
            Of src's shape and any of those types; by default a new array of src's type. It may be src itself.
        """
        _check_array("src", src)
        if self._least_rank > src.ndim:
            raise ArgumentError(f"a stencil filters axis {self._least_rank - 1}, but src has shape {src.shape}")
        kernel = _kernel(self._sum_type, _environment.fingerprint())
        if not _is_plain(src):
            src = src.astype(src.dtype.newbyteorder("="), order="C")
        if out is None:
            result = out = np.empty(src.shape, src.dtype)
        else:
            _check_out(out, src)
            result = out if _is_plain(out) else np.empty(out.shape, out.dtype.newbyteorder("="))
            if np.may_share_memory(src, result) and _is_entangled(src, result, self._runs_in_place):
                src = src.copy()
        if src.size:
            spare = np.empty(src.shape, result.dtype) if self._needs_spare else None
            kernels.apply(kernel, self._struct, src, result, spare)
        if result is not out:
            out[...] = result
        return out

    def __getstate__(self) -> tuple[Any, ...]:
        return self._fields

    def __setstate__(self, fields: tuple[Any, ...]) -> None:
        self._fill(*fields)


def _chain(stencils: Sequence[Stencil]) -> tuple[Stencil, ...]:
    if not isinstance(stencils, (list, tuple)) or not stencils:
        raise ArgumentError(f"a chain must be a list of one Stencil or more, not {stencils!r}")
    for place, one in enumerate(stencils):
        if not isinstance(one, Stencil):
            raise ArgumentError(f"a chain must hold only Stencils, not {one!r}")
        if place and one._struct.axis_count > 1:
            raise UnsupportedError("only a chain's first stencil may have several axes, since the others run in place")
    return tuple(stencils)


def _numbers(name: str, values: ArrayLike, dtype: type) -> NDArray[Any]:
    try:
        array = np.asarray(values)
        return array.astype(dtype, order="C", casting="same_kind" if array.size else "unsafe")
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be an array of {np.dtype(dtype)}: {error}") from None


def _check_array(name: str, array: Any) -> None:
    if not isinstance(array, np.ndarray) or (type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)):
        raise ArgumentError(f"{name} must be a NumPy array without a mask, not a {type(array).__name__}")
    if array.dtype.char not in _TYPE_LETTERS:
        raise ArgumentError(f"{name} is {array.dtype} but must be bool, an integer type, float16, float32 or float64")


def _check_out(out: NDArray[Any], src: NDArray[Any]) -> None:
    _check_array("out", out)
    if out.shape != src.shape:
        raise ArgumentError(f"out has shape {out.shape} but src has {src.shape}")
    if not out.flags.writeable:
        raise ArgumentError("out is read-only; pass a writable array")
    if not out.flags.c_contiguous and overlap.overlaps_itself(View.of_numpy(out)):
        raise ArgumentError(f"out overlaps itself (strides {out.strides}); pass a copy")


def _is_plain(array: NDArray[Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _is_entangled(src: NDArray[Any], out: NDArray[Any], runs_in_place: bool) -> bool:
    views = View.of_numpy(src), View.of_numpy(out)
    return not runs_in_place if overlap.same_elements(*views) else overlap.overlap(*views)


@functools.lru_cache(maxsize=4)
def _kernel(sum_type: str, _variables: object) -> Any:
    return kernels.kernel_for(sum_type, facts(_environment.read().max_cpu_isa).isa)
