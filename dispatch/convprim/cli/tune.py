"""`convprim tune`."""

import argparse
import statistics

from rich.console import Console
from rich.table import Column, Table

import convprim
from convprim.cli import options, targets
from convprim.cli.cases import Case
from convprim.cli.report import Report, print_declined
from convprim_conf.problem import Pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_arguments(parser)
    options.add_problem_flags(parser, ("cpu", "cuda"))
    parser.add_argument("--bias", action="store_true", help="tune the layers with a bias")


def run(args: argparse.Namespace) -> Report:
    backend = targets.backend(args)
    choices = {"device": backend, "backend": backend, "impl": args.impl, "algorithm": args.algorithm, "bias": args.bias}

    def measure(case: Case, pass_: Pass) -> Report:
        desc = convprim.tune(case.describe(pass_, args.dtype, args.layout, **choices))
        seconds, gain = desc._choice.winner.seconds, desc._choice.gain
        return {"impl": desc.impl, "seconds": seconds, "gain": gain, "explanation": desc.explain()}

    rows, declined = targets.run_each(targets.jobs(args, backend), measure)
    folder = convprim.cache_folder()
    return {"backend": backend, "rows": rows, "declined": declined, "cache_folder": folder and str(folder)}


def render(report: Report) -> None:
    numbers = (Column(heading, justify="right") for heading in ("ms", "gain"))
    table = Table("problem", "pass", "impl", *numbers, box=None, pad_edge=False)
    for row in report["rows"]:
        table.add_row(row["problem"], row["pass"], row["impl"], f"{row['seconds'] * 1e3:.3f}", f"{row['gain']:.2f}")
    Console(width=200, markup=False).print(table)
    print_declined(report)
    mean = statistics.geometric_mean(row["gain"] for row in report["rows"])
    print(f"The gain over the cost model's choices has a geometric mean of {mean:.2f}.")
