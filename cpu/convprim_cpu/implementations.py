"""The CPU implementations. Where two are expected to be equally fast, the earlier wins."""

from convprim_cpu import depthwise, direct, fft, gemm, reference, rows, winograd
from convprim_cpu.recast.squeezed import squeezing

_NATIVE = (direct.DIRECT, depthwise.DEPTHWISE, winograd.WINOGRAD, rows.ROWS, fft.FFT, gemm.IM2COL, gemm.GEMM)
ALL = (*map(squeezing, _NATIVE), reference.REFERENCE)
