"""The source and the C struct of the kernels that run box_ring.cuh."""

from collections.abc import Mapping
from typing import Any

from convprim_conf.problem import Problem
from convprim_conf.runtime import by_name
from convprim_gpu.common.source import convolution_source
from convprim_gpu.hopper.boxes import ConvBoxesConf
from convprim_gpu.runtime.device import CudaDevice


def boxes_source(
    name: str, problem: Problem, conf: ConvBoxesConf, constants: Mapping[str, object], functions: str = ""
) -> str:
    shared = {"kJob": conf.job, "kLineBytes": conf.image_load.line_channels * problem.src.dtype.itemsize}
    if conf.y_load:
        shared |= {"kLimbs": 0, "kCorrects": False}
    file = f"{name}/{name}_{'weights' if conf.y_load else 'image'}.cu"
    return convolution_source(file, problem, {}, {**shared, **constants}, functions)


def boxes_struct(text: str, conf: ConvBoxesConf, device: CudaDevice, outputs: int = 0, columns: int = 0) -> Any:
    # Plans that differ in shared memory share the kernel, so it is allowed the most.
    sums = device.function(text, "box_sums", device.facts.shared_bytes)
    reduce = conf.y_load and device.function(text, "weights_reduce")
    return by_name("cp_boxes_conf", conf, sums=sums, reduce=reduce, bundle_outputs=outputs, bundle_columns=columns)
