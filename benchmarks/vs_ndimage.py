"""convprim.interop.ndimage against scipy.ndimage or cupyx.scipy.ndimage, in float32 with precision="single".

The rows are the single-channel ones of the `filters` set. A batch is a stack of images, filtered in one call, or a list
of volumes, filtered one by one. Each time is that of whole calls: checks, padding and new results included.
"""

import argparse
import importlib
import statistics
import time
from types import ModuleType
from typing import Any

import numpy as np
from scenarios import require_right

import convprim
from convprim import Spec, testing
from convprim.cli.cases import Case, workloads
from convprim.cli.stopwatch import CudaStopwatch, HostStopwatch, Stopwatch, Work, race
from convprim.interop import ndimage

PEERS = {"cpu": "scipy.ndimage", "cuda": "cupyx.scipy.ndimage"}
MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
MOST_ERROR = 2e-6


class EagerCudaStopwatch(CudaStopwatch):
    """Times calls from the host until the device is idle, since they allocate and so can't be replayed."""

    def turn(self, work: Work) -> list[float]:
        times = []
        for _ in range(self.REPLAYS):
            self._ballast.sum()
            self.stream.synchronize()
            start = time.perf_counter()
            work()
            self.stream.synchronize()
            times.append(time.perf_counter() - start)
        return times


def measure(
    case: Case, function: str, mode: str, weights_dtype: str, peer: ModuleType, watch: Stopwatch
) -> list[float]:
    batch, _, *shape = case.src
    taps = case.weights[2:]
    images = watch.random(Spec((batch, *shape), "float32"), 0)
    weights = watch.random(Spec(taps, weights_dtype), 1)
    is_stack = batch > 1 and len(shape) < 3
    inputs = [images] if is_stack else list(images)
    if function == "gaussian_filter":
        sigma = [count // 2 / 4 for count in taps]  # for a window of the row's size
        argument: Any = [0, *sigma] if is_stack else sigma
    elif function.endswith("1d"):
        argument = weights.ravel()[: taps[-1]]
    else:
        argument = weights[None] if is_stack else weights

    def calls(module: ModuleType) -> list[Any]:
        keywords = {"precision": "single"} if module is ndimage else {}
        return [getattr(module, function)(image, argument, mode=mode, **keywords) for image in inputs]

    for ours, theirs in zip(calls(ndimage), calls(peer), strict=True):
        on_host = [array if isinstance(array, np.ndarray) else array.get() for array in (ours, theirs)]
        require_right(f"{case.name} with mode={mode!r}", testing.relative_error(*on_host), MOST_ERROR)
    return race(watch, [lambda: calls(ndimage), lambda: calls(peer)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=PEERS, default="cpu")
    parser.add_argument("--function", choices=("correlate", "correlate1d", "gaussian_filter"), default="correlate")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES[:2])
    parser.add_argument("--weights-dtype", choices=("float32", "float64"), default="float32")
    args = parser.parse_args()
    try:
        peer = importlib.import_module(PEERS[args.backend])
        watch = HostStopwatch() if args.backend == "cpu" else EagerCudaStopwatch()
    except (ImportError, convprim.Error) as error:
        parser.error(f"can't run {PEERS[args.backend]}: {error}")
    threads = f", on {convprim.get_num_threads()} threads to its one" if args.backend == "cpu" else ""
    print(f"{args.function} against {peer.__name__}{threads}")
    cases = [case for case in workloads(args.backend)["filters"] if case.weights[:2] == (1, 1)]
    for mode in args.modes:
        speed_ups = []
        for case in cases:
            ours, theirs = measure(case, args.function, mode, args.weights_dtype, peer, watch)
            speed_ups.append(theirs / ours)
            print(f"{mode:9} {case.name:12} {ours * 1e3:9.3f} ms, peer {theirs * 1e3:9.3f} ms, {theirs / ours:6.1f}")
        print(f"{mode:9} geometric mean {statistics.geometric_mean(speed_ups):.1f}, worst {min(speed_ups):.1f}")


if __name__ == "__main__":
    main()
