"""The choice among the permitted implementations."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import convprim
from convprim._environment import Settings
from convprim._registry import IMPLEMENTATIONS
from convprim._request import Preferences, Request, backends_for
from convprim_conf.planning import Conf, Cpu, Declined, Gpu, Implementation, OverLimit, require, require_within
from convprim_conf.problem import BYTES, BackendError, Problem, UnsupportedError, nbytes
from convprim_conf.runtime import Device, Kernel, Scratch, blocked
from convprim_cpu.runtime import processor
from convprim_cpu.runtime.device import HOST
from convprim_gpu import rates
from convprim_gpu.rates import stored
from convprim_gpu.runtime import device as gpus
from convprim_gpu.runtime.quant_tables import plan_with_quant_tables


class Candidate(NamedTuple):
    implementation: Implementation
    conf: Conf
    device: Device
    scratch: Scratch  # with the copies of blocked arrays
    seconds: float  # with the copies between devices
    facts: Cpu | Gpu

    @property
    def cost(self) -> float:
        return self.seconds + (self.conf.cost - self.conf.seconds)

    def build(self, problem: Problem) -> Kernel:
        kernel = self.implementation.build(problem.unblocked, self.conf, self.device)
        return kernel if problem.channel_block is None else blocked.BlockedKernel(problem, kernel, self.device)


@dataclass(frozen=True)
class Choice:
    winner: Candidate
    verdicts: dict[str, str]  # why each of the others is not the winner
    gain: float | None = None  # if the winner's time was measured: that of the cost model's choice over it


def choose(
    problem: Problem, request: Request, limit: int | None, threads: int | None, settings: Settings, runner_up: int = 0
) -> Choice:
    verdicts = {
        one.name: "runs only when named" if one.only_by_name or one.yields_to else "is not in the impl list"
        for one in IMPLEMENTATIONS
    }
    listed = [one for entry in request.preferences for one in entry]
    verdicts |= {one.name: f"backend={request.backend!r} does not run on {one.backend} here" for one in listed}

    finalists: list[Candidate] = []
    for backend in backends_for(request.backend, problem.src.device):
        entries = [[one for one in entry if one.backend == backend] for entry in request.preferences]
        try:
            if any(entries):
                device, facts = _open(backend, problem, threads, settings)
                facts = replace(facts, runner_up=runner_up) if runner_up else facts
                finalists += _best_on(device, facts, problem, entries, limit, verdicts)
        except BackendError as error:
            if request.backend != "fastest":
                raise
            verdicts |= {one.name: str(error) for entry in entries for one in entry}
    if not finalists:
        reasons = "".join(f"\n  {name}: {verdicts[name]}" for name in dict.fromkeys(one.name for one in listed))
        raise UnsupportedError(f"no permitted implementation can run {problem}:{reasons}")
    winner = min(finalists, key=lambda candidate: candidate.cost)
    del verdicts[winner.implementation.name]
    return Choice(winner, verdicts)


def _open(backend: str, problem: Problem, threads: int | None, settings: Settings) -> tuple[Device, Cpu | Gpu]:
    if backend == "cpu":
        cpu = processor.facts(settings.max_cpu_isa, threads)
        return HOST.within(cpu), cpu
    holding = [slot.spec.device for slot in problem.slots if slot.spec.device != "cpu"]
    device = gpus.open_device(holding[0] if holding else gpus.current_name())
    device.cache_folder = folder = settings.cache_folder
    if folder is None or settings.tunes is False:
        return device, device.facts
    return device, stored.applied(device.facts, stored.path_for(device.facts, folder, convprim.__version__))


def _best_on(
    device: Device,
    facts: Cpu | Gpu,
    problem: Problem,
    entries: Preferences,
    limit: int | None,
    verdicts: dict[str, str],
) -> list[Candidate]:
    """The cheapest of the first entry that can run the problem, if any can."""
    copied = [slot.spec for slot in problem.slots if slot.spec.device != device.name]
    link = rates.rates_of(facts) if isinstance(facts, Gpu) else rates.H100
    copy_seconds = sum(link.transfer_seconds + nbytes(spec) / link.transfer_bytes_per_second for spec in copied)
    verdicts |= {one.name: "comes later in the impl list" for entry in entries for one in entry}
    reserved = blocked.book_copies(problem).nbytes
    room = blocked.limit_behind_copies(problem, limit)
    books_tables = isinstance(facts, Gpu) and problem.src.dtype in BYTES
    for entry in entries:
        candidates: list[Candidate] = []
        bounds = [(one.least_seconds(problem.unblocked, facts), one) for one in entry]
        for least_seconds, one in sorted(bounds, key=lambda bound: bound[0] * bound[1].least_gain):
            if any(candidate.conf.cost < least_seconds * one.least_gain for candidate in candidates):
                least_time = duration(least_seconds + copy_seconds)
                verdicts[one.name] = f"is not expected to be faster, at {least_time} or more"
                continue
            try:
                require(one.scatters or not problem.scatters, "does not scatter")
                plan = functools.partial(one.plan, problem.unblocked, facts)
                conf = plan_with_quant_tables(plan, problem, room) if books_tables else plan(room)
                require_within(conf.scratch, room)
            except OverLimit as least:
                bound = "the default bound" if limit is None else f"scratchpad_limit={limit}"
                verdicts[one.name] = f"needs at least {reserved + least.nbytes} bytes of scratch, above {bound}"
            except Declined as reason:
                verdicts[one.name] = str(reason)
            else:
                scratch, seconds = blocked.with_copies(problem, conf.scratch), conf.seconds + copy_seconds
                candidates.append(Candidate(one, conf, device, scratch, seconds, facts))
                verdicts[one.name] = _why_not(conf, duration(seconds))
        if candidates:
            return [min(candidates, key=lambda candidate: candidate.cost)]
    return []


def _why_not(conf: Conf, time: str) -> str:
    if conf.penalty:
        return f"is a last resort, since it {conf.penalty.reason}; expected to take {time}"
    return f"is expected to be slower, at {time}"


def duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.4g} {unit}"
