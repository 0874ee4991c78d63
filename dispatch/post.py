"""Post-ops: they run in order on the wide accumulator, after the bias, inside the convolution kernel."""

import copyreg
import functools
import math
from typing import Any

from convprim.conf import arguments, dtypes
from convprim.conf.errors import ArgumentError
from convprim.conf.post_ops import PER, PostOp

__all__ = ["add", "clip", "linear", "relu"]


def relu() -> PostOp:
    """max(x, 0). NaN stays NaN."""
    return PostOp("relu")


def clip(min: float | None, max: float | None) -> PostOp:
    """Limits x to [min, max]; None leaves that side open. NaN stays NaN."""
    op = _unary("clip", min=-math.inf if min is None else min, max=math.inf if max is None else max)
    low, high = op.alpha_beta
    if low > high:
        raise ArgumentError(f"clip's min {low} is above its max {high}; swap them")
    return op


def linear(scale: float, shift: float = 0) -> PostOp:
    """scale * x + shift."""
    return _unary("linear", scale=scale, shift=shift)


def add(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """x + scale * (operands[name] - zero_point).

    The operand is shaped like dst for per="element", (C,) for "channel", (N, C) for "sample_channel", and is a scalar
    for "tensor". Its type is `dtype`: by default dst's for an element operand, else the type that post-ops run in.
    """
    return _binary("add", name, per, dtype, scale=scale, zero_point=zero_point)


def _constants(kind: str, constants: dict[str, float]) -> tuple[tuple[str, float], ...]:
    return tuple((key, arguments.real(f"{kind}'s {key}", value)) for key, value in constants.items())


def _unary(kind: str, **constants: float) -> PostOp:
    return PostOp(kind, _constants(kind, constants))


def _binary(kind: str, name: str, per: str, dtype: Any, **constants: float) -> PostOp:
    if not isinstance(name, str):
        raise ArgumentError(
            f"post.{kind} takes the operand's name, not a {type(name).__name__}; "
            f"write post.{kind}('x') and pass operands={{'x': value}} when you execute"
        )
    if dtype is not None and (dtype := dtypes.as_dtype(f"{kind}'s dtype", dtype)) not in dtypes.FLOATS:
        raise ArgumentError(f"{kind}'s dtype is {dtype} but must be one of {dtypes.names(dtypes.FLOATS)}")
    return PostOp(kind, _constants(kind, constants), name, arguments.choice("per", per, PER), dtype)


# A pickle names only the public function, so that it opens in later releases.
copyreg.pickle(PostOp, lambda op: (functools.partial(globals()[op.kind], **op.keywords), ()))
