"""Planners are pure functions, so any machine can test the plans for any other."""

import contextlib
import dataclasses
import functools
import itertools
import math
import pickle

import pytest
from helpers import CARDS, H100, hard_cases, problem

from convprim import _selection
from convprim._registry import IMPLEMENTATIONS
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_cases
from convprim.cli.sets import workloads
from convprim_conf.planning import Cpu, Declined
from convprim_conf.problem import PASSES
from convprim_conf.runtime import WORKING_BYTES
from convprim_cpu.direct import planner as cpu_direct
from convprim_cpu.gemm import planner as cpu_gemm
from convprim_cpu.gemm.balance import Balance, balance
from convprim_cpu.runtime.device import HOST
from convprim_gpu.depthwise import planner as cuda_depthwise
from convprim_gpu.narrow import planner as cuda_narrow
from convprim_gpu.runtime import quant_tables as cuda_quant
from convprim_gpu.simt import planner as cuda_simt
from convprim_gpu.sm80 import bands
from convprim_gpu.sm80 import planner as cuda_sm80
from convprim_gpu.sm90 import planner as cuda_sm90


@pytest.mark.parametrize(
    ("groups", "batch", "pixels"),
    [(1, 1, 1), (1, 1, 262144), (1, 8, 3136), (1, 37, 120), (32, 8, 784), (3, 5, 1000), (384, 1, 196), (66003, 2, 5)],
)
def test_balance_for_1_to_256_threads(groups, batch, pixels):
    work = groups * batch * pixels
    for threads in range(1, 257):
        grid = balance(threads, groups, batch, pixels)
        assert 1 <= grid.threads <= threads
        assert grid.group_threads <= groups and grid.batch_threads <= batch and grid.space_threads <= pixels
        assert grid.largest_share(groups, batch, pixels) <= 1.25 * math.ceil(work / threads), (threads, grid)


def test_balance_prefers_groups_then_batch_then_space():
    assert balance(16, 32, 8, 100) == Balance(16, 1, 1)
    assert balance(16, 2, 8, 100) == Balance(2, 8, 1)
    assert balance(16, 1, 2, 800) == Balance(1, 2, 8)
    assert balance(4, 1, 0, 1) == Balance(1, 1, 1)


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("pass_", PASSES)
def test_a_plain_1x1_needs_no_im2col(pass_, layout):
    cpu = Cpu("avx2", 4, 1 << 20)
    assert cpu_gemm.plan(problem("mb8ic64ih56oc64kh1", pass_, layout=layout), cpu, None).im2col_size == 0
    assert cpu_gemm.plan(problem("mb8ic64ih56oc64kh1ph1", pass_, layout=layout), cpu, None).im2col_size > 0


def test_threading_goes_inside_a_block_only_when_blocks_are_too_few():
    cpu = Cpu("avx512", 8, 1 << 20)
    assert cpu_gemm.plan(problem("mb1ic512ih7oc512kh3ph1"), cpu, None).threading == "inner"
    assert cpu_gemm.plan(problem("mb8ic64ih56oc64kh3ph1"), cpu, None).threading == "outer"
    assert cpu_gemm.plan(problem("mb1ic2ih4oc2kh3"), cpu, None).threads == 1


def test_the_loop_order_follows_the_layout():
    orders = [
        cpu_gemm.plan(problem("g32mb8ic128ih56oc128kh3", layout=layout), Cpu("avx2", 2, 1 << 20), None).loop_order
        for layout in ("NCX", "NXC")
    ]
    assert orders == ["groups_first", "pixels_first"]


@pytest.mark.parametrize("threads", [1, 64, 256])
def test_default_scratch_is_bounded(threads):
    cases = [case for rows in workloads("cuda").values() for case in rows] + [case for case, *_ in hard_cases(True)]
    for case in cases:
        for pass_ in PASSES:
            one = problem(case, pass_)
            bound = WORKING_BYTES + 4 * math.prod(case.weights)
            assert cpu_gemm.plan(one, Cpu("avx512", threads, 2 << 20), None).scratch.nbytes <= bound
            assert cuda_simt.plan(one, H100, None).scratch.nbytes <= bound
            assert cpu_direct.method(one, Cpu("avx512", threads, 2 << 20)).plan(None).scratch.nbytes <= bound


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize("cpu", [Cpu("avx2", 1, 512 << 10), Cpu("avx512", 1, 2 << 20)], ids=lambda cpu: cpu.isa)
def test_no_thread_gets_over_a_quarter_more_than_the_mean(cpu, threads, eager_threads):
    for case, pass_ in itertools.product(workloads("cpu")["resnet50"] + workloads("cpu")["unet3d"], PASSES):
        for own in (case, dataclasses.replace(case, src=(1, *case.src[1:]))):
            conf = cpu_direct.method(problem(own, pass_), dataclasses.replace(cpu, threads=threads)).plan(None)
            assert conf.imbalance <= 1.25, (own.name, pass_, conf)


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("pass_", PASSES)
def test_cpu_scratch_does_not_grow_with_the_batch_or_the_volume(pass_, layout):
    cpu = Cpu("avx512", 2, 2 << 20)
    for small, large in (
        ("mb8ic64ih56oc64kh3ph1", "mb800ic64ih56oc64kh3ph1"),
        ("mb1ic32id64oc32kd3", "mb1ic32id640oc32kd3"),
    ):
        sizes = [
            cpu_direct.method(problem(text, pass_, "bfloat16", layout), cpu).plan(None).scratch.nbytes
            for text in (small, large)
        ]
        assert sizes[1] <= 2 * sizes[0]


def test_a_conf_pickles_with_the_bias_step_that_it_holds():
    biased = problem("mb8ic64ih56oc64kh3ph1", dtype="bfloat16")
    conf = cuda_sm80.plan(biased, H100, None)
    assert biased.epilogue[0][0].kind == "sum"
    assert pickle.loads(pickle.dumps(biased)).epilogue == biased.epilogue
    assert pickle.loads(pickle.dumps(conf)).scratch == conf.scratch


def test_simt_splits_only_the_sums_that_would_leave_the_gpu_idle():
    assert cuda_simt.plan(problem("mb128ic64ih56oc64kh3ph1"), H100, None).splits == 1
    weights = problem("mb128ic64ih56oc64kh3ph1", "backward_weights")
    assert cuda_simt.plan(weights, H100, None).splits > 16
    assert cuda_simt.plan(weights, H100, 1 << 20).scratch.nbytes <= 1 << 20


def test_strided_backward_data_multiplies_no_inserted_zeros():
    strided = problem("mb4ic8ih32oc16kh4sh2ph1", "backward_data")
    gemm = cuda_simt.as_gemm(strided)
    assert 2 * gemm.matrices * gemm.rows * gemm.columns * gemm.depth == strided.geometry.flops


def test_sm90_tiles_fit_the_card_and_fill_it():
    for case in workloads("cuda")["resnet50"]:
        conf = cuda_sm90.plan(problem(case, dtype="bfloat16"), H100, None)
        assert conf.shared_bytes <= H100.shared_bytes and conf.stages >= 3
        assert conf.schedule.tile.columns <= case.weights[0] and conf.blocks >= 0.7 * H100.multiprocessors


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g4ic64ih8oc64kh3", "multiple of 32 input channels"),
        ("ic64ih80oc64kh3sh9ph1", "strides up to 8"),
        ("ic64id8oc64kd3pd17", "within 16"),
        ("mb0ic1iw2147483653oc1kw1", "32 bits"),  # no pixels, but a plane that the parameters can't hold
        ("ic64ih300oc64kh3dh127ph128", "spans at most 256"),
    ],
)
def test_sm90_declines_what_tma_cannot_address(text, reason):
    with pytest.raises(Declined, match=reason):
        cuda_sm90.plan(problem(text, dtype="bfloat16"), H100, None)


@pytest.mark.parametrize("pass_", PASSES[1:])
@pytest.mark.parametrize("planner", [cuda_sm90, cuda_sm80, cuda_narrow, cuda_depthwise])
def test_a_float32_grad_dst_is_not_read_as_16_bits(planner, pass_):
    text = "g64ic64ih16oc64kh3" if planner is cuda_depthwise else "ic64ih16oc64kh3"
    planner.plan(problem(text, pass_, "bfloat16"), H100, None)
    planner.plan(problem(text, "forward", "bfloat16", dst_dtype="float32"), H100, None)
    with pytest.raises(Declined, match="needs grad_dst in bfloat16"):
        planner.plan(problem(text, pass_, "bfloat16", dst_dtype="float32"), H100, None)


def test_sm90_needs_hopper():
    with pytest.raises(Declined, match="Hopper"):
        cuda_sm90.plan(problem("ic64ih8oc64kh3", dtype="float16"), dataclasses.replace(H100, capability=(8, 0)), None)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_sm80_fits_resnet_into_each_card(card):
    for case, pass_, dtype in itertools.product(workloads("cuda")["resnet50"], PASSES, ("bfloat16", "float32")):
        one = case.describe(pass_, dtype, "NXC", impl="cpu:reference")._problem
        conf = cuda_sm80.plan(one, card, None)
        assert conf.shared_bytes + conf.static_bytes <= card.shared_bytes


@pytest.mark.parametrize(("backend", "dtype"), [("cuda", "bfloat16"), ("cuda", "float32"), ("cpu", "float32")])
def test_no_plan_beats_its_least_seconds(backend, dtype):
    machine, rounding = (H100, 0) if backend == "cuda" else (Cpu("avx512", 4, 1 << 20), 1e-9)
    cases = [
        *itertools.chain(*workloads(backend).values()),
        *random_cases(seed=5, count=40),
        benchdnn.parse("mb8ic64id4oc32kd7pd6"),
    ]
    for case, pass_ in itertools.product(cases, PASSES):
        one = case.describe(pass_, dtype, "NXC", impl="cpu:reference")._problem
        for implementation in (own for own in IMPLEMENTATIONS if own.backend == backend):
            with contextlib.suppress(Declined):
                conf = implementation.plan(one, machine, None)
                assert conf.seconds >= implementation.least_seconds(one, machine) * (1 - rounding)
                assert getattr(conf, "shared_bytes", 0) <= H100.shared_bytes


@pytest.mark.parametrize(
    ("planner", "text", "dtype", "reason"),
    [
        (cuda_depthwise, "g12ic12ih8oc12kh3", "float16", "multiple of 8 channels"),
        (cuda_depthwise, "g8ic8ih8oc16kh3", "float16", "one channel in each group"),
        (cuda_depthwise, "g8ic8ih40oc8kh31", "float32", "up to 81 taps"),
        (cuda_depthwise, "g8ic8iw900oc8kw3dw200", "float32", "too large"),
        (cuda_depthwise, "mb1g4ic4ih300iw1oc4kh3kw1dh124dw0", "float32", "too large"),  # TMA can't load 257 rows
        (cuda_narrow, "ic128ih8oc64kh3", "float16", "into 64"),
        (cuda_narrow, "ic32ih8oc32kh3", "float32", "16-bit"),
        (cuda_narrow, "ic64id8oc64kd3", "float16", "too large for shared memory"),
    ],
)
def test_boxes_decline_with_a_reason(planner, text, dtype, reason):
    with pytest.raises(Declined, match=reason):
        planner.plan(problem(text, dtype=dtype), H100, None)


@pytest.mark.parametrize("backward", [False, True])
def test_bands_link_each_output_to_exactly_its_window(backward):
    for case in random_cases(seed=3, count=60):
        g = case.describe("forward", "float32", "NXC", impl="cpu:reference")._problem.geometry
        for axis, band in enumerate(bands.folded_bands(g, backward, 1)):
            x_size, y_size, taps, dilation = g.x_size[axis], g.y_size[axis], g.taps[axis], g.dilation[axis]
            wanted = [
                (y * g.stride[axis] - g.pad[axis] + tap * dilation, y, tap)
                for y in range(y_size)
                for tap in range(taps)
            ]
            found = []
            for row, place, step in itertools.product(range(band.pixels), range(band.fold), range(band.taps)):
                tap, rest = divmod(band.first_reach + place * band.reach_per_fold + step * band.reach_per_tap, dilation)
                read, written = row * band.step + band.first + step * band.gap, row * band.fold + place - band.shift
                if rest == 0 and 0 <= tap < taps:
                    found.append((written, read, tap) if backward else (read, written, tap))
            inside = [
                sorted(link for link in links if 0 <= link[0] < x_size and 0 <= link[1] < y_size)
                for links in (found, wanted)
            ]
            assert inside[0] == inside[1]


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_sm90_keeps_padded_copies_within_the_default_bound(dtype):
    with pytest.raises(Declined, match="default bound"):
        cuda_sm90.plan(problem("mb1024ic1ih224oc256kh1ph1", dtype=dtype), H100, None)


@pytest.mark.parametrize(
    ("layer", "layout"),
    [("mb128ic58ih28oc58kh1", "NXC"), ("mb128ic480ih14oc80kh1", "NCX"), ("mb4096ic480ih1oc24kh1", "NCX")],
)
@pytest.mark.parametrize("pass_", PASSES)
def test_sm90_reads_ill_aligned_pointwise_layers_in_place(layer, layout, pass_):
    scratch = cuda_sm90.plan(problem(layer, pass_, "bfloat16", layout), H100, None).scratch
    assert not [
        own for own in scratch.regions if own.name in ("x", "y") and own.offset + own.nbytes <= scratch.packed_bytes
    ]


def test_a_last_resort_shows_its_true_time_and_why_it_lost(monkeypatch):
    monkeypatch.setattr(_selection, "_open", lambda *arguments: (HOST, H100))
    case = benchdnn.parse("mb1024ic1ih224oc256kh1")
    alone = case.describe("forward", "bfloat16", "NXC", impl="cuda:sm90")
    unbounded = alone.replace(scratchpad_limit="1024GiB").conf
    assert alone.conf.seconds == unbounded.seconds == unbounded.cost < alone.conf.cost / 10
    time = _selection.duration(alone.conf.seconds)
    assert f"picked cuda:sm90 on cpu: expected to take {time}" in alone.explain()
    rivalled = alone.replace(impl="cuda:s[im][m9]*")
    assert rivalled.impl == "cuda:simt" and rivalled.conf.seconds > alone.conf.seconds
    assert (
        f"not cuda:sm90: is a last resort, since it {cuda_sm90.PADS_TOO_FAR}; expected to take {time}"
        in rivalled.explain()
    )


def test_quant_tables_get_a_leaner_plan_and_cost_other_calls_nothing():
    one = problem("mb8ic64ih14oc64kh3", dtype="int8")
    plan = functools.partial(cuda_simt.plan, one, H100)
    free = cuda_quant.plan_with_quant_tables(plan, one, None).scratch
    assert free.nbytes > free.unpacked_bytes == plan(None).scratch.nbytes
    tight = cuda_quant.plan_with_quant_tables(plan, one, free.unpacked_bytes).scratch
    assert tight.unpacked_bytes < tight.nbytes <= free.unpacked_bytes
    assert cuda_quant.plan_with_quant_tables(plan, one, 0).scratch.nbytes == 0


@pytest.mark.parametrize("pass_", PASSES)
def test_im2col_pays_for_its_weights_in_each_sample_with_the_channels_first(pass_):
    cpu, layer = Cpu("avx512", 1, 1 << 20), "mb8ic28ih1oc672kh1"
    first, last = (cpu_gemm.plan(problem(layer, pass_, layout=layout), cpu, None) for layout in ("NCX", "NXC"))
    assert first.seconds > 3 * last.seconds


def test_a_second_thread_does_not_halve_im2cols_backward_weights_of_few_pixels():
    layer = problem("mb8ic20ih1oc480kh1", "backward_weights")
    one, two = (cpu_gemm.plan(layer, Cpu("avx2", threads, 1 << 20), None) for threads in (1, 2))
    assert two.threads == 2 and two.seconds > one.seconds  # each has its own sums, which are then added up
