"""Problems as the command line knows them: shapes channels first, weights in PyTorch's order."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from convprim import ConvDesc, ConvTransposeDesc, Spec
from convprim._descriptor import Descriptor
from convprim.conf.options import Purpose
from convprim.conf.problem import Pass


@dataclass(frozen=True)
class Case:
    name: str
    transposed: bool
    src: tuple[int, ...]
    weights: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)  # stride, padding, dilation, groups, output_padding, flip
    set_name: str | None = None
    count: int = 1  # how often the layer occurs in its network

    @property
    def groups(self) -> int:
        return int(self.options.get("groups", 1))

    def describe(
        self, pass_: Pass, dtype: Any, layout: str, *, device: str = "cpu", bias: bool = False, **keywords: Any
    ) -> Descriptor:
        """With channels last, the weights have theirs last too, unless `weights_layout` says otherwise."""
        order = "IOX" if self.transposed else "OIX"
        weights_layout = keywords.setdefault("weights_layout", order if layout == "NCX" else f"{order[0]}X{order[1]}")
        channels = self.weights[1] * self.groups if self.transposed else self.weights[0]
        arrays = {
            "src": Spec(arranged(self.src, "NCX", layout), dtype, device=device),
            "weights": Spec(arranged(self.weights, order, weights_layout), dtype, device=device),
            "bias": Spec(channels, dtype, device=device) if bias else None,
        }
        kind = ConvTransposeDesc if self.transposed else ConvDesc
        return kind._create(Purpose(pass_), arrays | self.options | keywords | {"layout": layout})


def arranged(values: tuple[int, ...], order: str, layout: str) -> tuple[int, ...]:
    """One value per axis, given in `order` with X last, put in the order of `layout`."""
    parts = {order[0]: values[:1], order[1]: values[1:2], "X": values[2:]}
    return tuple(value for letter in layout for value in parts[letter])


def from_row(row: dict[str, Any], src: tuple[int, ...]) -> Case:
    options: dict[str, Any] = {
        key: row[key] for key in ("stride", "padding", "dilation", "groups", "output_padding") if key in row
    }
    transposed = row["op"] == "conv_transpose"
    return Case(row["id"], transposed, src, tuple(row["weights"]), options, row.get("set"), row.get("count", 1))


def workloads(backend: str) -> dict[str, list[Case]]:
    """The benchmark sets, at the batch sizes for this backend."""
    sets: dict[str, list[Case]] = {}
    for line in (Path(__file__).parent / "workloads.jsonl").read_text().splitlines():
        row = json.loads(line)
        sets.setdefault(row["set"], []).append(from_row(row, (row["batch"][backend], row["channels"], *row["spatial"])))
    return sets


def random_cases(seed: int, count: int) -> Iterator[Case]:
    """Small problems that reach the tails of tiles and the edges of images."""
    for index in range(count):
        rng = random.Random(f"{seed}:{index}")
        rank, transposed = rng.randint(1, 3), rng.random() < 0.3
        groups = rng.choice((1, 1, 1, 2, 3, 5))
        inputs, outputs = (rng.choice((1, 2, 3, 4, 7, 8, 16, 20, 33, 64, 72)) for _ in range(2))
        axes = [_random_axis(rng, (40, 13, 6)[rank - 1], transposed) for _ in range(rank)]
        if rng.random() < 0.15:
            axes = [(size, 1, 1, 1, (0, 0), 0) for size, *_ in axes]
        sizes, taps, stride, dilation, padding, extra = zip(*axes, strict=True)
        options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        options |= {"flip": rng.random() < 0.25} | ({"output_padding": extra} if transposed else {})
        weights = (groups * inputs, outputs, *taps) if transposed else (groups * outputs, inputs, *taps)
        yield Case(f"random-{seed}-{index}", transposed, (rng.randint(1, 3), groups * inputs, *sizes), weights, options)


def _random_axis(rng: random.Random, longest: int, transposed: bool) -> tuple[int, int, int, int, tuple[int, int], int]:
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
            return size, taps, stride, dilation, (before, after), extra
