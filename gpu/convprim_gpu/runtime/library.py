"""Loads libconvprim_cuda, and turns its statuses into exceptions."""

from pathlib import Path

from convprim.conf import abi
from convprim.conf.errors import BackendError, OutOfMemoryError

lib = abi.open_library("convprim.gpu.libconvprim_cuda", Path(__file__).parent / "convprim_cuda.h")


def check(status: int) -> None:
    if status != abi.OK:
        message = abi.ffi.string(lib.cp_cuda_error()).decode(errors="replace")
        raise (OutOfMemoryError if status == abi.OUT_OF_MEMORY else BackendError)(message)
