"""The sets, problems and passes that `bench`, `tune` and `refit` are asked for."""

import argparse
import random
from collections.abc import Callable, Sequence

from convprim import ArgumentError, UnsupportedError, _environment, _request
from convprim.cli import benchdnn, options
from convprim.cli.cases import Case
from convprim.cli.report import Report, with_progress
from convprim.cli.sets import MODEL_SETS, model_sets, workloads
from convprim_conf.problem import PASSES, Pass


def add_arguments(
    parser: argparse.ArgumentParser, defaults: Sequence[str] = ("resnet50",), most: int | None = None
) -> None:
    sets = ", ".join([*workloads("cpu"), "all", *MODEL_SETS, "models/NAME"])
    advice = f"{sets}, or a problem such as {benchdnn.EXAMPLE} (default: {' '.join(defaults)})"
    parser.add_argument("targets", nargs="*", metavar="SET|PROBLEM", help=advice)
    parser.set_defaults(default_targets=defaults)
    parser.add_argument(
        "--pass",
        dest="passes",
        action="append",
        type=options.pass_name,
        choices=(*PASSES, "all"),
        help="may be repeated (default: all)",
    )
    parser.add_argument("--skip", action="append", default=[], metavar="ROW", help="leave out a row of a set")
    advice = f"draw so many of those passes at random, the same each time (default: {most or 'all'})"
    parser.add_argument("--most", type=int, default=most, metavar="N", help=advice)


def backend(args: argparse.Namespace) -> str:
    request = _request.resolve(args.backend, _request.parse_impl(args.impl), _environment.read(), "cpu")
    return "cuda" if request.backend == "cuda" else "cpu"


def jobs(args: argparse.Namespace, backend: str) -> list[tuple[Case, Pass]]:
    names = dict.fromkeys(args.targets or args.default_targets)
    cases = [case for name in names for case in _cases(name, backend, args.transposed)]
    for name in set(args.skip) - {case.name for case in cases}:
        raise ArgumentError(f"--skip names {name!r}, which is no row of these sets")
    if all(case.name in args.skip for case in cases):
        raise ArgumentError("--skip leaves nothing to time")
    passes = [name for name in PASSES if not args.passes or name in args.passes or "all" in args.passes]
    every = [(case, pass_) for case in cases if case.name not in args.skip for pass_ in passes]
    if args.most is not None and args.most < 1:
        raise ArgumentError(f"--most must be at least 1, not {args.most}")
    return every if args.most is None else random.Random(0).sample(every, min(args.most, len(every)))


def run_each(
    jobs: Sequence[tuple[Case, Pass]], measure: Callable[[Case, Pass], Report]
) -> tuple[list[Report], list[Report]]:
    """The rows of the jobs that ran, and of those that were declined. Raises if none ran."""
    rows, declined = [], []
    for case, pass_ in with_progress(jobs, lambda job: f"{job[0].name} {job[1]}"):
        row: Report = {"set": case.set_name, "problem": case.name, "pass": pass_}
        try:
            rows.append(row | measure(case, pass_))
        except UnsupportedError as error:
            declined.append(row | {"reason": str(error)})
    if not rows:
        raise UnsupportedError(declined[0]["reason"])
    return rows, declined


def _cases(target: str, backend: str, transposed: bool) -> list[Case]:
    name, sets = target.strip().lower(), workloads(backend)
    if name in (*sets, "all"):
        return [case for key, rows in sets.items() if name in (key, "all") for case in rows]
    if name.startswith("models"):
        if name not in (sets := model_sets(backend)):
            raise ArgumentError(f"there is no set {target!r}; choose from {', '.join(sets)}")
        return sets[name]
    try:
        return [benchdnn.parse(target, transposed)]
    except ArgumentError as error:
        raise ArgumentError(f"{error}. The sets are {', '.join(sets)}, all and models") from None
