"""A validated convolution pass, and the arrays that it reads and writes."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from convprim_conf.problem import dtypes
from convprim_conf.problem.geometry import Geometry
from convprim_conf.problem.lazy import lazy
from convprim_conf.problem.padding import Pair
from convprim_conf.problem.post_ops import PostOp
from convprim_conf.problem.quant import Quant
from convprim_conf.problem.spec import Spec, nbytes

Pass: TypeAlias = Literal["forward", "backward_data", "backward_weights"]
PASSES: tuple[Pass, ...] = ("forward", "backward_data", "backward_weights")

# Positions in Problem.slots. The bias, if there is one, then the operands and scatter's indices follow.
SRC, WEIGHTS, DST, BIAS = range(4)
RESULT_SLOTS: dict[Pass, int] = {"forward": DST, "backward_data": SRC, "backward_weights": WEIGHTS}

CHANNEL_BLOCKS = {f"NCX{size}c": size for size in (4, 8, 16, 32, 64)}

Axes: TypeAlias = tuple[int | None, ...]


def kernel_axes(layout: str, rank: int) -> Axes:
    """Which array axis is the kernels' (n, c, d, h, w), or (k, c, d, h, w) for weights. None is a unit axis."""
    letters = layout.replace("X", "X" * rank)
    leading = {"NCX": "NC", "NXC": "NC", "OIX": "OI", "OXI": "OI", "XIO": "OI"}.get(layout, "IO")
    first = letters.index("X")
    return (*map(letters.index, leading), *(None,) * (3 - rank), *range(first, first + rank))


def kernel_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(1 if axis is None else shape[axis] for axis in axes)


def without_blocks(spec: Spec) -> Spec:
    batch, blocks, *space, block = spec.shape
    return Spec((batch, *space, blocks * block), spec.dtype, device=spec.device)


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
    is_updated: bool = False  # written, and what it held before matters
    conjugated: bool = False
    holds_indices: bool = False  # of any integer type, whatever the spec's

    @property
    def is_read(self) -> bool:
        return self.is_updated or not self.written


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
    padding_mode: str
    dilation: tuple[int, ...]
    groups: int
    flip: bool
    post_ops: tuple[PostOp, ...]
    quant: Quant | None
    accumulate: bool
    fpmath: str
    algorithm: str
    scatter_rows: int | None
    is_swapped: bool = False  # x is another problem's y, so no product may meet its padding

    @property
    def scatters(self) -> bool:
        return self.scatter_rows is not None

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
    def channel_block(self) -> int | None:
        return CHANNEL_BLOCKS.get(self.layout)

    @lazy
    def unblocked(self) -> "Problem":
        """The problem that planners and kernels are given."""
        if self.channel_block is None:
            return self
        return replace(self, src=without_blocks(self.src), dst=without_blocks(self.dst), layout="NXC")

    @lazy
    def kernel_pass(self) -> Pass:
        """The pass over `geometry`: transposing swaps forward and backward-data."""
        if not self.transposed or self.pass_ == "backward_weights":
            return self.pass_
        return "backward_data" if self.pass_ == "forward" else "forward"

    @property
    def is_padded(self) -> bool:
        return max(map(max, self.padding)) > 0

    @property
    def phases(self) -> tuple[int, ...]:
        """Along each axis of `geometry`: how many results pass before the same taps serve again."""
        return self.geometry.stride if self.kernel_pass == "backward_data" else (1, 1, 1)

    @property
    def has_phases(self) -> bool:
        """Whether neighbouring results come from different taps."""
        return max(self.phases) > 1

    @property
    def gemm_channels(self) -> tuple[int, int]:
        """In one group: those of the image that the windows slide over, and the GEMM's columns."""
        g = self.geometry
        return (g.y_channels, g.x_channels) if self.kernel_pass == "backward_data" else (g.x_channels, g.y_channels)

    @property
    def image_sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the image that the windows slide over, and of the other."""
        g = self.geometry
        return (g.y_size, g.x_size) if self.kernel_pass == "backward_data" else (g.x_size, g.y_size)

    @property
    def dst_channels(self) -> int:
        return self.unblocked.dst.shape[1 if self.layout == "NCX" else -1]

    @property
    def x(self) -> Spec:
        return self.dst if self.transposed else self.src

    @property
    def y(self) -> Spec:
        return self.src if self.transposed else self.dst

    @lazy
    def least_flops(self) -> float:
        """That a kernel does. Backward-data walks x, and so skips the pixels of y that only padding makes."""
        g = self.geometry
        walked = g.x_pixels / math.prod(g.stride) if self.kernel_pass == "backward_data" else g.y_pixels
        return 2 * g.weight_count * min(walked, g.y_pixels)

    @lazy
    def image_bytes(self) -> int:
        return nbytes(self.src) + nbytes(self.dst)

    @property
    def wide_weight_bytes(self) -> int:
        return self.geometry.weight_count * self.wide.itemsize

    @lazy
    def geometry(self) -> Geometry:
        if self.channel_block:
            return self.unblocked.geometry
        axes = kernel_axes(self.layout, self.rank)
        batch, _, *x_size = kernel_shape(self.x.shape, axes)
        _, _, *y_size = kernel_shape(self.y.shape, axes)
        y_channels, x_channels, *taps = kernel_shape(self.weights.shape, kernel_axes(self.weights_layout, self.rank))
        unit = 3 - self.rank
        pads = ((0, 0),) * unit + self.padding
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
            pad=tuple(before for before, _ in pads),
            padding_mode=self.padding_mode if self.is_padded else "zeros",
            kept_first=tuple(max(0, -before) for before, _ in pads),
            # A transposed layer's negative padding may be longer than its dst.
            kept_size=tuple(
                max(0, size + min(0, pad[0]) + min(0, pad[1])) for size, pad in zip(x_size, pads, strict=True)
            ),
        )

    @lazy
    def slots(self) -> tuple[Slot, ...]:
        axes, weights_axes = kernel_axes(self.unblocked.layout, self.rank), kernel_axes(self.weights_layout, self.rank)
        forward, data, weights = (self.pass_ == name for name in PASSES)
        is_complex = self.src.dtype in dtypes.COMPLEX

        def slot(name: str, out_name: str | None, spec: Spec, axes: Axes, **flags: Any) -> Slot:
            written = out_name is not None
            return Slot(out_name or name, spec, axes, written, is_updated=written and self.accumulate, **flags)

        # The backward passes are the conjugate adjoints.
        slots = [
            slot("src", "out" if data else None, self.src, axes, conjugated=is_complex and weights),
            slot(
                "weights",
                "out[0]" if weights else None,
                self.weights,
                weights_axes,
                flipped=self.flip,
                conjugated=is_complex and data,
            ),
            slot("grad_dst", "out" if forward else None, self.dst, axes),
        ]
        if self.bias is not None and not data:
            slots.append(slot("bias", "out[1]" if weights else None, self.bias, (None, 0, None, None, None)))
        operands = {op.operand: op for op in self.post_ops if op.operand is not None}
        slots += map(self.operand_slot, operands.values())
        if self.scatter_rows is not None:
            rows = Spec((self.scatter_rows, self.dst_channels), self.dst.dtype, device=self.dst.device)
            batch, _, *size = kernel_shape(self.unblocked.dst.shape, axes)
            indices = Spec((batch, *size[-self.rank :]), "int64", device=self.dst.device)
            pixel_axes = (0, *(None,) * (4 - self.rank), *range(1, 1 + self.rank))
            slots[DST] = Slot("out", rows, (0, 1, None, None, None), written=True, is_updated=True)
            slots.append(Slot("scatter", indices, pixel_axes, holds_indices=True))
        return tuple(slots)

    @property
    def result_index(self) -> int:
        """The slot that the pass writes, the bias gradient aside."""
        return RESULT_SLOTS[self.pass_]

    @property
    def result(self) -> Spec:
        return self.slots[self.result_index].spec

    @lazy
    def operand_names(self) -> tuple[str, ...]:
        return tuple(slot.operand for slot in self.slots if slot.operand is not None)

    def operand_slot(self, op: PostOp) -> Slot:
        dst_axes = kernel_axes(self.unblocked.layout, self.rank)
        batch, channels = self.dst.shape[0], self.dst_channels
        forms: dict[str, tuple[tuple[int, ...], Axes]] = {
            "element": (self.dst.shape, dst_axes),
            "channel": ((channels,), (None, 0, None, None, None)),
            "sample_channel": ((batch, channels), (0, 1, None, None, None)),
            "tensor": ((), (None,) * 5),
        }
        shape, axes = forms[op.per]
        default = self.dst.dtype if op.per == "element" else dtypes.FLOAT32 if self.wide == dtypes.INT32 else self.wide
        spec = Spec(shape, default if op.dtype is None else op.dtype, device=self.dst.device)
        may_be_out = spec == self.dst and not self.scatters
        return Slot(f"operands[{op.operand!r}]", spec, axes, operand=op.operand, may_be_out=may_be_out)

    @lazy
    def epilogue(self) -> tuple[tuple[PostOp, int | None], ...]:
        """What runs on each finished sum, the bias first, with the slot that each step reads."""
        slot_of = {slot.operand: index for index, slot in enumerate(self.slots) if slot.operand is not None}
        steps = tuple((op, None if op.operand is None else slot_of[op.operand]) for op in self.post_ops)
        if self.accumulate:
            return ((PostOp("sum", operand="out"), self.result_index),)
        if self.bias is None or self.pass_ != "forward" or self.has_integer_bias:
            return steps
        return ((PostOp("sum", operand="bias", per="channel"), BIAS), *steps)

    @property
    def has_integer_bias(self) -> bool:
        """It is added before the scales, so it is no part of the epilogue."""
        return self.bias is not None and self.bias.dtype == dtypes.INT32

    @property
    def weights_adjustment(self) -> str:
        """What a kernel does to the weights as it widens them, which a packed format must record."""
        if self.slots[WEIGHTS].conjugated:
            return ", conjugated"
        return f", less {self.quant.weights_zero_point}" if self.quant and self.quant.weights_zero_point else ""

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
            *([f"padding_mode {self.padding_mode}"] if self.padding_mode != "zeros" else []),
            *(["flip"] if self.flip else []),
            *(["accumulate"] if self.accumulate else []),
            *(["quant"] if self.quant else []),
            *map(repr, self.post_ops),
            *([f"scatter to {self.scatter_rows} rows"] if self.scatters else []),
        ]
        return ", ".join(parts)
