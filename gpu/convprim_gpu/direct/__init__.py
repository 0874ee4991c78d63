"""`cuda:direct` keeps a line of the image in registers, for depthwise layers, filters and few channels."""

from convprim_conf.planning import FLOAT_TYPES, NOT_BACKWARD_DATA, Implementation, Layer, Repertoire, Sample
from convprim_conf.problem import Problem
from convprim_gpu.direct.builder import build
from convprim_gpu.direct.planner import least_seconds, plan


def _reshape(layer: Layer, problem: Problem) -> Layer:
    return layer.thinned(32).at_most(taps=15, stride=4, dilation=3)


_STEM = "mb2ic3ih21oc16kh5sh2ph2"
_SAMPLES = (
    Sample("lanewise", "g24mb3ic24ih19oc24kh3sh2ph1", "bfloat16", lambda c: c.block.lanewise),
    Sample("stem", _STEM, "float32", passes=NOT_BACKWARD_DATA, layout="NCX", padding_mode="symmetric"),
)
_TAKES = Repertoire(_reshape, FLOAT_TYPES, padding_mode_passes=NOT_BACKWARD_DATA, samples=_SAMPLES)
DIRECT = Implementation("cuda:direct", plan, build, _TAKES, least_seconds)
