"""Weights in an implementation's own format."""

from dataclasses import dataclass
from typing import NoReturn

from convprim_conf.problem import ArgumentError, Problem
from convprim_conf.runtime import Block, View


def describe_weights(problem: Problem) -> str:
    """Everything that the meaning of the weights depends on."""
    return (
        f'{problem.weights.shape} {problem.weights.dtype} weights, weights_layout="{problem.weights_layout}", '
        f"groups={problem.groups}, flip={problem.flip}"
    )


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """A snapshot of weights, from `Primitive.pack_weights`."""

    description: str
    # A plain copy, from which a primitive that wants another format packs its own.
    snapshot: View
    key: str | None  # equal for primitives that read the same block
    block: Block | None

    def __repr__(self) -> str:
        return f"<packed {self.description}, on {self.snapshot.device}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "packed weights suit one machine and don't pickle; pickle the array, and pack it on loading"
        )
