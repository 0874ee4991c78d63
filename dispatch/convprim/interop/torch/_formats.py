"""PyTorch's two memory formats: which one a call wants, C-contiguous views of each, and new tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes


def wants_channels_last(input: Tensor, weight: Tensor) -> bool:
    if _has_channels_last(input):
        return True
    # With one channel, one pixel or one sample, the input may be in both formats. The weight then tells the model's.
    shape = input.shape
    is_either = (
        shape[1] == 1 or all(size == 1 for size in shape[2:]) or (shape[0] == 1 and input.stride(1) < input.stride(-1))
    )
    return is_either and _has_channels_last(weight)


def _has_channels_last(tensor: Tensor) -> bool:
    """As PyTorch decides it: by the order of the strides, so that slices and crops count too."""
    shape, strides = tensor.shape, tensor.stride()
    span = strides[1] * shape[1]
    for axis in range(len(shape) - 1, 1, -1):
        if strides[axis] < span:
            return False
        span = strides[axis] * shape[axis]
    return bool(strides[0] >= span > strides[1] > 0)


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
    return like.new_empty_strided(shape, image_strides(shape, channels_last))


def image_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    strides, span = [0] * len(shape), 1
    for axis in reversed(dense_shape(range(len(shape)), channels_last)):
        strides[axis], span = span, span * shape[axis]
    return tuple(strides)


def new_weight_gradient(weight: Tensor) -> Tensor:
    """With the very strides of a dense weight, or autograd would copy it and DistributedDataParallel would warn."""
    if weight.is_contiguous() or is_channels_last(weight):
        return weight.new_empty_strided(weight.shape, weight.stride())
    return weight.new_empty(weight.shape)
