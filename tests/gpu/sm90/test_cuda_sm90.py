"""`cuda:sm90` by name: every tile and kind of operand, and the limits of TMA."""

import dataclasses

import numpy as np
import pytest
from gpu_helpers import change_rates, prefer
from helpers import H100, RAGGED, check_after_poisoning, check_against_reference, errors, named, problem

import convprim
from convprim import Quant, Spec, _registry, _request, post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES
from convprim_gpu.sm90 import planner as cuda_sm90

pytestmark = pytest.mark.gpu("cuda:sm90")

MANY_TILES = Case("many-tiles", False, (9, 72, 110, 111), (72, 72, 1, 3))
DEEP = Case("deep", False, (3, 328, 9, 11), (204, 328, 2, 2), {"padding": 1})
DEEP_POINTWISE = Case("pointwise", False, (2, 136, 13, 25), (520, 136, 1, 1))
SLIDING = Case("sliding", False, (3, 72, 19, 23), (104, 72, 2, 3), {"padding": ((1, 2), (0, 3))})
SLIDING_VOLUME = Case("volume", False, (2, 32, 5, 6, 14), (40, 32, 2, 2, 3), {"padding": 2, "dilation": (1, 2, 4)})


@pytest.mark.parametrize(
    ("table", "tile", "dtype", "pass_"),
    [
        (table, tile, dtype, pass_)
        for table, dtype in (("TILES", "bfloat16"), ("LIMB_TILES", "float32"))
        for tile in getattr(cuda_sm90, table)
        for pass_ in PASSES
        if cuda_sm90._operands(problem(RAGGED, pass_, dtype)).suits(tile)
    ],
    ids=str,
)
def test_every_tile(table, tile, dtype, pass_, monkeypatch):
    fused = {"bias": True, "post_ops": [post.add("skip"), post.relu()] if pass_ == "forward" else []}
    lean = {"scratchpad_limit": "3MiB" if dtype == "bfloat16" else "6MiB"}  # too little to split the sum far
    first, second = (SLIDING, SLIDING_VOLUME) if tile.slides else (RAGGED, RAGGED)
    monkeypatch.setattr(cuda_sm90, table, (tile,))
    for case, layout, keywords in ((first, "NXC", fused), (second, "NCX", lean), (MANY_TILES, "NXC", {"bias": True})):
        check_against_reference(case.describe(pass_, dtype, layout, impl="cuda:sm90", **keywords))


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [("bfloat16", (2, 1, 256)), ("float16", (2, 2, 64)), ("bfloat16", (1, 1, 128)), ("float32", (2, 1, 64))],
    ids=str,
)
@pytest.mark.parametrize("case", [DEEP, DEEP_POINTWISE], ids=named)
@pytest.mark.parametrize("layout", ["NXC", "NCX"])
def test_a_cluster_shares_out_the_depth(layout, dtype, tile, case, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "LIMB_TILES" if dtype == "float32" else "TILES", (cuda_sm90.Tile(*tile),))
    prefer(monkeypatch, lambda schedule: [-schedule.shares])
    for pass_ in PASSES[: 2 if dtype == "float32" else 3]:
        ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
        desc = case.describe(pass_, dtype, layout, impl="cuda:sm90", bias=True, post_ops=ops)
        assert desc.conf.schedule.shares > 1
        check_against_reference(desc)


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 16), ("bfloat16", 14), ("float16", 9), ("float32", 9)])
def test_a_cluster_shares_out_planes(dtype, width, monkeypatch):
    ways = cuda_sm90._ways
    monkeypatch.setattr(cuda_sm90, "_ways", lambda problem: [next(ways(problem))])
    prefer(monkeypatch, lambda schedule: [-schedule.shares])
    case = Case("deep-planes", False, (3, 328, 14, width), (204, 328, 1, 1))
    for pass_ in PASSES[: 2 if dtype == "float32" else 3]:
        desc = case.describe(pass_, dtype, "NCX", impl="cuda:sm90", bias=True)
        assert desc.conf.schedule.shares > 1 and desc.conf.padded_plane
        check_against_reference(desc)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("size", "taps", "channels", "columns"), [(1, 1, 480, 120), (1, 1, 58, 21), (4, 4, 3, 72)])
def test_single_pixels_are_channels_last_already(size, taps, channels, columns, dtype, pass_):
    case = Case("pixels", False, (150, channels, size, size), (columns, channels, taps, taps))
    desc = case.describe(pass_, dtype, "NCX", impl="cuda:sm90", bias=True)
    assert desc.conf.schedule.store != "by_planes"
    check_against_reference(desc)


@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "NXC"), ("float32", "NXC"), ("float16", "NCX")])
@pytest.mark.parametrize(("channels", "columns"), [(24, 296), (72, 40)])
def test_weights_stay_in_the_stages(dtype, layout, channels, columns, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "LIMB_TILES" if dtype == "float32" else "TILES", (cuda_sm90.Tile(2, 1, 64),))
    case = Case("shallow", False, (10, channels, 128, 130), (columns, channels, 1, 1))
    desc = case.describe("forward", dtype, layout, impl="cuda:sm90")
    assert desc.conf.schedule.laps
    check_against_reference(desc)


@pytest.mark.parametrize(
    ("dtype", "columns"), [("bfloat16", 45), ("float16", 58), ("bfloat16", 230), ("float32", 37), ("int8", 27)]
)
def test_odd_pixels_leave_in_runs(dtype, columns, cupy, monkeypatch):
    prefer(monkeypatch, lambda schedule: [schedule.store != "by_runs"])
    case = Case("odd", False, (3, 72, 111, 113), (columns, 72, 2, 1))
    own = {"quant": Quant(dst_scale=500), "dst_dtype": dtype} if dtype == "int8" else {"post_ops": [post.add("skip")]}
    desc = case.describe("forward", dtype, "NXC", device="cuda", impl="cuda:sm90", **own)
    assert desc.conf.schedule.store == "by_runs"
    arrays, keywords = random_inputs(desc)
    expected, size = testing.reference(desc, *arrays, **keywords), np.prod(desc.dst.shape)
    for start, step in (0, 1), (1, 1), (0, 2):
        memory = cupy.zeros(step * size + 64, desc.dst.dtype)
        out = memory[start:][: step * size : step].reshape(desc.dst.shape)
        testing.assert_close(convprim.Primitive(desc).execute(*arrays, **keywords, out=out), expected)
        assert not memory[start + step * size :].view(np.uint8).any()


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize("tile", [(1, 1, 64), (2, 2, 128), (2, 1, 192)], ids=str)
def test_filters_leave_in_lines(tile, layout, is_split, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "TILES", (cuda_sm90.Tile(*tile),))
    prefer(monkeypatch, lambda schedule: [schedule.store != "by_lines", (schedule.parts > 1) != is_split])
    case = Case("wide", False, (5, 200, 12, 13), (205, 200, 2, 2))
    desc = case.describe("backward_weights", "bfloat16", layout, impl="cuda:sm90")
    assert desc.conf.schedule.store == "by_lines" and desc.conf.reduces == is_split
    check_against_reference(desc)


@pytest.mark.parametrize("pass_", PASSES)
def test_inf_does_not_reach_the_pixels_that_sliding_throws_away(pass_, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "TILES", [tile for tile in cuda_sm90.TILES if tile.slides])
    desc = SLIDING.describe(pass_, "bfloat16", "NXC", impl="cuda:sm90", padding=0)
    with check_after_poisoning(desc) as data:
        data[0, 3, -1, 0], data[1, 4, 0, 9] = np.inf, -np.inf


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_channels_first_into_views_and_by_phases(dtype, cupy):
    desc = RAGGED.describe("backward_data", dtype, "NCX", device="cuda", impl="cuda:sm90")
    arrays, keywords = random_inputs(desc)
    for own in (desc, desc.replace(scratchpad_limit="64MiB")):
        out = cupy.zeros((*desc.src.shape[:3], desc.src.shape[3] + 2), dtype)[..., ::-1, 1:-1]
        convprim.Primitive(own).execute(*arrays, **keywords, out=out)
        testing.assert_close(out, testing.reference(desc, *arrays, **keywords))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
@pytest.mark.parametrize("size", [(12, 32), (5, 16), (6, 12), (3, 4), (7, 6), (7, 7), (16, 1)], ids=str)
@pytest.mark.parametrize("slides", [False, True])
def test_planes_leave_in_runs_as_long_as_the_view_allows(slides, size, dtype, cupy, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "TILES", (cuda_sm90.Tile(2, 2, 64, slides),))
    prefer(monkeypatch, lambda schedule: [schedule.store != "by_planes"])
    own = {"quant": Quant(dst_scale=500), "dst_dtype": dtype} if dtype == "int8" else {}
    case = Case("planes", False, (9, 40, *size), (75, 40, 3, 3), {"padding": 1})
    desc = case.describe("forward", dtype, "NCX", device="cuda", impl="cuda:sm90", **own)
    assert desc.conf.schedule.store == "by_planes"
    arrays, keywords = random_inputs(desc)
    expected, (height, width) = testing.reference(desc, *arrays, **keywords), size
    for start, more_rows, more_columns in (0, 0, 0), (1, 0, 0), (2, 0, 0), (4, 1, 0), (0, 0, 2), (0, 2, 16), (0, 0, 1):
        shape = (10, 80, height + more_rows, width + more_columns)
        memory = cupy.zeros(start + np.prod(shape), desc.dst.dtype)
        out = memory[start:].reshape(shape)[:9, :75, :height, :width]
        testing.assert_close(convprim.Primitive(desc).execute(*arrays, **keywords, out=out), expected)
        out.view(f"u{out.itemsize}").fill(0)
        assert not memory.view(np.uint8).any()


@pytest.mark.parametrize(
    "tile", [tile for tile in cuda_sm90.TILES if tile.columns % 64 == 0 and tile.slabs < 3 and not tile.paired], ids=str
)
def test_zero_points_on_every_tile(tile, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "TILES", (tile,))
    channels = 48 if tile.slabs == 1 else 144  # half and whole lines
    src = testing.fill(Spec((3, 17, 13, channels), "uint8"))
    weights = testing.fill(Spec((272, channels, 2, 3), "int8"), seed=1)
    quant = Quant(src_zero_point=77, weights_zero_point=np.arange(272) % 19 - 9)
    options = {"padding": ((4, 1), (1, 2)), "stride": (2, 1), "dilation": (1, 2), "layout": "NXC", "quant": quant}
    desc = convprim.ConvDesc(src, weights, dst_dtype="int32", impl="cuda:sm90", **options)
    testing.assert_close(convprim.Primitive(desc).execute(src, weights), testing.reference(desc, src, weights), ulps=0)


@pytest.mark.parametrize(
    ("dtype", "fpmath", "splits_ahead", "paired"),
    [
        ("bfloat16", "strict", False, False),
        ("bfloat16", "strict", False, True),
        ("float32", "strict", True, False),
        ("float32", "tf32", False, False),
    ],
)
def test_a_split_tail_and_limbs_made_ahead(dtype, fpmath, splits_ahead, paired, monkeypatch):
    """On a small card, and with a splitter so slow that small problems take these ways."""
    plan, card = cuda_sm90.plan, dataclasses.replace(H100, multiprocessors=8)
    change_rates(monkeypatch, sm90_splitting_b_slowdown=1e3)
    monkeypatch.setattr(cuda_sm90, "TILES", (cuda_sm90.Tile(2, 1, 128, paired=paired),))
    monkeypatch.setattr(cuda_sm90, "LIMB_TILES", (cuda_sm90.Tile(2, 1, 128),))
    sm90 = next(one for one in _registry.IMPLEMENTATIONS if one.name == "cuda:sm90")
    small = sm90._replace(plan=lambda problem, gpu, limit: plan(problem, card, limit))
    monkeypatch.setattr(_request, "_preferences", lambda name, impl: [[small]])
    case = Case("tail", False, (9, 120, 19, 23), (128, 120, 3, 3), {"padding": 1})
    desc = case.describe("backward_weights", dtype, "NXC", bias=True, fpmath=fpmath, impl="cuda:sm90")
    assert desc.conf.schedule.tail_splits > 1 and desc.conf.operands.splits_ahead == splits_ahead
    assert errors(desc)[0] < {"bfloat16": 3e-3, "float32": 3e-7 if fpmath == "strict" else 5e-4}[dtype]


@pytest.mark.parametrize("pass_", PASSES)
def test_groups_of_half_a_line(pass_):
    case = Case("groups", False, (3, 96, 12, 11), (96, 32, 3, 3), {"groups": 3, "padding": 1})
    check_against_reference(case.describe(pass_, "float16", "NXC", bias=True, impl="cuda:sm90"))


def test_phases_over_many_waves():
    case = Case(
        "upsampling", True, (7, 128, 45, 46), (128, 72, 3, 1), {"stride": (2, 3), "groups": 2, "padding": (1, 0)}
    )
    ops = [post.add("skip"), post.relu()]
    check_against_reference(case.describe("forward", "float16", "NXC", bias=True, post_ops=ops, impl="cuda:sm90"))


@pytest.mark.parametrize(
    "case",
    [
        Case("1d", False, (2, 8, 70000), (8, 8, 3), {"dilation": 32767, "padding": ((32768, 32767),)}),
        Case("2d", False, (2, 8, 140, 9), (8, 8, 2, 2), {"dilation": (255, 1), "padding": ((128, 127), (0, 128))}),
        Case("3d", False, (2, 8, 3, 20, 33), (8, 8, 1, 2, 2), {"dilation": (1, 31, 1), "padding": (15, 16, -3)}),
        Case("strides", False, (2, 8, 20, 21, 22), (8, 8, 2, 1, 3), {"stride": (8, 3, 5)}),
    ],
    ids=named,
)
def test_at_the_limits_of_tma(case):
    check_against_reference(case.describe("forward", "float16", "NXC", impl="cuda:sm90"))
