"""`cpu:winograd` by name: its error, and when it runs."""

import numpy as np
import pytest
from helpers import check_against_reference, errors, named, random

import convprim
from convprim import Spec, post, testing
from convprim.cli.cases import Case
from convprim_conf.problem import PASSES

pytestmark = pytest.mark.usefixtures("isa", "eager_threads")

SAME = {"padding": 1}
CASES = [
    Case("dense", False, (3, 70, 13, 18), (150, 70, 3, 3), SAME),
    Case("volume", False, (2, 32, 5, 9, 6), (64, 32, 3, 3, 3), {"padding": ((1, 0), (2, 1), (-1, 3))}),
    Case("groups", False, (1, 40, 4, 27), (24, 20, 3, 3), {"groups": 2, "flip": True}),
    Case("transposed", True, (2, 16, 7, 7), (16, 32, 3, 3), SAME),
]
FUSED = [post.add("skip"), post.relu()]


def winograd(case, pass_, dtype="float32", layout="NXC", **keywords):
    return case.describe(pass_, dtype, layout, algorithm="auto", impl="cpu:winograd", **keywords)


@pytest.mark.parametrize("case", CASES, ids=named)
def test_winograd_keeps_to_its_error(case):
    convprim.set_num_threads(3)
    for pass_ in PASSES:
        extras = {"bias": True, "post_ops": FUSED * (pass_ == "forward")}
        assert max(errors(winograd(case, pass_, **extras)) + errors(winograd(case, pass_, layout="NCX"))) <= 1e-5
        assert max(errors(winograd(case, pass_, "float64", scratchpad_limit="8MiB"))) <= 1e-13
        halves = winograd(case, pass_, "float16")
        assert errors(halves)[0] <= 2 * errors(halves.replace(impl="cpu:direct"))[0]


def test_winograd_with_padding_modes_accumulation_and_an_empty_batch():
    desc = winograd(CASES[0], "forward")
    empty = desc.replace(src=Spec((0, *desc.src.shape[1:]), "float32")).backward_weights()
    for own in (
        desc.replace(padding_mode="reflect"),
        desc.backward_data(accumulate=True),
        desc.backward_weights(accumulate=True),
    ):
        assert max(errors(own)) <= 1e-5
    check_against_reference(empty)


def test_winograd_keeps_to_its_error_over_many_small_boxes():
    convprim.set_num_threads(1)
    case = Case("long", False, (16, 16, 112, 112), (16, 16, 3, 3), SAME)
    # Summed in one chain, these 200,000 pixels would reach twice this.
    assert errors(winograd(case, "backward_weights", scratchpad_limit="128KiB"))[0] <= 2e-6


def test_winograd_declines_a_wider_result():
    desc = winograd(CASES[0], "forward", "float16")
    for widen in (lambda: desc.replace(dst_dtype="float32"), lambda: desc.backward_weights(dtype="float32")):
        with pytest.raises(convprim.UnsupportedError, match="wider result"):
            widen()


def test_winograd_keeps_nan_inside_its_sample_and_group():
    desc = winograd(CASES[2], "forward", src=Spec((3, 6, 9, 40), "float32"))
    src = random(*desc.src.shape)
    src[1, 2, 3, 25] = np.nan
    is_nan = np.isnan(convprim.Primitive(desc).execute(src, testing.fill(desc.weights)))
    assert is_nan[1, ..., 12:].any() and is_nan.sum() == is_nan[1, ..., 12:].sum()


def test_winograd_runs_only_if_permitted_and_where_it_wins():
    wide = Case("wide", False, (2, 128, 56, 56), (128, 128, 3, 3), SAME)
    thin = Case("thin", False, (2, 1, 56, 56), (32, 1, 3, 3), SAME)
    for pass_ in PASSES:
        assert wide.describe(pass_, "float32", "NXC", algorithm="auto").impl == "cpu:winograd"
        assert wide.describe(pass_, "float32", "NXC").impl == "cpu:direct"
        assert thin.describe(pass_, "float32", "NXC", algorithm="auto").impl != "cpu:winograd"
    with pytest.raises(convprim.UnsupportedError, match='algorithm="auto"'):
        wide.describe("forward", "float32", "NXC", impl="cpu:winograd")
