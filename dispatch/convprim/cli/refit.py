"""`convprim refit`."""

import argparse
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import convprim
from convprim._selection import Candidate
from convprim._tuning import fitting
from convprim._tuning.measuring import Bench
from convprim.cli import targets
from convprim.cli.report import Report, with_progress
from convprim_conf.planning import Gpu
from convprim_conf.problem import Problem
from convprim_gpu.rates import factors, rates_of, stored
from convprim_gpu.runtime import device as gpus

ROUNDS, NOISE = 3, 1.01
FORMS = (("bfloat16", "NXC"), ("float32", "NXC"), ("bfloat16", "NXC"), ("float32", "NCX"), ("bfloat16", "NCX"))
DEFAULT_SETS = ["models/tuning", "all"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_arguments(parser, DEFAULT_SETS, most=300)
    parser.set_defaults(transposed=False)


def run(args: argparse.Namespace) -> Report:
    jobs, folder = targets.jobs(args, "cuda"), convprim.cache_folder()
    if folder is None:
        raise convprim.ArgumentError("there is no cache folder to keep the rates in; set CONVPRIM_CACHE_DIR")
    device = gpus.open_device(gpus.current_name())
    device.cache_folder = folder
    problems = [
        case.describe(pass_, *FORMS[index % len(FORMS)], device=device.name, impl="cuda:*")._problem
        for index, (case, pass_) in enumerate(jobs)
    ]
    known: dict[object, float] = {}
    rounds = [_measure(problems, device.facts, device, known)]
    for _ in range(ROUNDS):
        gpu = fitting.improved(rounds[-1], functools.partial(with_progress, label=lambda _: "fitting"))
        rounds.append(_measure(problems, gpu, device, known))
    usual = rounds[0]
    best = min((one for one in rounds if one.seconds <= NOISE * usual.seconds), key=lambda one: one.error)
    try:
        stored.store(best.gpu, path := stored.path_for(best.gpu, folder, convprim.__version__))
    except OSError as error:
        raise convprim.BackendError(f"the rates can't be kept: {error}") from None
    before, after = (factors.numbers(rates_of(one.gpu)) for one in (usual, best))
    return {
        "machine": {"name": device.facts.name},
        "passes": len(problems),
        "timings": len(known),
        "errors": [usual.error, best.error],
        "gain": usual.seconds / best.seconds,
        "rates": {name: [before[name], after[name]] for name in before if after[name] != before[name]},
        "file": str(path),
    }


def _measure(
    problems: Sequence[Problem], gpu: Gpu, device: gpus.CudaDevice, known: dict[object, float]
) -> fitting.Round:
    """Plans that are `known` are not timed again."""
    plans = [fitting.contenders(problem, gpu) for problem in problems]

    def compile_all(problem: Problem, own: list[fitting.Plan]) -> None:
        for one, conf in own:
            one.build(problem, conf, device)

    with ThreadPoolExecutor(convprim.get_num_threads()) as pool:
        compiled = pool.map(compile_all, problems, plans)
        for _ in with_progress(problems, lambda _: "compiling"):
            next(compiled)
    timings = []
    for problem, own in with_progress(list(zip(problems, plans, strict=True)), lambda _: "timing"):
        bench, row = None, []
        for one, conf in own:
            if (key := (problem, one.name, conf.details())) not in known:
                bench = bench or Bench(problem, device)
                known[key] = bench.turn(bench.prepare(Candidate(one, conf, device, conf.scratch, conf.seconds, gpu)))
            row.append(fitting.Timing(problem, one, conf, known[key]))
        timings.append(row)
    return fitting.Round(gpu, timings)


def render(report: Report) -> None:
    print(f"{report['machine']['name']}: {report['timings']} timings of {report['passes']} passes")
    for name, (before, after) in report["rates"].items():
        print(f"  {name:42} {before:10.3g} -> {after:.3g}")
    before, after = report["errors"]
    print(f"On these passes the estimates were off by {before:.0%}, and are now off by {after:.0%}.")
    print(f"The plans that they pick are {report['gain']:.2f} times as quick. The rates are in {report['file']}.")
