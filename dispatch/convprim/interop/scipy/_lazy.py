"""Filters a Dask array chunk by chunk."""

import functools
from typing import Any

import numpy as np

from convprim.interop.scipy import _filter as filtering
from convprim.interop.scipy._arrays import as_array
from convprim.interop.scipy._passes import Filter


def filtered(image: Any, plan: Filter, dtype: np.dtype[Any], precision: str) -> Any:
    """Each chunk takes a halo from its neighbours, and the filter itself continues the image past its edges."""
    depths, boundaries = {}, {}
    for axis, size in enumerate(image.shape):
        steps = [step for step in plan.passes if axis in step.axes]
        depth = max((max(step.padding[step.axes.index(axis)]) for step in steps), default=0)
        wraps = {step.border.mode == "wrap" for step in steps}
        if depth >= size or len(wraps) > 1:
            image = image.rechunk({axis: -1})
        depths[axis] = depth * (image.numblocks[axis] > 1)
        boundaries[axis] = "periodic" if wraps == {True} and depths[axis] else "none"
    task = functools.partial(_filter_chunk, plan, dtype, precision)
    return image.map_overlap(task, depths, boundaries, dtype=dtype, meta=np.empty((0,) * image.ndim, dtype))


def _filter_chunk(plan: Filter, dtype: np.dtype[Any], precision: str, chunk: Any) -> Any:
    output = np.empty(chunk.shape, dtype)
    if chunk.size:
        filtering.apply(as_array("input", chunk), plan, output, precision)
    return output
