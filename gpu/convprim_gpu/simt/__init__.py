"""`cuda:simt` is one implicit GEMM on the plain cores, which takes every problem."""

from convprim_conf.planning import FORWARD, Implementation, Repertoire, Sample
from convprim_gpu.simt.builder import build
from convprim_gpu.simt.planner import least_seconds, plan

_POINTWISE = "mb3ic72ih12oc80kh1"
_SAMPLES = (
    Sample("float32", "mb3ic72ih13oc80kh3sh2ph1", "float32"),
    Sample("split", "mb1ic512ih4oc24kh3ph1", "float64", lambda c: c.splits > 1, passes=FORWARD, layout="NCX"),
    Sample("whole", _POINTWISE, "float16", lambda c: c.splits == 1, passes=FORWARD, scratchpad_limit=0, layout="NCX"),
    Sample("complex", "mb2ic3ih21oc16kh5sh2ph2", "complex64", passes=["backward_data"], padding_mode="reflect"),
    Sample("8-bit", "mb2ic3ih21oc16kh5sh2ph2", "int8", passes=FORWARD),
)
_TAKES = Repertoire(samples=_SAMPLES)
SIMT = Implementation("cuda:simt", plan, build, _TAKES, least_seconds, scatters=True)
