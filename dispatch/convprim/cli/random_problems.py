"""Seeded problems and inputs, for `convprim check` and the tests."""

import random
from collections.abc import Iterator
from typing import Any

from convprim import Spec, testing
from convprim._descriptor import Descriptor
from convprim.cli.cases import Case, from_layer
from convprim_conf.planning.repertoire import Axis, Layer


def random_cases(seed: int, count: int) -> Iterator[Case]:
    """Small problems that reach the tails of tiles and the edges of images."""
    for index in range(count):
        rng = random.Random(f"{seed}:{index}")
        rank, transposed = rng.randint(1, 3), rng.random() < 0.3
        groups = rng.choice((1, 1, 1, 2, 3, 5))
        inputs, outputs = (rng.choice((1, 2, 3, 4, 7, 8, 16, 20, 33, 64, 72)) for _ in range(2))
        axes = [_random_axis(rng, (40, 13, 6)[rank - 1], transposed) for _ in range(rank)]
        if rng.random() < 0.15:
            axes = [Axis(axis.size, 1, 1, 1, (0, 0)) for axis in axes]
        flip, batch = rng.random() < 0.25, rng.randint(1, 3)
        yield from_layer(f"random-{seed}-{index}", Layer(transposed, batch, groups, inputs, outputs, axes), flip=flip)


def _random_axis(rng: random.Random, longest: int, transposed: bool) -> Axis:
    while True:
        size, taps = rng.randint(1, longest), rng.choice((1, 2, 3, 3, 4, 5))
        stride, dilation = rng.choice((1, 1, 1, 2, 2, 3, 4)), rng.choice((1, 1, 1, 2, 3))
        before, after = (rng.choice((-1, 0, 0, 1, 1, 2, 4)) for _ in range(2))
        extent, extra = (taps - 1) * dilation + 1, rng.randrange(max(stride, dilation))
        if transposed:
            valid = (size - 1) * stride + extent + extra > before + after
        else:
            valid = size + before + after >= extent and size + min(before, 0) + min(after, 0) >= 1
        if valid:
            return Axis(size, taps, stride, dilation, (before, after), extra)


def random_inputs(desc: Descriptor, seed: int = 0) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments for `execute`."""
    problem = desc._problem
    read = [slot for slot in problem.slots if slot.is_read and not slot.holds_indices]
    data = {slot.name: testing.fill(slot.spec, seed=seed + index) for index, slot in enumerate(read)}
    if "out[0]" in data:
        data["out"] = data.pop("out[0]"), data.pop("out[1]", None)
    if problem.pass_ != "forward":
        return [data.pop("grad_dst")], data
    operands = {slot.operand: data[slot.name] for slot in read if slot.operand is not None}
    keywords: dict[str, Any] = {"operands": operands}
    if problem.scatter_rows is not None:  # the last rows, backwards; pixels beyond the first row are dropped
        indices = testing.fill(Spec(problem.slots[-1].spec.shape, "int32", device=problem.dst.device), "sequential")
        keywords |= {"out": data["out"], "scatter": problem.scatter_rows - 1 - indices}
    return [data["src"], data["weights"], data.get("bias")], keywords


def results(outcome: Any) -> list[Any]:
    return [array for array in outcome if array is not None] if isinstance(outcome, tuple) else [outcome]
