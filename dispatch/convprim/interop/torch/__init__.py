"""PyTorch on convprim: `enable`, `convert`, and torch.nn.functional's convolutions. See docs/from-pytorch.md."""

import functools
from collections.abc import Sequence

from torch import Tensor, fx

from convprim.interop._docstrings import documented
from convprim.interop.torch._arguments import convolve
from convprim.interop.torch._modules import convert, unconvert
from convprim.interop.torch._report import report
from convprim.interop.torch._switch import disable, enable

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "convert", "disable", "enable", "report", "unconvert",
]  # fmt: skip

_PerAxis = int | Sequence[int]
_MEANINGS = {
    "input": "A tensor of (batch, inputs, *size), or without the batch.",
    "weight": "A tensor of (outputs, inputs / groups, *taps); if transposed, of (inputs, outputs / groups, *taps).",
    "bias": "A tensor of (outputs,), or None.",
    "stride": "The step between windows: an int, or one per axis.",
    "padding": 'Zeros on both sides: an int, one per axis, "valid" or "same". If transposed, ints that crop instead.',
    "output_padding": "What is added to the end of the output's size: an int, or one per axis.",
    "dilation": "The step between a filter's taps: an int, or one per axis.",
    "groups": "Splits the channels into this many independent convolutions.",
}
_example = functools.partial(documented, _MEANINGS, "import torch\n>>> from convprim.interop.torch import {}")

fx.wrap("convolve")  # holds only for calls from this file


@_example("conv1d(torch.ones(3, 8), torch.ones(4, 3, 3)).shape", "torch.Size([4, 6])")
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis | str = 0,
    dilation: _PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """A 1D convolution with autograd, as `torch.nn.functional.conv1d`."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


@_example("conv2d(torch.ones(3, 8, 8), torch.ones(4, 3, 3, 3)).shape", "torch.Size([4, 6, 6])")
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis | str = 0,
    dilation: _PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """A 2D convolution with autograd, as `torch.nn.functional.conv2d`."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


@_example("conv3d(torch.ones(3, 8, 8, 8), torch.ones(4, 3, 3, 3, 3)).shape", "torch.Size([4, 6, 6, 6])")
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis | str = 0,
    dilation: _PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """A 3D convolution with autograd, as `torch.nn.functional.conv3d`."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


@_example("conv_transpose1d(torch.ones(3, 6), torch.ones(3, 4, 3)).shape", "torch.Size([4, 8])")
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis = 0,
    output_padding: _PerAxis = 0,
    groups: int = 1,
    dilation: _PerAxis = 1,
) -> Tensor:
    """A transposed 1D convolution with autograd, as `torch.nn.functional.conv_transpose1d`."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups, True, output_padding)


@_example("conv_transpose2d(torch.ones(3, 6, 6), torch.ones(3, 4, 3, 3)).shape", "torch.Size([4, 8, 8])")
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis = 0,
    output_padding: _PerAxis = 0,
    groups: int = 1,
    dilation: _PerAxis = 1,
) -> Tensor:
    """A transposed 2D convolution with autograd, as `torch.nn.functional.conv_transpose2d`."""
    return convolve(2, input, weight, bias, stride, padding, dilation, groups, True, output_padding)


@_example("conv_transpose3d(torch.ones(3, 6, 6, 6), torch.ones(3, 4, 3, 3, 3)).shape", "torch.Size([4, 8, 8, 8])")
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _PerAxis = 1,
    padding: _PerAxis = 0,
    output_padding: _PerAxis = 0,
    groups: int = 1,
    dilation: _PerAxis = 1,
) -> Tensor:
    """A transposed 3D convolution with autograd, as `torch.nn.functional.conv_transpose3d`."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups, True, output_padding)
