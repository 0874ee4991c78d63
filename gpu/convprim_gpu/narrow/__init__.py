"""`cuda:narrow` is for 16-bit layers with up to 64 channels in a group."""

from convprim_conf.planning import FORWARD, HOPPER, Implementation, Layer, Repertoire, Sample
from convprim_conf.problem import Problem, round_up
from convprim_gpu.narrow.builder import build
from convprim_gpu.narrow.planner import least_seconds, plan


def _reshape(layer: Layer, problem: Problem) -> Layer:
    layer = layer.thinned(32)._replace(batch=max(layer.batch, 1))
    joins_groups = max(layer.inputs, layer.outputs) <= 4
    layer = layer._replace(groups=round_up(layer.groups, 8)) if joins_groups else layer.padded(8)
    if len(layer.axes) == 3:
        return layer.at_most(taps=3, stride=2, dilation=1)
    return layer.at_most(taps=5, stride=3, dilation=3)


_SAMPLES = (
    Sample("groups", "g10mb3ic80ih13oc80kh3sh2ph1", "bfloat16"),
    Sample("volume", "mb2ic16id7oc24kd3pd1", "float16", passes=FORWARD),
)
_TAKES = Repertoire(_reshape, ("bfloat16", "float16"), ("NXC",), padding_mode_passes=(), samples=_SAMPLES)
NARROW = Implementation("cuda:narrow", plan, build, _TAKES, least_seconds, HOPPER)
