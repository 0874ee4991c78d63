"""One pass of one benchmark problem: its data, our primitive, and a check that is cheap at any size."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from convprim import Primitive, Spec, testing
from convprim._descriptor import Descriptor
from convprim._transfer import to_numpy
from convprim.cli.cases import Case, arranged
from convprim.cli.stopwatch import Stopwatch, Work
from convprim_conf.problem import DST, SRC, WEIGHTS, Pass, Problem
from convprim_conf.problem.dtypes import as_dtype
from convprim_cpu.reference.definition import compute

SAMPLED_CHANNELS = 3
SAMPLED_FRONT = {1: 4096, 2: 16, 3: 3}  # pixels, rows or planes, by rank
SAMPLED_TAPS = 2


def max_error(dtype: str) -> float:
    """In the L2 norm."""
    return testing._DEFAULT_RTOL[as_dtype("dtype", dtype)]


class Contender(NamedTuple):
    run: Work  # ready for Stopwatch.turn
    result: Callable[[], Any]  # channels first


class Trial:
    def __init__(self, case: Case, pass_: Pass, dtype: str, layout: str, stopwatch: Stopwatch, **keywords: Any) -> None:
        self.case, self.pass_, self.stopwatch = case, pass_, stopwatch
        self.desc = case.describe(pass_, dtype, layout, device=stopwatch.device, backend=stopwatch.device, **keywords)
        slots = self.desc._problem.slots
        self._expected: Any = None
        self._written = self.desc._problem.result_index
        self._arrays = [stopwatch.random(slot.spec, seed) for seed, slot in enumerate(slots)]
        # Weights have their channels where the images do.
        axes = np.argsort(arranged(tuple(range(len(case.src))), "NCX", layout)).tolist()
        self.src, self.weights, self.dst = (array.transpose(axes) for array in self._arrays)

    def ours(self, other: Descriptor | None = None) -> Contender:
        """`other` describes the same problem."""
        desc = other or self.desc
        primitive = Primitive(desc)
        src, weights, dst = self._arrays
        self._arrays[self._written].view(np.uint8).fill(0xFF)  # NaN in every type
        scratchpad = None
        if self.stopwatch.device == "cuda":
            scratchpad = self.stopwatch.xp.empty(desc.scratchpad_bytes, np.uint8)
        packed = None if self.pass_ == "backward_weights" else primitive.pack_weights(weights)
        work: Work = {
            "forward": lambda: primitive.execute(src, packed, out=dst, scratchpad=scratchpad),
            "backward_data": lambda: primitive.execute(dst, weights=packed, out=src, scratchpad=scratchpad),
            "backward_weights": lambda: primitive.execute(dst, src=src, out=(weights, None), scratchpad=scratchpad),
        }[self.pass_]

        def result() -> Any:
            _ = work  # a graph holds only addresses, so keep what they point to
            return (self.src, self.weights, self.dst)[self._written]

        return Contender(self.stopwatch.prepare(work), result)

    def left_unwritten(self) -> bool:
        out = self._arrays[self._written]
        return bool((out.view(f"i{out.dtype.itemsize}") == -1).any())

    def own_error(self, ours: Contender) -> float:
        """`error` sees only a part, so a gap anywhere in our result makes this infinite."""
        return math.inf if self.left_unwritten() else self.error(ours.result())

    def error(self, result: Any) -> float:
        """The relative error on a part that is a convolution by itself: a few channels of the last group.

        The part keeps whole whatever the pass sums over. Of the samples, it otherwise takes the first and the last.
        """
        case, groups = self.case, self.case.groups
        inputs, outputs = self.src.shape[1] // groups, self.dst.shape[1] // groups
        inputs = inputs if self.pass_ == "forward" else min(inputs, SAMPLED_CHANNELS)
        outputs = outputs if self.pass_ == "backward_data" else min(outputs, SAMPLED_CHANNELS)
        samples = slice(None, None, 1 if self.pass_ == "backward_weights" else max(1, case.src[0] - 1))
        rows, columns = (inputs, outputs) if case.transposed else (outputs, inputs)
        cuts = {
            SRC: (samples, slice(-inputs, None)),
            WEIGHTS: (slice(-rows, None), slice(-columns, None)),
            DST: (samples, slice(-outputs, None)),
        }
        whole = {SRC: self.src, WEIGHTS: self.weights, DST: self.dst, self._written: result}
        src, weights, dst = (to_numpy("a sample", whole[index][cut]) for index, cut in cuts.items())

        part = dataclasses.replace(case, src=src.shape, weights=weights.shape, options=case.options | {"groups": 1})
        problem = part.describe(self.pass_, src.dtype, "NCX", impl="cpu:reference")._problem
        problem, written = _only_the_end(problem, (src, weights, dst)[self._written])
        if self._expected is None:
            self._expected = compute(problem, [src, weights, dst], None)[0]
        return testing.relative_error(written, self._expected)


def _only_the_end(problem: Problem, written: Any) -> tuple[Problem, Any]:
    """Narrows what the pass writes to its last taps, or its last rows. Less padding in front makes up for the rest."""
    role = {"forward": "dst", "backward_data": "src", "backward_weights": "weights"}[problem.pass_]
    if role == "weights":
        kept, steps = (SAMPLED_TAPS,) * problem.rank, problem.dilation
    else:
        kept = (SAMPLED_FRONT[problem.rank], *written.shape[3:])
        steps = problem.stride if problem.kernel_pass == "forward" else (-1,) * problem.rank
    dropped = [max(0, size - count) for size, count in zip(written.shape[2:], kept, strict=True)]
    written = written[(..., *(slice(count, None) for count in dropped))]
    axes = zip(problem.padding, dropped, steps, strict=True)
    padding = tuple((before - count * step, after) for (before, after), count, step in axes)
    narrowed: Any = {role: Spec(written.shape, written.dtype), "padding": padding}
    return dataclasses.replace(problem, **narrowed), written


class Peer(Protocol):
    name: str

    def contenders(self, trial: Trial) -> list[Contender]:
        """The peer's ways to run the trial; the fastest counts."""
