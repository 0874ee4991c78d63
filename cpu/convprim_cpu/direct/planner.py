"""Plans `cpu:direct` by choosing the microkernel's form."""

from convprim_conf.planning import Cpu, require
from convprim_conf.problem import BYTES, COMPLEX, FLOAT32, Problem, ceil_div
from convprim_cpu.macro.image import DirectImage
from convprim_cpu.macro.weights import DirectWeights
from convprim_cpu.micro.tiles import CROSSED_GROUPS, TILE_VECTORS, Form
from convprim_cpu.tasks.method import Method


def method(problem: Problem, cpu: Cpu) -> Method:
    require(problem.wide not in COMPLEX, "takes no complex numbers")
    return (DirectWeights if problem.pass_ == "backward_weights" else DirectImage)(problem, cpu, _form(problem, cpu))


def _form(problem: Problem, cpu: Cpu) -> Form:
    """Few outputs in a group leave lanes or registers idle, unless these take several groups, or several inputs."""
    inputs, outputs = problem.gemm_channels
    lanes = cpu.vector_bytes // problem.wide.itemsize
    if problem.groups > 1 and inputs == outputs in CROSSED_GROUPS[cpu.isa] and problem.wide == FLOAT32:
        return "crossed"
    for_weights = problem.pass_ == "backward_weights"
    is_quicker = outputs < lanes and ceil_div(inputs, lanes) * (outputs + 2) < inputs
    if is_quicker and not for_weights and problem.src.dtype not in BYTES:
        return "dot"
    vectors = ceil_div(outputs, lanes)
    crossings = TILE_VECTORS[cpu.isa] // vectors
    can_repeat = cpu.isa != "generic" and problem.wide == FLOAT32 and crossings > 1 and inputs % crossings == 0
    return "repeated" if can_repeat and (vectors == 1 or for_weights) else "broadcast"
