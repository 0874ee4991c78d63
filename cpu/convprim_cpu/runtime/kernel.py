"""The CPU implementations: their confs as C structs, and the calls into the library."""

from typing import Any

from convprim_conf.planning.balance import Balance
from convprim_conf.problem.problem import Problem
from convprim_conf.runtime import abi
from convprim_conf.runtime.allocator import Block
from convprim_conf.runtime.backend import Kernel
from convprim_conf.runtime.native import NativeKernel
from convprim_conf.runtime.view import View
from convprim_cpu.gemm.planner import ConvGemmConf
from convprim_cpu.runtime import blas
from convprim_cpu.runtime.device import HOST
from convprim_cpu.runtime.library import check, lib
from convprim_cpu.tasks.method import ConvBoxedConf


class CpuKernel(NativeKernel):
    def __init__(self, problem: Problem, impl: str, conf: ConvGemmConf | ConvBoxedConf, own: dict[str, Any]) -> None:
        plan = {
            "impl": abi.constant("cp_cpu_impl", impl),
            "isa": abi.constant("cp_isa", conf.isa),
            "threads": conf.threads,
            "bias_parts": conf.bias_parts or 0,
            **abi.regions(conf.scratch, ["bias_sums"]),
            **own,
        }
        super().__init__(problem, HOST, "cp_cpu_plan", plan, lib.cp_cpu_execute)

    def check(self, status: int) -> None:
        check(status)

    def pack(self, weights: View, target: Block, stream: int) -> None:
        lib.cp_cpu_pack(self._plan, *self._weights_arguments(weights), target.pointer)


def gemm(problem: Problem, conf: ConvGemmConf, device: object) -> Kernel:
    return im2col(problem, conf, device, uses_blas=blas.connect() is not None)


def im2col(problem: Problem, conf: ConvGemmConf, device: object, *, uses_blas: bool = False) -> Kernel:
    regions = ("columns", "y_block", "a_block", "accumulator", "totals", "weights", "weights_block")
    own = {
        "uses_blas": uses_blas,
        "is_pointwise": problem.geometry.is_pointwise,
        "inner_threading": conf.threading == "inner",
        "pixels_first": conf.loop_order == "pixels_first",
        "blocks_span_samples": conf.blocks_span_samples,
        "pixel_block": conf.blocks.pixels,
        "y_channel_block": conf.blocks.y_channels,
        "column_block": conf.blocks.columns,
        "x_box": conf.blocks.x_box,
        "x_channel_block": conf.blocks.x_channels,
        **vars(conf.balance or Balance(1, 1, 1)),
        **abi.regions(conf.scratch, regions),
    }
    return CpuKernel(problem, "gemm", conf, {"gemm": own})


def direct(problem: Problem, conf: ConvBoxedConf, device: object) -> Kernel:
    return _boxed(problem, "sliding" if conf.slides else "direct", conf)


def winograd(problem: Problem, conf: ConvBoxedConf, device: object) -> Kernel:
    return _boxed(problem, "winograd", conf)


def rows(problem: Problem, conf: ConvBoxedConf, device: object) -> Kernel:
    return _boxed(problem, "rows", conf)


def _boxed(problem: Problem, impl: str, conf: ConvBoxedConf) -> Kernel:
    tasks = ("box", "group_block", "input_block", "output_block", "parts", "has_strips", "word_values")
    buffers = ("patch_pitch", "staged_pitch", "staged_panels", "inner_panels", "sections", "panel_width")
    flags = ("looks_ahead", "has_nine_taps", "x_in_place", "y_in_place")
    regions = ("classes", "rows", "patch", "spread", "y_patch", "products", "staged", "tables", "weights")
    own = {
        "form": abi.constant("cp_form", conf.form),
        "copy": abi.constant("cp_copy", conf.copy),
        **{name: getattr(conf, name) for name in tasks + buffers + flags},
        **abi.regions(conf.scratch, (*regions, "sums", "totals")),
    }
    return CpuKernel(problem, impl, conf, {"boxed": own})
