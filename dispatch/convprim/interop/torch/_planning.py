"""Turns a call into a descriptor, and says which tensors its primitive can read where they lie."""

from collections.abc import Sequence
from typing import Any

import convprim
from convprim.interop.torch._calls import Call, Layout
from convprim.interop.torch._errors import ArgumentError
from convprim.interop.torch._formats import dense_shape, has_format, image_strides, weight_gradient_strides
from convprim.interop.torch._problem import check_operands, output_shape
from convprim.interop.torch.native import lib

INPUT, WEIGHT, OUTPUT, BIAS, RESIDUAL = range(lib.CPT_SLOTS)
CUDA_ALIGNMENT = 16
_RESULT = {"forward": OUTPUT, "backward_data": INPUT, "backward_weights": WEIGHT}


class Plan:
    def __init__(self, call: Call, their_result: Layout | None) -> None:
        """The result gets the strides of `their_result`, or without it those that our operators promise."""
        self._call, self._written = call, _RESULT[call.pass_]
        self._shapes = _checked_shapes(call)
        shape = self._shapes[self._written]
        if their_result:
            self._result = their_result
        elif self._written == WEIGHT:
            self._result = Layout(shape, weight_gradient_strides(shape, call.weight.strides))
        else:
            self._result = Layout(shape, image_strides(shape, call.settings.channels_last))
        if self._result.shape != shape or not (has_format(self._result, False) or has_format(self._result, True)):
            raise convprim.UnsupportedError(f"PyTorch's result has strides {self._result.strides}")

        images = [call.tensors[INPUT], call.tensors[OUTPUT]]
        self._weight_last = _is_last([self._result if self._written == WEIGHT else call.weight])
        if self._written == WEIGHT:
            self._images_last = any(_is_last([image]) for image in images)
        else:
            self._images_last = _is_last([self._result, images[self._written == INPUT], call.weight])
        self.desc = self._descriptor()

    def _descriptor(self) -> Any:
        call, settings, shapes = self._call, self._call.settings, self._shapes
        dtype = str(call.weight.dtype).removeprefix("torch.")

        def spec(slot: int) -> convprim.Spec:
            return convprim.Spec(dense_shape(shapes[slot], self._is_last(slot)), dtype, device=call.weight.device)

        options: dict[str, Any] = {
            "src": spec(INPUT),
            "weights": spec(WEIGHT),
            "bias": spec(BIAS) if call.has_bias else None,
            "stride": settings.stride,
            "padding": settings.padding_pairs,
            "dilation": settings.dilation,
            "groups": settings.groups,
            "layout": "NXC" if self._images_last else "NCX",
            "post_ops": call.post_ops.steps(RESIDUAL in shapes),
            "fpmath": call.fpmath,
            "algorithm": "auto" if settings.permits_winograd else "direct",
            "threads": call.threads,
        }
        desc: Any
        if settings.transposed:
            options |= {"weights_layout": "IXO" if self._weight_last else "IOX"}
            desc = convprim.ConvTransposeDesc(**options, output_padding=settings.output_padding)
        else:
            desc = convprim.ConvDesc(**options, weights_layout="OXI" if self._weight_last else "OIX")
        return desc if call.pass_ == "forward" else getattr(desc, call.pass_)()

    def _is_last(self, slot: int) -> bool:
        return slot != BIAS and (self._weight_last if slot == WEIGHT else self._images_last)

    def build(self, struct: Any, frozen_weight: Any = None) -> object:
        """Compiles, and fills in a `cpt_plan`, which holds while the result lives."""
        call, arrays = self._call, []
        if frozen_weight is not None and self._weight_last:
            frozen_weight = frozen_weight.movedim(1, -1)
        entry_point = convprim.Primitive(self.desc).entry_point(frozen_weight)
        for slot, shape in self._shapes.items():
            strides = self._result.strides if slot == self._written else image_strides(shape, self._is_last(slot))
            if slot == self._written or (slot == BIAS and self._written == WEIGHT):
                use = lib.CPT_WRITE
            else:
                use = lib.CPT_READ if has_format(call.tensors[slot], self._is_last(slot)) else lib.CPT_COPY
            arrays.append(
                {"slot": slot, "use": use, "layout": {"rank": len(shape), "sizes": shape, "strides": strides}}
            )
        struct.entry_point, struct.array_count, struct.arrays = entry_point.address, len(arrays), arrays
        struct.alignment = call.weight.dtype.itemsize if call.weight.device == "cpu" else CUDA_ALIGNMENT
        return entry_point


def _checked_shapes(call: Call) -> dict[int, tuple[int, ...]]:
    """Of the arrays that the primitive takes, by slot."""
    input, weight, grad_output, bias, residual = call.tensors
    if not 3 <= len(weight.shape) == len(call.input_shape) <= 5:
        raise ArgumentError(f"input has shape {call.input_shape} and weight {weight.shape}; both need 3, 4 or 5 axes")
    check_operands(input or grad_output, weight=weight, bias=bias, grad_output=grad_output, residual=residual)
    output = output_shape(call.input_shape, weight.shape, bias and bias.shape, call.settings)
    for name, image in (("grad_output", grad_output), ("residual", residual)):
        if image and image.shape != output:
            raise ArgumentError(f"{name} has shape {image.shape} but the output has {output}")
    shapes = {INPUT: call.input_shape, WEIGHT: weight.shape, OUTPUT: output}
    return shapes | ({BIAS: output[1:2]} if call.has_bias else {}) | ({RESIDUAL: output} if residual else {})


def _is_last(tensors: Sequence[Any]) -> bool:
    """Whether the first of them that is in just one of the two formats has its channels last."""
    formats = ((has_format(tensor, True), has_format(tensor, False)) for tensor in tensors)
    return next((last for last, first in formats if last != first), False)
