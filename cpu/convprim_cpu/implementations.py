"""The CPU implementations. Where two are expected to be equally fast, the earlier wins."""

from convprim_cpu import depthwise, direct, fft, gemm, reference, rows, winograd

ALL = (
    direct.DIRECT,
    depthwise.DEPTHWISE,
    winograd.WINOGRAD,
    rows.ROWS,
    fft.FFT,
    gemm.IM2COL,
    gemm.GEMM,
    reference.REFERENCE,
)
