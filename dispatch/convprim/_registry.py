"""The list of implementations."""

from collections.abc import Callable
from typing import Any, NamedTuple

from convprim_conf.planning.machine import Cpu
from convprim_conf.planning.plan import Conf, Declined
from convprim_conf.problem import arguments
from convprim_conf.problem.errors import BackendError
from convprim_conf.problem.problem import Problem
from convprim_conf.runtime.backend import Kernel
from convprim_cpu.direct import planner as cpu_direct
from convprim_cpu.gemm import planner as cpu_gemm
from convprim_cpu.reference import definition as reference
from convprim_cpu.rows import planner as cpu_rows
from convprim_cpu.runtime import kernel as cpu
from convprim_cpu.tasks.method import Method
from convprim_cpu.winograd import planner as cpu_winograd
from convprim_gpu.common import kernel as cuda
from convprim_gpu.common.limits import ALL_CARDS, AMPERE_AND_LATER, HOPPER, Cards
from convprim_gpu.depthwise import planner as cuda_depthwise
from convprim_gpu.direct import planner as cuda_direct
from convprim_gpu.filter import planner as cuda_filter
from convprim_gpu.narrow import planner as cuda_narrow
from convprim_gpu.runtime import device as gpus
from convprim_gpu.simt import planner as cuda_simt
from convprim_gpu.sm80 import planner as cuda_sm80
from convprim_gpu.sm90 import planner as cuda_sm90

ESTIMATE_ERROR = 1.1  # a gain below this, at the very best, is not worth a plan


class Implementation(NamedTuple):
    name: str
    plan: Callable[[Problem, Any, int | None], Conf]
    build: Callable[[Problem, Any, Any], Kernel]
    # Spares the planning where another is already faster.
    least_seconds: Callable[[Problem, Any], float] = lambda problem, facts: 0.0
    cards: Cards = ALL_CARDS
    scatters: bool = False
    only_by_name: bool = False
    yields_to: str | None = None  # where a pattern matches both
    least_gain: float = ESTIMATE_ERROR  # 1 among those that share a cost model

    @property
    def backend(self) -> str:
        return backend_of(self.name)


def _over_boxes(
    name: str, method: Callable[[Problem, Cpu], Method], build: Callable[[Problem, Any, Any], Kernel]
) -> Implementation:
    def least_seconds(problem: Problem, facts: Cpu) -> float:
        try:
            return method(problem, facts).least_seconds()
        except Declined:
            return 0.0  # planning then gives the reason

    def plan(problem: Problem, facts: Cpu, limit: int | None) -> Conf:
        return method(problem, facts).plan(limit)

    return Implementation(name, plan, build, least_seconds, scatters=True, least_gain=1)


IMPLEMENTATIONS = (
    _over_boxes("cpu:direct", cpu_direct.method, cpu.direct),
    _over_boxes("cpu:depthwise", cpu_direct.depthwise_method, cpu.direct),
    Implementation("cpu:winograd", cpu_winograd.plan, cpu.winograd, scatters=True),
    _over_boxes("cpu:rows", cpu_rows.method, cpu.rows),
    Implementation("cpu:im2col", cpu_gemm.plan, cpu.im2col, cpu_gemm.least_seconds, scatters=True),
    # OpenBLAS has one thread count for the whole process, which this changes for the length of a call.
    Implementation("cpu:gemm", cpu_gemm.plan, cpu.gemm, cpu_gemm.least_seconds, scatters=True, yields_to="cpu:im2col"),
    Implementation("cpu:reference", reference.plan, reference.ReferenceKernel, scatters=True, only_by_name=True),
    Implementation("cuda:sm90", cuda_sm90.plan, cuda.sm90, cuda_sm90.least_seconds, HOPPER),
    Implementation("cuda:depthwise", cuda_depthwise.plan, cuda.depthwise, cards=HOPPER),
    Implementation("cuda:narrow", cuda_narrow.plan, cuda.narrow, cuda_narrow.least_seconds, HOPPER),
    Implementation("cuda:sm80", cuda_sm80.plan, cuda.sm80, cuda_sm80.least_seconds, AMPERE_AND_LATER),
    Implementation("cuda:filter", cuda_filter.plan, cuda.filter_planes, cards=AMPERE_AND_LATER),
    Implementation("cuda:direct", cuda_direct.plan, cuda.direct, cuda_direct.least_seconds),
    Implementation("cuda:simt", cuda_simt.plan, cuda.simt, cuda_simt.least_seconds, scatters=True),
)


def backend_of(name: str) -> str:
    """Of a device or an implementation."""
    return name.partition(":")[0]


def implementations(backend: str | None = None) -> list[str]:
    """The names of the implementations that this machine can run, for "cpu", "cuda" or both."""
    wanted = ("cpu", "cuda") if backend is None else (arguments.choice("backend", backend, ("cpu", "cuda")),)
    names = [one.name for one in IMPLEMENTATIONS if one.backend == "cpu" and "cpu" in wanted]
    try:
        if "cuda" in wanted:
            gpu = gpus.open_device(gpus.current_name()).facts
            names += [one.name for one in IMPLEMENTATIONS if one.backend == "cuda" and one.cards.include(gpu)]
    except BackendError:
        pass
    return names
