"""`cuda:sm90` is an implicit GEMM on Hopper's tensor cores, fed by TMA."""

from convprim_conf.planning import FORWARD, HOPPER, Implementation, Layer, Repertoire, Sample
from convprim_conf.problem import BYTES, PASSES, Problem
from convprim_gpu.common.limits import TENSOR_CORE_TYPES
from convprim_gpu.sm90.builder import build
from convprim_gpu.sm90.planner import ConvSm90Conf, least_seconds, plan


def _reshape(layer: Layer, problem: Problem) -> Layer:
    has_bytes = problem.src.dtype in BYTES
    layer = layer.padded(64 if has_bytes else 32) if layer.groups > 1 else layer
    layer = layer._replace(batch=max(layer.batch, 1), groups=min(layer.groups, 8))
    return layer._replace(transposed=layer.transposed and not has_bytes).at_most(taps=7, stride=8, dilation=3)


def _threads_load(conf: ConvSm90Conf) -> bool:
    return conf.operands.copy_bytes > 0


_STRIDED = "mb3ic72ih13oc80kh3sh2ph1"
_SAMPLES = (
    Sample("halves", _STRIDED, "bfloat16"),
    Sample("limbs", _STRIDED, "float32", lambda c: c.operands.limbs == 3 and not c.operands.splits_ahead),
    Sample("split", "mb8ic64ih40oc72kh1", "float16", lambda c: c.schedule.splits > 1, passes=["backward_weights"]),
    Sample("lines", "mb2ic520ih5oc520kh3ph1", "bfloat16", lambda c: c.schedule.store == "by_lines", passes=PASSES[2:]),
    Sample("runs", "mb30ic64ih28oc58kh1", "bfloat16", lambda c: c.schedule.store == "by_runs", passes=FORWARD),
    Sample("odd-pixels", "mb90ic116ih28oc116kh1", "bfloat16", _threads_load, passes=PASSES[::2]),
    Sample("patches", "mb5ic3ih42oc80kh14sh14", "bfloat16", lambda c: c.patch_steps),
    Sample("patches-of-limbs", "mb5ic3ih45oc80kh15sh15", "float32", lambda c: c.patch_steps, layout="NCX"),
    Sample("planes", "mb3ic72ih12oc80kh1", "float16", lambda c: c.padded_plane, layout="NCX"),
    Sample("planes-of-limbs", "mb3ic72ih12oc80kh1", "float32", lambda c: c.padded_plane, passes=FORWARD, layout="NCX"),
    Sample("unaligned-planes", "mb40ic136ih14oc80kh1", "bfloat16", _threads_load, passes=PASSES[1:2], layout="NCX"),
    Sample("odd-planes", "mb40ic136ih13oc80kh1", "float32", _threads_load, passes=PASSES[::2], layout="NCX"),
    Sample("copied", "mb3ic72ih13oc80kh3ph1", "bfloat16", lambda c: not c.padded_plane, passes=FORWARD, layout="NCX"),
    Sample("8-bit", "mb3ic72ih13oc80kh3ph1", "int8", passes=FORWARD),
)
_TAKES = Repertoire(_reshape, TENSOR_CORE_TYPES, padding_mode_passes=(), samples=_SAMPLES)
SM90 = Implementation("cuda:sm90", plan, build, _TAKES, least_seconds, HOPPER)
