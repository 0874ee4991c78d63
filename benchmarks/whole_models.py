"""Whole models by each route, against what the user had before. Needs PyTorch, timm and transformers.

python benchmarks/whole_models.py [MODEL...] [--device cpu] [--route enable] [--jobs 16] > cells.jsonl

`enable` and `convert` face eager PyTorch. `compile` is frozen inference, and faces Inductor, and on the CPU also ONNX
Runtime. The sides take turns, and each time is a median. whole_models_summary.py reads the lines that this prints.
"""

import argparse
import contextlib
import copy
import io
import itertools
import json
import multiprocessing.connection
import random
import statistics
import sys
import time
import traceback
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
WARM_UP_STEPS, MOST_SETTLING_SECONDS, MOST_EXITING_SECONDS = 3, 600, 60
LEAST_TURN_SECONDS = {"cpu": 0.15, "cuda": 0.04}
Cell = dict[str, Any]


class Side(NamedTuple):
    step: Callable[[], Any]
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    parameters: tuple[torch.Tensor, ...] = ()


def make_side(name: str, model: Any, batch: torch.Tensor, cell: Cell, algorithm: str) -> Side:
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
    side = Side(step_of(model, batch, cell["mode"], cell["precision"]), parameters=tuple(model.parameters()))
    return side._replace(context=lambda: enabled(algorithm=algorithm)) if name == "enable" else side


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
    raise TimeoutError("the layers have not settled")


def results_of(side: Side) -> dict[str, torch.Tensor]:
    with side.context():
        output = side.step().double()
    gradients = [one.grad.flatten() for one in side.parameters if one.grad is not None]
    return {"output": output} | ({"gradient": torch.cat(gradients).double()} if gradients else {})


def replayed(side: Side) -> Side:
    graph = torch.cuda.CUDAGraph()
    with side.context(), torch.cuda.graph(graph):
        side.step()
    return Side(lambda: (graph.replay(), side))  # keeps the model alive


def prepare(cell: Cell, options: argparse.Namespace) -> dict[str, Side]:
    """Compiles what can be compiled with no timing."""
    torch.compiler.reset()
    lib.cpt_drop(0)
    model, batch = copy.deepcopy(built(cell["model"], cell["device"])), batch_of(cell)
    if cell["format"] == "channels_last":
        model, batch = (one.to(memory_format=torch.channels_last) for one in (model, batch))
    sides = {name: make_side(name, model, batch, cell, options.algorithm) for name in side_names(cell, options)}
    for name in sides.keys() - {"enable"}:
        seconds_per_step(sides[name], WARM_UP_STEPS)
    return sides


def batch_of(cell: Cell) -> torch.Tensor:
    torch.manual_seed(2)
    return batch_for(cell["model"], cell["mode"], cell["device"])


def exact_results(cell: Cell) -> dict[str, torch.Tensor]:
    model = copy.deepcopy(built(cell["model"], cell["device"])).double()
    return results_of(make_side("eager", model, batch_of(cell).double(), cell | {"precision": "default"}, "direct"))


def measure(cell: Cell, sides: dict[str, Side], options: argparse.Namespace) -> Cell:
    exact, errors, peaks = exact_results(cell), {}, {}
    for name, side in sides.items():
        settle(side)
        errors[name] = {
            key: float((one - exact[key]).norm() / exact[key].norm()) for key, one in results_of(side).items()
        }
        if cell["device"] == "cuda":
            peaks[name] = peak_bytes(side)
    if options.cuda_graph:
        sides = {name: replayed(side) for name, side in sides.items()}
    seconds = median_seconds(sides, cell["device"], options.rounds)
    return cell | {"seconds": seconds, "errors": errors, "peak_bytes": peaks}


def peak_bytes(side: Side) -> int:
    """What a step takes beyond the tensors that outlast it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    seconds_per_step(side, 1)
    return int(torch.cuda.max_memory_allocated() - before)


def median_seconds(sides: dict[str, Side], device: str, rounds: int) -> dict[str, float]:
    """A GPU's step often waits for the host, whose speed drifts, so there the sides take turns at every step."""
    steps = 1 + int(LEAST_TURN_SECONDS[device] / seconds_per_step(next(iter(sides.values())), 1))
    times: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds if device == "cpu" else rounds * steps):
        for name in random.Random(turn).sample(list(sides), len(sides)):
            times[name].append(take_turn(sides[name], steps) if device == "cpu" else seconds_per_step(sides[name], 1))
    return {name: statistics.median(own) for name, own in times.items()}


def take_turn(side: Side, steps: int) -> float:
    """The last side's threads may spin on for a while, and its data fills the caches."""
    deadline = time.perf_counter() + LEAST_TURN_SECONDS["cpu"]
    while steps > 1 and time.perf_counter() < deadline:
        seconds_per_step(side, 1)
    time.sleep(max(0, deadline - time.perf_counter()))
    return seconds_per_step(side, steps)


def side_names(cell: Cell, options: argparse.Namespace) -> list[str]:
    routes = [route for route in options.route or PEERS if (route, cell["mode"]) != ("compile", "training")]
    names = dict.fromkeys(name for route in routes for name in (*PEERS[route], route))
    return [name for name in names if cell["device"] == "cpu" or name != "onnxruntime"]


def all_cells(options: argparse.Namespace) -> Iterator[Cell]:
    precisions = options.precision or (PRECISIONS[:1] if options.device == "cpu" else PRECISIONS)
    axes = options.models or MODELS, options.mode or MODES, options.format or FORMATS, precisions
    for model, mode, layout, precision in itertools.product(*axes):
        cell = {"device": options.device, "model": model, "mode": mode, "format": layout, "precision": precision}
        if side_names(cell, options) and (layout == "contiguous" or len(MODELS[model].sample) == 3):
            yield cell


def work(cells: list[Cell | None], options: argparse.Namespace, barrier: Any, lock: Any) -> None:
    """The jobs prepare a cell each, all at once. Then one at a time measures, while the others sleep."""
    failures = []

    @contextlib.contextmanager
    def staying_in_step(cell: Cell | None) -> Iterator[None]:
        try:
            yield
        except Exception:
            failures.append(cell)
            print(cell, traceback.format_exc(), file=sys.stderr)
        torch.cuda.empty_cache()

    for cell in cells:
        sides = None
        with staying_in_step(cell):
            sides = cell and prepare(cell, options)
        barrier.wait()
        with lock, staying_in_step(cell):
            if cell and sides:
                print(json.dumps(measure(cell, sides, options)), flush=True)
        barrier.wait()
    sys.exit(bool(failures))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for name, choices in (("route", PEERS), ("mode", MODES), ("format", FORMATS), ("precision", PRECISIONS)):
        parser.add_argument(f"--{name}", choices=choices, action="append", help="by default all that apply")
    parser.add_argument("--algorithm", choices=("direct", "auto"), default="direct")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=7)
    parser.add_argument("--jobs", type=int, choices=range(1, 100), metavar="N", default=1, help="that compile at once")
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
    cells: list[Cell | None] = [*all_cells(options)]
    spawning = multiprocessing.get_context("spawn")
    cells += [None] * (-len(cells) % options.jobs)
    shared = options, spawning.Barrier(options.jobs), spawning.Lock()
    jobs = [spawning.Process(target=work, args=(cells[at :: options.jobs], *shared)) for at in range(options.jobs)]
    for job in jobs:
        job.start()
    # The jobs end together, unless one has crashed, for which the others would wait for ever.
    multiprocessing.connection.wait([job.sentinel for job in jobs])
    deadline = time.monotonic() + MOST_EXITING_SECONDS
    for job in jobs:
        job.join(max(0, deadline - time.monotonic()))
        job.kill()
    sys.exit(any(job.exitcode != 0 for job in jobs))


if __name__ == "__main__":
    main()
