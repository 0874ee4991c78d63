"""Loads libconvprim_torch, which holds the kernels that PyTorch's dispatcher calls."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from cffi import FFI

from convprim import BackendError, UnsupportedError

HAS_CUDA = torch.version.cuda is not None

ffi: Any = FFI()
_header = Path(__file__).with_name("library.h").read_text()
ffi.cdef(re.sub(r'^(#.*|extern "C" \{|\}  // extern "C")$|CPT_EXPORT', "", _header, flags=re.MULTILINE))
_spec = find_spec(f"{__name__}.libconvprim_torch")
if _spec is None:
    raise BackendError("the shared library libconvprim_torch is missing; reinstall convprim")
lib = ffi.dlopen(_spec.origin)


def check(failure: Any) -> None:
    if failure:
        raise UnsupportedError(f"can't work with PyTorch {torch.__version__}: {ffi.string(failure).decode()}")
