"""`cpu:reference`: the definition, one tap at a time in float64, complex128 or int64.

It works from the user's own terms and shares neither code nor `Geometry` with the kernels, so it can judge them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convprim_conf.planning import Conf, Cpu
from convprim_conf.problem import DST, SRC, WEIGHTS, Problem, Quant, Spec
from convprim_conf.runtime import Argument, Kernel, View, book
from convprim_cpu.reference.post_ops import BINARY, UNARY

Array: TypeAlias = NDArray[Any]


def plan(problem: Problem, cpu: Cpu, limit: int | None) -> Conf:
    return Conf(seconds=problem.geometry.flops / 1e9, scratch=book({}), packed_format=None)


class ReferenceKernel(Kernel):
    def __init__(self, problem: Problem, conf: Conf, device: object) -> None:
        self._problem = problem

    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        arrays = [np.asarray(one.as_numpy() if isinstance(one, View) else one) for one in arguments]
        written = [array for slot, array in zip(self._problem.slots, arrays, strict=True) if slot.written]
        with np.errstate(over="ignore"):
            for array, result in zip(written, compute(self._problem, arrays, quant), strict=True):
                array[...] = result


def compute(problem: Problem, arrays: Sequence[Array | None], quant: Quant | None) -> list[Array]:
    """From one array for each slot that is read, the values of the slots that are written."""
    exact = {"i": np.int64, "u": np.int64, "c": np.complex128}.get(problem.src.dtype.kind, np.float64)
    quant = quant or problem.quant or Quant()

    def values(index: int, spec: Spec, is_read: bool) -> Array:
        return np.array(arrays[index], exact) if is_read else np.zeros(spec.shape, exact)

    src = _channels_first(values(SRC, problem.src, problem.slots[SRC].is_read), problem.layout)
    weights = values(WEIGHTS, problem.weights, problem.slots[WEIGHTS].is_read)
    dst = _channels_first(values(DST, problem.dst, problem.pass_ != "forward"), problem.layout)
    filters = _in_order(weights, problem.weights_layout, "IOX" if problem.transposed else "OIX")
    if problem.flip:
        filters = np.flip(filters, tuple(range(2, filters.ndim)))

    with np.errstate(all="ignore"):
        if problem.pass_ == "backward_data":
            _add_products(problem, src, filters.conj(), dst)
            return [_in_layout(src, problem.layout)]
        if problem.pass_ == "backward_weights":
            _add_products(problem, src.conj(), filters, dst)
            before: Any = np.asarray(arrays[3], exact) if problem.bias and problem.accumulate else 0
            return [weights, *([before + dst.sum(axis=(0, *range(2, dst.ndim)))] if problem.bias else [])]
        _add_products(problem, src - quant.src_zero_point, _less_zero_point(problem, filters, quant), dst)
        dst = _finish(problem, dst, arrays, quant)
        if not problem.scatters:
            return [_in_layout(dst, problem.layout)]
        rows, indices = np.array(arrays[DST], dst.dtype), np.asarray(arrays[-1])
        is_kept = (indices >= 0) & (indices < len(rows))
        rows[indices[is_kept]] = np.moveaxis(dst, 1, -1)[is_kept]
        return [rows]


def _in_order(array: Array, layout: str, order: str) -> Array:
    """A view with the two lettered axes of `order` in front."""
    letters = layout.replace("X", "X" * (array.ndim - 2))
    return np.moveaxis(array, [letters.index(letter) for letter in order[:2]], [0, 1])


def _channels_first(array: Array, layout: str) -> Array:
    if not layout.endswith("c"):
        return _in_order(array, layout, "NCX")
    return np.moveaxis(array, -1, 2).reshape(len(array), array.shape[1] * array.shape[-1], *array.shape[2:-1])


def _in_layout(array: Array, layout: str) -> Array:
    if layout.endswith("c"):
        block = int(layout[3:-1])
        array = np.moveaxis(array.reshape(len(array), array.shape[1] // block, block, *array.shape[2:]), 2, -1)
    return np.ascontiguousarray(np.moveaxis(array, 1, -1) if layout == "NXC" else array)


def _less_zero_point(problem: Problem, filters: Array, quant: Quant) -> Array:
    zero_points = np.asarray(quant.weights_zero_point)
    if zero_points.ndim and problem.transposed:
        zero_points = zero_points.reshape(problem.groups, -1).repeat(len(filters) // problem.groups, axis=0)
    return np.asarray(filters - zero_points.reshape(zero_points.shape + (1,) * (filters.ndim - zero_points.ndim)))


def _add_products(problem: Problem, src: Array, weights: Array, dst: Array) -> None:
    """Windows slide over `fine`, and `coarse` has one pixel for each position of the window."""
    fine, coarse = (dst, src) if problem.transposed else (src, dst)
    written = {"forward": dst, "backward_data": src, "backward_weights": weights}[problem.pass_]
    pixel = "dhw"[: problem.rank]
    # Splitting an axis gives a view, so the sums land in the arrays.
    fine_groups = fine.reshape(len(fine), problem.groups, weights.shape[1], *fine.shape[2:])
    coarse_groups = coarse.reshape(len(coarse), problem.groups, len(weights) // problem.groups, *coarse.shape[2:])
    filters = weights.reshape(problem.groups, -1, *weights.shape[1:])
    for tap, in_fine, in_coarse in _taps(problem, weights.shape[2:], fine.shape[2:], coarse.shape[2:]):
        w = filters[tap]
        if written is fine:
            products = np.einsum(f"gcf,ngc{pixel}->ngf{pixel}", w, coarse_groups[in_coarse], optimize=True)
            if problem.padding_mode == "zeros":
                fine_groups[in_fine] += products
            else:  # several windows may meet one pixel
                np.add.at(fine_groups, in_fine, products)
            continue
        seen = np.zeros(fine_groups.shape[:3] + coarse.shape[2:], fine.dtype)
        seen[in_coarse] = fine_groups[in_fine]
        if written is coarse:
            coarse_groups += np.einsum(f"gcf,ngf{pixel}->ngc{pixel}", w, seen, optimize=True)
        else:
            w += np.einsum(f"ngc{pixel},ngf{pixel}->gcf", coarse_groups, seen, optimize=True)


def _taps(
    problem: Problem, taps: tuple[int, ...], fine: tuple[int, ...], coarse: tuple[int, ...]
) -> Iterator[tuple[Any, Any, Any]]:
    """Indices of each tap, and of the pixels that it joins. Those where it falls on zeros are left out."""
    if problem.padding_mode != "zeros":
        sources = [_padded_indices(problem, axis, size) for axis, size in enumerate(fine)]
        for tap in np.ndindex(taps):
            steps = zip(sources, tap, problem.dilation, problem.stride, coarse, strict=True)
            picks = (source[at * dilation :: stride][:count] for source, at, dilation, stride, count in steps)
            yield (..., *tap), (..., *np.ix_(*picks)), ...
        return
    for tap in np.ndindex(taps):
        fine_slices, coarse_slices = [], []
        for axis, stride in enumerate(problem.stride):
            start = tap[axis] * problem.dilation[axis] - problem.padding[axis][0]
            skipped = len(range(start, 0, stride))
            places = range(start, fine[axis], stride)[skipped : coarse[axis]]
            fine_slices.append(slice(places[0], places[-1] + 1, stride) if places else slice(0))
            coarse_slices.append(slice(skipped, skipped + len(places)))
        yield (..., *tap), (..., *fine_slices), (..., *coarse_slices)


def _padded_indices(problem: Problem, axis: int, size: int) -> Array:
    before, after = problem.padding[axis]
    mode: Any = problem.padding_mode
    return np.pad(np.arange(max(-before, 0), size + min(after, 0)), (max(before, 0), max(after, 0)), mode)


def _finish(problem: Problem, sums: Array, arrays: Sequence[Array | None], quant: Quant) -> Array:
    def per_channel(values: Any) -> Array:
        return np.asarray(values).reshape(np.shape(values) + (1,) * problem.rank)

    bias: Any = 0 if problem.bias is None else per_channel(arrays[3])
    if sums.dtype == np.int64:
        integer_bias = problem.bias is not None and problem.bias.dtype == np.int32
        sums, bias = (sums + bias, 0) if integer_bias else (sums, bias)
        sums = sums.astype(np.int32).astype(np.int64)  # wraps
        if problem.dst.dtype == np.int32:
            return sums
        sums = sums * quant.src_scale * per_channel(quant.weights_scale)
    value: Array = sums + np.asarray(bias, sums.dtype)

    operands: dict[Any, Any] = {slot.operand: array for slot, array in zip(problem.slots, arrays, strict=True)}
    for op in problem.post_ops:
        constants = dict(op.constants)
        if op.operand is None:
            value = UNARY[op.kind](value, **constants)
            continue
        operand = np.asarray(operands[op.operand], np.float64)
        operand = _channels_first(operand, problem.layout) if op.per == "element" else per_channel(operand)
        value = BINARY[op.kind](value, constants["scale"] * (operand - constants["zero_point"]))

    if problem.dst.dtype.kind not in "iu":
        return value
    limits = np.iinfo(problem.dst.dtype)
    levels = np.clip(np.rint(value / quant.dst_scale + quant.dst_zero_point), limits.min, limits.max)
    return np.where(np.isnan(levels), quant.dst_zero_point, levels).astype(np.int64)
