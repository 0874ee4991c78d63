"""What a native kernel knows of a call, in Python's terms."""

from typing import Any, NamedTuple

import torch

from convprim.interop.torch._formats import has_format
from convprim.interop.torch._post_ops import PostOps
from convprim.interop.torch._settings import Settings
from convprim.interop.torch.native import lib

PASSES = ("forward", "backward_data", "backward_weights")
FPMATHS = ("strict", "tf32", "bf16")
_DTYPES = {
    lib.cpt_dtype_code(str(dtype).removeprefix("torch.").encode()): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, struct: Any) -> "Layout":
        return cls(tuple(struct.sizes)[: struct.rank], tuple(struct.strides)[: struct.rank])


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: str

    @classmethod
    def of(cls, struct: Any) -> Any:
        if not struct.is_given:
            return None
        device = f"cuda:{struct.device_index}" if struct.is_cuda else "cpu"
        return cls(*Layout.of(struct.layout), _DTYPES.get(struct.dtype, "of another type"), device)


class Call(NamedTuple):
    pass_: str
    input_shape: tuple[int, ...]
    tensors: tuple[Any, ...]  # an Operand or None for each slot
    has_bias: bool
    settings: Settings
    post_ops: PostOps
    fpmath: str
    threads: int | None
    peer_flags: tuple[int, int]  # which change PyTorch's time

    @classmethod
    def of(cls, struct: Any) -> "Call":
        tensors, own = tuple(map(Operand.of, struct.tensors)), struct.settings
        rank = len(tensors[lib.CPT_WEIGHT].shape)
        per_axis = (*own.stride, *own.padding_before, *own.padding_after, *own.dilation, *own.output_padding)
        flat = (*per_axis, own.transposed, own.groups, own.channels_last, own.permits_winograd)
        input = struct.tensors[lib.CPT_INPUT]
        return cls(
            pass_=PASSES[struct.pass_],
            input_shape=tuple(input.layout.sizes)[: input.layout.rank if input.is_given else rank],
            tensors=tensors,
            has_bias=bool(struct.has_bias),
            settings=Settings.from_flat(flat, rank - 2),
            post_ops=PostOps(bool(struct.adds_first), struct.activation, *struct.constants),
            fpmath=FPMATHS[struct.fpmath] if tensors[lib.CPT_WEIGHT].dtype is torch.float32 else "strict",
            threads=struct.threads or None,
            peer_flags=(struct.peer_is_enabled, struct.peer_benchmarks),
        )

    @property
    def weight(self) -> Operand:
        weight: Operand = self.tensors[lib.CPT_WEIGHT]
        return weight

    def __str__(self) -> str:
        image, settings = self.tensors[lib.CPT_INPUT] or self.tensors[lib.CPT_OUTPUT], self.settings
        words = [f"{_by(self.input_shape)} * {_by(self.weight.shape)}"]
        for name, values, usual in (("stride", settings.stride, 1), ("dilation", settings.dilation, 1)):
            words += [f"{name} {_by(values)}"] * (set(values) != {usual})
        words += [f"padding {_by(settings.padding[: len(settings.stride)])}"] * any(settings.padding)
        words += [f"groups {settings.groups}"] * (settings.groups > 1) + ["transposed"] * settings.transposed
        words += [step.kind for step in self.post_ops.steps(bool(self.tensors[lib.CPT_RESIDUAL]))]
        words += ["channels last"] * (has_format(image, True) and not has_format(image, False))
        precision = str(self.weight.dtype).removeprefix("torch.") if self.fpmath == "strict" else self.fpmath
        return ", ".join([*words, precision, self.weight.device])


def _by(sizes: Any) -> str:
    return "x".join(map(str, sizes))
