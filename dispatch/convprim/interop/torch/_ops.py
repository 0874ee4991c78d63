"""Our torch.library operators, and their rules for fake tensors, FLOP counters and autocast.

Each has a `plain` overload, which takes packed settings and goes straight to the native kernel, for callers that have
seen to autograd already.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from convprim.interop.torch import _layers
from convprim.interop.torch._formats import image_strides, weight_gradient_strides
from convprim.interop.torch._problem import check_operands, output_shape
from convprim.interop.torch._settings import FLAT_SCHEMA, PACKED_SCHEMA, Settings
from convprim.interop.torch._shortcut import untraced

MOST_AXES = 5
Reader = Callable[[Sequence[Any], int], Settings]

library = torch.library.Library("convprim", "DEF")


def register(op: Any, key: str, kernel: Callable[..., Any]) -> None:
    library.impl(op, untraced(kernel), key)


def five_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape, *[0] * (MOST_AXES - len(shape)))


def _define(name: str, arguments: str, results: str, fake: Callable[..., Any]) -> None:
    schema, read = (PACKED_SCHEMA, Settings.from_packed) if "." in name else (FLAT_SCHEMA, Settings.from_flat)
    library.define(f"{name}({arguments}, {schema}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"convprim::{name}", functools.partial(fake, read), lib=library)
    if "." in name:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _define_pass(name: str, arguments: str, results: str, fake: Callable[..., Any], find: Callable[..., Any]) -> Any:
    """`find` gives the shapes of the input, weight and output, from those of the arguments and the result."""

    def count_flops(*arguments: Any, out_shape: Any) -> int:
        input, weight, output = find(out_shape, *arguments)
        read = Settings.from_flat if isinstance(arguments[-1], bool) else Settings.from_packed
        slid_over = input if read(arguments, len(weight) - 2).transposed else output
        return int(2 * slid_over[0] * math.prod(slid_over[2:]) * math.prod(weight))

    for overload in (name, f"{name}.plain"):
        _define(overload, arguments, results, fake)
    overloads = getattr(torch.ops.convprim, name)
    register_flop_formula(overloads)(count_flops)
    return overloads


def _new_image(like: Tensor, shape: Sequence[int], settings: Settings) -> Tensor:
    return like.new_empty_strided(shape, image_strides(shape, settings.channels_last))


def _fake_forward(read: Reader, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    check_operands(input, weight=weight, bias=bias)
    settings = read(rest, weight.dim() - 2)
    shape = output_shape(input.shape, weight.shape, None if bias is None else bias.shape, settings)
    return _new_image(input, shape, settings)


def _fake_backward_data(read: Reader, grad_output: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _new_image(grad_output, rest[: weight.dim()], read(rest, weight.dim() - 2))


def _fake_backward_weights(
    _read: Reader, grad_output: Tensor, input: Tensor, weight: Tensor, has_bias: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    grad_weight = weight.new_empty_strided(weight.shape, weight_gradient_strides(weight.shape, weight.stride()))
    return grad_weight, weight.new_empty(grad_output.shape[1] if has_bias else 0)


_OPERANDS = "Tensor input, Tensor weight, Tensor? bias"
_POST_OPS = "Tensor? residual, bool adds_first, int activation, float first_constant, float second_constant"
_define("convolution_forward.fused", f"{_OPERANDS}, {_POST_OPS}, bool is_frozen", "Tensor", _fake_forward)
CONVOLUTION = _define_pass(
    "convolution_forward", _OPERANDS, "Tensor", _fake_forward, lambda output, input, weight, *_: (input, weight, output)
)
BACKWARD_DATA = _define_pass(
    "convolution_backward_data",
    "Tensor grad_output, Tensor weight, " + ", ".join(f"SymInt input_size{axis}" for axis in range(MOST_AXES)),
    "Tensor",
    _fake_backward_data,
    lambda input, output, weight, *_: (input, weight, output),
)
# Only the shape and strides of `weight` are used. Without a bias, the second result is empty.
BACKWARD_WEIGHTS = _define_pass(
    "convolution_backward_weights",
    "Tensor grad_output, Tensor input, Tensor weight, bool has_bias",
    "(Tensor, Tensor)",
    _fake_backward_weights,
    lambda _, output, input, weight, *__: (input, weight, output),
)
_layers.register_kernels()

# Saved traces and exported programs may call this form, whose settings are lists.
_LISTS = "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding"
library.define(f"convolution({_OPERANDS}, {_LISTS}, int groups, bool channels_last) -> Tensor")
library.impl(
    "convolution",
    lambda input, weight, bias, *settings: CONVOLUTION.default(input, weight, bias, *Settings(*settings).flat()),
    "CompositeImplicitAutograd",
)


def autocast(dtype: torch.dtype, tensor: Tensor | None) -> Any:
    is_kept = tensor is None or tensor.dtype is dtype or tensor.dtype is torch.float64 or not tensor.is_floating_point()
    return tensor if is_kept else cast(dtype, tensor)


def cast(dtype: torch.dtype, tensor: Any) -> Tensor:
    """Tensor.to takes as long to parse its arguments as to launch its kernel."""
    return tensor.bfloat16() if dtype is torch.bfloat16 else tensor.half() if dtype is torch.half else tensor.to(dtype)


def _register_autocast(device_type: str, key: str) -> None:
    """torch.library.register_autocast casts to one fixed type, rather than to the region's."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        dtype = torch.get_autocast_dtype(device_type)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return CONVOLUTION.default(*(autocast(dtype, one) for one in (input, weight, bias)), *settings)

    register(CONVOLUTION.default, key, kernel)


_register_autocast("cpu", "AutocastCPU")
_register_autocast("cuda", "AutocastCUDA")
