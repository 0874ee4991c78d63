"""Layers of real models against cuDNN or oneDNN in the same layout, and against our own other choices.

python benchmarks/real_layers.py --backend cuda --dtype bfloat16 --most 300 --tune > passes.jsonl
python benchmarks/real_layers.py --onednn ./onednn --most 300 > passes.jsonl

It prints a line for each pass, for real_layers_summary.py.
"""

import argparse
import contextlib
import json
import os
from typing import Any

from onednn_peer import OneDnnPeer, parse_arguments
from scenarios import MOST_TF32_ERROR, require_right

import convprim
from convprim.cli import bench, options, targets
from convprim.cli.stopwatch import CudaStopwatch, HostStopwatch, race
from convprim.cli.torch_peer import TorchPeer
from convprim.cli.trial import Contender, Peer, Trial, max_error

CONTENDING = 2  # times the estimate of the one picked, beyond which an implementation is not timed


def checked(trial: Trial, desc: Any, args: argparse.Namespace) -> Contender:
    contender = trial.ours(desc)
    contender.run()
    most_error = MOST_TF32_ERROR if args.fpmath == "tf32" else max_error(args.dtype)
    require_right(f"{trial.case.name}, {trial.pass_}, on {desc.impl},", trial.own_error(contender), most_error)
    return contender


def rivals(trial: Trial, args: argparse.Namespace) -> list[Any]:
    found, device = [], trial.stopwatch.device
    for impl in set(convprim.implementations(device)) - {trial.desc.impl, "cpu:reference", "cpu:gemm"}:
        with contextlib.suppress(convprim.UnsupportedError):
            keywords = {"device": device, "impl": impl, "algorithm": args.algorithm, "fpmath": args.fpmath}
            found.append(trial.case.describe(trial.pass_, args.dtype, args.layout, **keywords))
    return [one for one in found if one.conf.cost <= CONTENDING * trial.desc.conf.cost]


def measure(trial: Trial, peer: Peer, args: argparse.Namespace) -> dict[str, Any]:
    (theirs,), others = peer.contenders(trial), rivals(trial, args)
    contenders = [theirs, *(checked(trial, desc, args) for desc in (trial.desc, *others))]
    peer_seconds, seconds, *other_seconds = race(trial.stopwatch, [one.run for one in contenders])
    require_right(f"{peer.name} on {trial.case.name}", trial.error(theirs.result()), bench.MAX_PEER_ERROR)
    row = {"problem": trial.case.name, "pass": trial.pass_, "impl": trial.desc.impl, "seconds": seconds}
    row["others"] = {desc.impl: own for desc, own in zip(others, other_seconds, strict=True)}
    row["speedup"] = speedup = peer_seconds / seconds
    if args.tune and speedup < 1:
        tuned = checked(trial, convprim.tune(trial.desc), args)
        peer_seconds, seconds = race(trial.stopwatch, [theirs.run, tuned.run])
    return row | ({"tuned_speedup": peer_seconds / seconds} if args.tune else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    targets.add_arguments(parser, ["models/held-out"])
    options.add_problem_flags(parser, ("cpu", "cuda"))
    parser.add_argument("--tune", action="store_true", help="times the passes that lose again, after convprim.tune")
    parser.add_argument("--fpmath", choices=("strict", "tf32"), default="strict", help="tf32 permits it to cuDNN too")
    args = parse_arguments(parser, is_required=False)
    os.environ["CONVPRIM_TUNE"] = "0"  # so that an earlier run's tuning makes no choice
    backend = targets.backend(args)
    stopwatch = HostStopwatch() if backend == "cpu" else CudaStopwatch()
    peer = OneDnnPeer(args.onednn) if args.onednn else TorchPeer(backend, [args.layout], args.fpmath == "tf32")
    keywords = {"impl": args.impl, "algorithm": args.algorithm, "fpmath": args.fpmath}
    series = f"{'TF32' if args.fpmath == 'tf32' else args.dtype}, {args.layout}, against {peer.name}"
    for case, pass_ in targets.jobs(args, backend):
        trial = Trial(case, pass_, args.dtype, args.layout, stopwatch, **keywords)
        print(json.dumps({"series": series, **measure(trial, peer, args)}), flush=True)


if __name__ == "__main__":
    main()
