"""`cuda:direct` by name, on the layers that it is for."""

import pytest
from helpers import check_after_poisoning, check_against_reference, named

import convprim
from convprim import post
from convprim.cli.cases import Case
from convprim_conf.problem import PASSES
from convprim_conf.problem.padding import MODES

pytestmark = pytest.mark.gpu

CASES = [
    Case("depthwise", False, (9, 144, 29, 30), (144, 1, 3, 3), {"groups": 144, "padding": 1}),
    Case("strided", False, (3, 38, 23, 20), (38, 1, 5, 4), {"groups": 38, "padding": (3, -1), "stride": (2, 3)}),
    Case("31x31", False, (2, 8, 40, 35), (8, 1, 31, 31), {"groups": 8, "padding": 15}),
    Case("multiplier", False, (2, 6, 7, 18, 9), (24, 1, 3, 3, 2), {"groups": 6, "dilation": (2, 2, 1), "stride": 2}),
    Case("1d", False, (3, 20, 500), (20, 1, 7), {"groups": 20, "padding": "causal", "dilation": 3}),
    Case("filter", False, (2, 1, 150, 201), (1, 1, 15, 15), {"padding": 7, "flip": True}),
    Case("stem", False, (2, 3, 45, 44), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    Case("narrow-groups", False, (5, 32, 28, 28), (32, 4, 3, 3), {"groups": 8, "padding": 1}),
    Case("transposed", True, (2, 64, 9, 10), (64, 3, 4, 4), {"stride": 2, "padding": 1, "output_padding": (1, 0)}),
]


@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "NXC"), ("float32", "NCX"), ("float64", "NXC")])
@pytest.mark.parametrize("case", CASES, ids=named)
def test_every_pass(case, dtype, layout):
    for pass_ in PASSES:
        ops = [post.add("skip"), post.prelu("slope")] if pass_ == "forward" else []
        check_against_reference(case.describe(pass_, dtype, layout, bias=True, post_ops=ops, impl="cuda:direct"))


@pytest.mark.parametrize("mode", MODES[1:])
def test_padding_modes(mode):
    widest = Case("widest", False, (2, 1, 4, 6, 5), (1, 1, 5, 9, 7), {"padding": ((3, 2), (5, 5), (-1, 3))})
    cropped = Case("cropped", False, (2, 4, 61, 9), (4, 1, 4, 3), {"groups": 4, "padding": ((-3, 2), (2, -1))})
    for case, dtype, layout in [
        (widest, "float32", "NCX"),
        (cropped, "bfloat16", "NXC"),
        (CASES[4], "float64", "NXC"),
        (CASES[5], "float32", "NCX"),
    ]:
        for pass_ in ("forward", "backward_weights"):
            check_against_reference(case.describe(pass_, dtype, layout, padding_mode=mode, impl="cuda:direct"))
    with pytest.raises(convprim.UnsupportedError, match="shorter than the image"):
        widest.describe("forward", "float32", "NCX", padding=4, padding_mode=mode, impl="cuda:direct")


@pytest.mark.parametrize("pass_", PASSES)
def test_inf_stays_in_its_windows(pass_):
    desc = CASES[1].describe(pass_, "float32", "NXC", impl="cuda:direct", padding=(0, 1))
    with check_after_poisoning(desc) as data:
        data[0, -1, 3, ::2] = float("inf")


def test_it_is_the_default_for_large_depthwise_filters_and_single_channels():
    for case in (CASES[2], CASES[5]):
        passes = PASSES[case.src[1] == 1 :]  # a single channel goes forward on cuda:filter
        assert {case.describe(pass_, "float32", "NXC", device="cuda").impl for pass_ in passes} == {"cuda:direct"}
