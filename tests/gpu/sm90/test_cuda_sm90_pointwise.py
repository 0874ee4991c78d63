"""`cuda:sm90` on pointwise layers that it reads in place: planes, and pixels that TMA can't reach."""

from unittest import mock

import numpy as np
import pytest
from helpers import H100, assert_results_close, check_after_poisoning, check_against_reference, errors, problem

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES
from convprim_gpu.sm90 import planner as cuda_sm90
from convprim_gpu.sm90.planner import _ways
from convprim_gpu.sm90.schedules import LEAST_STAGES

pytestmark = pytest.mark.gpu("cuda:sm90")

RAGGED = Case("ragged", False, (5, 139, 15, 24), (267, 139, 1, 1))
ODD = Case("odd", False, (5, 139, 15, 23), (267, 139, 1, 1))
EVEN = Case("even", False, (5, 138, 14, 14), (266, 138, 1, 1))
# TMA loads the first two, and threads copy the others.
LOADERS = [
    (RAGGED, "bfloat16", "NCX"),
    (RAGGED, "float32", "NCX"),
    (EVEN, "bfloat16", "NCX"),
    (ODD, "float32", "NCX"),
    (EVEN, "bfloat16", "NXC"),
    (EVEN, "float32", "NXC"),
]
SHAPES = {
    "NCX": [
        Case("many-tiles", False, (9, 72, 110, 112), (24, 72, 1, 1)),
        Case("one-line", False, (1, 1, 8), (1, 1, 1)),
        Case("volume", False, (3, 40, 5, 6, 12), (3, 40, 1, 1, 1)),
        Case("transposed", True, (2, 3, 200), (3, 70, 1)),
        Case("many-copied-tiles", False, (99, 72, 34, 37), (24, 72, 1, 1)),
        Case("one-copied-line", False, (1, 1, 34), (1, 1, 1)),
        Case("copied-half-lines", True, (7, 24, 3, 5, 6), (24, 83, 1, 1, 1)),
        Case("deep-copies", False, (3, 1100, 10, 10), (530, 1100, 1, 1)),
    ],
    "NXC": [
        Case("many-tiles", False, (9, 58, 110, 111), (58, 58, 1, 1)),
        Case("one-pixel", False, (1, 2, 1), (2, 2, 1)),
        Case("half-lines", False, (3, 20, 5, 6, 11), (26, 20, 1, 1, 1)),
        Case("transposed", True, (2, 6, 200), (6, 10, 1)),
        Case("deep", False, (3, 1102, 9, 7), (530, 1102, 1, 1)),
    ],
}


def label(value):
    return getattr(value, "name", str(value))


def in_place(problem):
    return [way for way in _ways(problem) if way[1].planar or way[1].copy_bytes]


def describe(case, pass_, dtype, layout="NCX", *, prefers_copies=False, **keywords):
    with mock.patch.object(cuda_sm90, "_ways", lambda problem: [in_place(problem)[-prefers_copies]]):
        return case.describe(pass_, dtype, layout, impl="cuda:sm90", **keywords)


@pytest.mark.parametrize(
    ("table", "tile", "case", "dtype", "layout", "pass_"),
    [
        (table, tile, case, dtype, layout, pass_)
        for case, dtype, layout in LOADERS
        for table in ["LIMB_TILES" if dtype == "float32" else "TILES"]
        for pass_ in PASSES[::2]
        for _, operands in in_place(problem(case, pass_, dtype, layout))[:1]
        for tile in getattr(cuda_sm90, table)
        if not tile.slides and operands.suits(tile)
        if operands.stages(tile, "by_planes", H100.shared_bytes) >= LEAST_STAGES
    ],
    ids=label,
)
def test_every_tile(table, tile, case, dtype, layout, pass_, monkeypatch):
    ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
    monkeypatch.setattr(cuda_sm90, table, (tile,))
    check_against_reference(describe(case, pass_, dtype, layout, bias=True, post_ops=ops))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", SHAPES)
def test_shapes(layout, dtype, pass_):
    for index, case in enumerate(SHAPES[layout]):
        if (case.name, dtype, pass_) != ("half-lines", "float32", "forward"):  # whose pixels are aligned
            check_against_reference(describe(case, pass_, dtype, layout), packed=index % 2 == 1)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_threads_copy_whole_pieces(dtype, pass_):
    desc = describe(RAGGED, pass_, dtype, prefers_copies=True)
    assert desc.conf.operands.copy_bytes == 16
    check_against_reference(desc)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("fpmath", "most_error"), [("strict", 3e-7), ("tf32", 5e-4), ("bf16", 4e-3)])
def test_float32_keeps_what_fpmath_asks(fpmath, most_error, pass_):
    copies_pixels = fpmath == "strict" or pass_ == "backward_weights"  # or else TMA must round them
    for case, layout in [(RAGGED, "NCX"), (ODD, "NCX"), (ODD, "NXC")][: 2 + copies_pixels]:
        assert errors(describe(case, pass_, "float32", layout, fpmath=fpmath))[0] < most_error


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("case", "dtype", "layout"), LOADERS, ids=label)
def test_inf_stays_in_its_pixel(case, dtype, layout, pass_):
    with check_after_poisoning(describe(case, pass_, dtype, layout)) as data:
        data[1, 0, 0, 0], data[2, -1, -1, -1] = np.inf, -np.inf


def check_views(desc, new_view):
    """With each image in a view that `new_view` makes."""

    def viewed(array):
        if array is None or array.shape != desc.src.shape:
            return array
        view = new_view()
        view[...] = array
        return view

    arrays, keywords = random_inputs(desc)
    found = convprim.Primitive(desc).execute(
        *map(viewed, arrays), **{k: viewed(v) for k, v in keywords.items() if k != "operands"}
    )
    assert_results_close(found, testing.reference(desc, *arrays, **keywords))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "cut",
    [np.s_[:5, 3:142, :15, :], np.s_[::2, :139, :15, :], np.s_[:5, :139, :0:-1, :], np.s_[4::-1, :139, 1:, :]],
    ids=["channels", "samples", "rows-reversed", "samples-reversed"],
)
@pytest.mark.parametrize(("width", "start"), [(24, 0), (20, 0), (20, 2), (22, 2), (22, 1)])
def test_views_of_planes(width, start, cut, pass_, cupy):
    desc = describe(Case("square", False, (5, 139, 15, width), (139, 139, 1, 1)), pass_, "float16", device="cuda")
    size = start + 10 * 150 * 16 * width
    check_views(desc, lambda: cupy.full(size, np.nan, "float16")[start:].reshape(10, 150, 16, width)[cut])


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("whole", "cut"),
    [
        ((5, 9, 11, 116), np.s_[..., 58:]),
        ((5, 9, 11, 116), np.s_[..., 1:59]),
        ((5, 9, 11, 59), np.s_[..., :58]),
        ((5, 9, 11, 116), np.s_[..., ::2]),
        ((5, 9, 12, 58), np.s_[:, :, 1:]),
        ((5, 9, 11, 58), np.s_[::-1, ::-1, ::-1]),
    ],
    ids=["half", "odd-start", "odd-pitch", "every-other", "crop", "reversed"],
)
def test_views_of_pixels(whole, cut, pass_, cupy):
    desc = describe(Case("square", False, (5, 58, 9, 11), (58, 58, 1, 1)), pass_, "float16", "NXC", device="cuda")
    check_views(desc, lambda: cupy.full(whole, np.nan, "float16")[cut])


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
