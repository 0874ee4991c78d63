"""How soon Ctrl-C stops a long CPU call, for each implementation and pass that takes one of these problems."""

import itertools
import signal
import sys
import time

import convprim
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES

TARGET_SECONDS = 0.2
DELAYS = (0.13, 0.31)
PROBLEMS = (
    "mb1ic1ih3000oc1kh251ph125",
    "mb1ic1ih3000oc1kh251sh2ph125",
    "mb1ic1iw4000000oc1kw100001",
    "mb1ic1id200oc1kd41",
    "mb1g32ic32ih600oc32kh101",
    "mb1ic1ih500oc256kh31",
    "mb8ic1024ih48oc1024kh3ph1",
    "mb2ic4096ih64oc4096kh1",
    "mb1ic64ih200oc64kh31",
)


def latency(desc: convprim.ConvDesc) -> float | None:
    """The longest wait from a signal to its exception, or None if the call is over too soon."""
    primitive, (arrays, keywords) = convprim.Primitive(desc), random_inputs(desc)
    waits = []
    for delay in DELAYS:
        due = time.perf_counter() + delay
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            primitive.execute(*arrays, **keywords)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - due)
    return max(waits, default=None)


def main() -> int:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    worst = 0.0
    for name in convprim.implementations("cpu"):
        if name == "cpu:reference":
            continue
        waits = []
        for text, pass_ in itertools.product(PROBLEMS, PASSES):
            try:
                desc = benchdnn.parse(text).describe(pass_, "float32", "NXC", impl=name, algorithm="auto")
            except convprim.UnsupportedError:
                continue
            if (seconds := latency(desc)) is not None:  # type: ignore[arg-type]
                waits.append((seconds, text, pass_))
        if not waits:
            print(f"{name:<16}  no call lasted until its signal")
            continue
        seconds, text, pass_ = max(waits)
        print(f"{name:<16}{len(waits):>3} calls stopped, the slowest in {seconds:.3f} s: {text} {pass_}", flush=True)
        worst = max(worst, seconds)
    return int(worst > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
