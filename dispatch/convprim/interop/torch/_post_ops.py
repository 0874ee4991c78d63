"""What the fused operator does after the bias."""

from collections.abc import Callable
from typing import Any, NamedTuple

from convprim import post

RESIDUAL = "residual"
# By name, each as a function of two constants. Compiled graphs are cached with the positions, so only append.
ACTIVATIONS: dict[str, Callable[[float, float], Any]] = {
    "none": lambda *_: None,
    "relu": lambda *_: post.relu(),
    "clip": post.clip,
    "leaky_relu": lambda slope, _: post.leaky_relu(slope),
    "elu": lambda alpha, _: post.elu(alpha),
    "sigmoid": lambda *_: post.sigmoid(),
    "tanh": lambda *_: post.tanh(),
    "silu": lambda *_: post.silu(),
    "gelu": lambda *_: post.gelu(),
    "gelu_tanh": lambda *_: post.gelu("tanh"),
    "mish": lambda *_: post.mish(),
    "hardswish": lambda *_: post.hardswish(),
    "hardsigmoid": lambda *_: post.hardsigmoid(),
}


class PostOps(NamedTuple):
    adds_first: bool = False  # the residual, before the activation
    activation: int = 0
    first_constant: float = 0.0
    second_constant: float = 0.0

    def steps(self, has_residual: bool) -> list[Any]:
        activation = list(ACTIVATIONS.values())[self.activation](self.first_constant, self.second_constant)
        steps = [activation, post.add(RESIDUAL) if has_residual else None]
        return [step for step in steps[:: -1 if self.adds_first else 1] if step]
