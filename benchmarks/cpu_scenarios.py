"""The CPU in the forms that vs_onednn.py leaves out. Two scenarios need PyTorch and OpenCV."""

import dataclasses
import gc
import importlib
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onednn_peer import OneDnnPeer, parse_arguments
from scenarios import chosen, new_parser, require_right

import convprim
from convprim import Spec, post, testing
from convprim.cli.cases import Case
from convprim.cli.sets import model_sets, workloads
from convprim.cli.stopwatch import HostStopwatch, race
from convprim.cli.trial import Trial, max_error
from convprim_conf.problem import PASSES

Times = Sequence[float]  # ours and the peer's
STOPWATCH = HostStopwatch()
SETS = workloads("cpu")
BATCH_ONE = [dataclasses.replace(case, src=(1, *case.src[1:])) for case in SETS["resnet50"]]
HELD_OUT = [case for case in model_sets("cpu")["models/held-out"] if not case.transposed]
IMAGE_FILTERS = [case for case in SETS["filters"] if len(case.src) == 4 and case.weights[:2] == (1, 1)]


class Scenario(NamedTuple):
    measure: Callable[[Case], Times]
    cases: list[Case]


def batch_one(case: Case, peer: OneDnnPeer) -> Times:
    trial = Trial(case, "forward", "float32", "NXC", STOPWATCH)
    (theirs,), ours = peer.contenders(trial), trial.ours()
    times = race(STOPWATCH, [ours.run, theirs.run])
    _check(case, ours.result(), theirs.result())
    return times


def fused(case: Case, peer: OneDnnPeer) -> Times:
    """Bias, residual and ReLU. Both sides add into the residual, which is how oneDNN fuses it."""
    desc = case.describe("forward", "float32", "NXC", bias=True, post_ops=[post.add("skip"), post.relu()])
    assert desc.bias is not None
    src, weights, skip, bias = (testing.fill(spec) for spec in (desc.src, desc.weights, desc.dst, desc.bias))
    theirs = peer.contender(case, "forward", desc.padding, [*_for_onednn(src, weights, skip), bias], "fused")
    primitive = convprim.Primitive(desc)
    packed = primitive.pack_weights(weights)

    def ours() -> Any:
        return primitive.execute(src, packed, bias, operands={"skip": skip}, out=skip)

    theirs.run()
    _check(case, np.moveaxis(ours(), -1, 1), theirs.result())
    return race(STOPWATCH, [ours, theirs.run])


def int8(case: Case, peer: OneDnnPeer) -> Times:
    """uint8 to uint8. The weights keep to 7 bits, without which oneDNN saturates on AVX2."""
    scale = 64 * math.prod(case.weights[1:]) ** 0.5
    plain = case.describe("forward", "int8", "NXC")
    desc = plain.replace(src=Spec(plain.src.shape, "uint8"), dst_dtype="uint8", quant=convprim.Quant(dst_scale=scale))
    src, weights, out = testing.fill(desc.src), testing.fill(desc.weights) // 2, testing.fill(desc.dst)
    arrays = [*_for_onednn(src, weights, out), np.array([scale], np.float32)]
    theirs, primitive = peer.contender(case, "forward", desc.padding, arrays, "int8"), convprim.Primitive(desc)
    packed = primitive.pack_weights(weights)
    times = race(STOPWATCH, [lambda: primitive.execute(src, packed, out=out), theirs.run])
    _check(case, np.moveaxis(out, -1, 1), theirs.result(), 1e-3)
    return times


def channels_first(case: Case) -> Times:
    """`conv()` against PyTorch, with plain weights and new results."""
    import torch

    torch.set_num_threads(convprim.get_num_threads())
    src, weights = (testing.fill(Spec(shape, "float32")) for shape in (case.src, case.weights))
    options: dict[str, Any] = {"stride": case.options["stride"], "padding": [pad[0] for pad in case.options["padding"]]}
    works: list[Callable[[], Any]] = [
        lambda: convprim.conv(src, weights, **options),
        lambda: torch.nn.functional.conv2d(torch.from_numpy(src), torch.from_numpy(weights), **options).numpy(),
    ]
    _check(case, *(work() for work in works))
    return race(STOPWATCH, works)


def opencv(case: Case) -> Times:
    cv2 = importlib.import_module("cv2")
    cv2.setNumThreads(convprim.get_num_threads())
    trial = Trial(case, "forward", "float32", "NCX", STOPWATCH)
    ours, out = trial.ours(), np.empty_like(trial.dst[0, 0])
    image, weights = trial.src[0, 0], trial.weights[0, 0]
    times = race(STOPWATCH, [ours.run, lambda: cv2.filter2D(image, -1, weights, out, borderType=cv2.BORDER_CONSTANT)])
    _check(case, ours.result()[0, 0], out)
    return times


def two_threads(case: Case) -> Times:
    """All passes, against one thread."""
    before, runs = convprim.get_num_threads(), []
    for threads in (1, 2):
        convprim.set_num_threads(threads)
        runs += [Trial(case, pass_, "float32", "NXC", STOPWATCH).ours().run for pass_ in PASSES]
    times = race(STOPWATCH, runs)
    convprim.set_num_threads(before)
    return sum(times[len(PASSES) :]), sum(times[: len(PASSES)])


def ten_times(case: Case) -> Times:
    """All passes at ten times the batch, or a volume's depth, against ten of the original."""
    axis = 2 if len(case.src) == 5 else 0
    larger = dataclasses.replace(case, src=tuple(size * (10 if i == axis else 1) for i, size in enumerate(case.src)))
    times = [
        race(STOPWATCH, [Trial(own, pass_, "float32", "NXC", STOPWATCH).ours().run for own in (larger, case)])
        for pass_ in PASSES
    ]
    return sum(large for large, _ in times), 10 * sum(small for _, small in times)


def report_creation() -> None:
    gc.collect()  # or one creation would pay milliseconds for the objects that the imports made
    seconds = []
    for case in (case for cases in SETS.values() for case in cases):
        for pass_ in PASSES:
            start = time.perf_counter()
            convprim.Primitive(case.describe(pass_, "float32", "NXC"))
            seconds.append(time.perf_counter() - start)
    first, median, slowest = (1e3 * one for one in (seconds[0], statistics.median(seconds), max(seconds[1:])))
    print(f"creation: first {first:.2f} ms, median {median:.2f} ms, slowest of the others {slowest:.2f} ms")


def _for_onednn(src: Any, weights: Any, dst: Any) -> list[Any]:
    return [np.moveaxis(src, -1, 1), np.moveaxis(weights, -1, 1).copy(), np.moveaxis(dst.copy(), -1, 1)]


def _check(case: Case, ours: Any, theirs: Any, most: float = max_error("float32")) -> None:
    require_right(case.name, testing.relative_error(ours, theirs), most)


def main() -> None:
    parser = new_parser(__doc__)
    args = parse_arguments(parser)
    peer = OneDnnPeer(args.onednn)
    scenarios = {
        "batch-1": Scenario(lambda case: batch_one(case, peer), BATCH_ONE),
        "fused": Scenario(lambda case: fused(case, peer), SETS["resnet50"]),
        "int8": Scenario(lambda case: int8(case, peer), SETS["resnet50"]),
        "int8-held-out": Scenario(lambda case: int8(case, peer), HELD_OUT[::2]),
        "ncx": Scenario(channels_first, SETS["resnet50"]),
        "opencv": Scenario(opencv, IMAGE_FILTERS),
        "threads-resnet50": Scenario(two_threads, SETS["resnet50"]),
        "threads-batch-1": Scenario(two_threads, BATCH_ONE),
        "threads-unet3d": Scenario(two_threads, SETS["unet3d"]),
        "batch-x10": Scenario(ten_times, SETS["resnet50"][::4]),
        "volume-x10": Scenario(ten_times, SETS["unet3d"][2:4]),
    }
    for name in chosen(args.names, [*scenarios, "creation"], parser):
        if name == "creation":
            report_creation()
            continue
        totals, speedups = np.zeros(2), []
        for case in scenarios[name].cases:
            ours, theirs = times = scenarios[name].measure(case)
            totals += case.count * np.array(times)
            speedups.append(theirs / ours)
            if args.by_layer:
                print(f"  {case.name:20} {ours * 1e3:8.3f} /{theirs * 1e3:8.3f} ms {theirs / ours:5.2f}")
        print(
            f"{name:17} {totals[0] * 1e3:8.2f} ms, peer {totals[1] * 1e3:8.2f} ms,",
            f"speed-up {totals[1] / totals[0]:.2f}",
            f"(by layer {statistics.geometric_mean(speedups):.2f}, at worst {min(speedups):.2f})",
        )


if __name__ == "__main__":
    main()
