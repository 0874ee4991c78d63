"""The torch.library operators, and their rules for fake tensors, autocast and vmap."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convprim.interop.torch import _kernels
from convprim.interop.torch._formats import new_image, new_weight_gradient
from convprim.interop.torch._problem import Settings, check_operands, output_shape

_SETTINGS = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, bool channels_last"
)
_library = torch.library.Library("convprim", "DEF")


def _define(name: str, arguments: str, results: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(f"{name}({arguments}, {_SETTINGS}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.convprim, name).default
    for key in ("CPU", "CUDA"):
        register(op, key, _without_grad(kernel))
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, functools.partial(_one_by_one, op), lib=_library)
    return op


def register(op: Any, key: str, kernel: Callable[..., Any]) -> None:
    # After a graph break, torch.compile would trace any Python that the dispatcher calls.
    _library.impl(op, torch.compiler.disable(kernel), key)


def _without_grad(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Primitives refuse tensors that require grad in grad mode, which may still be on below autograd."""

    def run(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return kernel(*arguments)
        with torch.no_grad():
            return kernel(*arguments)

    return run


def _one_by_one(op: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """vmap's rule. An empty axis is summed away for one call, which gives the shapes."""

    def item(argument: Any, axis: Any, index: int) -> Any:
        if not isinstance(axis, int):
            return argument
        return argument.select(axis, index) if info.batch_size else argument.sum(axis)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(parts)[: info.batch_size]

    results = [op(*map(item, arguments, axes, [index] * len(axes))) for index in range(max(info.batch_size, 1))]
    return joined(results) if isinstance(results[0], Tensor) else tuple(map(joined, zip(*results, strict=True))), 0


def _fake_forward(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    check_operands(input, weight, bias)
    shape = output_shape(input.shape, weight.shape, None if bias is None else bias.shape, Settings(*settings))
    return new_image(input, shape, Settings(*settings).channels_last)


def _fake_backward_data(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int], *settings: Any) -> Tensor:
    return new_image(grad_output, input_shape, Settings(*settings).channels_last)


def _fake_backward_weights(
    grad_output: Tensor, input: Tensor, weight: Tensor, has_bias: bool, *settings: Any
) -> tuple[Tensor, Tensor]:
    return new_weight_gradient(weight), weight.new_empty(grad_output.shape[1] if has_bias else 0)


CONVOLUTION = _define(
    "convolution", "Tensor input, Tensor weight, Tensor? bias", "Tensor", _kernels.forward, _fake_forward
)
BACKWARD_DATA = _define(
    "convolution_backward_data",
    "Tensor grad_output, Tensor weight, SymInt[] input_shape",
    "Tensor",
    _kernels.backward_data,
    _fake_backward_data,
)
# Only the shape and strides of `weight` are used. Without a bias, the second result is empty.
BACKWARD_WEIGHTS = _define(
    "convolution_backward_weights",
    "Tensor grad_output, Tensor input, Tensor weight, bool has_bias",
    "(Tensor, Tensor)",
    _kernels.backward_weights,
    _fake_backward_weights,
)


def autocast(device_type: str, *tensors: Tensor | None) -> list[Any]:
    dtype = torch.get_autocast_dtype(device_type)
    kept = (dtype, torch.float64)
    return [
        one if one is None or one.dtype in kept or not one.is_floating_point() else one.to(dtype) for one in tensors
    ]


def _register_autocast(device_type: str, key: str) -> None:
    """torch.library.register_autocast casts to one fixed type, rather than to the region's."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return CONVOLUTION(*autocast(device_type, input, weight, bias), *settings)

    register(CONVOLUTION, key, kernel)


_register_autocast("cpu", "AutocastCPU")
_register_autocast("cuda", "AutocastCUDA")
