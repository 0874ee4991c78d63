"""The reference, and the meaning of each argument, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from helpers import hard_cases, random
from torch.nn import functional

import convprim
from convprim import testing
from convprim.cli.random_problems import random_cases

CASES = [*random_cases(seed=1, count=80), *(case for case, _, _ in hard_cases() if case.groups < 1000)]


def torch_forward(case, src, weights, bias):
    rank = src.ndim - 2
    options = dict(case.options)
    pads = [side for pad in reversed(options.pop("padding")) for side in pad]
    if options.pop("flip", False):
        weights = weights.flip(list(range(2, src.ndim)))
    if not case.transposed:
        return getattr(functional, f"conv{rank}d")(functional.pad(src, pads), weights, bias, **options)
    uncropped = getattr(functional, f"conv_transpose{rank}d")(src, weights, **options)
    grown = functional.pad(uncropped, [max(-side, 0) for side in pads])
    return functional.pad(grown, [-max(side, 0) for side in pads]) + bias.reshape(-1, *[1] * rank)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, "float64") for case in CASES), *((case, "complex128") for case in random_cases(seed=41, count=16))],
    ids=lambda value: getattr(value, "name", value),
)
def test_all_passes_match_pytorch(case, dtype):
    desc = case.describe("forward", dtype, "NCX", bias=True)
    specs = (desc.src, desc.weights, desc.bias, desc.dst)
    src, weights, bias, grad = (testing.fill(spec, seed=seed) for seed, spec in enumerate(specs))
    leaves = [torch.tensor(array, requires_grad=True) for array in (src, weights, bias)]
    expected = torch_forward(case, *leaves)
    expected.backward(torch.tensor(grad))

    testing.assert_close(testing.reference(desc, src, weights, bias), expected)
    testing.assert_close(testing.reference(desc.backward_data(), grad, weights=weights), leaves[0].grad)
    grad_weights, grad_bias = testing.reference(desc.backward_weights(), grad, src=src)
    testing.assert_close(grad_weights, leaves[1].grad)
    testing.assert_close(grad_bias, leaves[2].grad)


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize(
    ("weights_layout", "axes"),
    [
        *zip(("OIX", "OXI", "XIO"), ((0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0)), strict=True),
        *zip(("IOX", "IXO", "XOI"), ((0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0)), strict=True),
    ],
)
def test_layouts_only_name_the_axes(layout, weights_layout, axes):
    transposed = weights_layout in ("IOX", "IXO", "XOI")
    src, weights = random(2, 6, 7, 8), random(6, 5, 2, 3) if transposed else random(10, 3, 2, 3)
    ours, theirs = (
        (convprim.conv_transpose, functional.conv_transpose2d) if transposed else (convprim.conv, torch.conv2d)
    )
    order = (0, 1, 2, 3) if layout == "NCX" else (0, 2, 3, 1)
    result = ours(
        src.transpose(order),
        weights.transpose(axes),
        groups=2,
        layout=layout,
        weights_layout=weights_layout,
        impl="cpu:reference",
    )
    testing.assert_close(result, theirs(torch.tensor(src), torch.tensor(weights), groups=2).permute(order))


@pytest.mark.parametrize("taps", [3, 4])
@pytest.mark.parametrize(("padding", "mode"), [("valid", "valid"), ("full", "full"), ("same_lower", "same")])
def test_flip_gives_numpy_convolve(taps, padding, mode):
    signal, kernel = random(11, dtype="float64"), random(taps, dtype="float64", seed=1)
    result = convprim.conv(signal[None, None], kernel[None, None], padding=padding, flip=True)
    testing.assert_close(result[0, 0], np.convolve(signal, kernel, mode))


def test_worked_example():
    src, weights = np.float32([[[1, 2, 3, 4]]]), np.float32([[[10, 1]]])
    assert convprim.conv(src, weights, padding="causal", impl="cpu:reference").tolist() == [[[1, 12, 23, 34]]]
    assert convprim.conv(src, weights, padding="same", impl="cpu:reference").tolist() == [[[12, 23, 34, 40]]]
    spread = convprim.conv_transpose(src[..., :2], weights, stride=3, impl="cpu:reference")
    assert spread.tolist() == [[[10, 1, 0, 20, 2]]]
