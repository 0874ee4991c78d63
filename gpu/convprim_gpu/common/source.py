"""The text that specialises each kernel. It never holds a batch or an image size, so new shapes reuse kernels."""

from collections.abc import Mapping

from convprim_conf.problem import INT32, Problem, Slot


def filter_constants(problem: Problem) -> dict[str, object]:
    g = problem.geometry
    return {"kTaps": g.taps, "kStride": g.stride, "kDilation": g.dilation}


def convolution_source(
    file: str, problem: Problem, types: Mapping[str, str], constants: Mapping[str, object], functions: str = ""
) -> str:
    """Adds what every convolution kernel is given."""
    a, b, out = gemm_operands(problem)
    operands = {"A": a.spec.dtype.name, "B": b.spec.dtype.name, "Out": out.spec.dtype.name, "Chain": _chain(problem)}
    shared_constants = {
        "kPass": f"Pass::{problem.kernel_pass}",
        "kBackward": problem.kernel_pass == "backward_data",
        "kPaddingMode": f"PaddingMode::{problem.geometry.padding_mode}",
        "kConjugateB": b.conjugated,
    }
    return kernel_source(file, {**operands, **types}, {**shared_constants, **constants}, functions)


def sum_type(problem: Problem) -> str:
    """Integer sums are unsigned, since they must wrap."""
    return "u32" if problem.wide == INT32 else problem.wide.name


def gemm_operands(problem: Problem) -> tuple[Slot, Slot, Slot]:
    """The GEMM's A, B and output."""
    src, weights, dst, *_ = problem.slots
    x, y = (dst, src) if problem.transposed else (src, dst)
    by_pass = {"forward": (x, weights, y), "backward_data": (y, weights, x), "backward_weights": (x, y, weights)}
    return by_pass[problem.kernel_pass]


def kernel_source(file: str, types: Mapping[str, str], constants: Mapping[str, object], functions: str = "") -> str:
    lines = [
        '#include "convprim_gpu/common/epilogue.cuh"',
        f'#include "convprim_gpu/{file.partition("/")[0]}/params.h"',
        *(f"using {name} = {value};" for name, value in types.items()),
        *(f"[[maybe_unused]] constexpr auto {name} = {_literal(value)};" for name, value in constants.items()),
        functions,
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
