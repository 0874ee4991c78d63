"""What the PyTorch adapter costs beside its kernels: host time, a cold start, changing lengths, and vmap.

python benchmarks/torch_overheads.py [--device cpu]
"""

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from models import batch_for, built
from torch import nn
from whole_models import Side, enabled, seconds_per_step

from convprim.interop import torch as ours

TINY_LAYERS = 20
FIRST_STEP = """
import time, torch, models
model, batch = models.MODELS["resnet50"].build().to("{0}"), models.batch_for("resnet50", "training", "{0}")
step = models.step_of(model, batch, "training", "default")
start = time.perf_counter()
{1}
float(step().sum())
print(time.perf_counter() - start)
"""


def compare(title: str, sides: dict[str, Side], steps: int, parts: int = 1) -> None:
    for side in sides.values():
        seconds_per_step(side, 2)
    rounds = [[seconds_per_step(side, steps) / parts for side in sides.values()] for _ in range(9)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    print(f"{title}:", ", ".join(f"{name} {one * 1e6:.0f} us" for name, one in zip(sides, medians, strict=True)))


def by_each_route(model: nn.Module, step_for: Callable[[Any], Callable[[], Any]], fallback: bool) -> dict[str, Side]:
    return {
        "eager": Side(step_for(model)),
        "enable": Side(step_for(model), lambda: enabled(fallback=fallback)),
        "convert": Side(step_for(ours.convert(copy.deepcopy(model)))),
    }


def host_time(device: str) -> None:
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(TINY_LAYERS)))
    images = torch.randn(2, 8, 4, 4)
    model, images = (one.to(device, memory_format=torch.channels_last) for one in (model, images))
    with torch.no_grad():
        compare(
            "A tiny layer, inference", by_each_route(model, lambda one: lambda: one(images), False), 10, TINY_LAYERS
        )
    sides = by_each_route(model, lambda one: lambda: one(images).sum().backward(), False)
    compare("A tiny layer, training", sides, 10, TINY_LAYERS)


def changing_lengths(device: str) -> None:
    """The sides' lengths differ by the model's whole stride, so that no layer finds another side's plans."""
    model, starts = built("wav2vec2", device).inner.feature_extractor, itertools.count(16000, 320)

    def step_for(one: Any) -> Callable[[], Any]:
        lengths = itertools.count(next(starts), 3 * 320)
        return lambda: one(batch_for("wav2vec2", "batch_1", device).repeat(1, 2)[:, : next(lengths)])

    with torch.no_grad():
        compare("wav2vec2's convolutions, a new length each time", by_each_route(model, step_for, True), 3)


def per_sample_gradients(device: str) -> None:
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten(0)).to(device)
    samples, parameters = torch.randn(512, 1, 8, 8, device=device), dict(model.state_dict())

    def step_for(one: Any) -> Callable[[], Any]:
        gradient = torch.func.grad(lambda own, sample: torch.func.functional_call(one, own, sample).square().sum())
        return lambda: torch.vmap(gradient, (None, 0))(parameters, samples)

    compare("Per-sample gradients", by_each_route(model, step_for, False), 3)


def first_step(device: str) -> None:
    seconds = []
    for line in ("", "import convprim.interop.torch; convprim.interop.torch.enable()"):
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-c", FIRST_STEP.format(device, line)]
            variables = os.environ | {"CONVPRIM_CACHE_DIR": empty}
            seconds.append(float(subprocess.check_output(command, env=variables, cwd=Path(__file__).parent)))
    print("ResNet-50's first step on a cold cache, with the import: eager {:.2f} s, enable {:.2f} s".format(*seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    device = parser.parse_args().device
    for measure in (host_time, per_sample_gradients, changing_lengths, first_step):
        measure(device)


if __name__ == "__main__":
    main()
