"""Tensors past 2^31 elements and 2^32 bytes. The largest needs 11 GB. Run them with `pytest -m large`."""

import dataclasses
import math

import numpy as np
import pytest
from helpers import hard_cases

import convprim
from convprim import Primitive, Spec, testing
from convprim._transfer import to_numpy
from convprim.cli.cases import Case, arranged

pytestmark = pytest.mark.large

CASES = [
    *hard_cases(large=True),
    (
        Case("one-axis-over-2p31", False, (1, 1, 2**31 + 99), (1, 1, 3), {"stride": (1,), "padding": 0}),
        "float16",
        "NCX",
    ),
]
PERIOD = 1_000_003  # a prime, so that no offset that wraps at a power of two finds the same data
PATCH = 3


def patterned(spec, xp):
    period = xp.asarray(testing.fill(Spec(PERIOD, spec.dtype)).view(np.uint8))
    array = xp.empty(math.prod(spec.shape) * spec.dtype.itemsize, np.uint8)
    whole = len(array) // len(period) * len(period)
    array[:whole].reshape(-1, len(period))[...] = period
    array[whole:] = period[: len(array) - whole]
    return array.view(spec.dtype).reshape(spec.shape)


def patches(case, dst_shape):
    """Small blocks of dst at its start, middle and end, each with the block of src that it sees."""
    for fraction in (0, 0.51, 1):
        sample = int((case.src[0] - 1) * fraction)
        of_src, of_dst = [slice(sample, sample + 1), slice(None)], [slice(sample, sample + 1), slice(None)]
        for size, taps, stride in zip(dst_shape[2:], case.weights[2:], case.options["stride"], strict=True):
            first = int((size - PATCH) * fraction)
            of_dst.append(slice(first, first + PATCH))
            of_src.append(slice(first * stride, (first + PATCH - 1) * stride + taps))
        yield tuple(of_src), tuple(of_dst)


@pytest.mark.parametrize(
    ("case", "dtype", "layout", "name"),
    [
        pytest.param(*row, name, id=f"{row[0].name}-{name}", marks=[pytest.mark.gpu] * name.startswith("cuda"))
        for row in CASES
        for name in ("cpu:gemm", "cpu:*", "cpu:direct", "cuda:simt", "cuda:sm80", "cuda:*")
        if (row[0].name, name) != ("one-axis-over-2p31", "cuda:sm80")  # which indexes an axis with 32 bits
    ],
)
def test_large(case, dtype, layout, name, request):
    xp = request.getfixturevalue("cupy") if name.startswith("cuda") else np
    keywords = {"device": name.partition(":")[0], "weights_layout": "OIX"}
    desc = case.describe("forward", dtype, layout, impl=name, **keywords)
    axes = np.argsort(arranged(tuple(range(len(case.src))), "NCX", layout)).tolist()
    src, weights = patterned(desc.src, xp), testing.fill(desc.weights)
    dst = Primitive(desc).execute(src, weights)
    convprim.clear_cache()
    x, y = src.transpose(axes), dst.transpose(axes)
    cuts = list(patches(case, y.shape))
    parts = [to_numpy("src", x[of_src]).copy() for of_src, _ in cuts]
    small = dataclasses.replace(case, src=parts[0].shape).describe("forward", dtype, "NCX", impl="cpu:reference")
    for part, (_, of_dst) in zip(parts, cuts, strict=True):
        testing.assert_close(y[of_dst], testing.reference(small, part, weights))

    # With a gradient that is zero outside the patches, the backward passes are sums over those alone.
    gradient = testing.fill(small.dst)
    dst.view(np.uint8).fill(0)
    for _, of_dst in cuts:
        y[of_dst].view(f"u{y.itemsize}")[...] = xp.asarray(gradient.view(f"u{y.itemsize}"))
    grad_weights, _ = Primitive(desc.backward_weights()).execute(dst, src=src)
    testing.assert_close(
        grad_weights, sum(testing.reference(small.backward_weights(), gradient, src=part)[0] for part in parts)
    )
    Primitive(desc.backward_data()).execute(dst, weights=weights, out=src)
    expected = testing.reference(small.backward_data(), gradient, weights=weights)
    for of_src, _ in cuts:
        testing.assert_close(x[of_src], expected)
        x[of_src].view(f"u{x.itemsize}")[...] = 0
    assert not src.view(f"u{x.itemsize}").max()
    convprim.clear_cache()
