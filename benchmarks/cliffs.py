"""Walks from a problem to its neighbours on the CPU, and finds the changes that multiply the time for each flop.

python benchmarks/cliffs.py [PROBLEM...] [--least 2] [--only stride]
python benchmarks/cliffs.py --sample 60 --layout NCX

A complex multiply-add counts as four real ones, and one of float64 as two.
"""

import argparse
import dataclasses
import itertools
import random
import statistics
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

import convprim
from convprim import post
from convprim.cli import benchdnn, sets
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim.cli.stopwatch import HostStopwatch, Work
from convprim_conf.problem import PASSES, Pass

PROBLEMS = (
    "mb8ic64ih56oc64kh3ph1",
    "mb8ic256ih28oc128kh1",
    "mb8ic3ih112oc32kh3ph1",
    "g96mb8ic96ih56oc96kh3ph1",
    "g192mb8ic192ih28oc192kh7ph3",
    "g16mb8ic128ih28oc128kh3ph1",
    "mb1ic16id32oc16kd3pd1",
    "mb4ic64iw4000oc64kw7pw3",
    "mb1ic1ih1000oc1kh3ph1",
    "mb1ic1ih1400oc1kh5ph2",
    "mb1ic1id100oc1kd3pd1",
    "mb1ic1iw400000oc1kw127pw63",
)

COSTS = {"float64": 2, "complex64": 4, "complex128": 8}  # of a multiply-add, in float32's
MOST_SAMPLED_FLOPS = 10**9


class Variant(NamedTuple):
    case: Case
    layout: str
    dtype: str = "float32"
    bias: bool = False
    accumulate: bool = False
    order: Literal["C", "F"] = "C"  # of the image that the pass reads first


def neighbours(base: Variant, pass_: Pass) -> Iterator[tuple[str, Variant]]:
    case = base.case
    batch, channels, *sizes = case.src
    outputs, inputs, *taps = case.weights

    def changed(src: Any = case.src, weights: Any = case.weights, **options: Any) -> Variant:
        own = dataclasses.replace(case, src=tuple(src), weights=tuple(weights), options=case.options | options)
        return base._replace(case=own)

    for dtype in ("float16", "bfloat16", *COSTS, *(("int8", "uint8") if pass_ == "forward" else ())):
        yield dtype, base._replace(dtype=dtype)
    if pass_ == "forward":
        for result, layout in itertools.product(("int8", "float32"), ("NXC", "NCX")):
            yield (
                f"int8 to {result}, {layout}",
                changed(dst_dtype=result, quant=convprim.Quant())._replace(dtype="int8", layout=layout),
            )
    yield "other layout", base._replace(layout="NCX" if base.layout == "NXC" else "NXC")
    yield "Fortran order", base._replace(order="F")
    if pass_ != "backward_data":
        yield from ((f"bias, {layout}", base._replace(layout=layout, bias=True)) for layout in ("NXC", "NCX"))
    if pass_ == "forward":
        for op in (post.relu, post.hardswish):
            yield f"bias, {op.__name__}", changed(post_ops=[op()])._replace(bias=True)
        yield "bias, add, relu", changed(post_ops=[post.add("skip"), post.relu()])._replace(bias=True)
        yield "scale, shift", changed(post_ops=[post.mul("scale", per="channel"), post.add("shift", per="channel")])
    else:
        yield "accumulate", base._replace(accumulate=True)
    yield "flip", changed(flip=True)
    yield "one more pixel", changed((batch, channels, *(size + 1 for size in sizes)))
    if max(taps) > 1:
        yield from ((mode, changed(padding_mode=mode)) for mode in ("reflect", "wrap") if not case.transposed)
        yield "dilation 2", changed(dilation=2)
        yield "stride 2", changed(stride=2)
        yield "one more tap", changed(weights=(outputs, inputs, *(count + 1 for count in taps)))
    if case.transposed:
        return
    if len(sizes) < 3:
        was = case.describe(pass_, "float32", base.layout)._problem
        axes = {"stride": (*was.stride, 1), "dilation": (*was.dilation, 1), "padding": (*was.padding, (0, 0))}
        yield "unit axis", changed((*case.src, 1), (*case.weights, 1), **axes)
    if case.groups > 1:
        more = outputs // case.groups
        yield (
            "one more group",
            changed((batch, channels + inputs, *sizes), (outputs + more, inputs, *taps), groups=case.groups + 1),
        )
    else:
        yield "one more input", changed((batch, channels + 1, *sizes), (outputs, inputs + 1, *taps))
        yield "one more output", changed(weights=(outputs + 1, inputs, *taps))


def prepared(variant: Variant, pass_: Pass) -> tuple[Work, float, str]:
    """The call, its real flops and its implementation."""
    desc = variant.case.describe(pass_, variant.dtype, variant.layout, bias=variant.bias, backend="cpu")
    if variant.accumulate:
        desc = getattr(desc, pass_)(accumulate=True)
    primitive, (arrays, keywords) = convprim.Primitive(desc), random_inputs(desc)
    arrays[0] = np.asarray(arrays[0], order=variant.order)
    if pass_ == "forward":
        arrays[1] = primitive.pack_weights(arrays[1])
    elif pass_ == "backward_data":
        keywords["weights"] = primitive.pack_weights(keywords["weights"])
    keywords["out"] = primitive.execute(*arrays, **keywords)
    flops = desc._problem.geometry.flops * COSTS.get(variant.dtype, 1)
    return lambda: primitive.execute(*arrays, **keywords), flops, desc.impl


def sampled(count: int) -> list[Case]:
    layers = sets.model_sets("cpu")["models/held-out"]
    flops = (case.describe("forward", "float32", "NXC")._problem.geometry.flops for case in layers)
    small = [case for case, own in zip(layers, flops, strict=True) if own <= MOST_SAMPLED_FLOPS]
    return random.Random(0).sample(small, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="*", default=PROBLEMS, metavar="PROBLEM")
    parser.add_argument("--least", type=float, default=2, help="the smallest ratio that is listed")
    parser.add_argument("--only", default="", help="the changes whose names hold this")
    parser.add_argument("--sample", type=int, help="start from so many layers of models/held-out instead")
    parser.add_argument("--layout", choices=("NXC", "NCX"), default="NXC", help="that each walk starts from")
    options = parser.parse_args()
    cases = sampled(options.sample) if options.sample else map(benchdnn.parse, options.problems)
    watch, ratios = HostStopwatch(), []
    watch.PAUSE_SECONDS = 0  # there is only one pool of threads
    for case, pass_ in itertools.product(cases, PASSES):
        base, base_flops, _ = prepared(start := Variant(case, options.layout), pass_)
        for change, variant in (one for one in neighbours(start, pass_) if options.only in one[0]):
            try:
                work, flops, impl = prepared(variant, pass_)
            except convprim.ArgumentError:  # the filter has outgrown the image
                continue
            seconds, base_seconds = (statistics.median(watch.turn(one)) for one in (work, base))
            ratios.append(ratio := seconds / flops / (base_seconds / base_flops))
            if ratio >= options.least:
                times = f"{base_seconds * 1e3:.3f} to {seconds * 1e3:.3f} ms"
                print(f"{ratio:5.1f}  {case.name:28} {pass_:17} {change:20} {impl:14} {times}", flush=True)
    above = sum(ratio > 3 for ratio in ratios)
    print(f"{len(ratios)} changes: median {statistics.median(ratios):.2f}, worst {max(ratios):.1f}, {above} above 3")


if __name__ == "__main__":
    main()
