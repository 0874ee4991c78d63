"""Whole models by each route, against what the user had before. Needs PyTorch, timm and transformers.

python benchmarks/whole_models.py [MODEL...] [--device cpu] [--route enable] [--mode training] > cells.jsonl

`enable` and `convert` face eager PyTorch. `compile` is frozen inference, and faces Inductor, and on the CPU also ONNX
Runtime. The sides take turns, and each time is a median. whole_models_summary.py reads the lines that this prints.
"""

import argparse
import contextlib
import copy
import io
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from models import MODELS, MODES, batch_for, built, step_of

from convprim.interop import torch as ours
from convprim.interop.torch.native import lib

FORMATS = ("contiguous", "channels_last")
PRECISIONS = ("default", "bfloat16")
PEERS = {"enable": ["eager"], "convert": ["eager"], "compile": ["inductor", "onnxruntime"]}
WARM_UP_STEPS, MOST_SETTLING_SECONDS, LEAST_TURN_SECONDS = 3, 600, 0.15


class Side(NamedTuple):
    step: Callable[[], Any]
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


def make_side(name: str, model: Any, batch: torch.Tensor, cell: dict[str, Any], algorithm: str) -> Side:
    if name == "onnxruntime":
        return Side(onnx_step(model, batch))
    if name == "convert":
        model = ours.convert(copy.deepcopy(model))
    elif name == "inductor":
        model = torch.compile(model, dynamic=False)
        with torch._inductor.config.patch(freezing=True):  # as an option, it comes too late to freeze the weights
            step_of(model, batch, cell["mode"], cell["precision"])()
    elif name == "compile":
        options = {"freezing": True, "algorithm": algorithm}
        model = torch.compile(model, backend="convprim", options=options, dynamic=False)
    step = step_of(model, batch, cell["mode"], cell["precision"])
    return Side(step, lambda: enabled(algorithm=algorithm)) if name == "enable" else Side(step)


@contextlib.contextmanager
def enabled(**options: Any) -> Iterator[None]:
    """Afterwards PyTorch is as if convprim had never been imported."""
    with ours.enable(**options):
        yield
    lib.cpt_unregister()


def onnx_step(model: Any, batch: torch.Tensor) -> Callable[[], Any]:
    import onnxruntime

    exported, options = io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(model.eval(), (batch,), exported, input_names=["input"], dynamo=False)
    options.intra_op_num_threads = torch.get_num_threads()
    session, feed = onnxruntime.InferenceSession(exported.getvalue(), options), {"input": batch.contiguous().numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def seconds_per_step(side: Side, steps: int) -> float:
    with side.context():
        torch.accelerator.synchronize() if torch.cuda.is_initialized() else None
        start = time.perf_counter()
        for _ in range(steps):
            side.step()
        torch.accelerator.synchronize() if torch.cuda.is_initialized() else None
        return (time.perf_counter() - start) / steps


def settle(side: Side) -> None:
    """Steps until every layer that the step runs has been compiled and timed."""
    deadline, before = time.monotonic() + MOST_SETTLING_SECONDS, set(ours.report())
    while time.monotonic() < deadline:
        seconds_per_step(side, 1)
        rows = set(ours.report())
        if all(row.is_settled for row in rows - before):
            return
        before = rows
    sys.exit("the layers have not settled")


def output_of(side: Side) -> torch.Tensor:
    with side.context():
        torch.manual_seed(1)  # for dropout
        return side.step().double()


def replayed(side: Side) -> Side:
    graph = torch.cuda.CUDAGraph()
    with side.context(), torch.cuda.graph(graph):
        side.step()
    return Side(lambda: (graph.replay(), side))  # keeps the model alive


def measure(cell: dict[str, Any], names: list[str], options: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    model = copy.deepcopy(built(cell["model"], options.device))
    batch = batch_for(cell["model"], cell["mode"], options.device)
    exact = output_of(Side(step_of(copy.deepcopy(model).double(), batch[:].double(), cell["mode"], "default")))
    if cell["format"] == "channels_last":
        model, batch = (one.to(memory_format=torch.channels_last) for one in (model, batch))
    sides = {name: make_side(name, model, batch, cell, options.algorithm) for name in names}
    errors, peaks = {}, {}
    for name, side in sides.items():
        seconds_per_step(side, WARM_UP_STEPS)
        settle(side)
        if batch.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        errors[name] = float((output_of(side) - exact).norm() / exact.norm())
        peaks[name] = torch.cuda.max_memory_allocated() if batch.is_cuda else None
    if options.cuda_graph:
        sides = {name: replayed(side) for name, side in sides.items()}
    steps = 1 + int(LEAST_TURN_SECONDS / seconds_per_step(sides[names[0]], 1))
    rounds = [[take_turn(side, steps) for side in sides.values()] for _ in range(options.rounds)]
    seconds = dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return cell | {"seconds": seconds, "errors": errors, "peak_bytes": peaks}


def take_turn(side: Side, steps: int) -> float:
    """The last side's threads may spin on for a while, and its data fills the caches."""
    deadline = time.perf_counter() + LEAST_TURN_SECONDS
    while steps > 1 and time.perf_counter() < deadline:
        seconds_per_step(side, 1)
    time.sleep(max(0, deadline - time.perf_counter()))
    return seconds_per_step(side, steps)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for name, choices in (("route", PEERS), ("mode", MODES), ("format", FORMATS), ("precision", PRECISIONS)):
        parser.add_argument(f"--{name}", choices=choices, action="append", help="by default all that apply")
    parser.add_argument("--algorithm", choices=("direct", "auto"), default="direct")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=7)
    parser.add_argument("--cuda-graph", action="store_true", help="replay each side's step from a CUDA graph")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model is called {', '.join(sorted(unknown))}; choose from {', '.join(MODELS)}")
    if options.cuda_graph and options.device != "cuda":
        parser.error("--cuda-graph needs --device cuda")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; pass --device cpu")
    return options


def main() -> None:
    options = parse_arguments()
    is_cpu = options.device == "cpu"
    precisions = options.precision or (PRECISIONS[:1] if is_cpu else PRECISIONS)
    axes = options.models or MODELS, options.mode or MODES, options.format or FORMATS, precisions
    for model, mode, layout, precision in itertools.product(*axes):
        routes = [route for route in options.route or PEERS if (route, mode) != ("compile", "training")]
        names = [name for route in routes for name in (*PEERS[route], route) if is_cpu or name != "onnxruntime"]
        if names and (layout == "contiguous" or len(MODELS[model].sample) == 3):
            cell = {"device": options.device, "model": model, "mode": mode, "format": layout, "precision": precision}
            print(json.dumps(measure(cell, list(dict.fromkeys(names)), options)), flush=True)


if __name__ == "__main__":
    main()
