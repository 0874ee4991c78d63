"""`cuda:filter` runs one filter over each plane of an image."""

from convprim_conf.planning import AMPERE_AND_LATER, FORWARD, Implementation, Layer, Repertoire, Sample
from convprim_conf.problem import PASSES, Problem
from convprim_gpu.filter.builder import build
from convprim_gpu.filter.planner import plan


def _reshape(layer: Layer, problem: Problem) -> Layer:
    """Its one pass is also the backward-data of a transposed layer."""
    groups = 1 if problem.channels_last else layer.groups * layer.inputs
    layer = Layer(problem.pass_ == "backward_data", layer.batch, groups, 1, 1, layer.axes)
    return layer.at_most(taps=15, stride=1, dilation=3)


_SAMPLES = (
    Sample("image", "g3mb2ic3ih70oc3kh5ph2", "float32", passes=FORWARD, layout="NCX"),
    Sample("volume", "mb2ic1id11oc1kd3pd1", "float64", passes=FORWARD, layout="NCX", padding_mode="wrap"),
)
_TAKES = Repertoire(_reshape, ("float32", "float64"), ("NCX", "NXC"), PASSES[:2], FORWARD, samples=_SAMPLES)
FILTER = Implementation("cuda:filter", plan, build, _TAKES, cards=AMPERE_AND_LATER)
