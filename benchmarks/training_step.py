"""A whole training step before and after `convert`. Needs PyTorch, and torchvision for its two models.

python benchmarks/training_step.py [MODEL...] [--device cpu] [--precision bfloat16] [--batch 2 --size 32]

A step is forward, loss, backward and SGD with momentum, in eager mode, with cudnn.benchmark on. The two sides take
turns, and each time is a median. `best` compares each side's quicker memory format.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from convprim.interop.torch import convert

CLASSES = 10
FORMATS = ("contiguous", "channels_last")
PRECISIONS = ("default", "bfloat16", "tf32_off")
WARM_UP_STEPS = 3
# Of the first output in evaluation mode, in the L2 norm. Rounding stays well below these, and a wrong layer doesn't.
TOLERANCES = {"default": 1e-2, "bfloat16": 1e-1, "tf32_off": 1e-4}


class UNet3d(nn.Module):  # type: ignore[misc]
    """Two 3 x 3 x 3 layers at each level, max pooling on the way down and transposed layers on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        rising = widths[-2::-1]
        self.down = nn.ModuleList(map(self._level, (1, *widths), widths))
        self.up = nn.ModuleList(
            nn.ConvTranspose3d(wide, narrow, 2, 2) for wide, narrow in zip(widths[:0:-1], rising, strict=True)
        )
        self.merge = nn.ModuleList(self._level(2 * width, width) for width in rising)
        self.head = nn.Conv3d(widths[0], CLASSES, 1)

    @staticmethod
    def _level(inputs: int, outputs: int) -> nn.Module:
        layers = []
        for width in (inputs, outputs):
            layers += [nn.Conv3d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU(True)]
        return nn.Sequential(*layers)

    def forward(self, volume: torch.Tensor) -> torch.Tensor:
        skips = []
        for level in self.down[:-1]:
            skips.append(level(volume))
            volume = nn.functional.max_pool3d(skips[-1], 2)
        volume = self.down[-1](volume)
        for up, merge in zip(self.up, self.merge, strict=True):
            volume = merge(torch.cat([skips.pop(), up(volume)], 1))
        return self.head(volume)


def from_torchvision(name: str, **options: Any) -> nn.Module:
    try:
        import torchvision
    except ImportError:
        sys.exit(f"{name} needs torchvision; install it")
    return torchvision.models.get_model(name, **options)


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    batch: int
    channels: int
    size: int
    axes: int


WORKLOADS = {
    "resnet50": Workload(lambda: from_torchvision("resnet50"), 128, 3, 224, 2),
    # Its blocks start out scaled by 1e-6, which would hide a wrong convolution from the check.
    "convnext_tiny": Workload(lambda: from_torchvision("convnext_tiny", layer_scale=0.1), 128, 3, 224, 2),
    "unet3d": Workload(UNet3d, 2, 1, 128, 3),
}


class Trainer:
    def __init__(self, model: nn.Module, images: torch.Tensor, precision: str) -> None:
        self._model, self._images = model, images
        self._autocast = torch.autocast(images.device.type, torch.bfloat16, enabled=precision == "bfloat16")
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        with torch.no_grad(), self._autocast:
            self.first_output = model.eval()(images).float()
        model.train()
        self._labels = self.first_output.argmax(1)
        self._graph: Any = None

    def capture(self) -> None:
        """From here on, a step is the replay of a CUDA graph, and takes no host time."""
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._step()

    def seconds_per_step(self, steps: int) -> float:
        run_step = self._step if self._graph is None else self._graph.replay
        self._wait()
        start = time.perf_counter()
        for _ in range(steps):
            run_step()
        self._wait()
        seconds = time.perf_counter() - start
        if not self._loss.isfinite():
            sys.exit("the loss is no longer finite")
        return seconds / steps

    def _step(self) -> None:
        self._optimizer.zero_grad()
        with self._autocast:
            loss = nn.functional.cross_entropy(self._model(self._images), self._labels)
        loss.backward()
        self._optimizer.step()
        self._loss = loss.detach()

    def _wait(self) -> None:
        if self._images.is_cuda:
            torch.cuda.synchronize(self._images.device)


def compare(workload: Workload, precision: str, layout: str, options: argparse.Namespace) -> tuple[float, float]:
    """Seconds for a step, before and after."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = precision != "tf32_off"
    channels_last = torch.channels_last if workload.axes == 2 else torch.channels_last_3d
    memory_format = channels_last if layout == "channels_last" else torch.contiguous_format
    shape = (options.batch or workload.batch, workload.channels, *[options.size or workload.size] * workload.axes)
    images = torch.randn(shape, device=options.device).to(memory_format=memory_format)
    model = workload.build().to(options.device, memory_format=memory_format)
    before, after = (Trainer(one, images, precision) for one in (model, convert(copy.deepcopy(model))))

    error = float((after.first_output - before.first_output).norm() / before.first_output.norm())
    if not error <= TOLERANCES[precision]:
        sys.exit(f"the converted model's output is off by {error:.1e}")
    for trainer in (before, after):
        trainer.seconds_per_step(WARM_UP_STEPS)
        if options.cuda_graph:
            trainer.capture()
    rounds = [[trainer.seconds_per_step(options.steps) for trainer in (before, after)] for _ in range(options.rounds)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    return theirs, ours


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="by default all")
    parser.add_argument("--format", choices=FORMATS, action="append", help="by default both")
    parser.add_argument("--batch", type=positive, help="by default 128, or 2 for unet3d")
    parser.add_argument("--size", type=positive, help="a multiple of 32; by default 224, or 128 for unet3d")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--steps", type=positive, default=3, help="in each round")
    parser.add_argument("--cuda-graph", action="store_true", help="replay each side's step from a CUDA graph")
    options = parser.parse_args()
    if unknown := set(options.models) - set(WORKLOADS):
        parser.error(f"no model is called {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if options.size and options.size % 32:
        parser.error(f"--size is {options.size} but must be a multiple of 32")
    if options.cuda_graph and options.device != "cuda":
        parser.error("--cuda-graph needs --device cuda")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; pass --device cpu")
    return options


def print_row(name: str, precision: str, layout: str, before: float, after: float) -> None:
    times = f"{before * 1e3:.1f} | {after * 1e3:.1f} | {before / after:.2f}"
    print(f"| `{name}` | {precision} | {layout} | {times} |", flush=True)


def main() -> None:
    options = parse_arguments()
    torch.backends.cudnn.benchmark = True
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if options.device == 'cuda' else 'the CPU'}\n")
    print("| Model | Precision | Format | Before, ms | After, ms | Speed-up |\n|---|---|---|---|---|---|")
    for name in options.models or WORKLOADS:
        for precision in options.precision or PRECISIONS:
            times = []
            for layout in options.format or FORMATS:
                times.append(compare(WORKLOADS[name], precision, layout, options))
                print_row(name, precision, layout, *times[-1])
            if len(times) > 1:
                print_row(name, precision, "best", *map(min, zip(*times, strict=True)))


if __name__ == "__main__":
    main()
