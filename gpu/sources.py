"""The text that specialises each kernel. It never holds a batch or an image size, so new shapes reuse kernels."""

from collections.abc import Mapping

from convprim.conf.cuda_direct import ConvCudaDirectConf
from convprim.conf.cuda_simt import ConvSimtConf
from convprim.conf.cuda_sm90 import ConvSm90Conf, has_phases
from convprim.conf.dtypes import BFLOAT16, INT32, DType
from convprim.conf.problem import Problem, Slot

REORDER = '#include "reorder.cu"\n'


def simt(problem: Problem, conf: ConvSimtConf) -> str:
    a, b, out = _operands(problem)
    types = {
        "A": a.spec.dtype.name,
        "B": b.spec.dtype.name,
        "Out": out.spec.dtype.name,
        "Wide": "u32" if problem.wide == INT32 else problem.wide.name,
        "Coordinate": "i64" if conf.wide_coordinates else "int",
        "Chain": _chain(problem),
    }
    constants = {
        "kPass": f"Pass::{problem.kernel_pass}",
        "kPaddingMode": f"PaddingMode::{problem.geometry.padding_mode}",
        "kConjugateA": a.conjugated,
        "kConjugateB": b.conjugated,
        "kTileRows": conf.tile.rows,
        "kTileColumns": conf.tile.columns,
        "kTileDepth": conf.tile.depth,
        "kAVector": conf.a_loads.vector,
        "kALanesAlongDepth": conf.a_loads.along_depth,
        "kBVector": conf.b_loads.vector,
        "kBLanesAlongDepth": conf.b_loads.along_depth,
    }
    return _source("simt.cu", types, constants)


def bias_gradient(problem: Problem) -> str:
    assert problem.bias is not None
    types = {"In": problem.dst.dtype.name, "Out": problem.bias.dtype.name, "Wide": problem.wide.name}
    return _source("bias_gradient.cu", types, {})


def sm90(problem: Problem, conf: ConvSm90Conf) -> str:
    a, _, out = _operands(problem)
    for_weights = problem.pass_ == "backward_weights"
    constants = {
        "kPass": f"Pass::{problem.kernel_pass}",
        "kSpatialAxes": problem.rank,
        "kConsumers": conf.tile.consumers,
        "kSlabs": conf.tile.slabs,
        "kTileColumns": conf.tile.columns,
        "kStages": conf.stages,
        "kStore": f"Store::{conf.store}",
        **({"kIsSplit": conf.splits > 1} if for_weights else {"kHasPhases": has_phases(problem)}),
    }
    types = {"Out": out.spec.dtype.name, **({} if for_weights else {"Chain": _chain(problem)})}
    instruction = _wgmma(a.spec.dtype, conf.tile.columns, transposed=for_weights)
    return _source("sm90_weights.cu" if for_weights else "sm90_image.cu", types, constants, instruction)


def direct(problem: Problem, conf: ConvCudaDirectConf) -> str:
    g, for_weights = problem.geometry, problem.pass_ == "backward_weights"
    types = {name: slot.spec.dtype.name for name, slot in zip(("A", "B", "Out"), _operands(problem), strict=True)}
    types |= {"Wide": problem.wide.name} | ({} if for_weights else {"Chain": _chain(problem)})
    constants = {
        "kTaps": g.taps,
        "kStride": g.stride,
        "kDilation": g.dilation,
        "kRunAxis": conf.run_axis,
        "kRun": conf.block.run,
        "kInVector": conf.block.in_vector,
        "kOutVector": conf.block.out_vector,
        "kLanewise": conf.block.lanewise,
        **({"kWarpsShareTaps": conf.warps_share_taps} if for_weights else {"kPass": f"Pass::{problem.kernel_pass}"}),
    }
    return _source("direct_weights.cu" if for_weights else "direct_image.cu", types, constants)


def _operands(problem: Problem) -> tuple[Slot, Slot, Slot]:
    """The GEMM's A, B and output."""
    src, weights, dst, *_ = problem.slots
    x, y = (dst, src) if problem.transposed else (src, dst)
    return {"forward": (x, weights, y), "backward_data": (y, weights, x), "backward_weights": (x, y, weights)}[
        problem.kernel_pass
    ]


def _source(file: str, types: Mapping[str, str], constants: Mapping[str, object], functions: str = "") -> str:
    lines = [
        '#include "epilogue.cuh"',
        "namespace convprim {",
        *(f"using {name} = {value};" for name, value in types.items()),
        *(f"constexpr auto {name} = {_literal(value)};" for name, value in constants.items()),
        functions,
        "}",
        f'#include "{file}"',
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


def _wgmma(dtype: DType, width: int, transposed: bool) -> str:
    """PTX names each accumulator register, so the wrapper is written out for its width."""
    count = width // 2
    kind = "bf16" if dtype == BFLOAT16 else "f16"
    registers = ", ".join(f"%{index}" for index in range(count))
    bindings = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""
__device__ inline void multiply_add(float (&sums)[{count}], u64 a, u64 b, bool keep) {{
  asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{count + 2}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} "
               "{{{registers}}}, %{count}, %{count + 1}, keep, 1, 1, {transposed:d}, {transposed:d}; }}"
               : {bindings} : "l"(a), "l"(b), "r"(int(keep)));
}}"""
