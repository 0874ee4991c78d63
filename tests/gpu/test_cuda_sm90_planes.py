"""`cuda:sm90` on pointwise layers with the channels first, whose planes TMA reads in place."""

import numpy as np
import pytest
from helpers import assert_results_close, check_after_poisoning, check_against_reference, errors, problem

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES
from convprim_gpu.sm90 import planner as cuda_sm90

pytestmark = pytest.mark.gpu("cuda:sm90")

RAGGED = Case("ragged", False, (5, 139, 15, 24), (267, 139, 1, 1))
SHAPES = [
    Case("many-tiles", False, (9, 72, 110, 112), (24, 72, 1, 1)),
    Case("one-line", False, (1, 1, 8), (1, 1, 1)),
    Case("volume", False, (3, 40, 5, 6, 12), (3, 40, 1, 1, 1)),
    Case("transposed", True, (2, 3, 200), (3, 70, 1)),
]


@pytest.fixture(autouse=True)
def only_planes(monkeypatch):
    operands = cuda_sm90._operands
    monkeypatch.setattr(cuda_sm90, "_operands", lambda problem, planar=True: operands(problem, planar=True))


def describe(case, pass_, dtype, **keywords):
    desc = case.describe(pass_, dtype, "NCX", impl="cuda:sm90", **keywords)
    assert desc.conf.padded_plane
    return desc


@pytest.mark.parametrize(
    ("table", "tile", "dtype", "pass_"),
    [
        (table, tile, dtype, pass_)
        for table, dtype in (("TILES", "bfloat16"), ("LIMB_TILES", "float32"))
        for tile in getattr(cuda_sm90, table)
        for pass_ in PASSES[::2]
        if not tile.slides and cuda_sm90._operands(problem(RAGGED, pass_, dtype, "NCX"), planar=True).suits(tile)
    ],
    ids=str,
)
def test_every_tile(table, tile, dtype, pass_, monkeypatch):
    ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
    monkeypatch.setattr(cuda_sm90, table, (tile,))
    check_against_reference(describe(RAGGED, pass_, dtype, bias=True, post_ops=ops))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shapes(dtype, pass_):
    for index, case in enumerate(SHAPES):
        check_against_reference(describe(case, pass_, dtype), packed=index % 2 == 1)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("fpmath", "most_error"), [("strict", 3e-7), ("tf32", 5e-4), ("bf16", 4e-3)])
def test_float32_keeps_what_fpmath_asks(fpmath, most_error, pass_):
    assert errors(describe(RAGGED, pass_, "float32", fpmath=fpmath))[0] < most_error


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_inf_stays_in_its_sample(dtype, pass_):
    desc = describe(RAGGED, pass_, dtype)
    with check_after_poisoning(desc) as data:
        data[1, 0, 0, 0], data[2, -1, -1, -1] = np.inf, -np.inf


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "cut",
    [np.s_[:5, 3:142, :15, :], np.s_[::2, :139, :15, :], np.s_[:5, :139, :0:-1, :], np.s_[4::-1, :139, 1:, :]],
    ids=["channels", "samples", "rows-reversed", "samples-reversed"],
)
def test_views(cut, pass_, cupy):
    desc = describe(Case("square", False, RAGGED.src, (139, 139, 1, 1)), pass_, "float16", device="cuda")

    def viewed(array):
        if array is None or array.shape != RAGGED.src:
            return array
        view = cupy.full((10, 150, 16, 24), np.nan, array.dtype)[cut]
        view[...] = array
        return view

    arrays, keywords = random_inputs(desc)
    found = convprim.Primitive(desc).execute(
        *map(viewed, arrays), **{k: viewed(v) for k, v in keywords.items() if k != "operands"}
    )
    assert_results_close(found, testing.reference(desc, *arrays, **keywords))


def test_a_graph_captures_a_crop(cupy):
    desc = describe(RAGGED, "forward", "float16", device="cuda")
    (src, weights, _), _ = random_inputs(desc)
    crop = cupy.pad(src, ((0, 0), (0, 0), (1, 1), (1, 1)))[..., 1:-1, 1:-1]
    primitive, stream = convprim.Primitive(desc), cupy.cuda.Stream(non_blocking=True)
    out, scratchpad = cupy.zeros(desc.dst.shape, "float16"), cupy.empty(desc.scratchpad_bytes, "uint8")
    cupy.cuda.Device().synchronize()
    stream.begin_capture()
    primitive.execute(crop, weights, out=out, stream=stream, scratchpad=scratchpad)
    stream.end_capture().launch(stream)
    stream.synchronize()
    testing.assert_close(out, testing.reference(desc, src, weights))
