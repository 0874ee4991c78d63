"""The copies to and from channels first, on both sides of each size of block."""

import itertools

import numpy as np
import pytest
from helpers import between_guard_pages

import convprim
from convprim import Spec, testing
from convprim_conf.problem import BFLOAT16

SIDES = (7, 8, 15, 16, 17, 31, 32, 33, 49, 64, 90)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16, np.float16])
def test_a_filter_of_one_tap_gives_the_image_back(dtype, isa):
    rng = np.random.default_rng(0)
    for channels, pixels in itertools.product(SIDES, (*SIDES, 1100)):
        src = between_guard_pages(rng.standard_normal((2, channels, pixels)).astype(dtype), at_end=True)
        each, every = np.ones((channels, 1, 1), dtype), np.eye(channels, dtype=dtype)[..., None]
        for weights, impl in (each, "cpu:depthwise"), (every, "cpu:direct"):
            out = between_guard_pages(np.zeros_like(src), at_end=True)
            convprim.conv(src, weights, groups=channels // weights.shape[1], impl=impl, out=out)
            np.testing.assert_array_equal(out, src, f"{channels} x {pixels} on {impl}")


@pytest.mark.parametrize(
    ("dtype", "result"), [("int8", "int8"), ("uint8", "uint8"), ("int8", "int32"), ("uint8", "float32")]
)
def test_a_filter_of_one_tap_gives_bytes_back(dtype, result, isa):
    for channels, pixels in itertools.product(SIDES, SIDES):
        src = between_guard_pages(testing.fill(Spec((2, channels, pixels), dtype)), at_end=True)
        each, every = np.ones((channels, 1, 1), np.int8), np.eye(channels, dtype=np.int8)[..., None]
        for weights, impl in (each, "cpu:depthwise"), (every, "cpu:direct"):
            out = between_guard_pages(np.zeros(src.shape, result), at_end=True)
            convprim.conv(
                src,
                weights,
                groups=channels // weights.shape[1],
                dst_dtype=result,
                quant=convprim.Quant(),
                impl=impl,
                out=out,
            )
            np.testing.assert_array_equal(out, src, f"{channels} x {pixels} on {impl}")
