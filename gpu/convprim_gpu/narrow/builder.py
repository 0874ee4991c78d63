"""From a plan of `cuda:narrow` to its kernels."""

import bisect
import math
from typing import Any

from convprim_conf.problem import Problem, ceil_div
from convprim_conf.runtime import Kernel, abi, by_name
from convprim_gpu.common.kernel import CudaKernel
from convprim_gpu.common.limits import PIECE_VALUES
from convprim_gpu.common.source import filter_constants
from convprim_gpu.hopper import wgmma
from convprim_gpu.hopper.box_builder import boxes_kernels, boxes_source, boxes_struct, pitches
from convprim_gpu.narrow.planner import ConvNarrowConf
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice


def source(problem: Problem, conf: ConvNarrowConf) -> str:
    g, bundles = problem.geometry, conf.bundles
    constants: dict[str, object] = {"kBundles": bundles.in_slice, "kBundleSteps": bundles.steps}
    if conf.layout.y_load is None:
        constants |= {"kBundleColumns": bundles.columns, "kOutVector": conf.out_vector}
        dtype = problem.src.dtype
        instruction = wgmma.wrapper(dtype, dtype, bundles.columns, limbs=False)
        return boxes_source("narrow", problem, conf, constants, instruction)
    constants |= {
        **filter_constants(problem),
        "kYLineBytes": conf.layout.y_load.line_channels * problem.src.dtype.itemsize,
        "kGroupInputs": g.x_channels,
        "kGroupOutputs": g.y_channels,
        "kBundleGroups": bundles.groups,
        "kColumnTiles": conf.column_tiles,
        "kColumnWarps": conf.column_warps,
        "kResidentThreads": conf.resident_threads,
    }
    return boxes_source("narrow", problem, conf, constants)


def _tap_table(problem: Problem, conf: ConvNarrowConf) -> dict[str, Any]:
    g, load, backward = problem.geometry, conf.layout.image_load, problem.kernel_pass == "backward_data"
    phases = problem.phases
    taps: list[tuple[int, tuple[int, ...], int]] = [(0, (), 0)]  # phase, place in the filter, and in the patch
    for axis, pitch in enumerate(pitches(load, problem.src.dtype.itemsize)[1:]):
        count, strips, along = phases[axis], load.strips if axis == 2 else 1, []
        for tap in range(g.taps[axis]):
            reach = tap * g.dilation[axis]
            if backward:  # the tap serves the one phase that brings this to a whole pixel of y
                reach = g.pad[axis] - conf.windows[axis].first * count - reach
            turn, strip = divmod(ceil_div(reach, count), strips)
            along.append((-reach % count, tap, strip * load.strip_bytes + turn * pitch))
        taps = [(phase * count + own, (*at, tap), place + far) for phase, at, place in taps for own, tap, far in along]
    served, filter_taps, places = zip(*sorted(taps), strict=True)
    starts = [bisect.bisect_left(served, phase) for phase in range(math.prod(phases) + 1)]
    by_phase = {"phases": phases, "phase_count": math.prod(phases), "phase_starts": starts}
    return by_name("TapTable", None, count=len(taps), places=places, filter_taps=filter_taps, **by_phase)


def build(problem: Problem, conf: ConvNarrowConf, device: CudaDevice) -> Kernel:
    headers.declare("narrow/params.h")
    boxes = boxes_struct(problem, conf, swizzles=True, bundle_outputs=conf.bundles.outputs)
    taps = None if conf.layout.y_load else _tap_table(problem, conf)
    tap_pieces = conf.bundles.columns * conf.layout.image_load.line_channels // PIECE_VALUES
    own = abi.new("NarrowConf", conf, boxes=boxes, taps=taps, tap_pieces=tap_pieces)
    return CudaKernel(problem, conf, device, "narrow", own, boxes_kernels(source(problem, conf), conf, device))
