"""The constants and the C structs of abi.h."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cffi import FFI

from convprim_conf.problem import BackendError, DType, Problem, Slot, dense_strides, nbytes
from convprim_conf.problem.dtypes import TYPE_TABLE
from convprim_conf.problem.problem import kernel_shape

ffi: Any = FFI()
# A backend's own rules for `by_name`: how a value becomes a C type, and the fields of a struct that native code fills.
CONVERTERS: dict[str, Callable[[Any], Any]] = {}
LEFT_OUT: dict[str, list[str]] = {}
_ABSENT = object()


def declare(header: Path) -> None:
    """Hands cffi a header, less what only a compiler understands."""
    ffi.cdef(re.sub(r'^(#.*|extern "C" \{|\}  // extern "C")$|CP_EXPORT', "", header.read_text(), flags=re.MULTILINE))


def open_library(module: str, header: Path) -> tuple[Any, Callable[[str], Any]]:
    """The library, and a function from any symbol's name to its address; cffi finds only those declared to it."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise BackendError(f"the shared library {module} is missing; reinstall convprim")
    declare(header)
    symbols = ctypes.CDLL(spec.origin)
    find = functools.cache(lambda name: ffi.cast("void*", ctypes.addressof(ctypes.c_char.in_dll(symbols, name))))
    return ffi.dlopen(spec.origin), find


ffi.cdef(f"typedef enum {{ {', '.join(row[0] for row in TYPE_TABLE)} }} cp_dtype;")
declare(Path(__file__).with_name("abi.h"))
declare(Path(__file__).with_name("entry_point.h"))


@functools.cache
def constant(enum: str, name: str | DType) -> int:
    value: int = ffi.typeof(enum).relements[f"CP_{str(name).upper()}"]
    return value


OK, NEEDS_CHECKS, OUT_OF_MEMORY = (constant("cp_status", name) for name in ("ok", "needs_checks", "out_of_memory"))


def shared_size(name: str) -> int:
    return constant("cp_size", name)


def by_name(struct: str, source: Any, *others: Any, **given: Any) -> dict[str, Any]:
    """What `ffi.new` takes for a C struct. A field that is not given is the attribute of `source` with its name.

    Where `source` lacks it, the first of `others` that has it serves.
    An enum's field takes a name, a `cp_region` is looked up in `source.scratch`, and None leaves zeros.
    """
    values = {}
    for name, convert in _fields(struct):
        if convert is _region:
            values[name] = _region(source.scratch.regions, name)
            continue
        if name in given:
            value = given.pop(name)
        else:
            value = _attribute(name, source, others) if others else getattr(source, name)
        if value is not None:
            values[name] = convert(value) if convert else value
    return values | given  # cffi refuses a name that is left over


def new(struct: str, *sources: Any, **given: Any) -> Any:
    return ffi.new(f"{struct}*", by_name(struct, *sources, **given))


def _attribute(name: str, source: Any, others: Iterable[Any]) -> Any:
    for other in others:
        if (value := getattr(source, name, _ABSENT)) is not _ABSENT:
            return value
        source = other
    return getattr(source, name)


@functools.cache
def _fields(struct: str) -> list[tuple[str, Any]]:
    left_out = LEFT_OUT.get(struct, ())
    return [(name, _converter(field.type)) for name, field in ffi.typeof(struct).fields if name not in left_out]


def _converter(ctype: Any) -> Callable[..., Any] | None:
    """None if cffi takes the value as it is."""
    if ctype.cname in CONVERTERS:
        return CONVERTERS[ctype.cname]
    if ctype.kind == "enum":
        return lambda value: constant(ctype.cname, value)
    if ctype.cname == "cp_region":
        return _region
    if ctype.kind == "struct":
        return lambda value: value if isinstance(value, dict | ffi.CData) else by_name(ctype.cname, value)
    each = _converter(ctype.item) if ctype.kind == "array" else None
    return None if each is None else lambda values: [each(value) for value in values]


def _region(regions: Iterable[Any], name: str) -> dict[str, int]:
    for region in regions:
        if region.name == name:
            return {"offset": region.offset, "pitch": region.pitch}
    return {"offset": -1}


def access(slot: Slot, strides: Sequence[int], dtype: DType) -> dict[str, Any]:
    """The `cp_access` of an array with these strides in elements. A unit axis gets stride 0, whatever it had."""
    shape = kernel_shape(slot.spec.shape, slot.axes)
    steps = [0 if axis is None or size == 1 else strides[axis] for axis, size in zip(slot.axes, shape, strict=True)]
    origin = 0
    if slot.flipped:
        origin = sum((size - 1) * step for size, step in zip(shape[2:], steps[2:], strict=True))
        steps[2:] = [-step for step in steps[2:]]
    return {"origin": origin, "stride": steps, "element_bytes": dtype.itemsize, "is_signed": dtype.kind == "i"}


def problem_struct(problem: Problem) -> dict[str, Any]:
    slots = []
    for slot in problem.slots:
        spec = slot.spec
        dense = access(slot, dense_strides(spec.shape), spec.dtype)
        slots.append(by_name("cp_slot", slot, dtype=spec.dtype, bytes=nbytes(spec), dense=dense))
    epilogue = [
        by_name("cp_step", op, slot=-1 if slot is None else slot, alpha=op.alpha_beta[0], beta=op.alpha_beta[1])
        for op, slot in problem.epilogue
    ]
    rows = problem.scatter_rows if problem.scatters else -1
    lists = {"slots": slots, "slot_count": len(slots), "epilogue": epilogue, "step_count": len(epilogue)}
    return by_name("cp_problem", problem, scatter_rows=rows, quant=None, **lists, **{"pass": problem.kernel_pass})


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))
