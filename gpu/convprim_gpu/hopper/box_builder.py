"""The source and the C struct of the kernels that run box_ring.cuh."""

from collections.abc import Mapping, Sequence
from typing import Any

from convprim_conf.problem import Problem, ceil_div
from convprim_conf.runtime import by_name
from convprim_gpu.common.kernel import load_kernels
from convprim_gpu.common.source import convolution_source
from convprim_gpu.common.weights import part_pitch
from convprim_gpu.hopper.boxes import ConvBoxesConf, Load
from convprim_gpu.runtime.device import CudaDevice


def boxes_source(
    name: str, problem: Problem, conf: ConvBoxesConf, constants: Mapping[str, object], functions: str = ""
) -> str:
    layout = conf.layout
    shared = {"kJob": layout.job, "kLineBytes": layout.image_load.line_channels * problem.src.dtype.itemsize}
    if layout.y_load:
        shared |= {"kLimbs": 0, "kCorrects": False}
    file = f"{name}/{name}_{'weights' if layout.y_load else 'image'}.cu"
    return convolution_source(file, problem, {}, {**shared, **constants}, functions)


def boxes_kernels(source: str, conf: ConvBoxesConf, device: CudaDevice) -> dict[str, Any]:
    # Plans that differ in shared memory share the kernel, so it is allowed the most.
    reduce = "weights_reduce" if conf.layout.y_load else None
    return load_kernels(device, source, conf, "box_sums", reduce, device.facts.shared_bytes)


def pitches(load: Load, itemsize: int) -> tuple[int, int, int, int]:
    """The bytes of a sample, a plane, a line and a pixel, in one strip."""
    (planes, lines, pixels), pixel = load.extents, load.line_channels * itemsize
    return planes * lines * pixels * pixel, lines * pixels * pixel, pixels * pixel, pixel


def _box_load(load: Load, itemsize: int, place: int, steps: Sequence[int]) -> dict[str, Any]:
    """A row of the box starts a step after the last, or along w at the next entry of a strip."""
    sample, plane, line, pixel = pitches(load, itemsize)
    row_pitch = (steps[0] * plane, steps[1] * line, steps[2] // load.strips * pixel)
    return by_name("BoxLoad", load, place=place, sample_pitch=sample, row_pitch=row_pitch)


def boxes_struct(problem: Problem, conf: ConvBoxesConf, *, swizzles: bool, bundle_outputs: int = 0) -> dict[str, Any]:
    g, layout, itemsize = problem.geometry, conf.layout, problem.src.dtype.itemsize
    load, cut, outputs = layout.image_load, layout.cut, problem.gemm_channels[1]
    rows, step, first, _ = zip(*conf.windows, strict=True)
    image = _box_load(load, itemsize, 0, step)
    y = layout.y_load and _box_load(layout.y_load, itemsize, load.strips * load.strip_bytes, (1, 1, 1))
    loaded_bytes = cut.box[0] * (load.strips * image["sample_pitch"] + (y["sample_pitch"] if y else 0))
    fields = {"image": image, "y": y, "loaded_bytes": loaded_bytes, "line_pitch": pitches(load, itemsize)[2]}
    fields |= {"rows": rows, "step": step, "first": first, "depth_dilation": g.dilation[0]}
    fields |= {"box": cut.box, "box_count": cut.boxes, "boxes": map(ceil_div, rows, cut.box[1:])}
    fields |= {"job_count": cut.jobs, "jobs": map(ceil_div, cut.box[1:], layout.job)}
    fields |= {"out_channels": g.groups * outputs, "group_outputs": outputs, "bundle_outputs": bundle_outputs}
    fields |= {"out_size": problem.image_sizes[1], "part_pitch": part_pitch(g)}
    params = by_name("BoxParams", conf, layout, load, g, **fields)
    return by_name("BoxConf", conf, layout, params=params, swizzles=swizzles)
