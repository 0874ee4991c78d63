"""Plans a problem as another one that the tuned kernels take, with the copies between the two."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from convprim_conf.planning import Conf, Cpu, Declined, OverLimit, require
from convprim_conf.problem import COMPLEX, Problem, ceil_div, even_block, nbytes, round_up
from convprim_conf.runtime import ALIGNMENT, WORKING_BYTES, book
from convprim_cpu.rates import rates_of
from convprim_cpu.recast import inner_problems
from convprim_cpu.recast.inner_problems import Recast
from convprim_cpu.tasks.bias_gradient import plan_bias_gradient

MOST_PADDED_BYTES = 48 << 20
# Beyond both, transposing the sums costs little, and the outputs fill their vectors.
MOST_SWAPPED_PIXELS, MOST_SWAPPED_OUTPUTS = 1024, 16
LEAST_SWAPPED_OUTPUTS = 3  # under a filter, since fewer suit `cpu:rows`
WEIGHTS_PER_TURN = 4  # a turn's copies are so many times the weights at least, since each turn reads all of those

Planner = Callable[[Problem, int | None], Conf]
Way = Callable[[Problem, int], Recast]


@dataclass(frozen=True, kw_only=True)
class RecastConf(Conf):
    kernel: str
    samples: int  # of each turn
    inner: Any = field(repr=False)
    isa: str = field(repr=False)
    threads: int = field(repr=False)
    bias_parts: int | None = field(repr=False)
    plain_offset: int = field(repr=False)

    def details(self) -> str:
        return f"{self.kernel}, samples={self.samples}, {self.inner.details()}"


def _ways(problem: Problem, cpu: Cpu, is_inner: bool) -> list[Way | None]:
    """None is the problem as it is."""
    g = problem.geometry
    if problem.wide in COMPLEX:
        return [inner_problems.as_real]
    if problem.kernel_pass == "backward_data" and g.padding_mode != "zeros":
        return [inner_problems.folded]
    is_plain = g.groups == 1 and max(g.stride) == 1 and g.padding_mode == "zeros"
    may_swap = problem.pass_ == "backward_weights" and is_plain and not problem.is_swapped
    ways: list[Way | None] = [None]
    if may_swap and _may_gain_by_swapping(problem, cpu):
        ways.append(inner_problems.swapped)
    if not is_inner and _may_gain_by_flattening(problem):  # it packs only dense weights, and `folded` hands on views
        ways.append(inner_problems.flattened)
    return ways


def _may_gain_by_swapping(problem: Problem, cpu: Cpu) -> bool:
    g, layout = problem.geometry, problem.weights_layout
    pixels = min(g.x_pixels, g.y_pixels)
    has_few_outputs = LEAST_SWAPPED_OUTPUTS <= g.y_channels <= min(g.x_channels - 1, MOST_SWAPPED_OUTPUTS)
    if has_few_outputs and problem.channels_last and pixels:
        return True
    if layout.startswith("X"):  # which takes the sums as they are
        return False
    has_few_pixels = 0 < pixels <= MOST_SWAPPED_PIXELS
    if not g.is_pointwise:
        return has_few_pixels and not layout.endswith("X")
    # x is read in place far more often than y, so the wider side should be x.
    is_widening = problem.channels_last and g.x_channels <= min(g.y_channels - 1, rates_of(cpu).narrow_side_channels)
    return has_few_pixels or is_widening or g.y_channels <= MOST_SWAPPED_OUTPUTS


def _may_gain_by_flattening(problem: Problem) -> bool:
    """Backward-data gains most, since each pixel of x meets its own taps. Other passes gain from longer pixels."""
    g, layouts = problem.geometry, inner_problems.flat_layouts(problem)
    if layouts is None:
        return False
    has_groups_in_lanes = g.is_depthwise and g.groups > 1
    has_longer_pixels = layouts[0] == "NXC" and not has_groups_in_lanes
    if problem.kernel_pass == "forward":
        return has_longer_pixels and g.taps == g.x_size
    return has_longer_pixels or problem.kernel_pass == "backward_data"


def innermost(problem: Problem, cpu: Cpu, is_inner: bool = False) -> Iterator[Problem]:
    """Those that a method may be given in the end."""
    for way in _ways(problem, cpu, is_inner):
        yield from innermost(way(problem, problem.geometry.batch).inner, cpu, is_inner=True) if way else [problem]


def _samples_in_turn(problem: Problem, cpu: Cpu, limit: int | None, whole: Recast) -> int:
    """Turns may overlap, so only a result that is copied can be made in turns."""
    batch, result = problem.geometry.batch, {"forward": "y", "backward_data": "x"}.get(problem.kernel_pass)
    if result not in whole.copies or batch == 0:
        return batch
    room = max(cpu.threads * cpu.l2_bytes, WEIGHTS_PER_TURN * nbytes(whole.inner.weights))
    room = min(room, MOST_PADDED_BYTES, room if limit is None else limit // 4)
    return even_block(batch, room * batch // sum(whole.copies.values()))


def plan(problem: Problem, cpu: Cpu, limit: int | None, plan_as_it_is: Planner, is_inner: bool = False) -> Conf:
    confs, reasons = [], []
    for way in _ways(problem, cpu, is_inner):
        try:
            confs.append(_plan(problem, way, cpu, limit, plan_as_it_is) if way else plan_as_it_is(problem, limit))
        except Declined as reason:
            reasons.append(reason)
    if not confs:
        raise reasons[0]
    return min(confs, key=lambda conf: (limit is not None and conf.scratch.nbytes > limit, conf.cost))


def _plan(
    problem: Problem,
    way: Way,
    cpu: Cpu,
    limit: int | None,
    plan_as_it_is: Planner,
    is_lean: bool = False,
) -> RecastConf:
    batch, rates = problem.geometry.batch, rates_of(cpu)
    recast = way(problem, samples := _samples_in_turn(problem, cpu, 0 if is_lean else limit, way(problem, batch)))
    is_small = recast.kernel != "folded" or recast.copies["x"] <= MOST_PADDED_BYTES
    require(is_small, f"takes backward-data with a padding mode only up to {MOST_PADDED_BYTES >> 20} MiB a sample")
    room_for_views = WORKING_BYTES if limit is None else min(limit, WORKING_BYTES)
    require(not recast.hands_views_on or sum(recast.views.values()) <= room_for_views, "would copy too large a view")
    # Packed weights of complex numbers hold the real ones too, since packing has no scratch.
    plain_bytes = nbytes(recast.inner.weights) * (problem.wide in COMPLEX)
    own = recast.copies | {"bias": nbytes(recast.inner.bias) if recast.inner.bias and plain_bytes else 0}
    most_bytes = book(own | {"plain": plain_bytes, "bias_sums": plan_bias_gradient(problem, cpu.threads)[1]}).nbytes
    most_bytes += 2 * ALIGNMENT
    try:
        inner: Any = plan(
            recast.inner, cpu, None if limit is None else limit - most_bytes, plan_as_it_is, is_inner=True
        )
    except OverLimit as least:
        if samples > 1 and not is_lean:
            return _plan(problem, way, cpu, limit, plan_as_it_is, is_lean=True)
        raise OverLimit(least.nbytes + most_bytes) from None
    if recast.inner.is_swapped and not problem.geometry.is_pointwise:
        require(inner.method.skips_padding, "would multiply x by the padding of y, which turns an Inf into NaN")
    growth = inner.scratch.nbytes + nbytes(recast.inner.weights) - problem.wide_weight_bytes
    require(limit is not None or growth <= WORKING_BYTES // 2, "would pass the default bound on scratch")

    packed_format = inner.packed_format
    offset = round_up(packed_format.nbytes, ALIGNMENT) if packed_format else 0
    if packed_format and plain_bytes:
        packed_format = packed_format._replace(nbytes=offset + plain_bytes)
    if packed_format and recast.weights_form:
        packed_format = packed_format.named_also(recast.weights_form)
    bias_parts, bias_bytes = plan_bias_gradient(problem, inner.threads)
    own |= {"bias_sums": bias_bytes, "inner": inner.scratch.packed_bytes if packed_format else inner.scratch.nbytes}
    unpacked = {"weights": offset + plain_bytes}
    if recast.hands_views_on:
        own["inner"], unpacked = inner.scratch.strided_bytes, {}
    cycles = sum(recast.copies.values()) * (rates.copy_byte_cycles + rates.memory_byte_cycles)
    return RecastConf(
        seconds=ceil_div(batch, max(samples, 1)) * (inner.seconds + cycles / rates.clock_hz / inner.threads),
        scratch=book(own, unpacked=unpacked, strided=recast.views),
        packed_format=packed_format,
        kernel=recast.kernel,
        samples=samples,
        inner=inner,
        isa=inner.isa,
        threads=inner.threads,
        bias_parts=bias_parts,
        plain_offset=offset,
    )
