"""The operators' derivatives, and the way in that records them.

The three passes are the partial derivatives of one trilinear form, so each one's derivatives are the other two.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from convprim.interop.torch import _errors, _ops, _vmap
from convprim.interop.torch._ops import MOST_AXES, autocast, cast, five_sizes, register
from convprim.interop.torch._settings import packed
from convprim.interop.torch._shortcut import may_skip_dispatcher, untraced

CONVOLUTION, BACKWARD_WEIGHTS = _ops.CONVOLUTION.default, _ops.BACKWARD_WEIGHTS.default
_PLAIN_FORWARD, _PLAIN_DATA, _PLAIN_WEIGHTS = (
    op.plain._op for op in (_ops.CONVOLUTION, _ops.BACKWARD_DATA, _ops.BACKWARD_WEIGHTS)
)
_below_autograd = torch._C._AutoDispatchBelowAutograd
_in_func_transform = torch._C._are_functorch_transforms_active


@untraced
def convolve_directly(input: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    """CONVOLUTION by a shorter way, where `may_skip_dispatcher` allows it and the settings can be packed."""
    device_type, records = "cuda" if input.is_cuda else "cpu", torch.is_grad_enabled()
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        input = autocast(dtype, input)
        if records and _are_float32_parameters(weight, bias) and input.dtype is dtype:
            return _record_casting(input, weight, bias, settings)
        weight, bias = autocast(dtype, weight), autocast(dtype, bias)
    if records:
        return _record(input, weight, bias, settings, _forward_kernel)
    return _forward_kernel(input, weight, bias, settings)


def _forward_kernel(input: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    return _errors.run(_PLAIN_FORWARD, input, weight, bias, *packed(settings) or ())


def _are_float32_parameters(weight: Tensor, bias: Tensor | None) -> bool:
    is_parameter = weight.requires_grad and weight.is_leaf
    return is_parameter and weight.dtype is torch.float32 and (bias is None or bias.dtype is torch.float32)


def _register_autograd(op: Any, function: Any, operands: int) -> None:
    """torch.library.register_autograd has no forward mode, and drops tangents without a word."""

    # The dispatcher already deals with one transform at a time, which a Function would try to do again.
    methods = {name: vars(function)[name] for name in ("forward", "backward", "jvp")}
    single_level: Any = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)

    def run(*arguments: Any) -> Any:
        with _below_autograd():
            return op(*arguments[:-1], *arguments[-1])

    def kernel(*arguments: Any) -> Any:
        if not _in_func_transform():
            return function.apply(*arguments[:operands], arguments[operands:], run)
        backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def run_for_outer_transforms(*arguments: Any) -> Any:
            with torch.set_grad_enabled(backward_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
                return run(*arguments)

        with enable_single_level_autograd_function():
            return single_level.apply(*arguments[:operands], arguments[operands:], run_for_outer_transforms)

    register(op, "Autograd", kernel)


def _backward_data(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int], *settings: Any) -> Tensor:
    return _ops.BACKWARD_DATA.default(grad_output, weight, *five_sizes(input_shape), *settings)


@untraced
def _gradients(ctx: Any, grad_output: Tensor, input: Tensor | None, weight: Tensor) -> tuple[Tensor | None, ...]:
    """Of the input, weight and bias."""
    for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
    operands = (grad_output, weight, input) if for_weight else (grad_output, weight)
    if not torch.is_grad_enabled() and may_skip_dispatcher(operands) and (settings := packed(ctx.settings)):
        data_op, weights_op = _PLAIN_DATA, _PLAIN_WEIGHTS
    else:
        data_op, weights_op, settings = _ops.BACKWARD_DATA.default, BACKWARD_WEIGHTS, ctx.settings
    grad_input = None
    if for_input:
        grad_input = _errors.run(data_op, grad_output, weight, *five_sizes(ctx.input_shape), *settings)
    if not for_weight:
        return grad_input, None, _sum_by_channel(grad_output) if for_bias else None
    grad_weight, grad_bias = _errors.run(weights_op, grad_output, input, weight, for_bias, *settings)
    return grad_input, grad_weight, grad_bias if for_bias else None


def _uncast_convolution(*arguments: Any) -> Tensor:
    """A derivative keeps its forward pass's type, also if backward() is called under autocast."""
    with torch._C._DisableAutocast():
        return CONVOLUTION(*arguments)


def _total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _sum_by_channel(image: Tensor) -> Tensor:
    return image.sum((0, *range(2, image.dim())))


def _spread_by_channel(values: Tensor, shape: Sequence[int]) -> Tensor:
    return values.reshape(-1, *[1] * (len(shape) - 2)).expand(shape)


def _nestable(jvp: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch turns forward mode off in a jvp, which would drop the tangents of an outer one."""

    def run(ctx: Any, *tangents: Tensor | None) -> Any:
        primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
        with forward_ad._set_fwd_grad_enabled(True):
            return jvp(ctx, primals, *tangents)

    return run


class Convolution(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, settings: Any, run: Any) -> Tensor:
        output = run(input, weight, bias, settings)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.save_for_forward(input, weight)
        ctx.settings, ctx.input_shape, ctx.output_shape = settings, input.shape, output.shape
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * 5
        return *_gradients(ctx, grad_output, *ctx.saved_tensors), None, None

    @staticmethod
    @_nestable
    def jvp(
        ctx: Any,
        primals: list[Tensor],
        d_input: Tensor | None,
        d_weight: Tensor | None,
        d_bias: Tensor | None,
        *_: None,
    ) -> Tensor:
        input, weight = primals
        return _total(
            None if d_input is None else CONVOLUTION(d_input.to(input.dtype), weight, None, *ctx.settings),
            None if d_weight is None else CONVOLUTION(input, d_weight.to(weight.dtype), None, *ctx.settings),
            None if d_bias is None else _spread_by_channel(d_bias, ctx.output_shape).clone(),
        )


class CastingConvolution(torch.autograd.Function):  # type: ignore[misc]
    """Casts float32 parameters to the input's type itself, which spares autograd a node for each.

    Autograd casts their gradients back.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, settings: Any) -> Tensor:
        cast_weight = cast(input.dtype, weight)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, cast_weight)
        # Saving the parameter would forbid changing it before backward, which PyTorch's autocast allows.
        ctx.settings, ctx.input_shape, ctx.parameter = settings, input.shape, weight
        return _forward_kernel(input, cast_weight, None if bias is None else cast(input.dtype, bias), settings)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * 4
        input, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the saved values behind a recorded cast
            values, weight = weight, ctx.parameter.to(weight.dtype, copy=True)
            weight.detach().copy_(values.detach())
        return *_gradients(ctx, grad_output, input, weight), None


class BackwardData(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, grad_output: Tensor, weight: Tensor, sizes_and_settings: Any, run: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad_output, weight)
        ctx.save_for_forward(grad_output, weight)
        ctx.input_shape, ctx.settings = sizes_and_settings[:MOST_AXES], sizes_and_settings[MOST_AXES:]
        return run(grad_output, weight, sizes_and_settings)

    @staticmethod
    def backward(ctx: Any, image: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_output, weight = ctx.saved_tensors
        to_grad_output = to_weight = None
        if image is not None and ctx.needs_input_grad[0]:
            to_grad_output = _uncast_convolution(image, weight, None, *ctx.settings)
        if image is not None and ctx.needs_input_grad[1]:
            to_weight, _ = BACKWARD_WEIGHTS(grad_output, image, weight, False, *ctx.settings)
        return to_grad_output, to_weight, None, None

    @staticmethod
    @_nestable
    def jvp(ctx: Any, primals: list[Tensor], d_grad_output: Tensor | None, d_weight: Tensor | None, *_: None) -> Tensor:
        grad_output, weight = primals
        return _total(
            None if d_grad_output is None else _backward_data(d_grad_output, weight, ctx.input_shape, *ctx.settings),
            None if d_weight is None else _backward_data(grad_output, d_weight, ctx.input_shape, *ctx.settings),
        )


class BackwardWeights(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, grad_output: Tensor, input: Tensor, weight: Tensor, has_bias: bool, settings: Any, run: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad_output, input)
        ctx.save_for_forward(grad_output, input, weight)
        ctx.settings, ctx.has_bias = settings, has_bias
        gradients: tuple[Tensor, Tensor] = run(grad_output, input, weight, has_bias, settings)
        return gradients

    @staticmethod
    def backward(ctx: Any, filters: Tensor | None, offsets: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_output, input = ctx.saved_tensors
        offsets = offsets if ctx.has_bias else None
        to_grad_output = to_input = None
        if filters is not None and ctx.needs_input_grad[0]:
            to_grad_output = _uncast_convolution(input, filters, offsets, *ctx.settings)
        elif offsets is not None and ctx.needs_input_grad[0]:
            to_grad_output = _spread_by_channel(offsets, grad_output.shape)
        if filters is not None and ctx.needs_input_grad[1]:
            to_input = _backward_data(grad_output, filters, input.shape, *ctx.settings)
        return to_grad_output, to_input, None, None, None, None

    @staticmethod
    @_nestable
    def jvp(
        ctx: Any, primals: list[Tensor], d_grad_output: Tensor | None, d_input: Tensor | None, *_: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        grad_output, input, weight = primals
        if d_grad_output is None:
            d_weight, d_bias = torch.zeros_like(weight), weight.new_zeros(grad_output.shape[1] if ctx.has_bias else 0)
        else:
            d_weight, d_bias = BACKWARD_WEIGHTS(d_grad_output, input, weight, ctx.has_bias, *ctx.settings)
        if d_input is not None:
            d_weight = d_weight + BACKWARD_WEIGHTS(grad_output, d_input, weight, False, *ctx.settings)[0]
        return d_weight, d_bias


# Function.apply, without its preparations for the function transforms that may_skip_dispatcher has ruled out.
_record = super(torch.autograd.Function, Convolution).apply
_record_casting = super(torch.autograd.Function, CastingConvolution).apply

_register_autograd(CONVOLUTION, Convolution, operands=3)
_register_autograd(_ops.BACKWARD_DATA.default, BackwardData, operands=2)
_register_autograd(BACKWARD_WEIGHTS, BackwardWeights, operands=4)
_vmap.register_rules()
