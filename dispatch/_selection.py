"""The list of implementations, and the choice among them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from convprim._environment import BACKENDS, Settings
from convprim.conf import (
    arguments,
    blocked,
    cpu_direct,
    cpu_gemm,
    cpu_rows,
    cpu_winograd,
    cuda_depthwise,
    cuda_direct,
    cuda_filter,
    cuda_narrow,
    cuda_simt,
    cuda_sm80,
    cuda_sm90,
)
from convprim.conf.backend import Device, Kernel
from convprim.conf.cpu_boxes import Method
from convprim.conf.cuda_quant import plan_with_quant_tables
from convprim.conf.dtypes import BYTES
from convprim.conf.errors import ArgumentError, BackendError, UnsupportedError
from convprim.conf.machine import Cpu, Gpu
from convprim.conf.plan import Conf, Declined, OverLimit, require_within
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import Scratch
from convprim.conf.spec import nbytes
from convprim.cpu import implementations as cpu
from convprim.cpu import library, reference
from convprim.cpu.device import HOST
from convprim.gpu import device as gpus
from convprim.gpu import implementations as cuda

TRANSFER_SECONDS = 40e-6  # for each array, to or from pageable memory
TRANSFER_BYTES_PER_SECOND = 10e9
ESTIMATE_ERROR = 1.1  # a gain below this, at the very best, is not worth a plan


class Implementation(NamedTuple):
    name: str
    plan: Callable[[Problem, Any, int | None], Conf]
    build: Callable[[Problem, Any, Any], Kernel]
    # Spares the planning where another is already faster.
    least_seconds: Callable[[Problem, Any], float] = lambda problem, facts: 0.0
    runs_on: Callable[[tuple[int, int]], bool] = lambda capability: True
    only_by_name: bool = False
    least_gain: float = ESTIMATE_ERROR  # 1 among those that share a cost model

    @property
    def backend(self) -> str:
        return backend_of(self.name)


def _over_boxes(
    name: str, method: Callable[[Problem, Cpu], Method], build: Callable[[Problem, Any, Any], Kernel]
) -> Implementation:
    def least_seconds(problem: Problem, facts: Cpu) -> float:
        try:
            return method(problem, facts).least_seconds()
        except Declined:
            return 0.0  # planning then gives the reason

    def plan(problem: Problem, facts: Cpu, limit: int | None) -> Conf:
        return method(problem, facts).plan(limit)

    return Implementation(name, plan, build, least_seconds, least_gain=1)


_is_hopper = cuda_sm90.CAPABILITY.__eq__
IMPLEMENTATIONS = (
    _over_boxes("cpu:direct", cpu_direct.method, cpu.direct),
    _over_boxes("cpu:depthwise", cpu_direct.depthwise_method, cpu.direct),
    Implementation("cpu:winograd", cpu_winograd.plan, cpu.winograd),
    _over_boxes("cpu:rows", cpu_rows.method, cpu.rows),
    Implementation("cpu:gemm", cpu_gemm.plan, cpu.gemm, cpu_gemm.least_seconds),
    Implementation("cpu:reference", reference.plan, reference.ReferenceKernel, only_by_name=True),
    Implementation("cuda:sm90", cuda_sm90.plan, cuda.sm90, cuda_sm90.least_seconds, _is_hopper),
    Implementation("cuda:depthwise", cuda_depthwise.plan, cuda.depthwise, runs_on=_is_hopper),
    Implementation("cuda:narrow", cuda_narrow.plan, cuda.narrow, cuda_narrow.least_seconds, _is_hopper),
    Implementation("cuda:sm80", cuda_sm80.plan, cuda.sm80, cuda_sm80.least_seconds, cuda_sm80.LEAST_CAPABILITY.__le__),
    Implementation("cuda:filter", cuda_filter.plan, cuda.filter_planes, runs_on=cuda_filter.LEAST_CAPABILITY.__le__),
    Implementation("cuda:direct", cuda_direct.plan, cuda.direct, cuda_direct.least_seconds),
    Implementation("cuda:simt", cuda_simt.plan, cuda.simt, cuda_simt.least_seconds),
)

# Those of one entry of `impl` are equally welcome; the entries are in order of preference.
Preferences = list[list[Implementation]]


class Candidate(NamedTuple):
    implementation: Implementation
    conf: Conf
    device: Device
    scratch: Scratch  # with the copies of blocked arrays
    seconds: float  # with the copies between devices

    def build(self, problem: Problem) -> Kernel:
        kernel = self.implementation.build(problem.unblocked, self.conf, self.device)
        return kernel if problem.channel_block is None else blocked.BlockedKernel(problem, kernel, self.device)


@dataclass(frozen=True)
class Request:
    backend: str
    preferences: Preferences

    @property
    def permits_copies(self) -> bool:
        return self.backend != "auto"


@dataclass(frozen=True)
class Choice:
    winner: Candidate
    verdicts: dict[str, str]  # why each of the others is not the winner


def backend_of(name: str) -> str:
    """Of a device or an implementation."""
    return name.partition(":")[0]


def implementations(backend: str | None = None) -> list[str]:
    """The names of the implementations that this machine can run, for "cpu", "cuda" or both."""
    wanted = ("cpu", "cuda") if backend is None else (arguments.choice("backend", backend, ("cpu", "cuda")),)
    names = [one.name for one in IMPLEMENTATIONS if one.backend == "cpu" and "cpu" in wanted]
    try:
        if "cuda" in wanted:
            capability = gpus.open_device(gpus.current_name()).facts.capability
            names += [one.name for one in IMPLEMENTATIONS if one.backend == "cuda" and one.runs_on(capability)]
    except BackendError:
        pass
    return names


def parse_backend(value: object) -> str | None:
    return None if value is None else arguments.choice("backend", value, BACKENDS)


def parse_impl(value: Any) -> str | None:
    if arguments.is_sequence(value) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    if value is not None and not isinstance(value, str):
        raise ArgumentError(f'impl must be a string like "cpu:direct,cpu:gemm", not {value!r}')
    return (value and value.strip().lower()) or None


@functools.lru_cache(maxsize=32)
def _preferences(name: str, impl: str) -> Preferences:
    preferences = []
    for pattern in filter(None, (entry.strip() for entry in impl.lower().split(","))):
        found = [
            one
            for one in IMPLEMENTATIONS
            if (pattern == one.name if one.only_by_name else fnmatchcase(one.name, pattern))
        ]
        preferences.append(found)
    if not preferences or not all(preferences):
        known = ", ".join(one.name for one in IMPLEMENTATIONS)
        raise ArgumentError(f"{name} is {impl!r}, but each entry must be, or be a pattern for, one of {known}")
    return preferences


def resolve(backend: str | None, impl: str | None, settings: Settings, src_device: str) -> Request:
    """Settles the arguments against the variables."""
    from_variable = _preferences("CONVPRIM_IMPL", settings.impl) if settings.impl else None
    preferences = _preferences("impl", impl) if impl else from_variable
    chosen = backend or settings.backend
    if preferences is None:
        return Request(chosen or "auto", _preferences("impl", "*"))

    listed = {one.backend for entry in preferences for one in entry}
    if chosen is not None and not listed & set(_backends(chosen, src_device)):
        if backend and not impl:
            return Request(backend, _preferences("impl", "*"))
        if impl and not backend:
            chosen = None
        else:
            names = ("backend", "impl") if impl else ("CONVPRIM_BACKEND", "CONVPRIM_IMPL")
            where = f" (the arrays are on {src_device})" if chosen == "auto" else ""
            raise ArgumentError(
                f"{names[0]}={chosen!r}{where} conflicts with {names[1]}={impl or settings.impl!r}; drop one of them"
            )
    return Request(chosen or (listed.pop() if len(listed) == 1 else "auto"), preferences)


def _backends(backend: str, src_device: str) -> tuple[str, ...]:
    return {"auto": (backend_of(src_device),), "fastest": ("cpu", "cuda")}.get(backend, (backend,))


def choose(problem: Problem, request: Request, limit: int | None, settings: Settings) -> Choice:
    verdicts = {
        one.name: "runs only when named" if one.only_by_name else "is not in the impl list" for one in IMPLEMENTATIONS
    }
    listed = [one for entry in request.preferences for one in entry]
    verdicts |= {one.name: f"backend={request.backend!r} does not run on {one.backend} here" for one in listed}

    finalists: list[Candidate] = []
    for backend in _backends(request.backend, problem.src.device):
        entries = [[one for one in entry if one.backend == backend] for entry in request.preferences]
        try:
            if any(entries):
                finalists += _best_on(*_open(backend, problem, settings), problem, entries, limit, verdicts)
        except BackendError as error:
            if request.backend != "fastest":
                raise
            verdicts |= {one.name: str(error) for entry in entries for one in entry}
    if not finalists:
        reasons = "".join(f"\n  {name}: {verdicts[name]}" for name in dict.fromkeys(one.name for one in listed))
        raise UnsupportedError(f"no permitted implementation can run {problem}:{reasons}")
    winner = min(finalists, key=lambda candidate: candidate.seconds)
    del verdicts[winner.implementation.name]
    return Choice(winner, verdicts)


def _open(backend: str, problem: Problem, settings: Settings) -> tuple[Device, Cpu | Gpu]:
    if backend == "cpu":
        return HOST, library.facts(settings.max_cpu_isa)
    holding = [slot.spec.device for slot in problem.slots if slot.spec.device != "cpu"]
    device = gpus.open_device(holding[0] if holding else gpus.current_name())
    device.cache_folder = settings.cache_folder
    return device, device.facts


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
    copy_seconds = sum(TRANSFER_SECONDS + nbytes(spec) / TRANSFER_BYTES_PER_SECOND for spec in copied)
    verdicts |= {one.name: "comes later in the impl list" for entry in entries for one in entry}
    reserved = blocked.book_copies(problem).nbytes
    room = blocked.limit_behind_copies(problem, limit)
    books_tables = isinstance(facts, Gpu) and problem.src.dtype in BYTES
    for entry in entries:
        candidates: list[Candidate] = []
        bounds = [(one.least_seconds(problem.unblocked, facts), one) for one in entry]
        for least_seconds, one in sorted(bounds, key=lambda bound: bound[0] * bound[1].least_gain):
            if any(candidate.conf.seconds < least_seconds * one.least_gain for candidate in candidates):
                verdicts[one.name] = (
                    f"is not expected to be faster, at {duration(least_seconds + copy_seconds)} or more"
                )
                continue
            try:
                plan = functools.partial(one.plan, problem.unblocked, facts)
                conf = plan_with_quant_tables(plan, problem, room) if books_tables else plan(room)
                require_within(conf.scratch, room)
            except OverLimit as least:
                bound = "the default bound" if limit is None else f"scratchpad_limit={limit}"
                verdicts[one.name] = f"needs at least {reserved + least.nbytes} bytes of scratch, above {bound}"
            except Declined as reason:
                verdicts[one.name] = str(reason)
            else:
                candidates.append(
                    Candidate(
                        one, conf, device, blocked.with_copies(problem, conf.scratch), conf.seconds + copy_seconds
                    )
                )
                verdicts[one.name] = f"is expected to be slower, at {duration(candidates[-1].seconds)}"
        if candidates:
            return [min(candidates, key=lambda candidate: candidate.seconds)]
    return []


def duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.4g} {unit}"
