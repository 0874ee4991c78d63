"""How long a descriptor and its primitive take to make on a GPU."""

import dataclasses
import os
import statistics
import tempfile
import time

import convprim
from convprim.cli.cases import Case
from convprim.cli.sets import workloads
from convprim_conf.problem import PASSES, Pass
from convprim_gpu.runtime import device as gpus


def create(case: Case, pass_: Pass, dtype: str) -> tuple[float, bool]:
    """The seconds, and whether a kernel had to be loaded."""
    modules = gpus.open_device(gpus.current_name())._modules
    loaded, start = len(modules), time.perf_counter()
    convprim.Primitive(case.describe(pass_, dtype, "NXC", device="cuda"))
    return time.perf_counter() - start, len(modules) > loaded


def report(label: str, seconds: list[float]) -> None:
    median, slowest = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    print(f"{label:26} median {median:8.2f} ms, slowest {slowest:8.2f} ms, of {len(seconds)}")


def main() -> None:
    # One row of each set, in alternating types, reaches every kind of kernel and keeps the compiles few.
    jobs = [
        (rows[0], pass_, ("bfloat16", "float32")[(index + turn) % 2])
        for index, rows in enumerate(workloads("cuda").values())
        for turn, pass_ in enumerate(PASSES)
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CONVPRIM_CACHE_DIR"] = folder
        device = gpus.open_device(gpus.current_name())
        for label in ("compiling", "from the disk cache"):
            device._modules.clear()
            report(label, [seconds for seconds, loaded in (create(*job) for job in jobs) if loaded])
        resized = [
            (dataclasses.replace(case, src=(case.src[0] + 1, *case.src[1:-1], case.src[-1] + 1)), pass_, dtype)
            for case, pass_, dtype in jobs
        ]
        report(
            "a new shape, kernel loaded",
            [seconds for seconds, loaded in (create(*job) for job in resized) if not loaded],
        )


if __name__ == "__main__":
    main()
