"""Loads libconvprim_cuda, calls the driver through it, and turns its statuses into exceptions."""

from pathlib import Path
from typing import Any

from convprim_conf.problem import BackendError, OutOfMemoryError
from convprim_conf.runtime import abi

lib, find = abi.open_library("convprim_gpu.runtime.libconvprim_cuda", Path(__file__).with_name("library.h"))


def check(status: int) -> None:
    if status != abi.OK:
        message = abi.ffi.string(lib.cp_cuda_error()).decode(errors="replace")
        raise (OutOfMemoryError if status == abi.OUT_OF_MEMORY else BackendError)(message)


def written(ctype: str, function: Any, *arguments: Any) -> Any:
    """What a function of the library writes through its last parameter."""
    result = abi.ffi.new(f"{ctype}*")
    check(function(*arguments, result))
    return result[0]


def call(context: Any, name: str, *arguments: Any) -> None:
    """A function of the driver that takes up to four integers or pointers."""
    words = [abi.address(one) if isinstance(one, abi.ffi.CData) else one for one in arguments]
    check(lib.cp_cuda_call(context, name.encode(), abi.ffi.new("uintptr_t[4]", words)))


def query(ctype: str, context: Any, name: str, *arguments: Any) -> Any:
    """What a function of the driver writes through its first parameter."""
    result = abi.ffi.new(f"{ctype}*")
    call(context, name, result, *arguments)
    return result[0]
