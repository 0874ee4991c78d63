"""Ways around PyTorch's dispatcher and compiler, whose trips into Python take longer than a small convolution."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Modes, transforms, tracers, wrapper tensors and other devices each add a key that is not among these.
_ORDINARY_KEYS = (
    *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
    *("ADInplaceOrView", "BackendSelect"),
)
_OTHER_KEYS = ~functools.reduce(
    operator.or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _ORDINARY_KEYS)
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def untraced(function: _Function) -> _Function:
    """After a graph break, torch.compile would trace it. torch.compiler.disable takes a second or more to import."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def may_skip_dispatcher(tensors: tuple[Tensor, ...]) -> bool:
    """Whether it would only autocast, record the backward pass and run the kernel, with nobody watching."""
    if (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(tensors)
        or forward_ad._current_level >= 0
        or torch.autograd._profiler_enabled()
    ):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
        keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not keys & _OTHER_KEYS
