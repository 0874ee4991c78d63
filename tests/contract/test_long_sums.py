"""Backward-weights over millions of pixels is as accurate as over hundreds."""

import numpy as np
import pytest
from helpers import reference_for

from convprim import Primitive
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs

POINTWISE, FILTER = "mb2ic2oc2id128ih128iw64kd1kh1kw1", "mb2ic1oc1ih1024kh3ph1"


@pytest.mark.parametrize(
    ("name", "text", "dtype"),
    [
        *((name, POINTWISE, "float32") for name in ("cpu:direct", "cpu:depthwise", "cpu:rows", "cpu:im2col")),
        *((name, FILTER, "float32") for name in ("cpu:direct", "cpu:depthwise", "cpu:rows", "cpu:gemm")),
        ("cpu:depthwise", "mb8g16ic16oc16ih128kh3ph1", "float32"),
        ("cpu:depthwise", "mb8g16ic16oc16ih256kh3sh2ph1", "float32"),
        ("cpu:direct", "mb2ic16oc16ih256kh3ph1", "float32"),
        ("cpu:im2col", "mb2ic2oc2iw500000kw3", "complex64"),
    ],
)
def test_the_error_does_not_grow_with_the_pixels(name, text, dtype, isa):
    desc = benchdnn.parse(text).describe("backward_weights", dtype, "NXC", impl=name)
    errors = []
    for seed in (0, 10):
        arrays, keywords = random_inputs(desc, seed)
        exact, _ = reference_for(desc, seed)
        errors.append(Primitive(desc).execute(*arrays, **keywords)[0] - exact)
    # So few sums would give a noisy measure of their own size.
    usual_size = np.sqrt(desc._problem.geometry.y_pixels) * (2 if dtype == "complex64" else 1)
    assert np.sqrt(np.mean(np.abs(errors) ** 2)) <= 6e-7 * usual_size
