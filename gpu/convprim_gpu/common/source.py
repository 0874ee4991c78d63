"""The text that specialises each kernel. It never holds a batch or an image size, so new shapes reuse kernels."""

from collections.abc import Mapping

from convprim_conf.problem.dtypes import BFLOAT16, FLOAT16, INT32
from convprim_conf.problem.problem import Problem, Slot
from convprim_gpu.depthwise.planner import ConvDepthwiseConf
from convprim_gpu.direct.planner import ConvCudaDirectConf
from convprim_gpu.filter.planner import ConvFilterConf
from convprim_gpu.hopper import wgmma
from convprim_gpu.hopper.boxes import ConvBoxesConf
from convprim_gpu.narrow.planner import ConvNarrowConf
from convprim_gpu.simt.planner import ConvSimtConf
from convprim_gpu.sm80.planner import ConvSm80Conf
from convprim_gpu.sm90.planner import ConvSm90Conf

REORDER = '#include "convprim_gpu/runtime/reorder.cu"\n'


def simt(problem: Problem, conf: ConvSimtConf) -> str:
    types = {"Wide": _sum_type(problem), "Coordinate": "i64" if conf.wide_coordinates else "int"}
    constants = {
        "kScatters": problem.scatters,
        "kConjugateA": _operands(problem)[0].conjugated,
        "kTileRows": conf.tile.rows,
        "kTileColumns": conf.tile.columns,
        "kTileDepth": conf.tile.depth,
        "kAVector": conf.a_loads.vector,
        "kALanesAlongDepth": conf.a_loads.along_depth,
        "kBVector": conf.b_loads.vector,
        "kBLanesAlongDepth": conf.b_loads.along_depth,
    }
    return _convolution("simt/simt.cu", problem, types, constants)


def bias_gradient(problem: Problem) -> str:
    assert problem.bias is not None
    types = {"In": problem.dst.dtype.name, "Out": problem.bias.dtype.name, "Wide": problem.wide.name}
    return _source("reductions/bias_gradient.cu", types, {})


def sm80(problem: Problem, conf: ConvSm80Conf) -> str:
    types = {"Half": (FLOAT16 if problem.src.dtype == FLOAT16 else BFLOAT16).name}
    constants = {
        "kLimbs": conf.limbs,
        "kRowWarps": conf.warps.rows,
        "kColumnWarps": conf.warps.columns,
        "kDepthWarps": conf.warps.depths,
        "kRowTiles": conf.warps.row_tiles,
        "kColumnTiles": conf.warps.column_tiles,
        "kStages": conf.stages,
        "kResidentBlocks": conf.resident_blocks,
        "kGather": f"Gather::{conf.gather}",
    }
    if problem.pass_ == "backward_weights":
        return _convolution(
            "sm80/sm80_weights.cu",
            problem,
            types,
            constants | {"kCorrects": conf.limbs > 0, "kYGather": f"Gather::{conf.y_gather}"},
        )
    own = {
        "kHasOneChunk": conf.chunks == 1,
        "kFolds": any(band.fold > 1 for band in conf.bands),
        "kChannelsLast": problem.channels_last,
        "kOutVector": conf.out_vector,
    }
    types["Sum"] = _sum_type(problem)
    types["Running"] = "u32" if conf.adds_integers else "float"
    types["Staged"] = types["Half" if conf.stages_rounded else "Sum"]
    return _convolution("sm80/sm80_image.cu", problem, types, constants | own)


def sm90(problem: Problem, conf: ConvSm90Conf) -> str:
    a, b, _ = _operands(problem)
    for_weights = problem.pass_ == "backward_weights"
    transposed = (not for_weights, False) if conf.padded_plane else (for_weights, for_weights)
    constants = {
        "kLimbs": conf.limbs,
        "kSpatialAxes": problem.rank,
        "kConsumers": conf.tile.consumers,
        "kSlabs": conf.tile.slabs,
        "kTileColumns": conf.tile.columns,
        "kStageDepth": conf.stage_depth,
        "kStages": conf.stages,
        "kStore": f"Store::{conf.store}",
        "kSlides": conf.tile.slides,
        "kPlanar": conf.padded_plane > 0,
        "kSplitsB": conf.splits_b,
        "kADepthAcrossLines": transposed[0],
        "kBDepthAcrossLines": transposed[1],
        **(
            {"kIsSplit": conf.reduces, "kCorrects": conf.corrects}
            if for_weights
            else {"kHasPhases": problem.has_phases}
        ),
    }
    width = conf.tile.columns * (conf.tile.slabs if conf.tile.slides and for_weights else 1)
    instruction = wgmma.wrapper(a.spec.dtype, b.spec.dtype, width, limbs=conf.limbs > 0, transposed=transposed)
    file = "sm90/sm90_weights.cu" if for_weights else "sm90/sm90_image.cu"
    return _convolution(file, problem, {"Sum": _sum_type(problem)}, constants, instruction)


def direct(problem: Problem, conf: ConvCudaDirectConf) -> str:
    for_weights = problem.pass_ == "backward_weights"
    constants = {
        **_filter(problem),
        "kRunAxis": conf.run_axis,
        "kRun": conf.block.run,
        "kInVector": conf.block.in_vector,
        "kOutVector": conf.block.out_vector,
        "kLanewise": conf.block.lanewise,
        **({"kWarpsShareTaps": conf.warps_share_taps} if for_weights else {}),
    }
    file = "direct/direct_weights.cu" if for_weights else "direct/direct_image.cu"
    return _convolution(file, problem, {"Wide": problem.wide.name}, constants)


def filter_planes(problem: Problem, conf: ConvFilterConf) -> str:
    constants = {
        **_filter(problem),
        "kRun": conf.tile.run,
        "kColumnWarps": conf.tile.column_warps,
        "kResidentBlocks": conf.resident_blocks,
    }
    return _convolution("filter/filter.cu", problem, {}, constants)


def depthwise(problem: Problem, conf: ConvDepthwiseConf) -> str:
    g, backward = problem.geometry, problem.kernel_pass == "backward_data"
    leads = (pad - window.first * stride for pad, window, stride in zip(g.pad, conf.windows, g.stride, strict=True))
    constants = {
        **_filter(problem),
        "kLead": tuple(lead * backward for lead in leads),
        "kVector": conf.out_vector,
        "kResidentThreads": conf.resident_threads,
    }
    return _over_boxes("depthwise", problem, conf, constants)


def narrow(problem: Problem, conf: ConvNarrowConf) -> str:
    g, bundles = problem.geometry, conf.bundles
    constants: dict[str, object] = {"kBundles": bundles.in_slice, "kBundleSteps": bundles.steps}
    if conf.y_load is None:
        constants |= {"kBundleColumns": bundles.columns, "kOutVector": conf.out_vector}
        dtype = problem.src.dtype
        instruction = wgmma.wrapper(dtype, dtype, bundles.columns, limbs=False)
        return _over_boxes("narrow", problem, conf, constants, instruction)
    constants |= {
        **_filter(problem),
        "kYLineBytes": conf.y_load.line_channels * problem.src.dtype.itemsize,
        "kGroupInputs": g.x_channels,
        "kGroupOutputs": g.y_channels,
        "kBundleGroups": bundles.groups,
        "kColumnTiles": conf.column_tiles,
        "kColumnWarps": conf.column_warps,
        "kResidentThreads": conf.resident_threads,
    }
    return _over_boxes("narrow", problem, conf, constants)


def _filter(problem: Problem) -> dict[str, object]:
    g = problem.geometry
    return {"kTaps": g.taps, "kStride": g.stride, "kDilation": g.dilation}


def _over_boxes(
    name: str, problem: Problem, conf: ConvBoxesConf, constants: Mapping[str, object], functions: str = ""
) -> str:
    shared = {"kJob": conf.job, "kLineBytes": conf.image_load.line_channels * problem.src.dtype.itemsize}
    if conf.y_load:
        shared |= {"kLimbs": 0, "kCorrects": False}
    file = f"{name}/{name}_{'weights' if conf.y_load else 'image'}.cu"
    return _convolution(file, problem, {}, {**shared, **constants}, functions)


def _convolution(
    file: str, problem: Problem, types: Mapping[str, str], constants: Mapping[str, object], functions: str = ""
) -> str:
    """Adds what every convolution kernel is given."""
    a, b, out = _operands(problem)
    shared_types = {
        "A": a.spec.dtype.name,
        "B": b.spec.dtype.name,
        "Out": out.spec.dtype.name,
        "Chain": _chain(problem),
    }
    shared_constants = {
        "kPass": f"Pass::{problem.kernel_pass}",
        "kBackward": problem.kernel_pass == "backward_data",
        "kPaddingMode": f"PaddingMode::{problem.geometry.padding_mode}",
        "kConjugateB": b.conjugated,
    }
    return _source(file, {**shared_types, **types}, {**shared_constants, **constants}, functions)


def _sum_type(problem: Problem) -> str:
    """Integer sums are unsigned, since they must wrap."""
    return "u32" if problem.wide == INT32 else problem.wide.name


def _operands(problem: Problem) -> tuple[Slot, Slot, Slot]:
    """The GEMM's A, B and output."""
    src, weights, dst, *_ = problem.slots
    x, y = (dst, src) if problem.transposed else (src, dst)
    return {"forward": (x, weights, y), "backward_data": (y, weights, x), "backward_weights": (x, y, weights)}[
        problem.kernel_pass
    ]


def _source(file: str, types: Mapping[str, str], constants: Mapping[str, object], functions: str = "") -> str:
    lines = [
        '#include "convprim_gpu/common/epilogue.cuh"',
        "namespace convprim {",
        *(f"using {name} = {value};" for name, value in types.items()),
        *(f"[[maybe_unused]] constexpr auto {name} = {_literal(value)};" for name, value in constants.items()),
        functions,
        "}",
        f'#include "convprim_gpu/{file}"',
    ]
    return "\n".join(lines) + "\n"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "PerAxis{{" + ", ".join(map(str, value)) + "}}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _chain(problem: Problem) -> str:
    steps = [
        f"Unary<op::{op.kind}>"
        if slot is None
        else f"Binary<op::{op.kind}, {problem.slots[slot].spec.dtype.name}, Per::{op.per}>"
        for op, slot in problem.epilogue
    ]
    return f"Steps<{', '.join(steps)}>"
