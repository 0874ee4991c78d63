"""Python's part in a layer's life: plans it when a native kernel asks, and keeps what the plan needs."""

import functools
import os
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import convprim
from convprim.interop.torch import _errors, _timings
from convprim.interop.torch._calls import FPMATHS, Call, Layout
from convprim.interop.torch._planning import Plan
from convprim.interop.torch._shortcut import untraced
from convprim.interop.torch.native import HAS_CUDA, check, ffi, lib

MOST_COMPILERS = 12


@dataclass
class Notes:
    desc: Any = None
    entry_point: object = None
    refusal: str | None = None
    timing_path: Path | None = None
    is_remembered: bool = False


notes: dict[int, Notes] = {}  # by the layer's id
_frozen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()  # by address


def register_kernels() -> None:
    check(lib.cpt_register_own_kernels(ffi.cast("void*", id(_listen)), HAS_CUDA))


def freeze(weight: torch.Tensor) -> None:
    """Promises that its values never change, so that the fused operator may pack them once."""
    _frozen[weight.data_ptr()] = weight
    weakref.finalize(weight, lib.cpt_drop, weight.data_ptr()).atexit = False


@untraced
def _listen(event: int, address: int) -> None:
    layer = ffi.cast("cpt_layer*", address)
    if event == lib.CPT_PLAN_NOW:
        notes[layer.id] = _prepare(layer)
    elif event == lib.CPT_PLAN_LATER:
        try:
            _workers().submit(_prepare_and_install, ffi.new("cpt_layer*", layer[0]))
        except RuntimeError as error:  # Python is exiting, or has no thread to spare
            layer.state, notes[layer.id] = lib.CPT_THEIRS, Notes(refusal=str(error))
            lib.cpt_install(layer)
    elif event == lib.CPT_DECIDED:
        outcome = _timings.Outcome(layer.state == lib.CPT_OURS, layer.our_seconds, layer.their_seconds)
        _timings.store(notes[layer.id].timing_path, outcome)
    elif event == lib.CPT_DROPPED:
        notes.pop(layer.id, None)
    else:
        layer.call.fpmath = FPMATHS.index(_fpmath(layer.call.tensors[lib.CPT_WEIGHT].is_cuda))


@functools.cache
def _workers() -> ThreadPoolExecutor:
    workers = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_COMPILERS), "convprim")
    # The executor would finish its whole queue before any function of `atexit` ran.
    threading._register_atexit(workers.shutdown, wait=False, cancel_futures=True)  # type: ignore[attr-defined]
    return workers


os.register_at_fork(after_in_child=_workers.cache_clear)


def _prepare_and_install(layer: Any) -> None:
    try:
        notes.setdefault(layer.id, found := _prepare(layer))
        if notes[layer.id] is not found:  # asked twice, after an interruption
            return
    except Exception as error:
        layer.state, notes[layer.id] = lib.CPT_THEIRS, Notes(refusal=repr(error))
    if not lib.cpt_install(layer):
        del notes[layer.id]


def _prepare(layer: Any) -> Notes:
    """Sets the layer's state and plan."""
    call, route, found = Call.of(layer.call), layer.call.route, Notes()
    layer.state = lib.CPT_THEIRS
    try:
        if route == lib.CPT_OWN and call.weight.device != "cpu" and torch.cuda.is_current_stream_capturing():
            raise convprim.BackendError(
                "a new convolution can't be compiled while a CUDA graph is captured; run the same step once beforehand"
            )
        plan = Plan(call, None if route == lib.CPT_OWN else Layout.of(layer.result))
        found.desc, state = plan.desc, lib.CPT_OURS
        if route == lib.CPT_QUICKER:
            found.timing_path, state = _timings.path_for(call, plan.desc), lib.CPT_ON_TRIAL
            if outcome := _timings.load(found.timing_path):
                found.is_remembered, state = True, lib.CPT_OURS if outcome.is_ours else lib.CPT_THEIRS
                layer.our_seconds, layer.their_seconds = outcome.our_seconds, outcome.their_seconds
        if state != lib.CPT_THEIRS:
            weight = _frozen.get(layer.call.frozen_weight)
            is_that_weight = weight is not None and (weight.shape, weight.stride(), weight.dtype) == call.weight[:3]
            found.entry_point = plan.build(layer.plan, weight if is_that_weight else None)
        layer.state = state
    except convprim.Error as error:
        found.refusal = str(error)
        if route == lib.CPT_OWN:
            layer.failure = _errors.leave_behind(error)
        elif isinstance(error, convprim.BackendError):
            warnings.warn(f"convprim leaves convolutions to PyTorch: {error}", RuntimeWarning, stacklevel=1)
    return found


def _fpmath(is_cuda: bool) -> str:
    """Reading the older allow_tf32 raises once the two interfaces are mixed, but setting it shows here."""
    backends = torch.backends
    cuda_flags = backends.cudnn.conv if backends.cudnn.enabled else backends.cuda.matmul
    precision: str = (cuda_flags if is_cuda else backends.mkldnn.conv).fp32_precision
    return precision if precision in FPMATHS else "strict"
