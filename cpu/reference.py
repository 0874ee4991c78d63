"""`cpu:reference`: the definition, one tap at a time in float64.

It works from the user's own terms and shares neither code nor `Geometry` with the kernels, so it can judge them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convprim.conf.backend import Argument, Kernel
from convprim.conf.machine import Cpu
from convprim.conf.plan import Conf
from convprim.conf.post_ops import PostOp
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import book
from convprim.conf.view import View

Array: TypeAlias = NDArray[Any]


def plan(problem: Problem, cpu: Cpu, limit: int | None) -> Conf:
    return Conf(seconds=problem.geometry.flops / 1e9, scratch=book({}), packed_format=None)


class ReferenceKernel(Kernel):
    def __init__(self, problem: Problem, conf: Conf, device: object) -> None:
        self._problem = problem

    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int) -> None:
        arrays = [np.asarray(one.as_numpy() if isinstance(one, View) else one) for one in arguments]
        written = [array for slot, array in zip(self._problem.slots, arrays, strict=True) if slot.written]
        with np.errstate(over="ignore"):
            for array, result in zip(written, compute(self._problem, arrays), strict=True):
                array[...] = result


def compute(problem: Problem, arrays: Sequence[Array | None]) -> list[Array]:
    """From one array per slot, the values of the written slots. What those hold on entry is ignored."""
    values = [
        np.zeros(slot.spec.shape) if slot.written else np.asarray(array, np.float64)
        for slot, array in zip(problem.slots, arrays, strict=True)
    ]
    src, dst = (_arranged(values[index], problem.layout, "NCX") for index in (0, 2))
    weights = _arranged(values[1], problem.weights_layout, "IOX" if problem.transposed else "OIX")
    if problem.flip:
        weights = np.flip(weights, tuple(range(2, weights.ndim)))

    with np.errstate(all="ignore"):
        _add_products(problem, src, weights, dst)
        if problem.pass_ == "forward":
            if problem.bias is not None:
                dst += values[3].reshape(-1, *(1,) * problem.rank)
            operands = {slot.operand: value for slot, value in zip(problem.slots, values, strict=True)}
            for op in problem.post_ops:
                dst[...] = _post_op(op, dst, operands, problem)
        elif problem.has_bias_gradient:
            values[3] += dst.sum(axis=(0, *range(2, dst.ndim)))
    return [value for slot, value in zip(problem.slots, values, strict=True) if slot.written]


def _arranged(array: Array, layout: str, order: str) -> Array:
    """A view with the two lettered axes of `order` in front."""
    letters = layout.replace("X", "X" * (array.ndim - 2))
    return np.moveaxis(array, [letters.index(letter) for letter in order[:2]], [0, 1])


def _add_products(problem: Problem, src: Array, weights: Array, dst: Array) -> None:
    """Windows slide over `fine`, and `coarse` has one pixel for each position of the window."""
    fine, coarse = (dst, src) if problem.transposed else (src, dst)
    written = {"forward": dst, "backward_data": src, "backward_weights": weights}[problem.pass_]
    pixel = "dhw"[: problem.rank]
    # Splitting an axis gives a view, so the sums land in the arrays.
    fine_groups = fine.reshape(len(fine), problem.groups, weights.shape[1], *fine.shape[2:])
    coarse_groups = coarse.reshape(len(coarse), problem.groups, len(weights) // problem.groups, *coarse.shape[2:])
    filters = weights.reshape(problem.groups, -1, *weights.shape[1:])
    for tap, fine_pixels, coarse_pixels in _taps(problem, weights.shape[2:], fine.shape[2:], coarse.shape[2:]):
        w, f, c = filters[tap], fine_groups[fine_pixels], coarse_groups[coarse_pixels]
        if written is coarse:
            c += np.einsum(f"gcf,ngf{pixel}->ngc{pixel}", w, f, optimize=True)
        elif written is fine:
            f += np.einsum(f"gcf,ngc{pixel}->ngf{pixel}", w, c, optimize=True)
        else:
            w += np.einsum(f"ngc{pixel},ngf{pixel}->gcf", c, f, optimize=True)


def _taps(
    problem: Problem, taps: tuple[int, ...], fine: tuple[int, ...], coarse: tuple[int, ...]
) -> Iterator[tuple[Any, Any, Any]]:
    """Indices of each tap, and of the pixels that it joins. Those where it falls in the padding are left out."""
    for tap in np.ndindex(taps):
        fine_slices, coarse_slices = [], []
        for axis, stride in enumerate(problem.stride):
            start = tap[axis] * problem.dilation[axis] - problem.padding[axis][0]
            skipped = len(range(start, 0, stride))
            places = range(start, fine[axis], stride)[skipped : coarse[axis]]
            if not places:
                break
            fine_slices.append(slice(places[0], places[-1] + 1, stride))
            coarse_slices.append(slice(skipped, skipped + len(places)))
        else:
            yield (..., *tap), (..., *fine_slices), (..., *coarse_slices)


def _post_op(op: PostOp, value: Array, operands: Mapping[str | None, Array], problem: Problem) -> Array:
    constants = dict(op.constants)
    if op.operand is None:
        return _UNARY[op.kind](value, **constants)  # type: ignore[no-any-return]
    operand = operands[op.operand]
    if op.per == "element":
        operand = _arranged(operand, problem.layout, "NCX")
    else:
        operand = operand.reshape(*operand.shape, *(1,) * problem.rank)
    return _BINARY[op.kind](value, constants["scale"] * (operand - constants["zero_point"]))  # type: ignore[no-any-return]


_UNARY: dict[str, Any] = {
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x, min, max: np.clip(x, min, max),
    "linear": lambda x, scale, shift: scale * x + shift,
}
_BINARY: dict[str, Any] = {"add": np.add}
