"""`cuda:filter` by name, on the layers that it is for."""

import numpy as np
import pytest
from helpers import FLOATS, check_after_poisoning, check_against_reference

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem.padding import MODES
from convprim_gpu.filter import planner as cuda_filter

pytestmark = pytest.mark.gpu("cuda:filter")

RAGGED = Case("ragged", False, (2, 3, 150, 203), (3, 1, 6, 5), {"groups": 3, "padding": ((4, -2), (-3, 7))})
CASES = [
    Case("31x31", False, (2, 1, 70, 99), (1, 1, 31, 31), {"padding": 15, "flip": True}),
    Case("volume", False, (2, 1, 9, 35, 40), (1, 1, 4, 3, 2), {"padding": (5, 1, 2), "dilation": (2, 3, 7)}),
    Case("wider-than-the-image", False, (3, 2, 3, 1), (2, 1, 9, 8), {"groups": 2, "padding": ((9, 7), (4, 5))}),
    Case("along-w", False, (1, 1, 40, 300), (1, 1, 1, 121), {"padding": (0, 60)}),
    Case("1d", False, (3, 1, 500), (1, 1, 7), {"padding": "causal"}),
]


def describe(case, dtype="float32", **keywords):
    return case.describe("forward", dtype, "NCX", impl="cuda:filter", **keywords)


@pytest.mark.parametrize("tile", cuda_filter.TILES, ids=str)
def test_every_tile(tile, monkeypatch):
    monkeypatch.setattr(cuda_filter, "TILES", (tile,))
    check_against_reference(describe(RAGGED, bias=True, post_ops=[post.add("skip"), post.prelu("slope")]))


@pytest.mark.parametrize("mode", MODES)
def test_shapes_types_and_modes(mode):
    for index, case in enumerate([RAGGED, *CASES], MODES.index(mode)):
        check_against_reference(describe(case, FLOATS[index % 2], padding_mode=mode), packed=index % 3 == 0)


def test_backward_data_of_a_transposed_layer():
    case = Case("transposed", True, (2, 1, 40, 50), (1, 1, 3, 4), {"padding": 1})
    check_against_reference(case.describe("backward_data", "float32", "NXC", impl="cuda:filter"))


def test_views(cupy):
    desc = describe(RAGGED, device="cuda", padding_mode="reflect")
    (src, weights, _), _ = random_inputs(desc)
    backwards = [cupy.asfortranarray(array[..., ::-1, ::-1])[..., ::-1, ::-1] for array in (src, weights)]
    out = cupy.zeros((*desc.dst.shape[:3], 2 * desc.dst.shape[3]), "float32")
    convprim.Primitive(desc).execute(*backwards, out=out[..., ::2])
    testing.assert_close(out[..., ::2], testing.reference(desc, src, weights))
    assert not out[..., 1::2].any()


def test_inf_stays_in_its_windows():
    desc = describe(CASES[1], padding_mode="wrap")
    with check_after_poisoning(desc) as data:
        data[0, 0, -1, 31, 0], data[1, 0, 2, -1, 33] = np.inf, np.nan


def test_it_is_the_default_for_large_images_and_volumes():
    for case in (
        Case("image", False, (8, 1, 2048, 2048), (1, 1, 9, 9), {"padding": 4}),
        Case("volume", False, (1, 1, 256, 256, 256), (1, 1, 5, 5, 5), {"padding": 2, "padding_mode": "symmetric"}),
    ):
        assert case.describe("forward", "float32", "NCX", device="cuda").impl == "cuda:filter"
