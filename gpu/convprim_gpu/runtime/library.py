"""Loads libconvprim_cuda, and turns its statuses into exceptions."""

from pathlib import Path

from convprim_conf.problem import BackendError, OutOfMemoryError
from convprim_conf.runtime import abi

lib = abi.open_library("convprim_gpu.runtime.libconvprim_cuda", Path(__file__).with_name("library.h"))


def check(status: int) -> None:
    if status != abi.OK:
        message = abi.ffi.string(lib.cp_cuda_error()).decode(errors="replace")
        raise (OutOfMemoryError if status == abi.OUT_OF_MEMORY else BackendError)(message)
