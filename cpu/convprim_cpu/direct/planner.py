"""Plans `cpu:direct` and `cpu:depthwise`, which run the microkernel straight over the pixels, by choosing its form."""

from convprim_conf.planning.machine import Cpu
from convprim_conf.planning.plan import require
from convprim_conf.problem.dtypes import BYTES, COMPLEX, FLOAT32
from convprim_conf.problem.geometry import ceil_div
from convprim_conf.problem.problem import Problem
from convprim_cpu.macro.image import DirectImage, SlidingImage
from convprim_cpu.macro.weights import DirectWeights
from convprim_cpu.micro.tiles import CROSSED_GROUPS, TILE_VECTORS, Form
from convprim_cpu.tasks.method import Method

MAX_SPREAD_INPUTS = 8  # of a group
FEW_TAPS = 9  # that wait on memory, and don't repay a copy
MAX_SLIDING_DILATION = 4


def method(problem: Problem, cpu: Cpu) -> Method:
    require(problem.wide not in COMPLEX, "takes no complex numbers")
    return (DirectWeights if problem.pass_ == "backward_weights" else DirectImage)(problem, cpu, _form(problem, cpu))


def depthwise_method(problem: Problem, cpu: Cpu) -> Method:
    g, inputs = problem.geometry, problem.gemm_channels[0]
    require(problem.wide not in COMPLEX, "takes no complex numbers")
    require(inputs <= MAX_SPREAD_INPUTS, f"sums up to {MAX_SPREAD_INPUTS} channels of a group")
    if problem.pass_ == "backward_weights":
        return DirectWeights(problem, cpu, "lanewise")
    is_compact = g.stride[2] == 1 and not problem.has_phases and max(g.dilation) <= MAX_SLIDING_DILATION
    if is_compact and g.tap_count * inputs > FEW_TAPS and problem.src.dtype not in BYTES:
        return SlidingImage(problem, cpu)
    return DirectImage(problem, cpu, "lanewise")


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
