"""The post-ops of `cpu:reference`, by kind, with their constants as keywords."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _half_of_one_plus_tanh(z: Any) -> Any:
    """Without the cancellation far below zero."""
    return 1 / (1 + np.exp(-2 * z))


UNARY: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "clip": lambda x, min, max: np.clip(x, min, max),
    "linear": lambda x, scale, shift: scale * x + shift,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * _half_of_one_plus_tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "softplus": lambda x: np.where(x > 20, x, np.log1p(np.exp(x))),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "square": np.square,
    "pow": lambda x, exponent: np.sqrt(x) ** (2 * exponent) if abs(exponent) == 0.5 else np.power(x, exponent),
    "round": np.rint,
}

BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "prelu": lambda x, slope: np.where(x > 0, x, slope * x),
}
