"""Blocked im2col and col2im: `cpu:gemm` around BLAS, and `cpu:im2col` around the microkernel."""

from pathlib import Path

from convprim_conf.planning import Implementation
from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, abi
from convprim_cpu.gemm.conf import ConvGemmConf
from convprim_cpu.gemm.planner import least_seconds, plan
from convprim_cpu.runtime import blas
from convprim_cpu.runtime.kernel import CpuKernel

abi.declare(Path(__file__).with_name("conf.h"))


def _build(problem: Problem, conf: ConvGemmConf, device: object, *, uses_blas: bool = False) -> Kernel:
    is_forward = problem.kernel_pass == "backward_data" and problem.geometry.is_pointwise
    name = "gemm_forward" if is_forward else f"gemm_{problem.kernel_pass}"
    order = {"inner_threading": conf.threading == "inner", "pixels_first": conf.loop_order == "pixels_first"}
    own = abi.new("cp_gemm_conf", conf, uses_blas=uses_blas, **order)
    return CpuKernel(problem, name, conf, own)


def _build_on_blas(problem: Problem, conf: ConvGemmConf, device: object) -> Kernel:
    return _build(problem, conf, device, uses_blas=blas.connect() is not None)


IM2COL = Implementation("cpu:im2col", plan, _build, least_seconds=least_seconds, scatters=True)
# OpenBLAS has one thread count for the whole process, which this changes for the length of a call.
GEMM = IM2COL._replace(name="cpu:gemm", build=_build_on_blas, yields_to=IM2COL.name)
