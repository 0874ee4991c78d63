"""Runs the three passes on real tensors, over a bounded cache of layers. Each Python call here costs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import convprim
from convprim.interop.torch._formats import dense, dense_shape, image_strides, is_channels_last, new_weight_gradient
from convprim.interop.torch._problem import Settings, check_operands, output_shape

CACHE_CAPACITY = 1024
POOLED_SCRATCH_BYTES = 64 << 20

# A CUDA graph is valid only while its primitives live, and nothing says when a graph dies.
_captured: dict[tuple[Any, ...], "_Layer"] = {}
_is_capturing = torch.cuda.is_current_stream_capturing


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    check_operands(input, weight, bias)
    layer = _layer_of(input, input.shape, weight, settings)
    execute, scratchpad = layer.prepare("forward", None if bias is None else bias.shape)
    output, images_last = input.new_empty_strided(*layer.output), layer.images_last
    execute(
        dense(input, images_last),
        dense(weight, layer.weight_last),
        None if bias is None else bias.contiguous(),
        out=dense(output, images_last),
        scratchpad=scratchpad,
    )
    return output


def backward(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Tensor,
    input_shape: tuple[int, ...],
    for_input: bool,
    for_bias: bool,
    settings: tuple[Any, ...],
) -> tuple[Any, Any, Any]:
    """The gradients of the input, weight and bias, or None for each. The last two need `input`."""
    layer = _layer_of(grad_output, input_shape, weight, settings)
    images_last, weight_last = layer.images_last, layer.weight_last
    grad_dst = dense(grad_output, images_last)
    grad_input = grad_weight = grad_bias = None
    if for_input:
        execute, scratchpad = layer.prepare("backward_data", None)
        grad_input = grad_output.new_empty_strided(*layer.input)
        execute(grad_dst, weights=dense(weight, weight_last), out=dense(grad_input, images_last), scratchpad=scratchpad)
    if input is not None:
        grad_weight = new_weight_gradient(weight)
        grad_bias = weight.new_empty(grad_output.shape[1]) if for_bias else None
        execute, scratchpad = layer.prepare("backward_weights", None if grad_bias is None else grad_bias.shape)
        gradients = (dense(grad_weight, weight_last), grad_bias)
        execute(grad_dst, src=dense(input, images_last), out=gradients, scratchpad=scratchpad)
    return grad_input, grad_weight, grad_bias


def backward_data(grad_output: Tensor, weight: Tensor, input_shape: Sequence[int], *settings: Any) -> Tensor:
    return backward(grad_output, None, weight, tuple(input_shape), True, False, settings)[0]


def backward_weights(
    grad_output: Tensor, input: Tensor, weight: Tensor, has_bias: bool, *settings: Any
) -> tuple[Tensor, Tensor]:
    _, grad_weight, grad_bias = backward(grad_output, input, weight, input.shape, False, has_bias, settings)
    return grad_weight, grad_bias if has_bias else weight.new_empty(0)


class _Layer:
    """One convolution's shapes and settings, and its primitives, each of which is made at first use."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        weight_shape: tuple[int, ...],
        weight_last: bool,
        dtype: torch.dtype,
        device: torch.device,
        settings: tuple[Any, ...],
    ) -> None:
        self._key = (input_shape, weight_shape, weight_last, dtype, device, settings)
        self._settings, self._weight_shape = Settings(*settings), weight_shape
        self._dtype, self._device, self._is_cuda = dtype, device, device.type == "cuda"
        self.images_last, self.weight_last = self._settings.channels_last, weight_last
        # The shape and the strides of each image.
        self.input, self.output = (
            (tuple(shape), image_strides(shape, self.images_last))
            for shape in (input_shape, output_shape(input_shape, weight_shape, None, self._settings))
        )
        self._plans: dict[tuple[Any, ...], tuple[convprim.Primitive, int]] = {}

    def prepare(self, pass_: str, bias_shape: tuple[int, ...] | None) -> tuple[Any, Tensor | None]:
        """The primitive's `execute`, and a scratchpad where convprim's pool won't do."""
        is_cuda = self._is_cuda
        fpmath = _fpmath(is_cuda) if self._dtype is torch.float32 else "strict"
        # A descriptor plans for the thread count of the moment.
        key = (pass_, bias_shape, fpmath, is_cuda or convprim.get_num_threads())
        primitive, scratch_bytes = self._plans.get(key) or self._plans.setdefault(key, self._plan(*key[:3]))
        # The pool takes less host time, but a graph can't capture it, and what it holds is lost to the model.
        pooled_bytes = POOLED_SCRATCH_BYTES
        if is_cuda and _is_capturing():
            _captured[self._key] = self
            pooled_bytes = 0
        if scratch_bytes <= pooled_bytes:
            return primitive.execute, None
        return primitive.execute, torch.empty(scratch_bytes, dtype=torch.uint8, device=self._device)

    def _plan(self, pass_: str, bias_shape: tuple[int, ...] | None, fpmath: str) -> tuple[convprim.Primitive, int]:
        """With the bytes of scratch that it needs on the tensors' GPU."""
        settings, input_shape = self._settings, self.input[0]
        output_shape(input_shape, self._weight_shape, bias_shape, settings)  # checks the bias
        if self._is_cuda and _is_capturing():
            raise convprim.BackendError(
                "a new convolution can't be compiled while a CUDA graph is captured; run the same step once beforehand"
            )

        dtype, device = str(self._dtype).removeprefix("torch."), str(self._device) if self._is_cuda else "cpu"
        spec = functools.partial(convprim.Spec, dtype=dtype, device=device)
        options: dict[str, Any] = {
            "src": spec(dense_shape(input_shape, self.images_last)),
            "weights": spec(dense_shape(self._weight_shape, self.weight_last)),
            "bias": None if bias_shape is None else spec(tuple(bias_shape)),
            "stride": settings.stride,
            "padding": settings.padding_pairs,
            "dilation": settings.dilation,
            "groups": settings.groups,
            "layout": "NXC" if self.images_last else "NCX",
            "fpmath": fpmath,
        }
        desc: convprim.ConvDesc | convprim.ConvTransposeDesc
        if settings.transposed:
            weights_layout = "IXO" if self.weight_last else "IOX"
            desc = convprim.ConvTransposeDesc(
                **options, weights_layout=weights_layout, output_padding=settings.output_padding
            )
        else:
            desc = convprim.ConvDesc(**options, weights_layout="OXI" if self.weight_last else "OIX")
        if pass_ != "forward":
            desc = desc.backward_data() if pass_ == "backward_data" else desc.backward_weights()
        return convprim.Primitive(desc), desc.scratchpad_bytes if self._is_cuda and desc.backend == "cuda" else 0


@functools.lru_cache(maxsize=CACHE_CAPACITY)
def _cached_layer(*key: Any) -> _Layer:
    return _captured.get(key) or _Layer(*key)


def _layer_of(like: Tensor, input_shape: tuple[int, ...], weight: Tensor, settings: tuple[Any, ...]) -> _Layer:
    if type(settings[0]) is not tuple:  # the dispatcher passes lists
        settings = tuple(tuple(one) if isinstance(one, list) else one for one in settings)
    return _cached_layer(input_shape, weight.shape, is_channels_last(weight), like.dtype, like.device, settings)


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
