"""`cuda:fft` takes large filters by overlap-save, on cuFFT's transforms."""

from convprim_conf.planning import FORWARD, Gpu, Implementation, Sample, overlap_save, require
from convprim_conf.problem import Problem
from convprim_gpu.fft import cufft, planner
from convprim_gpu.fft.builder import build
from convprim_gpu.runtime.nvrtc import INSTALL_ADVICE


def _plan(problem: Problem, gpu: Gpu, limit: int | None) -> planner.ConvFftConf:
    conf = planner.plan(problem, gpu, limit)
    require(cufft.library() is not None, f"needs cuFFT; {INSTALL_ADVICE}")
    return conf


_SAMPLE = Sample("image", "g2mb2ic4ih70oc6kh9ph4", "float32", passes=FORWARD, layout="NCX", algorithm="auto")
FFT = Implementation("cuda:fft", _plan, build, overlap_save.TAKES._replace(samples=(_SAMPLE,)), planner.least_seconds)
