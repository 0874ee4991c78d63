"""A descriptor's arguments as plain values, each checked on its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from convprim_conf.problem import arguments, padding
from convprim_conf.problem.dtypes import as_dtype
from convprim_conf.problem.errors import ArgumentError
from convprim_conf.problem.post_ops import MAX_POST_OPS, PostOp
from convprim_conf.problem.problem import CHANNEL_BLOCKS, Pass
from convprim_conf.problem.quant import Quant, parse_quant

WEIGHTS_LAYOUTS = ("OIX", "OXI", "XIO")
TRANSPOSED_WEIGHTS_LAYOUTS = ("IOX", "IXO", "XOI")


@dataclass(frozen=True)
class Options:
    """The keywords that say what is computed."""

    stride: int | tuple[int, ...]
    padding: padding.Padding
    padding_mode: str
    output_padding: int | tuple[int, ...]
    dilation: int | tuple[int, ...]
    groups: int
    flip: bool
    layout: str
    weights_layout: str
    dst_dtype: str | None
    post_ops: tuple[PostOp, ...]
    quant: Quant | None
    fpmath: str
    algorithm: str
    scatter_rows: int | None


class Purpose(NamedTuple):
    """The pass, and the arguments of the method that asked for it."""

    pass_: Pass
    accumulate: bool = False
    gradient_dtype: str | None = None


def parse_options(given: Mapping[str, Any], transposed: bool) -> Options:
    weights_layouts = TRANSPOSED_WEIGHTS_LAYOUTS if transposed else WEIGHTS_LAYOUTS
    return Options(
        stride=arguments.integers("stride", given["stride"], 1),
        padding=padding.parse(given["padding"]),
        padding_mode=arguments.choice("padding_mode", given.get("padding_mode", "zeros"), padding.MODES),
        output_padding=arguments.integers("output_padding", given.get("output_padding", 0), 0),
        dilation=arguments.integers("dilation", given["dilation"], 1),
        groups=arguments.integer("groups", given["groups"], 1),
        flip=arguments.boolean("flip", given["flip"]),
        layout=arguments.choice("layout", given["layout"], ("NCX", "NXC", *CHANNEL_BLOCKS)),
        weights_layout=arguments.choice("weights_layout", given["weights_layout"], weights_layouts),
        dst_dtype=None if given["dst_dtype"] is None else as_dtype("dst_dtype", given["dst_dtype"]).name,
        post_ops=_parse_post_ops(given["post_ops"]),
        quant=parse_quant(given["quant"]),
        fpmath=arguments.choice("fpmath", given["fpmath"], ("strict", "tf32", "bf16")),
        algorithm=arguments.choice("algorithm", given["algorithm"], ("direct", "auto")),
        scatter_rows=None if (rows := given["scatter_rows"]) is None else arguments.integer("scatter_rows", rows, 0),
    )


def _parse_post_ops(value: Any) -> tuple[PostOp, ...]:
    if value is None:
        return ()
    if not arguments.is_sequence(value) or not all(isinstance(op, PostOp) for op in value):
        raise ArgumentError(f"post_ops must be a list like [post.add('skip'), post.relu()], not {value!r}")
    if len(value) > MAX_POST_OPS:
        raise ArgumentError(f"post_ops has {len(value)} entries but at most {MAX_POST_OPS} are allowed")
    return tuple(value)
