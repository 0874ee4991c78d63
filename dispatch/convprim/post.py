"""Element-wise steps for `post_ops=`. They run in order, inside the kernel, on each sum x after its bias."""

import copyreg
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from convprim_conf.problem import ArgumentError, arguments, dtypes
from convprim_conf.problem.post_ops import PER, PostOp

__all__ = [
    "abs", "add", "clip", "div", "elu", "exp", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "linear", "log",
    "maximum", "minimum", "mish", "mul", "pow", "prelu", "relu", "round", "sigmoid", "silu", "softplus", "sqrt",
    "square", "sub", "tanh",
]  # fmt: skip
_OPERAND_TYPES = (*dtypes.FLOATS, *dtypes.BYTES, dtypes.INT32)
_Maker = TypeVar("_Maker", bound=Callable[..., PostOp])
_MEANINGS = {
    "min": "The least result, or None for no limit.",
    "max": "The greatest result, or None for no limit.",
    "scale": "The factor in the formula above.",
    "shift": "The constant term.",
    "slope": "The factor for x below 0.",
    "approximate": '"none", or "tanh" for the usual approximation.',
    "alpha": "The result tends to -alpha as x falls.",
    "exponent": "A number of up to 2**24 in size.",
    "name": "The operand's key in `operands`, which `conv` and `execute` take.",
    "per": 'Its shape: like dst for "element", (C,) for "channel", (N, C) for "sample_channel", a scalar for "tensor".',
    "zero_point": "Is taken from the operand before `scale` applies.",
    "dtype": "The operand's type: by default dst's for an element operand, else the type that post-ops run in.",
}
_EXAMPLE = """Examples
--------
>>> x, w = np.array([[[-2, 0.5, 4]]]), np.ones((1, 1, 1))  # this filter leaves x as it is
>>> dst = convprim.conv(x, w, post_ops=[convprim.post.{}]{})
>>> dst.round(2).ravel().tolist()
[{}]"""


class _WithOperand(Protocol):
    def __call__(
        self, name: str, *, per: str = ..., scale: float = ..., zero_point: float = ..., dtype: Any = ...
    ) -> PostOp: ...


def _post_op(call: str, result: str) -> Callable[[_Maker], _Maker]:
    """Makes a function refuse unknown keywords, and completes its docstring with `call` as the example."""

    def complete(function: Any) -> Any:
        known = inspect.signature(function).parameters
        if function.__doc__:  # python -OO drops it
            entries = "".join(f"{name}\n    {_MEANINGS[name]}\n" for name in known)
            function.__doc__ += f"\n\nParameters\n----------\n{entries}\n" if known else "\n\n"
            function.__doc__ += _EXAMPLE.format(call, ", operands={'y': np.array([2.0])}" * ("name" in known), result)

        @functools.wraps(function)
        def checked(*values: Any, **keywords: Any) -> Any:
            arguments.reject_unknown(keywords, known, f"post.{function.__name__}")
            return function(*values, **keywords)

        return checked if known else function

    return complete


def _plain(kind: str, formula: str, result: str) -> Callable[[], PostOp]:
    def make() -> PostOp:
        return PostOp(kind)

    return _post_op(f"{kind}()", result)(_named(make, kind, formula))


def _with_operand(kind: str, formula: str, result: str) -> _WithOperand:
    def make(name: str, *, per: str = "element", scale: float = 1, zero_point: float = 0, dtype: Any = None) -> PostOp:
        return _binary(kind, name, per, dtype, scale=scale, zero_point=zero_point)

    summary = f"{formula}, where y is scale * (operands[name] - zero_point)."
    return _post_op(f"{kind}('y', per='channel')", result)(_named(make, kind, summary))


def _named(function: _Maker, name: str, summary: str) -> _Maker:
    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return function


relu = _plain("relu", "max(x, 0). NaN stays NaN.", "0.0, 0.5, 4.0")
sigmoid = _plain("sigmoid", "1 / (1 + exp(-x)).", "0.12, 0.62, 0.98")
tanh = _plain("tanh", "The hyperbolic tangent.", "-0.96, 0.46, 1.0")
silu = _plain("silu", "x * sigmoid(x).", "-0.24, 0.31, 3.93")
softplus = _plain("softplus", "log(1 + exp(x)), or x itself above 20.", "0.13, 0.97, 4.02")
mish = _plain("mish", "x * tanh(softplus(x)).", "-0.25, 0.38, 4.0")
hardswish = _plain("hardswish", "x * hardsigmoid(x).", "-0.33, 0.29, 4.0")
hardsigmoid = _plain("hardsigmoid", "clip(x + 3, 0, 6) / 6.", "0.17, 0.58, 1.0")
abs = _plain("abs", "|x|.", "2.0, 0.5, 4.0")
exp = _plain("exp", "e to the x.", "0.14, 1.65, 54.6")
log = _plain("log", "The natural logarithm.", "nan, -0.69, 1.39")
sqrt = _plain("sqrt", "The square root.", "nan, 0.71, 2.0")
square = _plain("square", "x * x.", "4.0, 0.25, 16.0")
round = _plain("round", "To the nearest integer, halves to even.", "-2.0, 0.0, 4.0")

add = _with_operand("add", "x + y", "0.0, 2.5, 6.0")
sub = _with_operand("sub", "x - y", "-4.0, -1.5, 2.0")
mul = _with_operand("mul", "x * y", "-4.0, 1.0, 8.0")
div = _with_operand("div", "x / y", "-1.0, 0.25, 2.0")
maximum = _with_operand("maximum", "The greater of x and y, or NaN if either is", "2.0, 2.0, 4.0")
minimum = _with_operand("minimum", "The lesser of x and y, or NaN if either is", "-2.0, 0.5, 2.0")


@_post_op("clip(0, 1)", "0.0, 0.5, 1.0")
def clip(min: float | None, max: float | None) -> PostOp:
    """Limits x to [min, max]; None leaves that side open. NaN stays NaN."""
    op = _unary("clip", min=-math.inf if min is None else min, max=math.inf if max is None else max)
    low, high = op.alpha_beta
    if low > high:
        raise ArgumentError(f"clip's min {low} is above its max {high}; swap them")
    return op


@_post_op("linear(2, 1)", "-3.0, 2.0, 9.0")
def linear(scale: float, shift: float = 0) -> PostOp:
    """scale * x + shift."""
    return _unary("linear", scale=scale, shift=shift)


@_post_op("leaky_relu(0.1)", "-0.2, 0.5, 4.0")
def leaky_relu(slope: float) -> PostOp:
    """x above 0, else slope * x."""
    return _unary("leaky_relu", slope=slope)


@_post_op("gelu()", "-0.05, 0.35, 4.0")
def gelu(approximate: str = "none") -> PostOp:
    """x times the normal distribution's CDF at x, or with "tanh" its usual approximation."""
    return PostOp("gelu" if arguments.choice("approximate", approximate, ("none", "tanh")) == "none" else "gelu_tanh")


@_post_op("elu()", "-0.86, 0.5, 4.0")
def elu(alpha: float = 1) -> PostOp:
    """x above 0, else alpha * (exp(x) - 1)."""
    return _unary("elu", alpha=alpha)


@_post_op("pow(3)", "-8.0, 0.12, 64.0")
def pow(exponent: float) -> PostOp:
    """x to the power of a finite exponent."""
    op = _unary("pow", exponent=exponent)
    if math.fabs(op.alpha_beta[0]) > 2**24:
        raise ArgumentError(f"pow's exponent is {exponent}, beyond the limit of 2**24")
    return op


@_post_op("prelu('y')", "-4.0, 0.5, 4.0")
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
    type_name = None if dtype is None else dtype.name
    return PostOp(kind, _constants(kind, constants), name, arguments.choice("per", per, PER), type_name)


# A stored post-op names only its public function, so that it opens in later releases. Only confs hold other kinds.
copyreg.pickle(
    PostOp,
    lambda op: (
        (functools.partial(globals()[op.recipe[0]], **op.recipe[1]), ()) if op.kind != "sum" else op.__reduce__()
    ),
)
