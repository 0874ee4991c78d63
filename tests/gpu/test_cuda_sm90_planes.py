"""`cuda:sm90` on pointwise layers with the channels first, whose planes it reads in place."""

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
UNALIGNED = Case("unaligned", False, (5, 139, 14, 14), (267, 139, 1, 1))  # threads copy 16-bit planes
ODD = Case("odd", False, (5, 139, 15, 23), (267, 139, 1, 1))  # and float32 ones
LOADERS = [(RAGGED, "bfloat16"), (RAGGED, "float32"), (UNALIGNED, "bfloat16"), (ODD, "float32")]
SHAPES = [
    Case("many-copied-tiles", False, (99, 72, 34, 37), (24, 72, 1, 1)),
    Case("one-copied-line", False, (1, 1, 34), (1, 1, 1)),
    Case("copied-half-lines", True, (7, 24, 3, 5, 6), (24, 83, 1, 1, 1)),
    Case("deep-copies", False, (3, 1100, 10, 10), (530, 1100, 1, 1)),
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
    assert desc.conf.operands.copies_planes == (np.prod(case.src[2:]) * desc.src.dtype.itemsize % 16 > 0)
    return desc


@pytest.mark.parametrize(
    ("table", "tile", "case", "dtype", "pass_"),
    [
        (table, tile, case, dtype, pass_)
        for case, dtype in LOADERS
        for table in ["LIMB_TILES" if dtype == "float32" else "TILES"]
        for tile in getattr(cuda_sm90, table)
        for pass_ in PASSES[::2]
        if not tile.slides and cuda_sm90._operands(problem(case, pass_, dtype, "NCX"), planar=True).suits(tile)
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_every_tile(table, tile, case, dtype, pass_, monkeypatch):
    ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
    monkeypatch.setattr(cuda_sm90, table, (tile,))
    check_against_reference(describe(case, pass_, dtype, bias=True, post_ops=ops))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shapes(dtype, pass_):
    for index, case in enumerate(SHAPES):
        check_against_reference(describe(case, pass_, dtype), packed=index % 2 == 1)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("fpmath", "most_error"), [("strict", 3e-7), ("tf32", 5e-4), ("bf16", 4e-3)])
def test_float32_keeps_what_fpmath_asks(fpmath, most_error, pass_):
    for case in RAGGED, ODD:
        assert errors(describe(case, pass_, "float32", fpmath=fpmath))[0] < most_error


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("case", "dtype"), LOADERS, ids=lambda value: getattr(value, "name", value))
def test_inf_stays_in_its_sample(case, dtype, pass_):
    desc = describe(case, pass_, dtype)
    with check_after_poisoning(desc) as data:
        data[1, 0, 0, 0], data[2, -1, -1, -1] = np.inf, -np.inf


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "cut",
    [np.s_[:5, 3:142, :15, :], np.s_[::2, :139, :15, :], np.s_[:5, :139, :0:-1, :], np.s_[4::-1, :139, 1:, :]],
    ids=["channels", "samples", "rows-reversed", "samples-reversed"],
)
@pytest.mark.parametrize(("width", "start"), [(24, 0), (20, 0), (20, 2), (22, 2), (22, 1)])
def test_views(width, start, cut, pass_, cupy):
    shape = (5, 139, 15, width)
    desc = describe(Case("square", False, shape, (139, 139, 1, 1)), pass_, "float16", device="cuda")

    def viewed(array):
        if array is None or array.shape != shape:
            return array
        view = cupy.full(start + 10 * 150 * 16 * width, np.nan, array.dtype)[start:].reshape(10, 150, 16, width)[cut]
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
