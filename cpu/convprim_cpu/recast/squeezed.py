"""Drops the unit axes that follow a longer one, as in (n, c, t, 1), since the kernels' vectors and runs go by rows."""

from dataclasses import replace
from typing import Any

from convprim_conf.planning import Conf, Cpu, Declined, Implementation, OverLimit, require_within
from convprim_conf.problem import Problem, Slot, Spec
from convprim_conf.problem.problem import kernel_axes
from convprim_conf.runtime import Kernel
from convprim_cpu.runtime.kernel import CpuKernel


def _dropped_axes(problem: Problem) -> list[int]:
    """Of the geometry's three."""
    g = problem.geometry
    is_unit = [sizes == (1, 1, 1, 0) for sizes in zip(g.x_size, g.y_size, g.taps, g.pad, strict=True)]
    return [axis for axis in (1, 2) if is_unit[axis] and not all(is_unit[:axis])]


def squeezed(problem: Problem) -> Problem:
    if not (dropped := _dropped_axes(problem)):
        return problem

    def kept(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(value for axis, value in enumerate(values, 3 - problem.rank) if axis not in dropped)

    def spec(whole: Spec, layout: str) -> Spec:
        gone = [kernel_axes(layout, problem.rank)[2 + axis] for axis in dropped]
        return Spec([size for axis, size in enumerate(whole.shape) if axis not in gone], whole.dtype)

    return replace(
        problem,
        src=spec(problem.src, problem.layout),
        dst=spec(problem.dst, problem.layout),
        weights=spec(problem.weights, problem.weights_layout),
        stride=kept(problem.stride),
        padding=kept(problem.padding),
        dilation=kept(problem.dilation),
    )


def _with_unit_axes_first(slot: Slot, dropped: list[int]) -> Slot:
    """The same array, with the kernels' axes of the squeezed problem."""
    order = sorted(range(3), key=lambda axis: axis not in dropped)
    return replace(slot, axes=(*slot.axes[:2], *(slot.axes[2 + axis] for axis in order)))


def squeezing(implementation: Implementation) -> Implementation:
    def least_seconds(problem: Problem, cpu: Cpu) -> float:
        return implementation.least_seconds(squeezed(problem), cpu)

    def plan(problem: Problem, cpu: Cpu, limit: int | None) -> Conf:
        if (own := squeezed(problem)) is problem:
            return implementation.plan(problem, cpu, limit)
        try:
            require_within((conf := implementation.plan(own, cpu, limit)).scratch, limit)
        except OverLimit as least:  # short rows may need less
            try:
                require_within((conf := implementation.plan(problem, cpu, limit)).scratch, limit)
            except Declined as reason:
                raise OverLimit(min(least.nbytes, getattr(reason, "nbytes", least.nbytes))) from None
            return conf
        # A wider image has the same weights' taps on other axes.
        packed_format = conf.packed_format and conf.packed_format.named_also(f"of {own.weights.shape}")
        return replace(conf, packed_format=packed_format, is_squeezed=True)

    def build(problem: Problem, conf: Conf, device: object) -> Kernel:
        if not conf.is_squeezed:
            return implementation.build(problem, conf, device)
        kernel = implementation.build(squeezed(problem), conf, device)
        assert isinstance(kernel, CpuKernel)
        kernel.take_arrays(tuple(_with_unit_axes_first(slot, _dropped_axes(problem)) for slot in problem.slots))
        return kernel

    return implementation._replace(plan=plan, build=build, least_seconds=least_seconds)
