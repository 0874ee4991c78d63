"""Post-ops: they run in order on the wide accumulator, after the bias, inside the convolution kernel."""

import copyreg
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

from convprim_conf.problem import ArgumentError, arguments, dtypes
from convprim_conf.problem.post_ops import PER, PostOp

__all__ = [
    "abs",
    "add",
    "clip",
    "div",
    "elu",
    "exp",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "linear",
    "log",
    "maximum",
    "minimum",
    "mish",
    "mul",
    "pow",
    "prelu",
    "relu",
    "round",
    "sigmoid",
    "silu",
    "softplus",
    "sqrt",
    "square",
    "sub",
    "tanh",
]


_OPERAND_TYPES = (*dtypes.FLOATS, *dtypes.BYTES, dtypes.INT32)
_Parameters = ParamSpec("_Parameters")


def _checking_keywords(function: Callable[_Parameters, PostOp]) -> Callable[_Parameters, PostOp]:
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*values: _Parameters.args, **keywords: _Parameters.kwargs) -> PostOp:
        arguments.reject_unknown(keywords, known, f"post.{function.__name__}")
        return function(*values, **keywords)

    return checked


def relu() -> PostOp:
    """max(x, 0). NaN stays NaN."""
    return PostOp("relu")


@_checking_keywords
def clip(min: float | None, max: float | None) -> PostOp:
    """Limits x to [min, max]; None leaves that side open. NaN stays NaN."""
    op = _unary("clip", min=-math.inf if min is None else min, max=math.inf if max is None else max)
    low, high = op.alpha_beta
    if low > high:
        raise ArgumentError(f"clip's min {low} is above its max {high}; swap them")
    return op


@_checking_keywords
def linear(scale: float, shift: float = 0) -> PostOp:
    """scale * x + shift."""
    return _unary("linear", scale=scale, shift=shift)


def sigmoid() -> PostOp:
    """1 / (1 + exp(-x))."""
    return PostOp("sigmoid")


def tanh() -> PostOp:
    """The hyperbolic tangent."""
    return PostOp("tanh")


def silu() -> PostOp:
    """x * sigmoid(x)."""
    return PostOp("silu")


def softplus() -> PostOp:
    """log(1 + exp(x)), or x itself above 20."""
    return PostOp("softplus")


def mish() -> PostOp:
    """x * tanh(softplus(x))."""
    return PostOp("mish")


def hardswish() -> PostOp:
    """x * hardsigmoid(x)."""
    return PostOp("hardswish")


def hardsigmoid() -> PostOp:
    """clip(x + 3, 0, 6) / 6."""
    return PostOp("hardsigmoid")


def abs() -> PostOp:
    """|x|."""
    return PostOp("abs")


def exp() -> PostOp:
    """e to the x."""
    return PostOp("exp")


def log() -> PostOp:
    """The natural logarithm."""
    return PostOp("log")


def sqrt() -> PostOp:
    """The square root."""
    return PostOp("sqrt")


def square() -> PostOp:
    """x * x."""
    return PostOp("square")


def round() -> PostOp:
    """To the nearest integer, halves to even."""
    return PostOp("round")


@_checking_keywords
def leaky_relu(slope: float) -> PostOp:
    """x above 0, else slope * x."""
    return _unary("leaky_relu", slope=slope)


@_checking_keywords
def gelu(approximate: str = "none") -> PostOp:
    """x times the normal distribution's CDF at x, or with "tanh" its usual approximation."""
    return PostOp("gelu" if arguments.choice("approximate", approximate, ("none", "tanh")) == "none" else "gelu_tanh")


@_checking_keywords
def elu(alpha: float = 1) -> PostOp:
    """x above 0, else alpha * (exp(x) - 1)."""
    return _unary("elu", alpha=alpha)


@_checking_keywords
def pow(exponent: float) -> PostOp:
    """x to the power of a finite exponent."""
    op = _unary("pow", exponent=exponent)
    if math.fabs(op.alpha_beta[0]) > 2**24:
        raise ArgumentError(f"pow's exponent is {exponent}, beyond the limit of 2**24")
    return op


@_checking_keywords
def add(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """x + scale * (operands[name] - zero_point).

    The operand is shaped like dst for per="element", (C,) for "channel", (N, C) for "sample_channel", and is a scalar
    for "tensor". Its type is `dtype`: by default dst's for an element operand, else the type that post-ops run in.
    """
    return _binary("add", name, per, dtype, scale=scale, zero_point=zero_point)


@_checking_keywords
def sub(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """x minus the operand; see `add`."""
    return _binary("sub", name, per, dtype, scale=scale, zero_point=zero_point)


@_checking_keywords
def mul(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """x times the operand; see `add`."""
    return _binary("mul", name, per, dtype, scale=scale, zero_point=zero_point)


@_checking_keywords
def div(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """x divided by the operand; see `add`."""
    return _binary("div", name, per, dtype, scale=scale, zero_point=zero_point)


@_checking_keywords
def maximum(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """The greater of x and the operand, or NaN if either is; see `add`."""
    return _binary("maximum", name, per, dtype, scale=scale, zero_point=zero_point)


@_checking_keywords
def minimum(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
    """The lesser of x and the operand, or NaN if either is; see `add`."""
    return _binary("minimum", name, per, dtype, scale=scale, zero_point=zero_point)


@_checking_keywords
def prelu(name: str, *, dtype: Any = None) -> PostOp:
    """x above 0, else x times the channel's value in operands[name]."""
    return _binary("prelu", name, "channel", dtype, scale=1, zero_point=0)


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
    if dtype is not None and (dtype := dtypes.as_dtype(f"{kind}'s dtype", dtype)) not in _OPERAND_TYPES:
        raise ArgumentError(f"{kind}'s dtype is {dtype} but must be one of {dtypes.names(_OPERAND_TYPES)}")
    return PostOp(
        kind,
        _constants(kind, constants),
        name,
        arguments.choice("per", per, PER),
        None if dtype is None else dtype.name,
    )


# A pickle names only the public function, so that it opens in later releases.
copyreg.pickle(PostOp, lambda op: (functools.partial(globals()[op.recipe[0]], **op.recipe[1]), ()))
