"""Runs the three passes on real tensors, over a bounded cache of primitives. Each Python call here costs."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import convprim
from convprim.interop._torch_formats import dense, dense_shape, is_channels_last, new_image, new_weight_gradient
from convprim.interop._torch_problem import Settings, check_operands, output_shape

CACHE_CAPACITY = 1024
POOLED_SCRATCH_BYTES = 64 << 20


class _Plan(NamedTuple):
    primitive: convprim.Primitive
    output_shape: tuple[int, ...]
    cuda_scratch_bytes: int


# A CUDA graph is valid only while its primitives live, and nothing says when a graph dies.
_captured: dict[tuple[Any, ...], _Plan] = {}


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    check_operands(input, weight, bias)
    images_last, weight_last = settings[-1], is_channels_last(weight)
    bias_shape = None if bias is None else bias.shape
    plan, scratchpad = _prepare("forward", input, input.shape, weight.shape, weight_last, bias_shape, settings)
    output = new_image(input, plan.output_shape, images_last)
    plan.primitive.execute(
        dense(input, images_last),
        dense(weight, weight_last),
        None if bias is None else bias.contiguous(),
        out=dense(output, images_last),
        scratchpad=scratchpad,
    )
    return output


def backward_data(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int], *settings: Any) -> Tensor:
    images_last, weight_last = settings[-1], is_channels_last(weight)
    plan, scratchpad = _prepare("data", grad_output, tuple(input_shape), weight.shape, weight_last, None, settings)
    grad_input = new_image(grad_output, input_shape, images_last)
    plan.primitive.execute(
        dense(grad_output, images_last),
        weights=dense(weight, weight_last),
        out=dense(grad_input, images_last),
        scratchpad=scratchpad,
    )
    return grad_input


def backward_weights(
    grad_output: Tensor, input: Tensor, weight: Tensor, has_bias: bool, *settings: Any
) -> tuple[Tensor, Tensor]:
    images_last, weight_last = settings[-1], is_channels_last(weight)
    bias_shape = (grad_output.shape[1],) if has_bias else None
    plan, scratchpad = _prepare("weights", input, input.shape, weight.shape, weight_last, bias_shape, settings)
    grad_weight, grad_bias = new_weight_gradient(weight), weight.new_empty(bias_shape or 0)
    plan.primitive.execute(
        dense(grad_output, images_last),
        src=dense(input, images_last),
        out=(dense(grad_weight, weight_last), grad_bias if has_bias else None),
        scratchpad=scratchpad,
    )
    return grad_weight, grad_bias


def _prepare(
    pass_: str,
    like: Tensor,
    input_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    weight_last: bool,
    bias_shape: tuple[int, ...] | None,
    settings: tuple[Any, ...],
) -> tuple[_Plan, Tensor | None]:
    """The plan, and a scratchpad where convprim's pool won't do."""
    stride, padding, dilation, transposed, output_padding, groups, images_last = settings
    frozen = (tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(output_padding), groups, images_last)
    dtype, device, is_cuda = like.dtype, like.device, like.is_cuda
    fpmath = _fpmath(is_cuda) if dtype is torch.float32 else "strict"
    threads = None if is_cuda else convprim.get_num_threads()
    key = (pass_, input_shape, weight_shape, weight_last, bias_shape, frozen, dtype, device, fpmath, threads)
    if is_cuda and torch.cuda.is_current_stream_capturing():
        plan = _captured.get(key) or _captured.setdefault(key, _plan(*key))
        pooled_bytes = 0
    else:
        plan, pooled_bytes = _plan(*key), POOLED_SCRATCH_BYTES
    # The pool takes less host time, but a graph can't capture it, and what it holds is lost to the model.
    if plan.cuda_scratch_bytes <= pooled_bytes:
        return plan, None
    return plan, torch.empty(plan.cuda_scratch_bytes, dtype=torch.uint8, device=device)


def _fpmath(is_cuda: bool) -> str:
    """Reading the older allow_tf32 raises once the two interfaces are mixed, but setting it shows here."""
    backends = torch.backends
    if is_cuda:
        # Without cuDNN, PyTorch's convolutions are matrix products.
        flags = backends.cudnn.conv if backends.cudnn.enabled else backends.cuda.matmul
    else:
        flags = backends.mkldnn.conv
    precision: str = flags.fp32_precision
    return precision if precision in ("tf32", "bf16") else "strict"


@functools.lru_cache(maxsize=CACHE_CAPACITY)
def _plan(
    pass_: str,
    input_shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    weight_last: bool,
    bias_shape: tuple[int, ...] | None,
    frozen_settings: tuple[Any, ...],
    dtype: torch.dtype,
    device: torch.device,
    fpmath: str,
    _threads: int | None,  # a descriptor plans for the count of the moment
) -> _Plan:
    settings = Settings(*frozen_settings)
    shape = output_shape(input_shape, weight_shape, bias_shape, settings)
    is_cuda = device.type == "cuda"
    if is_cuda and torch.cuda.is_current_stream_capturing():
        raise convprim.BackendError(
            "a new convolution can't be compiled while a CUDA graph is captured; run the same step once beforehand"
        )

    spec = functools.partial(
        convprim.Spec, dtype=str(dtype).removeprefix("torch."), device=str(device) if is_cuda else "cpu"
    )
    options: dict[str, Any] = {
        "src": spec(dense_shape(input_shape, settings.channels_last)),
        "weights": spec(dense_shape(weight_shape, weight_last)),
        "bias": None if bias_shape is None else spec(tuple(bias_shape)),
        "stride": settings.stride,
        "padding": settings.padding_pairs,
        "dilation": settings.dilation,
        "groups": settings.groups,
        "layout": "NXC" if settings.channels_last else "NCX",
        "fpmath": fpmath,
    }
    desc: convprim.ConvDesc | convprim.ConvTransposeDesc
    if settings.transposed:
        weights_layout = "IXO" if weight_last else "IOX"
        desc = convprim.ConvTransposeDesc(
            **options, weights_layout=weights_layout, output_padding=settings.output_padding
        )
    else:
        desc = convprim.ConvDesc(**options, weights_layout="OXI" if weight_last else "OIX")
    if pass_ != "forward":
        desc = desc.backward_data() if pass_ == "data" else desc.backward_weights()
    return _Plan(convprim.Primitive(desc), shape, desc.scratchpad_bytes if is_cuda and desc.backend == "cuda" else 0)
