"""A CPU plan as a C struct, and the calls into the library."""

from typing import Any

from convprim_conf.problem import Problem
from convprim_conf.runtime import Block, NativeKernel, View
from convprim_cpu.runtime.device import HOST
from convprim_cpu.runtime.library import check, lib


class CpuKernel(NativeKernel):
    def __init__(self, problem: Problem, impl: str, conf: Any, gemm: Any = None, boxed: Any = None) -> None:
        super().__init__(problem, HOST, "cp_cpu_plan", conf, lib.cp_cpu_execute, impl=impl, gemm=gemm, boxed=boxed)

    def check(self, status: int) -> None:
        check(status)

    def pack(self, weights: View, target: Block, stream: int) -> None:
        lib.cp_cpu_pack(self._plan, *self._weights_arguments(weights), target.pointer)
