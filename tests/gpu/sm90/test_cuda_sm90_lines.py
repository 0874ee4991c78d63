"""`cuda:sm90` where the channels don't fill TMA's lines: padded weights, skipped instructions, and pairs of blocks."""

import numpy as np
import pytest
from gpu_helpers import prefer
from helpers import H100, check_against_reference, named, problem

import convprim
from convprim import Quant, testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES
from convprim_conf.runtime import address
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.sm90 import planner
from convprim_gpu.sm90.schedules import Scheduler

on_sm90 = pytest.mark.gpu("cuda:sm90")
PAIRED_TILES = [tile for tile in planner.TILES if tile.paired]
MOST_TF32_ERROR = 5e-4
OPTIONS = {"bfloat16": {}, "float32": {"fpmath": "tf32"}, "int8": {"quant": Quant(), "dst_dtype": "int32"}}


@pytest.fixture
def nan_in_new_memory(monkeypatch, cupy):
    allocate = CudaDevice.allocate

    def dirty(device, nbytes):
        block = allocate(device, nbytes)
        cupy.cuda.runtime.memset(address(block.pointer), 0xFF, nbytes)
        cupy.cuda.runtime.deviceSynchronize()
        return block

    monkeypatch.setattr(CudaDevice, "allocate", dirty)


@on_sm90
@pytest.mark.parametrize("channels", [1, 3, 16, 24, 40, 58, 72, 80, 96, 104, 112, 200])
@pytest.mark.parametrize(
    ("dtype", "pass_", "saving"),
    [(dtype, "forward", saving) for dtype in OPTIONS for saving in (0, 1)] + [("bfloat16", "backward_data", 0)],
)
def test_what_lies_past_the_last_channel_reaches_no_sum(
    dtype, pass_, saving, channels, cupy, monkeypatch, nan_in_new_memory
):
    monkeypatch.setattr(planner, "TILES", (planner.Tile(2, 1, 64),))
    monkeypatch.setattr(Scheduler, "saving_by_padding", lambda *_: saving)
    prefer(monkeypatch, lambda schedule: [schedule.shares, schedule.store != "by_tma"])
    case = Case("ragged-lines", False, (3, channels, 9, 11), (channels, channels, 2, 2), {"padding": 1})
    desc = case.describe(pass_, dtype, "NXC", device="cuda", impl="cuda:sm90", **OPTIONS[dtype])
    (first, *rest), keywords = random_inputs(desc)
    expected, primitive = testing.reference(desc, first, *rest, **keywords), convprim.Primitive(desc)
    weights = keywords.pop("weights") if "weights" in keywords else rest[0]
    among_nan = cupy.full((*weights.shape[:3], 256 * weights.itemsize), 0xFF, np.uint8)
    among_nan[..., : channels * weights.itemsize] = weights.view(np.uint8)
    bits = weights.view(f"u{weights.itemsize}")
    views = [bits.transpose(order).copy().transpose(np.argsort(order)) for order in ((0, 3, 1, 2), (3, 1, 2, 0))]
    views.append(among_nan.view(bits.dtype)[..., :channels])
    for form in (weights, primitive.pack_weights(weights), *(view.view(weights.dtype) for view in views)):
        scratchpad = cupy.full(desc.scratchpad_bytes, 0xFF, np.uint8)
        actual = primitive.execute(first, weights=form, scratchpad=scratchpad, **keywords)
        if dtype == "float32":
            assert testing.relative_error(actual, expected) < MOST_TF32_ERROR
        else:
            testing.assert_close(actual, expected)


@on_sm90
def test_weights_that_lie_where_their_copy_would_are_not_taken_for_it(cupy):
    desc = benchdnn.parse("mb1ic200ih16oc64kh1").describe("forward", "float16", "NXC", device="cuda", impl="cuda:sm90")
    assert desc.conf.reads_unpadded_weights and desc.scratchpad_bytes == 0
    (src, weights, _), _ = random_inputs(desc)
    offset = next(region.offset for region in desc.conf.scratch.regions if region.name == "weights")
    arena = cupy.full(offset + 2 * weights.nbytes, 0xFF, np.uint8)
    placed = arena[offset:][: weights.nbytes].view(weights.dtype).reshape(weights.shape)
    placed[...] = weights
    actual = convprim.Primitive(desc).execute(src, placed, scratchpad=arena[:256])
    testing.assert_close(actual, testing.reference(desc, src, weights))


@on_sm90
@pytest.mark.parametrize("tile", PAIRED_TILES, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case("odd-row-tiles", False, (9, 328, 19, 23), (280, 328, 1, 1)),
        Case("many-waves", False, (2, 1000, 7, 8), (1160, 1000, 2, 2)),
        Case("one-box", False, (1, 24, 3, 5), (24, 24, 1, 1)),
        Case("groups", False, (5, 216, 12, 13), (408, 72, 2, 3), {"groups": 3, "stride": 2}),
    ],
    ids=named,
)
def test_a_pair_shares_its_loads_of_y(case, tile, cupy, monkeypatch):
    monkeypatch.setattr(planner, "TILES", (tile,))
    desc = case.describe("backward_weights", "float16", "NXC", device="cuda", impl="cuda:sm90")
    check_against_reference(desc)
    (y,), keywords = random_inputs(desc)
    batch, height, width, channels = y.shape
    cropped = cupy.full((batch, height + 1, width + 1, channels), np.nan, y.dtype)[:, :height, :width]
    cropped[...] = y
    actual = convprim.Primitive(desc).execute(cropped, **keywords)
    testing.assert_close(actual[0], testing.reference(desc, y, **keywords)[0])


def planned(layer, pass_, limit=None):
    return planner.plan(problem(benchdnn.parse(layer), pass_, "bfloat16", "NXC"), H100, limit)


def test_pairs_are_for_lines_that_start_within_a_sector():
    assert planned("mb128ic760ih28oc760kh1", "backward_weights").schedule.tile.paired
    assert not planned("mb128ic768ih28oc768kh1", "backward_weights").schedule.tile.paired


def test_only_a_long_layer_pads_weights_that_it_could_read_in_place():
    assert planned("mb1ic760ih7oc760kh1", "forward").scratch.nbytes == 0
    assert planned("mb128ic760ih28oc760kh1", "forward").scratch.nbytes >= 760 * 768 * 2


@pytest.mark.parametrize("pass_", PASSES[:2])
def test_weights_are_not_padded_under_a_limit(pass_):
    free, limited = (planned("mb128ic760ih28oc760kh1", pass_, limit).packed_format for limit in (None, 2 << 20))
    assert (free.nbytes, limited.nbytes) == (760 * 768 * 2, 760 * 760 * 2) and free.name != limited.name
