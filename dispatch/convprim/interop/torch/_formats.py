"""PyTorch's two memory formats: which one a call wants, and the strides of each."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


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


def dense_shape(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if channels_last else tuple(shape)


def image_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    strides, span = [0] * len(shape), 1
    for axis in reversed(dense_shape(range(len(shape)), channels_last)):
        strides[axis], span = span, span * shape[axis]
    return tuple(strides)


def has_format(layout: Sequence[Any], channels_last: bool) -> bool:
    """Whether the shape and strides that `layout` starts with are dense in that format. A 1 x 1 filter is in both."""
    shape, strides = layout[:2]
    triples = zip(shape, strides, image_strides(shape, channels_last), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in triples)


def weight_gradient_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The very strides of a dense weight, or autograd would copy it and DistributedDataParallel would warn."""
    is_dense = has_format((shape, strides), False) or has_format((shape, strides), True)
    return tuple(strides) if is_dense else image_strides(shape, False)
