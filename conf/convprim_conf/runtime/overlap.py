"""Exact tests for shared memory. Interleaved views, such as two channel slices of one tensor, don't overlap."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim_conf.runtime.view import View

MAX_WORK = 10**6  # the problem is NP-hard, though easy for the views that slicing makes


def overlap(a: View, b: View) -> bool:
    return a.device == b.device and _share(a.as_numpy(), b.as_numpy())


def overlaps_itself(view: View) -> bool:
    if view.is_dense:
        return False
    # Two elements that meet first differ on some axis, and may be shifted until one of them is at index 0 there.
    array = view.as_numpy()
    for _ in view.shape:
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def same_elements(a: View, b: View) -> bool:
    strides = zip(a.shape, a.strides, b.strides, strict=True)
    steps_alike = all(size == 1 or one == other for size, one, other in strides)
    return (a.address, a.dtype) == (b.address, b.dtype) and steps_alike


def _share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
