"""A validated convolution pass, and the arrays that it reads and writes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from convprim.conf import dtypes
from convprim.conf.geometry import Geometry
from convprim.conf.padding import Pair
from convprim.conf.post_ops import PostOp
from convprim.conf.spec import Spec

Pass: TypeAlias = Literal["forward", "backward_data", "backward_weights"]
PASSES: tuple[Pass, ...] = ("forward", "backward_data", "backward_weights")

# Positions in Problem.slots. The bias, if there is one, and then the operands follow.
SRC, WEIGHTS, DST, BIAS = range(4)

Axes: TypeAlias = tuple[int | None, ...]


def kernel_axes(layout: str, rank: int) -> Axes:
    """Which array axis is the kernels' (n, c, d, h, w), or (k, c, d, h, w) for weights. None is a unit axis."""
    letters = layout.replace("X", "X" * rank)
    leading = {"NCX": "NC", "NXC": "NC", "OIX": "OI", "OXI": "OI", "XIO": "OI"}.get(layout, "IO")
    first = letters.index("X")
    return (*map(letters.index, leading), *(None,) * (3 - rank), *range(first, first + rank))


def kernel_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(1 if axis is None else shape[axis] for axis in axes)


@dataclass(frozen=True)
class Slot:
    """One array of a call."""

    name: str  # as errors call it
    spec: Spec
    axes: Axes
    written: bool = False
    flipped: bool = False
    operand: str | None = None
    may_be_out: bool = False


@dataclass(frozen=True)
class Problem:
    """`src`, `weights`, `bias` and `dst` are those of the forward pass; gradients share their specs."""

    pass_: Pass
    transposed: bool
    src: Spec
    weights: Spec
    bias: Spec | None
    dst: Spec
    layout: str
    weights_layout: str
    stride: tuple[int, ...]
    padding: tuple[Pair, ...]
    dilation: tuple[int, ...]
    groups: int
    flip: bool
    post_ops: tuple[PostOp, ...]

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def wide(self) -> dtypes.DType:
        return dtypes.wide(self.src.dtype)

    @property
    def channels_last(self) -> bool:
        return self.layout == "NXC"

    @property
    def kernel_pass(self) -> Pass:
        """The pass over `geometry`: transposing swaps forward and backward-data."""
        if not self.transposed or self.pass_ == "backward_weights":
            return self.pass_
        return "backward_data" if self.pass_ == "forward" else "forward"

    @property
    def x(self) -> Spec:
        return self.dst if self.transposed else self.src

    @property
    def y(self) -> Spec:
        return self.src if self.transposed else self.dst

    @cached_property
    def geometry(self) -> Geometry:
        axes = kernel_axes(self.layout, self.rank)
        batch, _, *x_size = kernel_shape(self.x.shape, axes)
        _, _, *y_size = kernel_shape(self.y.shape, axes)
        y_channels, x_channels, *taps = kernel_shape(self.weights.shape, kernel_axes(self.weights_layout, self.rank))
        unit = 3 - self.rank
        return Geometry(
            batch=batch,
            groups=self.groups,
            x_channels=x_channels,
            y_channels=y_channels // self.groups,
            x_size=tuple(x_size),
            y_size=tuple(y_size),
            taps=tuple(taps),
            stride=(1,) * unit + self.stride,
            dilation=(1,) * unit + self.dilation,
            pad=(0,) * unit + tuple(before for before, _ in self.padding),
        )

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        axes = kernel_axes(self.layout, self.rank)
        forward, data, weights = (self.pass_ == name for name in PASSES)
        slots = [
            Slot("out" if data else "src", self.src, axes, written=data),
            Slot(
                "out[0]" if weights else "weights",
                self.weights,
                kernel_axes(self.weights_layout, self.rank),
                written=weights,
                flipped=self.flip,
            ),
            Slot("out" if forward else "grad_dst", self.dst, axes, written=forward),
        ]
        if self.bias is not None and not data:
            slots.append(Slot("out[1]" if weights else "bias", self.bias, (None, 0, None, None, None), weights))
        operands = {op.operand: op for op in self.post_ops if op.operand is not None}
        return (*slots, *(self.operand_slot(op) for op in operands.values()))

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(slot.operand for slot in self.slots if slot.operand is not None)

    def operand_slot(self, op: PostOp) -> Slot:
        dst_axes = kernel_axes(self.layout, self.rank)
        batch, channels, *_ = kernel_shape(self.dst.shape, dst_axes)
        forms: dict[str, tuple[tuple[int, ...], Axes]] = {
            "element": (self.dst.shape, dst_axes),
            "channel": ((channels,), (None, 0, None, None, None)),
            "sample_channel": ((batch, channels), (0, 1, None, None, None)),
            "tensor": ((), (None,) * 5),
        }
        shape, axes = forms[op.per]
        default = self.dst.dtype if op.per == "element" else self.wide
        spec = Spec(shape, default if op.dtype is None else op.dtype, device=self.dst.device)
        return Slot(f"operands[{op.operand!r}]", spec, axes, operand=op.operand, may_be_out=spec == self.dst)

    @cached_property
    def epilogue(self) -> tuple[tuple[PostOp, int | None], ...]:
        """What runs on each finished sum, the bias first, with the slot that each step reads."""
        slot_of = {slot.operand: index for index, slot in enumerate(self.slots) if slot.operand is not None}
        steps = tuple((op, None if op.operand is None else slot_of[op.operand]) for op in self.post_ops)
        if self.bias is None or self.pass_ != "forward":
            return steps
        return ((PostOp("add", (("scale", 1.0), ("zero_point", 0.0)), "bias", "channel"), BIAS), *steps)

    @property
    def has_bias_gradient(self) -> bool:
        return self.bias is not None and self.pass_ == "backward_weights"

    def __str__(self) -> str:
        parts = [
            f"{'conv_transpose' if self.transposed else 'conv'}{self.rank}d {self.pass_} {self.src.dtype}",
            f"src {self.src.shape} {self.layout}",
            f"weights {self.weights.shape} {self.weights_layout}",
            *(["bias"] if self.bias else []),
            f"dst {self.dst.shape} {self.dst.dtype}",
            f"stride {self.stride}, padding {self.padding}, dilation {self.dilation}, groups {self.groups}",
            *(["flip"] if self.flip else []),
            *map(repr, self.post_ops),
        ]
        return ", ".join(parts)
