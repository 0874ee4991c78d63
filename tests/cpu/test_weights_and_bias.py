"""The copies between a user's weights and the kernels' order, and the CPU's bias gradient."""

import itertools

import numpy as np
import pytest
from helpers import between_guard_pages, check_against_reference, random

import convprim
from convprim import Spec, testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_cpu.macro.weights import DirectWeights


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("taps", [(2,), (3,), (2, 2), (7,), (8,), (3, 3), (15,), (4, 4)], ids=str)
def test_filters_with_their_taps_last(taps, transposed, isa):
    shapes = (1, 2 * 131, *(count + 2 for count in taps)), (2 * 131, 131, *taps)
    for dtype, flip in ("float32", False), ("float32", True), ("bfloat16", transposed):
        case = Case("taps", transposed, *shapes, {"groups": 2, "flip": flip})
        forward = case.describe("forward", dtype, "NCX", impl="cpu:direct")
        gradients = forward.backward_data(), forward.backward_weights(), forward.backward_weights(accumulate=True)
        for desc in forward, *gradients:
            check_against_reference(desc)


@pytest.mark.parametrize("weights_layout", ["OIX", "OXI", "XIO"])
def test_depthwise_filters_in_each_order(weights_layout, isa):
    for flip, pass_ in itertools.product((False, True), ("forward", "backward_data")):
        case = Case("thin", False, (1, 45, 6, 7), (45, 1, 3, 5), {"groups": 45, "flip": flip})
        desc = case.describe(pass_, "float32", "NXC", weights_layout=weights_layout, impl="cpu:depthwise")
        check_against_reference(desc)


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "float16"])
def test_the_bias_gradient_is_exact_on_whole_numbers(dtype, layout, isa, eager_threads):
    rng = np.random.default_rng(0)
    convprim.set_num_threads(3)
    for channels, pixels in itertools.product((1, 3, 8, 301), (1, 15, 49, 2500)):
        shape = (5, channels, pixels) if layout == "NCX" else (5, pixels, channels)
        src = np.zeros(shape, dtype)
        forward = convprim.ConvDesc(
            src, Spec((channels, 1, 1), dtype), Spec(channels, dtype), groups=channels, layout=layout
        )
        primitive = convprim.Primitive(forward.backward_weights())
        spaced = (rng.integers(-9, 10, (*shape, 2)) * (1 + 2j if dtype == "complex64" else 1)).astype(dtype)[..., 0]
        for grad_dst in spaced, spaced.copy(), spaced.copy()[::-1, ::-1, ::-1]:
            _, grad_bias = primitive.execute(grad_dst, src=src)
            np.testing.assert_array_equal(
                grad_bias,
                grad_dst.sum((0, 2) if layout == "NCX" else (0, 1), np.result_type(dtype, "f4")).astype(dtype),
                str(shape),
            )


@pytest.mark.parametrize(
    "layer",
    [
        "mb3ic3ih61iw90oc16kh3kw3sh2sw2ph1pw1",
        "mb2ic4ih50oc21kh3sh4ph4",  # the first windows meet only padding
        "mb2ic2id14oc32kd2sd3pd1",
        "g2mb2ic16iw9000oc24kw4sw2dw1pw3",
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_few_inputs_are_read_in_place_and_their_edges_tap_by_tap(layer, dtype, isa, eager_threads, monkeypatch):
    monkeypatch.setattr(DirectWeights, "_edge_cycles", lambda _: 0)
    desc = benchdnn.parse(layer).describe("backward_weights", dtype, "NXC", impl="cpu:direct")
    assert desc.conf.copy == "in_place" and not desc.conf.method.skips_padding
    arrays, keywords = random_inputs(desc)
    expected, src = testing.reference(desc, *arrays, **keywords)[0], keywords["src"]
    for view in (between_guard_pages(src, at_end=False), between_guard_pages(src, at_end=True), np.asfortranarray(src)):
        testing.assert_close(convprim.Primitive(desc).execute(*arrays, src=view)[0], expected)


@pytest.mark.parametrize(("side", "inputs", "taps"), [(50, 1, 7), (50, 16, 3), (9, 3, 3), (9, 16, 3), (4, 40, 1)])
def test_an_accumulated_gradient_is_rounded_once(side, inputs, taps, isa):
    src, old = random(1, side, side, inputs), 1e4 * random(taps, taps, inputs, 16, seed=1)
    desc = convprim.ConvDesc(src, old, padding="same", layout="NXC", weights_layout="XIO", impl="cpu:direct", threads=1)
    grad_dst = random(*desc.dst.shape, seed=2)
    gradient, _ = convprim.Primitive(desc.backward_weights()).execute(grad_dst, src=src)
    for out in old.copy(), old.copy("F"):
        convprim.Primitive(desc.backward_weights(accumulate=True)).execute(grad_dst, src=src, out=(out, None))
        np.testing.assert_array_equal(out, old + gradient)


def test_narrow_groups_of_float64_fit_a_tight_limit(isa):
    forward = benchdnn.parse("g5mb2ic20ih14oc20kh7ph3").describe("forward", "float64", "NXC", impl="cpu:direct")
    check_against_reference(forward.backward_weights().replace(scratchpad_limit=5000))
