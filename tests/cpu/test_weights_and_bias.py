"""The copies between a user's weights and the kernels' order, and the CPU's bias gradient."""

import itertools

import numpy as np
import pytest
from helpers import check_against_reference

import convprim
from convprim import Spec
from convprim.cli.cases import Case


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("taps", [(2,), (3,), (2, 2), (7,), (8,), (3, 3), (15,), (4, 4)], ids=str)
def test_filters_with_their_taps_last(taps, transposed, isa):
    case = Case("taps", transposed, (1, 2 * 131, *(count + 2 for count in taps)), (2 * 131, 131, *taps), {"groups": 2})
    for dtype in ("float32", "bfloat16"):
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
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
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
            np.testing.assert_array_equal(grad_bias, grad_dst.sum((0, 2) if layout == "NCX" else (0, 1)), str(shape))
