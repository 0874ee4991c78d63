"""16-bit results, which the microkernel or a transposing copy rounds, and the 16-bit operands on their way."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_results_close, between_guard_pages, check_against_reference, make_out

import convprim
from convprim import Spec, post, testing
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import BFLOAT16, PASSES

CHAINS = {
    "plain": [],
    "clip": [post.clip(-1, 2)],
    "residual": [post.add("skip"), post.relu()],
    "silu": [post.silu()],
    "residual-silu": [post.add("skip"), post.silu()],
    "add-last": [post.relu(), post.add("skip")],
}
LAYERS = {
    "cpu:direct": [
        "mb2ic24ih9oc112kh3ph1",
        "mb2ic24ih9oc48kh1",
        "mb1ic9ih11oc21kh3",
        "g2mb1ic18ih7oc148kh3",
        "g2mb1ic18ih9oc32kh3sh2ph1",
    ],
    "cpu:depthwise": [
        "g64mb2ic64ih13oc64kh3ph1",
        "g21mb1ic21ih20oc21kh5ph2",
        "g42mb1ic42ih20oc42kh5ph2",
        "g22mb2ic22ih15oc22kh3sh2ph1",
    ],
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "NXC"), ("bfloat16", "NCX"), ("float16", "NXC")])
def test_usual_chains_with_a_bias_of_either_type(chain, dtype, layout, isa):
    for name, layers in LAYERS.items():
        for layer in layers:
            desc = benchdnn.parse(layer).describe(
                "forward", dtype, layout, bias=True, post_ops=CHAINS[chain], impl=name
            )
            check_against_reference(desc)
            check_against_reference(desc.replace(bias=Spec(desc.bias.shape, "float32")))


@pytest.mark.parametrize(("dtype", "layout"), [(BFLOAT16, "NXC"), (BFLOAT16, "NCX"), (np.float16, "NCX")])
@pytest.mark.parametrize("pixels", [19, 45])
def test_sums_round_to_the_nearest_even_and_keep_what_is_no_number(dtype, layout, pixels, isa):
    """A float32 bias under zero weights makes any sum that is wanted."""
    ties = 0x3F800000 + np.arange(8)[:, None] * 0x8000 + np.array([-1, 0, 1, 0x1000, 0x3000])
    odd = [0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF, 0x7F7F7FFF, 0x00018000, 0x00008001, 0x477FF000]
    bits = np.concatenate([ties.ravel(), odd]).astype(np.uint32)
    bias = np.concatenate([bits, bits | 0x80000000]).view(np.float32)
    src = np.ones((1, pixels, 16) if layout == "NXC" else (1, 16, pixels), dtype)
    desc = convprim.ConvDesc(src, weights := np.zeros((96, 16, 1), dtype), bias, layout=layout, impl="cpu:direct")
    assert desc.conf.method.bfloat16_in_place == (dtype == BFLOAT16)
    found = np.moveaxis(convprim.Primitive(desc).execute(src, weights, bias), layout.index("C"), -1)
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(bias.astype(dtype), found.shape)
        np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("step", [1, 2], ids=["adjacent", "apart"])
def test_a_residual_may_be_the_output_and_a_view(step, isa):
    options = {"bias": True, "post_ops": CHAINS["residual"], "impl": "cpu:direct"}
    desc = benchdnn.parse("mb2ic24ih9oc48kh3ph1").describe("forward", "bfloat16", "NXC", **options)
    (src, weights, bias), keywords = random_inputs(desc)
    expected = testing.reference(desc, src, weights, bias, **keywords)
    whole = np.full((2, 11, 9, 48 * step + 3), 7, BFLOAT16)
    inside = np.s_[:, -2:0:-1, :, 1:-2:step]
    whole[inside] = keywords["operands"]["skip"]
    spaced_bias = np.repeat(bias, step)[::step]
    convprim.Primitive(desc).execute(src, weights, spaced_bias, operands={"skip": whole[inside]}, out=whole[inside])
    testing.assert_close(whole[inside], expected)
    whole[inside] = 7
    assert (whole == 7).all()


@pytest.mark.parametrize("channels", [2, 24, 70, 256])
@pytest.mark.parametrize("window", ["kh3ph1", "kh3sh2ph1", "kh5ph2", "kh7ph3"])
def test_depthwise_layers_keep_within_bfloat16_arrays_and_take_views(channels, window, isa):
    for pass_ in PASSES:
        case = benchdnn.parse(f"g{channels}mb2ic{channels}ih11oc{channels}{window}")
        desc = case.describe(pass_, "bfloat16", "NXC", impl="cpu:depthwise")
        arrays, keywords = random_inputs(desc)
        expected = testing.reference(desc, *arrays, **keywords)
        for place in partial(between_guard_pages, at_end=True), lambda one: np.repeat(one, 2, -1)[..., ::2]:
            given = {name: place(one) for name, one in keywords.items() if name != "operands"}
            out = make_out(desc, lambda spec: between_guard_pages(testing.fill(spec), at_end=True))
            assert_results_close(
                convprim.Primitive(desc).execute(place(arrays[0]), *arrays[1:], out=out, **given), expected
            )
