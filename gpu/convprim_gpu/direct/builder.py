"""From a plan of `cuda:direct` to its kernels."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import Kernel, by_name
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.source import convolution_source, filter_constants
from convprim_gpu.direct.planner import ConvCudaDirectConf
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvCudaDirectConf) -> str:
    for_weights = problem.pass_ == "backward_weights"
    constants = {
        **filter_constants(problem),
        "kRunAxis": conf.run_axis,
        "kRun": conf.block.run,
        "kInVector": conf.block.in_vector,
        "kOutVector": conf.block.out_vector,
        "kLanewise": conf.block.lanewise,
        **({"kWarpsShareTaps": conf.warps_share_taps} if for_weights else {}),
    }
    file = "direct/direct_weights.cu" if for_weights else "direct/direct_image.cu"
    return convolution_source(file, problem, {"Wide": problem.wide.name}, constants)


def build(problem: Problem, conf: ConvCudaDirectConf, device: CudaDevice) -> Kernel:
    text = source(problem, conf)
    sums, reduce = device.function(text, "direct_sums"), conf.parts and device.function(text, "direct_reduce")
    vectors = {"in_vector": conf.block.in_vector, "out_vector": conf.block.out_vector}
    own = by_name("cp_cuda_direct_conf", conf, sums=sums, reduce=reduce, **vectors)
    return CudaKernel(problem, "cuda_direct", conf, device, text, cuda_direct=own)
