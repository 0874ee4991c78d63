"""Layers, tensors and comparisons for the tests of `interop.torch`."""

import time
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from convprim.interop import torch as ours

Layer = namedtuple("Layer", "function input weight options")
LAYERS = [
    Layer("conv1d", (2, 4, 7), (6, 2, 3), {"stride": 2, "padding": 2, "groups": 2}),
    Layer("conv2d", (2, 3, 5, 4), (2, 3, 3, 2), {"stride": (2, 1), "padding": [1], "dilation": (1, 2)}),
    Layer("conv2d", (2, 2, 4, 5), (4, 1, 2, 4), {"padding": "same", "dilation": (3, 1), "groups": 2}),
    Layer("conv3d", (1, 2, 3, 4, 3), (3, 2, 2, 3, 1), {"padding": "valid", "stride": (1, 1, 2)}),
    Layer("conv_transpose1d", (2, 4, 3), (4, 3, 3), {"dilation": 3, "output_padding": 2, "groups": 2}),
    Layer("conv_transpose2d", (2, 2, 3, 2), (2, 3, 3, 2), {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}),
    Layer("conv_transpose3d", (1, 4, 2, 2, 3), (4, 2, 2, 1, 2), {"stride": 2, "padding": (1, 0, 0), "groups": 2}),
]
PLAIN, TRANSPOSED = LAYERS[1], LAYERS[5]
# The largest settings that can be packed, and the least that can't.
FAR_APART = [Layer("conv2d", (1, 2, 3, 9000), (2, 2, 1, 3), {"dilation": (1, gap)}) for gap in (4095, 4096)]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.function)
each_direction = pytest.mark.parametrize("layer", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])
each_format = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])


def formatted(tensor, last):
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return tensor.to(memory_format=memory_format) if last and memory_format else tensor


def whole_numbers(shape, dtype=torch.float64, device="cpu"):
    """So small that every sum in these tests is exact, even in bfloat16."""
    values = torch.randint(-1, 2, (2, *shape)).double()
    return (torch.complex(*values) if dtype.is_complex else values[0]).to(device, dtype)


def operands(layer, dtype=torch.float64, device="cpu", last=False):
    channels = layer.weight[1] * layer.options.get("groups", 1) if "transpose" in layer.function else layer.weight[0]
    shapes = (layer.input, layer.weight, (channels,))
    return [formatted(whole_numbers(shape, dtype, device), last).requires_grad_() for shape in shapes]


def bound(library, layer):
    return lambda *tensors: getattr(library, layer.function)(*tensors, **layer.options)


def results(function, tensors, parameters=()):
    """The output, then each gradient."""
    output = function(*tensors)
    wanted = [tensor for tensor in (*tensors, *parameters) if tensor is not None and tensor.requires_grad]
    slope = (torch.arange(output.numel()) % 3 - 1).reshape(output.shape).to(output)
    return [output, *torch.autograd.grad(output, wanted, slope * (1 + 1j) if output.is_complex() else slope)]


def assert_equals_pytorch(layer, tensors, function=None):
    """PyTorch's answer is taken on the CPU, in 64 bits and its default format."""
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    plain = [
        None if one is None else one.detach().to("cpu", wide).contiguous().requires_grad_(one.requires_grad)
        for one in tensors
    ]
    found = results(function or bound(ours, layer), tensors)
    assert_close([one.to("cpu", wide) for one in found], results(bound(F, layer), plain), rtol=0, atol=0)
    return found


def assert_same_model(converted, original, input):
    assert_close(*(results(model, [input], model.parameters()) for model in (converted, original)))


def small_model():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Sequential(nn.ConvTranspose2d(4, 2, 2, 2, bias=False))
    return nn.Sequential(*layers).double()


def images(*shape):
    return torch.randn(shape or (2, 3, 6, 5), dtype=torch.float64)


def settled(step):
    """Steps until the layers that it runs are decided, and gives their rows."""
    deadline = time.monotonic() + 100
    while time.monotonic() < deadline:
        before = {row[:3] for row in ours.report()}
        step()
        rows = [row for row in ours.report() if row[:3] not in before]
        if all(row.is_settled for row in rows):
            return rows
    raise AssertionError(ours.report())
