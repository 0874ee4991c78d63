"""Plans `cpu:direct` by choosing the microkernel's form."""

from collections.abc import Iterator

from convprim_conf.planning import Cpu
from convprim_conf.problem import BYTES, FLOAT32, FLOATS, Problem, ceil_div
from convprim_cpu.isa import isa_constant
from convprim_cpu.macro.image import DirectImage
from convprim_cpu.macro.panels import word_values
from convprim_cpu.macro.weights import DirectWeights
from convprim_cpu.tasks.method import Form, Method

LEAST_REPEATED_PIXELS = 32  # in backward-weights, that repay putting the sums in order


def method(problem: Problem, cpu: Cpu) -> Method:
    return min(_methods(problem, cpu), key=lambda one: one.cycles)


def _methods(problem: Problem, cpu: Cpu) -> Iterator[Method]:
    """Only the broadcast form takes words of several values."""
    kind = DirectWeights if problem.pass_ == "backward_weights" else DirectImage
    form: Form = "shuffled" if _shuffles(problem, cpu) else _form_within_groups(problem, cpu)
    first = kind(problem, cpu, form)
    if form == "shuffled":  # whose tasks take whole vectors of groups
        first.leaner = lambda: kind(problem, cpu, _form_within_groups(problem, cpu))
    yield first
    if form != "broadcast" and word_values(problem, cpu, on_unit=False) > 1 and problem.src.dtype not in BYTES:
        yield kind(problem, cpu, "broadcast")
    if cpu.tile_unit and word_values(problem, cpu, on_unit=True) == (4 if problem.src.dtype in BYTES else 2):
        yield kind(problem, cpu, "broadcast", on_unit=True)


def _shuffles(problem: Problem, cpu: Cpu) -> bool:
    """Whether a vector takes several narrow groups."""
    inputs, outputs = problem.gemm_channels
    most = isa_constant(cpu, "kMostShuffled") * FLOAT32.itemsize // problem.wide.itemsize
    return problem.wide in FLOATS and problem.groups > 1 and 1 < inputs == outputs <= most and most % inputs == 0


def _form_within_groups(problem: Problem, cpu: Cpu) -> Form:
    """Few outputs leave lanes or registers idle, unless these take several inputs."""
    inputs, outputs = problem.gemm_channels
    lanes = isa_constant(cpu, "kVectorBytes") // problem.wide.itemsize
    most_shuffled = isa_constant(cpu, "kMostShuffled") if problem.wide == FLOAT32 else 1
    for_weights = problem.pass_ == "backward_weights"
    is_quicker = outputs < lanes and ceil_div(inputs, lanes) * (outputs + 2) < inputs
    if is_quicker and not for_weights and problem.src.dtype not in BYTES:
        return "dot"
    vectors = ceil_div(outputs, lanes)
    shuffle_factor = isa_constant(cpu, "kTileVectors") // vectors
    can_repeat = 1 < shuffle_factor <= most_shuffled and inputs % shuffle_factor == 0
    is_long = problem.geometry.y_pixels >= LEAST_REPEATED_PIXELS
    return "repeated" if can_repeat and (is_long if for_weights else vectors == 1) else "broadcast"
