"""Simulates the CPU's plans on many cores, and prints the manual's table. Nothing is run or timed.

A plan becomes the parallel loops of its kernels, whose tasks cost what the rates say, and go to the threads as in
thread_pool.cpp. Memory bandwidth, sockets and the waking of threads are left out.
"""

import argparse
import functools
import heapq
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from convprim import _environment, _request, _selection
from convprim.cli.cases import Case
from convprim.cli.sets import model_sets, workloads
from convprim_conf.planning import Conf, Cpu
from convprim_conf.problem import PASSES, Problem, ceil_div, nbytes
from convprim_conf.runtime import sizes_in
from convprim_cpu.gemm.conf import ConvGemmConf
from convprim_cpu.gemm.cost import task_seconds
from convprim_cpu.isa import TRANSPOSED_SIDE
from convprim_cpu.rates import rates_of
from convprim_cpu.recast.inner_problems import BY_KERNEL
from convprim_cpu.recast.planner import RecastConf
from convprim_cpu.recast.squeezed import squeezed
from convprim_cpu.runtime.device import HOST
from convprim_cpu.tasks.method import ConvBoxedConf
from convprim_cpu.winograd.planner import Winograd

MACHINES = (Cpu("avx2", 1, 512 << 10), Cpu("avx512", 1, 2 << 20), Cpu("avx512", 1, 2 << 20, is_xeon=True))
THREADS = (16, 64, 128)
MOST_RUNS = 64  # see thread_pool.cpp
PACKED_TOGETHER = sizes_in("convprim_cpu/rows/planes.h")["kPackedTogether"]

Loop = list[float]  # the cycles of each task of one parallel_for


class Outcome(NamedTuple):
    busy: float  # the share of the cores' time that goes into tasks
    efficiency: float  # the speed-up over one thread's plan, for each core
    scratch: float  # over the size of the arrays


def span(loop: Loop, threads: int) -> float:
    """Until the last task ends. A worker takes its own run of the tasks, and then helps with the next runs."""
    workers = min(threads, len(loop))
    count = min(workers, MOST_RUNS)
    runs = [iter(loop[len(loop) * i // count : len(loop) * (i + 1) // count]) for i in range(count)]
    free = [(0.0, worker) for worker in range(workers)]  # when, and at which run
    for _ in loop:
        now, run = free[0]
        while (cycles := next(runs[run % count], None)) is None:
            run += 1
        heapq.heapreplace(free, (now + cycles, run))
    return max(free)[0]


def blocks(count: int, size: int) -> list[int]:
    return [min(size, count - first) for first in range(0, count, size)]


def parts(count: int, number: int) -> list[int]:
    return [count // number + (index < count % number) for index in range(number)]


def grid(*axes: Iterable[int]) -> list[int]:
    return list(map(math.prod, itertools.product(*axes)))


def shared_out(cycles: float, sizes: Sequence[int]) -> Loop:
    each = cycles / sum(sizes)
    return [size * each for size in sizes]


def summed(sizes: Sequence[int], counts: Iterable[int]) -> list[int]:
    """The totals of consecutive pieces."""
    rest = iter(sizes)
    return [sum(itertools.islice(rest, count)) for count in counts]


def bias_loops(problem: Problem, cpu: Cpu, conf: ConvBoxedConf | ConvGemmConf | RecastConf) -> Iterator[Loop]:
    if conf.bias_parts:
        byte_cycles, channels = rates_of(cpu).memory_byte_cycles, problem.dst_channels
        pixels = parts(math.prod(problem.dst.shape) // channels, conf.bias_parts)
        yield shared_out(nbytes(problem.dst) * byte_cycles, grid(pixels, parts(channels, conf.threads // len(pixels))))
        yield [conf.bias_parts * channels * 8 * byte_cycles]


def packing_cycles(problem: Problem, cpu: Cpu) -> float:
    rates = rates_of(cpu)
    return problem.geometry.weight_count * (rates.transpose_value_cycles + 4 * rates.memory_byte_cycles)


def boxed_loops(problem: Problem, cpu: Cpu, conf: ConvBoxedConf) -> Iterator[Loop]:
    method, cut, g = conf.method, conf.cut, problem.geometry
    if not method.for_weights:
        cycles = method.filter_cycles if isinstance(method, Winograd) else packing_cycles(problem, cpu)
        panels = method.groups * blocks(method.outputs, method.width)
        most_slices = method.inputs // method.sections // TRANSPOSED_SIDE if method.form == "broadcast" else 1
        slices = parts(method.inputs, max(1, min(conf.threads // len(panels), most_slices)))
        filters = blocks(method.groups * method.outputs, ceil_div(PACKED_TOGETHER, method.inputs * g.tap_count))
        yield shared_out(cycles, filters if method.kernel == "rows" else grid(panels, slices))

    boxes = grid(*map(blocks, (g.batch, *method.size), cut.box))
    shares = summed(boxes, parts(len(boxes), cut.parts)) if method.for_weights else boxes
    channels = list(itertools.product(*map(blocks, (method.groups, method.inputs, method.outputs), cut[1:4])))
    each = method.cycles / (method.all_pixels * method.groups * method.outputs * method.inputs)
    sizes = [(pixels, groups * outputs, inputs) for pixels in shares for groups, inputs, outputs in channels]
    yield [each * math.prod(size) * (1 + method.overhead(cut.box, *size)) for size in sizes]

    if cut.parts > 1:
        cycles = g.weight_count * cut.parts * method.itemsize * method.rates.memory_byte_cycles
        panels = [n * inputs for groups, inputs, outputs in channels for n in groups * blocks(outputs, method.width)]
        wanted = ceil_div(conf.threads, len(panels))
        by_input = min(wanted, cut.inputs)
        slices = grid(panels, parts(g.tap_count, min(wanted // by_input, g.tap_count)), parts(cut.inputs, by_input))
        yield shared_out(cycles, summed(slices, parts(len(slices), min(len(slices), 4 * conf.threads))))


def gemm_loops(problem: Problem, cpu: Cpu, conf: ConvGemmConf) -> Iterator[Loop]:
    g, sizes, outputs = problem.geometry, conf.blocks, problem.gemm_channels[1]

    @functools.cache
    def cycles(pixel_share: float, channel_share: float) -> float:
        return task_seconds(problem, cpu, pixel_share, channel_share) * rates_of(cpu).clock_hz

    if balance := conf.balance:
        groups = parts(g.groups, balance.group_threads)
        pixels = grid(parts(g.batch, balance.batch_threads), parts(math.prod(g.y_size), balance.space_threads))
        rows = [n for own in groups for n in parts(own * g.y_channels, len(pixels))]
        columns, side_by_side = shared_out(1, blocks(g.columns, sizes.columns)), conf.threads // balance.threads
        for shares in (columns[first : first + side_by_side] for first in range(0, len(columns), side_by_side)):
            yield [own * cycles(n / g.y_pixels, share) for share in shares for own in groups for n in pixels]
            yield [n / g.y_channels * len(pixels) * cycles(0, share) for share in shares for n in rows]
        return

    yield shared_out(packing_cycles(problem, cpu), parts(g.groups * g.y_channels, conf.threads))
    if sizes.x_channels:
        pixels, channels = grid(*map(blocks, (g.batch, *g.x_size), sizes.x_box)), blocks(outputs, sizes.x_channels)
    else:
        segments = 1 if conf.blocks_span_samples else g.batch
        pixels, channels = segments * blocks(g.y_pixels // segments, sizes.pixels), blocks(outputs, sizes.y_channels)
    tasks = list(itertools.product(g.groups * shared_out(1, pixels), channels))
    if conf.threading == "outer":
        yield [cycles(share, n / outputs) for share, n in tasks]
    else:
        yield from ([cycles(share, own / outputs) for own in parts(n, conf.threads)] for share, n in tasks)


def loops(problem: Problem, cpu: Cpu, conf: Conf) -> list[Loop]:
    """With weights that are not packed ahead."""
    problem = squeezed(problem) if conf.is_squeezed else problem
    if isinstance(conf, RecastConf):  # of these problems, only those that need no copy
        inner = BY_KERNEL[conf.kernel](problem, conf.samples).inner
        return [*bias_loops(problem, cpu, conf), *loops(inner, cpu, conf.inner)]
    if isinstance(conf, ConvBoxedConf):
        return [*bias_loops(problem, cpu, conf), *boxed_loops(problem, cpu, conf)]
    assert isinstance(conf, ConvGemmConf), "cpu:fft runs on threads of its own"
    return [*bias_loops(problem, cpu, conf), *gemm_loops(problem, cpu, conf)]


def chosen(problem: Problem, cpu: Cpu, impl: str = "cpu:*") -> _selection.Candidate:
    entries = _request.resolve("cpu", impl, _environment.read(), "cpu").preferences
    return _selection._best_on(HOST, cpu, problem, entries, None, {})[0]


def simulate(problem: Problem, cpu: Cpu, impl: str = "cpu:*") -> Outcome | None:
    """None if the problem has too little work to repay the waking of every thread."""
    alone = chosen(problem, replace(cpu, threads=1), impl).conf
    if rates_of(cpu).useful_threads(cpu, alone.seconds) < cpu.threads:
        return None
    conf = chosen(problem, cpu, impl).conf
    own = loops(problem, cpu, conf)
    assert isinstance(conf, ConvBoxedConf | ConvGemmConf | RecastConf)
    offered = cpu.threads * sum(span(loop, conf.threads) for loop in own)
    return Outcome(
        busy=sum(map(sum, own)) / offered,
        efficiency=sum(map(sum, loops(problem, cpu, alone))) / offered,
        scratch=conf.scratch.nbytes / (problem.image_bytes + nbytes(problem.weights)),
    )


def problems(cases: Iterable[Case], batch: int | None = None) -> Iterator[Problem]:
    for case, pass_, layout in itertools.product(cases, PASSES, ("NXC", "NCX")):
        own = replace(case, src=(batch or case.src[0], *case.src[1:]))
        yield own.describe(pass_, "float32", layout, bias=True, impl="cpu:reference")._problem


def cell(outcomes: Sequence[Outcome]) -> str:
    busy, efficiency, scratch = zip(*outcomes, strict=True)
    return f"{statistics.mean(busy):.0%} ({min(busy):.0%}), {statistics.mean(efficiency):.0%}, {max(scratch):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="takes only every so many layers")
    args = parser.parse_args()
    models = model_sets("cpu")
    sets = {"The eight sets": list(itertools.chain(*workloads("cpu").values()))}
    sets |= {f"`{name}`": models[name] for name in ("models/tuning", "models/held-out")}
    print("| Layers | Batch |", " | ".join(f"{threads} threads" for threads in THREADS), "|")
    print("|---" * (2 + len(THREADS)) + "|")
    for (name, cases), batch in itertools.product(sets.items(), (None, 1)):
        own = list(itertools.product(problems(cases[:: args.every], batch), MACHINES))
        rows = ([simulate(one, replace(cpu, threads=threads)) for one, cpu in own] for threads in THREADS)
        print(f"| {name} | {batch or 'Own'} |", " | ".join(cell(list(filter(None, row))) for row in rows), "|")


if __name__ == "__main__":
    main()
