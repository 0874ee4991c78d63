"""`cuda:depthwise` is for depthwise layers whose filters fit in a thread's registers."""

from convprim_conf.planning import FORWARD, HOPPER, Implementation, Layer, Repertoire, Sample
from convprim_conf.problem import Problem, round_up
from convprim_gpu.depthwise.builder import build
from convprim_gpu.depthwise.planner import plan


def _reshape(layer: Layer, problem: Problem) -> Layer:
    groups = round_up(layer.groups * layer.inputs, 8)
    layer = Layer(layer.transposed, max(layer.batch, 1), groups, 1, 1, layer.axes[-2:])
    return layer.at_most(taps=7, stride=4, dilation=3)


_SAMPLES = (
    Sample("halves", "g24mb3ic24ih19oc24kh3sh2ph1", "float16"),
    Sample("float32", "g24mb3ic24ih19oc24kh5ph2", "float32", passes=FORWARD),
)
_TAKES = Repertoire(_reshape, ("float32", "float16", "bfloat16"), ("NXC",), padding_mode_passes=(), samples=_SAMPLES)
DEPTHWISE = Implementation("cuda:depthwise", plan, build, _TAKES, cards=HOPPER)
