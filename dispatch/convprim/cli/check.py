"""`convprim check`: every implementation and instruction set against the reference."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import convprim
from convprim import _environment, post, testing
from convprim.cli import options
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases, random_inputs, results
from convprim.cli.repertoires import REPERTOIRES, describe_on
from convprim.cli.report import Report, with_progress
from convprim_conf.planning import FLOAT_TYPES, Repertoire
from convprim_conf.problem import Pass, Problem, arguments
from convprim_cpu.runtime import processor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", type=options.backend_name, choices=("cpu", "cuda"), help="default: all that work here"
    )
    parser.add_argument(
        "--count", type=int, default=24, help="how many random layers each implementation gets (default: 24)"
    )
    parser.add_argument("--seed", type=int, default=0)


def variants(backend: str | None) -> list[tuple[str, str | None]]:
    """Each implementation to check, with its instruction set."""
    cpu = processor.facts(_environment.read().max_cpu_isa)
    isas = processor.USABLE_ISAS[: processor.USABLE_ISAS.index(cpu.isa) + 1]
    names = [name for name in convprim.implementations(backend) if name != "cpu:reference"]
    found = [(name, isa) for name in names for isa in (isas if name.startswith("cpu") else [None])]
    return found + [("cpu:direct", cpu.tile_unit)] * bool(cpu.tile_unit and "cpu:direct" in names)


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
        {"impl": name, "isa": isa, "ran": 0, "passed": 0, "declined": 0, "failures": []} for name, isa in checked
    ]
    cases = list(random_cases(args.seed, arguments.integer("--count", args.count, 1)))
    forms = itertools.cycle(itertools.product(("NXC", "NCX"), FLOAT_TYPES))
    for case, (layout, dtype) in zip(with_progress(cases, lambda case: case.name), forms, strict=False):
        answers: dict[Problem, Any] = {}
        for tally in tallies:
            takes = REPERTOIRES[tally["impl"]]
            for pass_ in takes.passes:
                _check_one(tally, case, pass_, takes.dtype_for(dtype), takes.layout_for(layout), answers)
    for tally in tallies:
        if not tally["ran"]:
            tally["failures"].append("it ran none of its problems")
    return {"ok": not any(tally["failures"] for tally in tallies), "implementations": tallies}


def _check_one(tally: Report, case: Case, pass_: Pass, dtype: str, layout: str, answers: dict[Problem, Any]) -> None:
    """`answers` keeps the reference's results, since many variants run the same problem."""
    post_ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
    try:
        with capped_at(tally["isa"]):
            desc = describe_on(tally["impl"], case, pass_, dtype, layout, bias=True, post_ops=post_ops)
    except convprim.UnsupportedError as error:
        tally["declined"] += 1
        if REPERTOIRES[tally["impl"]]._replace(samples=()) == Repertoire():  # it takes every problem
            tally["failures"].append(str(error))
        return
    tally["ran"] += 1
    arrays, keywords = random_inputs(desc)
    if desc._problem not in answers:
        answers[desc._problem] = testing.reference(desc, *arrays, **keywords)
    try:
        outcome = convprim.Primitive(desc).execute(*arrays, **keywords)
        for actual, wanted in zip(results(outcome), results(answers[desc._problem]), strict=True):
            testing.assert_close(actual, wanted)
    except (AssertionError, convprim.BackendError) as error:
        tally["failures"].append(f"{desc._problem}: {error}")
    else:
        tally["passed"] += 1


def render(report: Report) -> None:
    for tally in report["implementations"]:
        name = f"{tally['impl']} {tally['isa'] or ''}"
        outcomes = f"{tally['passed']} agree, {tally['ran'] - tally['passed']} fail"
        print(f"{name:<22}{tally['ran']:>4} ran: {outcomes}; {tally['declined']} declined")
        for failure in tally["failures"]:
            print(f"  {failure}")
    print("All results agree with the reference." if report["ok"] else "FAILED: some results are wrong or missing.")
