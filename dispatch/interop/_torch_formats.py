"""PyTorch's two memory formats, as C-contiguous views and as new tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


def dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """C-contiguous, with axis 1 moved to the end if `channels_last`. Only a tensor in another format is copied."""
    if channels_last:
        tensor = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor.permute(0, 2, 3, 4, 1)
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def dense_shape(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if channels_last else tuple(shape)


def is_channels_last(weight: Tensor) -> bool:
    """Not if it is in both formats, as a 1 x 1 filter is, since a contiguous weight needs no view."""
    if weight.is_contiguous():
        return False
    memory_format = _CHANNELS_LAST.get(weight.ndim)
    return memory_format is not None and weight.is_contiguous(memory_format=memory_format)


def new_image(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    memory_format = _CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)


def image_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """Those of `new_image`."""
    strides, span = [0] * len(shape), 1
    for axis in reversed(dense_shape(range(len(shape)), channels_last)):
        strides[axis], span = span, span * shape[axis]
    return tuple(strides)


def new_weight_gradient(weight: Tensor) -> Tensor:
    """With the very strides of a dense weight, or autograd would copy it and DistributedDataParallel would warn."""
    if weight.is_contiguous() or is_channels_last(weight):
        return weight.new_empty_strided(weight.shape, weight.stride())
    return weight.new_empty(weight.shape)
