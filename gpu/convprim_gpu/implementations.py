"""The CUDA implementations. Where two are expected to be equally fast, the earlier wins."""

from convprim_gpu import depthwise, direct, fft, filter, narrow, simt, sm80, sm90

ALL = (sm90.SM90, depthwise.DEPTHWISE, narrow.NARROW, sm80.SM80, filter.FILTER, direct.DIRECT, simt.SIMT, fft.FFT)
