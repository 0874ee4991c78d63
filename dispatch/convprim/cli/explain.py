"""`convprim explain`."""

import argparse

from convprim._environment import BACKENDS
from convprim.cli import benchdnn, options
from convprim.cli.report import Report
from convprim_conf.problem import PASSES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", metavar="PROBLEM", help=f"in benchdnn's syntax, such as {benchdnn.EXAMPLE}")
    parser.add_argument("--pass", dest="pass_", type=options.pass_name, choices=PASSES, default="forward")
    options.add_problem_flags(parser, BACKENDS)


def run(args: argparse.Namespace) -> Report:
    case = benchdnn.parse(args.problem, args.transposed)
    device = "cuda" if args.backend == "cuda" else "cpu"
    choices = {"backend": args.backend, "impl": args.impl, "algorithm": args.algorithm}
    desc = case.describe(args.pass_, args.dtype, args.layout, device=device, **choices)
    return {
        "problem": case.name,
        "pass": args.pass_,
        "src": desc.src.shape,
        "weights": desc.weights.shape,
        "dst": desc.dst.shape,
        "padding": desc.padding,
        "backend": desc.backend,
        "impl": desc.impl,
        "scratchpad_bytes": desc.scratchpad_bytes,
        "explanation": desc.explain(),
    }


def render(report: Report) -> None:
    print(report["explanation"])
