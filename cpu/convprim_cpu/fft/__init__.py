"""`cpu:fft` takes large filters by overlap-save, on NumPy's transforms."""

from convprim_conf.planning import FLOAT_TYPES, FORWARD, Implementation, Layer, Repertoire
from convprim_conf.problem import Problem
from convprim_cpu.fft.kernel import FftKernel
from convprim_cpu.fft.planner import MOST_CHANNELS, least_seconds, plan


def _reshape(layer: Layer, problem: Problem) -> Layer:
    inputs, outputs = (min(count, MOST_CHANNELS) for count in (layer.inputs, layer.outputs))
    layer = layer.at_most(taps=2**31, stride=1, dilation=1)
    return layer._replace(transposed=False, groups=min(layer.groups, 4), inputs=inputs, outputs=outputs)


_TAKES = Repertoire(_reshape, (*FLOAT_TYPES, "complex64", "complex128"), ("NCX", "NXC"), FORWARD, FORWARD, "auto")
FFT = Implementation("cpu:fft", plan, FftKernel, _TAKES, least_seconds, scatters=True)
