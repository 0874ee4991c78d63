"""From the plan of a `Method` to its kernel."""

from pathlib import Path

from convprim_conf.problem import Problem
from convprim_conf.runtime import abi
from convprim_cpu.runtime.kernel import CpuKernel
from convprim_cpu.tasks.method import ConvBoxedConf

abi.declare(Path(__file__).with_name("conf.h"))


def build(problem: Problem, conf: ConvBoxedConf, device: object) -> CpuKernel:
    part = "weights" if problem.pass_ == "backward_weights" else "image"
    method, cut = conf.method, conf.cut
    blocks = {"group_block": cut.groups, "input_block": cut.inputs, "output_block": cut.outputs}
    sizes = {"has_strips": method.has_strips(cut.box), "panel_width": method.width}
    own = abi.new("cp_boxed_conf", conf, cut, method, method.rates, **blocks, **sizes)
    return CpuKernel(problem, f"{method.kernel}_{part}", conf, own)
