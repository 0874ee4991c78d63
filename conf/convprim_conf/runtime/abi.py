"""The constants and the C structs of abi.h."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cffi import FFI

from convprim_conf.problem.dtypes import DType
from convprim_conf.problem.errors import BackendError
from convprim_conf.problem.problem import Problem, Slot, kernel_shape
from convprim_conf.problem.spec import dense_strides, nbytes

if TYPE_CHECKING:
    from convprim_conf.runtime.scratchpad import Scratch

ffi: Any = FFI()


def declare(header: Path) -> None:
    """Hands cffi a header, less what only a compiler understands."""
    ffi.cdef(re.sub(r'^(#.*|extern "C" \{|\}  // extern "C")$|CP_EXPORT', "", header.read_text(), flags=re.MULTILINE))


def open_library(module: str, header: Path) -> Any:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise BackendError(f"the shared library {module} is missing; reinstall convprim")
    declare(header)
    return ffi.dlopen(spec.origin)


declare(Path(__file__).parent / "abi.h")


@functools.cache
def constant(enum: str, name: str) -> int:
    value: int = ffi.typeof(enum).relements[f"CP_{name.upper()}"]
    return value


OK, NEEDS_CHECKS, OUT_OF_MEMORY = (constant("cp_status", name) for name in ("ok", "needs_checks", "out_of_memory"))


def shared_size(name: str) -> int:
    return constant("cp_size", name)


@functools.cache
def dtype_code(dtype: DType) -> int:
    return constant("cp_dtype", dtype.name)


def access(slot: Slot, strides: Sequence[int], dtype: DType) -> tuple[int, list[int], float, int, bool]:
    """The `cp_access` of an array with these strides in elements. A unit axis gets stride 0, whatever it had."""
    shape = kernel_shape(slot.spec.shape, slot.axes)
    steps = [0 if axis is None or size == 1 else strides[axis] for axis, size in zip(slot.axes, shape, strict=True)]
    origin = 0
    if slot.flipped:
        origin = sum((size - 1) * step for size, step in zip(shape[2:], steps[2:], strict=True))
        steps[2:] = [-step for step in steps[2:]]
    return origin, steps, 0.0, dtype.itemsize, dtype.kind == "i"


def problem_struct(problem: Problem) -> dict[str, Any]:
    slots = [
        (
            dtype_code(s.spec.dtype),
            s.written,
            s.may_be_out,
            s.conjugated,
            nbytes(s.spec),
            access(s, dense_strides(s.spec.shape), s.spec.dtype),
        )
        for s in problem.slots
    ]
    epilogue = [
        (constant("cp_post_op_kind", op.kind), -1 if slot is None else slot, *op.alpha_beta)
        for op, slot in problem.epilogue
    ]
    return {
        "geometry": {own.name: getattr(problem.geometry, own.name) for own in fields(problem.geometry)}
        | {"padding_mode": constant("cp_padding_mode", problem.geometry.padding_mode)},
        "pass": constant("cp_pass", problem.kernel_pass),
        "transposed": problem.transposed,
        "accumulate": problem.accumulate,
        "scatter_rows": problem.scatter_rows if problem.scatters else -1,
        "wide": dtype_code(problem.wide),
        "slot_count": len(slots),
        "step_count": len(epilogue),
        "slots": slots,
        "epilogue": epilogue,
    }


def regions(scratch: "Scratch", names: Iterable[str]) -> dict[str, tuple[int, int]]:
    booked = {region.name: (region.offset, region.nbytes) for region in scratch.regions}
    return {name: booked.get(name, (-1, 0)) for name in names}


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))
