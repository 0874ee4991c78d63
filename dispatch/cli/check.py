"""`convprim check`: every implementation and instruction set against the reference."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import convprim
from convprim import _environment, post, testing
from convprim._descriptor import Descriptor
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases, random_inputs, results
from convprim.cli.report import Report, with_progress
from convprim.conf import arguments
from convprim.conf.dtypes import FLOATS
from convprim.conf.machine import ISAS
from convprim.conf.problem import PASSES
from convprim.cpu import library

TAKE_EVERY_PROBLEM = ("cpu:gemm", "cuda:simt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", type=str.lower, choices=("cpu", "cuda"), help="default: all that work here")
    parser.add_argument("--count", type=int, default=24, help="how many random problems (default: 24)")
    parser.add_argument("--seed", type=int, default=0)


def variants(backend: str | None) -> list[tuple[str, str | None]]:
    """Each implementation to check, with its instruction set."""
    best = library.facts(_environment.read().max_cpu_isa).isa
    isas = ISAS[: ISAS.index(best) + 1]
    names = [name for name in convprim.implementations(backend) if name != "cpu:reference"]
    return [(name, isa) for name in names for isa in (isas if name.startswith("cpu") else [None])]


@contextlib.contextmanager
def capped_at(isa: str | None) -> Iterator[None]:
    name = "CONVPRIM_MAX_CPU_ISA"
    before = os.environ.get(name, "")
    os.environ[name] = isa or before
    try:
        yield
    finally:
        os.environ[name] = before


def run(args: argparse.Namespace) -> Report:
    checked = variants(args.backend)
    if not checked:
        raise convprim.BackendError("CUDA can't be used here; `convprim info` says why")
    tallies: list[Report] = [
        {"impl": name, "isa": isa, "passed": 0, "declined": 0, "failures": []} for name, isa in checked
    ]
    cases = list(random_cases(args.seed, arguments.integer("--count", args.count, 1)))
    cases[3::8] = map(_as_3x3, cases[3::8])
    forms = itertools.cycle(itertools.product(("NXC", "NCX"), FLOATS))
    for case, (layout, dtype) in zip(with_progress(cases, lambda case: case.name), forms, strict=False):
        for pass_ in PASSES:
            post_ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
            desc = case.describe(pass_, dtype, layout, bias=True, post_ops=post_ops, impl="cpu:reference")
            arrays, keywords = random_inputs(desc)
            expected = testing.reference(desc, *arrays, **keywords)
            for tally in tallies:
                _check_one(tally, desc, arrays, keywords, expected)
    return {"ok": not any(tally["failures"] for tally in tallies), "implementations": tallies}


def _as_3x3(case: Case) -> Case:
    """Few random problems suit Winograd."""
    src, weights = (*case.src[:2], 9, 14), (*case.weights[:2], 3, 3)
    return Case(f"{case.name} as 3 x 3", case.transposed, src, weights, {"groups": case.groups, "padding": 1})


def _check_one(tally: dict[str, Any], desc: Descriptor, arrays: list[Any], keywords: Any, expected: Any) -> None:
    try:
        with capped_at(tally["isa"]):
            primitive = convprim.Primitive(desc.replace(impl=tally["impl"], algorithm="auto"))
        for actual, wanted in zip(results(primitive.execute(*arrays, **keywords)), results(expected), strict=True):
            testing.assert_close(actual, wanted)
    except convprim.UnsupportedError as error:
        tally["declined"] += 1
        if tally["impl"] in TAKE_EVERY_PROBLEM:
            tally["failures"].append(str(error))
    except (AssertionError, convprim.BackendError) as error:
        tally["failures"].append(f"{desc._problem}: {error}")
    else:
        tally["passed"] += 1


def render(report: Report) -> None:
    for tally in report["implementations"]:
        name = f"{tally['impl']} {tally['isa'] or ''}"
        print(f"{name:<20}{tally['passed']:>4} agree, {len(tally['failures'])} fail, {tally['declined']} declined")
        for failure in tally["failures"]:
            print(f"  {failure}")
    print("All results agree with the reference." if report["ok"] else "FAILED: some results are wrong or missing.")
