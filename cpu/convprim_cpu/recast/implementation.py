"""The record of an implementation that plans by a `Method`, and takes what can be recast for that."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from convprim_conf.planning import Conf, Cpu, Declined, Implementation, Repertoire
from convprim_conf.problem import COMPLEX, Problem
from convprim_conf.runtime import abi
from convprim_cpu.recast import planner as recasts
from convprim_cpu.recast.inner_problems import BY_KERNEL
from convprim_cpu.runtime.kernel import CpuKernel
from convprim_cpu.tasks import builder
from convprim_cpu.tasks.method import Method

abi.declare(Path(__file__).with_name("conf.h"))


def thin_groups(most_channels: int) -> Repertoire:
    """Complex numbers are recast to twice the channels."""
    return Repertoire(lambda layer, problem: layer.thinned(most_channels // (2 if problem.wide in COMPLEX else 1)))


def over_boxes(name: str, method: Callable[[Problem, Cpu], Method], takes: Repertoire) -> Implementation:
    def least_seconds(problem: Problem, cpu: Cpu) -> float:
        try:
            return min(method(own, cpu).least_seconds() for own in recasts.innermost(problem, cpu))
        except Declined:
            return 0.0  # planning then gives the reason

    def plan(problem: Problem, cpu: Cpu, limit: int | None) -> Conf:
        return recasts.plan(problem, cpu, limit, lambda own, room: method(own, cpu).plan(room))

    return Implementation(name, plan, _build, takes, least_seconds, scatters=True, least_gain=1)


def _build(problem: Problem, conf: Any, device: object) -> CpuKernel:
    if not isinstance(conf, recasts.RecastConf):
        return builder.build(problem, conf, device)
    inner = _build(BY_KERNEL[conf.kernel](problem, conf.samples).inner, conf.inner, device)
    return CpuKernel(problem, conf.kernel, conf, abi.new("cp_recast_conf", conf, plan=inner.entry_point["plan"]), inner)
