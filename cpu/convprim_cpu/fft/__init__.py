"""`cpu:fft` takes large filters by overlap-save, on NumPy's transforms."""

from convprim_conf.planning import Implementation, overlap_save
from convprim_cpu.fft.kernel import FftKernel
from convprim_cpu.fft.planner import least_seconds, plan

FFT = Implementation("cpu:fft", plan, FftKernel, overlap_save.TAKES, least_seconds, scatters=True)
