"""Puts our operators in the place of PyTorch's convolutions."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from convprim.interop.torch._compiler._nodes import aten, fake, insert
from convprim.interop.torch._ops import BACKWARD_DATA, BACKWARD_WEIGHTS, CONVOLUTION, five_sizes
from convprim.interop.torch._settings import Settings
from convprim.interop.torch.native import HAS_CUDA

# On the CPU, oneDNN runs 16-bit types on AMX, which is no part of our default dispatch.
_DTYPES = {"cpu": (torch.float32, torch.float64)} | (
    {"cuda": (torch.float32, torch.float64, torch.float16, torch.bfloat16)} if HAS_CUDA else {}
)


def replace_convolutions(graph: Graph, permits_winograd: bool) -> None:
    """Each new node keeps the fake tensor of the one that it replaces, whose strides the graph may count on."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if settings := _settings(node.args[:3], node.args[3:], permits_winograd):
            node.target, node.args = CONVOLUTION.default, (*node.args[:3], *settings)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        for_input, for_weight, for_bias = node.args[-1]
        grad_output, input, weight = node.args[:3]
        settings = _settings((input, weight, grad_output), node.args[4:-1], permits_winograd)
        if not settings or (for_bias and not for_weight):
            continue
        gradients = {}
        if for_input:
            shape = [
                size if isinstance(size, int) else insert(node, aten.sym_size.int, input, axis)
                for axis, size in enumerate(fake(input).shape)
            ]
            gradients[0] = insert(node, BACKWARD_DATA.default, grad_output, weight, *five_sizes(shape), *settings)
        if for_weight:
            both = insert(node, BACKWARD_WEIGHTS.default, grad_output, input, weight, for_bias, *settings)
            gradients |= {1 + index: insert(node, operator.getitem, both, index) for index in range(1 + for_bias)}
        for user in list(node.users):
            if gradient := gradients.get(user.args[1]):
                gradient.meta["val"] = fake(user)
                user.replace_all_uses_with(gradient)
            if not user.users:
                graph.erase_node(user)
        if not node.users:
            graph.erase_node(node)


def _settings(operands: Any, options: Any, permits_winograd: bool) -> tuple[Any, ...] | None:
    """None for a convolution that stays PyTorch's."""
    tensors = [fake(operand) for operand in operands if operand is not None]
    like, axes = tensors[1], tensors[1].dim() - 2
    *lists, transposed, output_padding, groups = options
    is_ours = (
        like.dtype in _DTYPES.get(like.device.type, ())
        and all((one.dtype, one.device, one.layout) == (like.dtype, like.device, torch.strided) for one in tensors)
        and not any(isinstance(size, int) and size == 0 for one in tensors for size in one.shape)
        and not any(isinstance(value, Node) for values in (*lists, output_padding, [groups]) for value in values)
    )
    if not is_ours:
        return None
    stride, padding, dilation, extra = ((*values * axes,)[:axes] for values in (*lists, output_padding))
    return Settings(stride, padding * 2, dilation, transposed, extra, groups, True, permits_winograd).flat()
