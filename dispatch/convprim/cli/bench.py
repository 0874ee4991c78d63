"""`convprim bench`."""

import argparse
import math
import sys

import convprim
from convprim.cli import info, options, plot, targets
from convprim.cli.bench_report import render as render
from convprim.cli.bench_report import summarise
from convprim.cli.cases import Case
from convprim.cli.report import Report
from convprim.cli.stopwatch import CudaStopwatch, HostStopwatch, Stopwatch, race
from convprim.cli.torch_peer import TorchPeer
from convprim.cli.trial import Peer, Trial, max_error
from convprim_conf.problem import Pass
from convprim_gpu.runtime import device as gpus

MAX_PEER_ERROR = 0.05  # peers may trade accuracy for speed, but must compute the same thing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_arguments(parser)
    parser.add_argument("--vs", type=str.lower, choices=("torch",), help="time a peer too, taking turns")
    parser.add_argument(
        "--plot",
        nargs="?",
        const="speedup.svg",
        type=plot.target,
        metavar="FILE.svg",
        help="draw the speed-up by set, by default in speedup.svg; implies --vs torch",
    )
    options.add_problem_flags(parser, ("cpu", "cuda"))


def run(args: argparse.Namespace, peer: Peer | None = None) -> Report:
    backend = targets.backend(args)
    jobs = targets.jobs(args, backend)
    machine = info.describe_cpu() if backend == "cpu" else {"name": gpus.open_device(gpus.current_name()).facts.name}
    stopwatch = HostStopwatch() if backend == "cpu" else CudaStopwatch()
    if args.vs or (args.plot and not peer):
        peer = TorchPeer(backend)

    rows, declined = targets.run_each(jobs, lambda case, pass_: _measure(case, pass_, args, stopwatch, peer))
    report: Report = {
        "ok": all(row["ok"] for row in rows),
        "convprim": convprim.__version__,
        "backend": backend,
        "machine": machine,
        "dtype": args.dtype,
        "layout": args.layout,
        "algorithm": args.algorithm,
        "peer": peer and peer.name,
        "rows": rows,
        "summary": summarise(rows),
        "declined": declined,
    }
    if args.plot and report["ok"]:
        try:
            args.plot.write_text(plot.draw(report), "utf-8")
        except OSError as error:  # the figures are still worth showing
            print(f"convprim: could not write the plot: {error}", file=sys.stderr)
            report["plot"] = None
        else:
            report["plot"] = str(args.plot)
    return report


def _measure(case: Case, pass_: Pass, args: argparse.Namespace, stopwatch: Stopwatch, peer: Peer | None) -> Report:
    trial = Trial(case, pass_, args.dtype, args.layout, stopwatch, impl=args.impl, algorithm=args.algorithm)
    rivals = peer.contenders(trial) if peer else []
    ours = trial.ours()
    seconds, *rival_seconds = race(stopwatch, [contender.run for contender in (ours, *rivals)])
    error = trial.own_error(ours)
    row: Report = {
        "count": case.count,
        "impl": trial.desc.impl,
        "seconds": seconds,
        "gflops": trial.desc._problem.geometry.flops / seconds / 1e9,
        "error": _finite(error),
        "ok": error <= max_error(args.dtype),
    }
    if rivals:
        best = min(rival_seconds)
        peer_error = trial.error(rivals[rival_seconds.index(best)].result())
        row |= {"peer_seconds": best, "speedup": best / seconds, "peer_error": _finite(peer_error)}
        row["ok"] = row["ok"] and peer_error <= MAX_PEER_ERROR
    return row


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
