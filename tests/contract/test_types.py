"""Complex numbers, wide gradients and fpmath."""

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, GENERAL, POINTWISE, check_against_reference, errors, random

import convprim
from convprim import ConvDesc, Primitive, Spec, post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases, random_inputs
from convprim_conf.problem import PASSES


@pytest.mark.parametrize("type_name", ["complex64", "complex128"])
@pytest.mark.parametrize("name", GENERAL)
def test_complex(name, type_name):
    for index, case in enumerate([POINTWISE, POINTWISE, *random_cases(seed=42, count=10)]):
        mode = {"padding_mode": "wrap"} if index == 3 and not case.transposed else {}
        for pass_ in PASSES:
            desc = case.describe(pass_, type_name, ("NCX", "NXC")[index % 2], bias=True, impl=name, **mode)
            check_against_reference(desc, packed=index % 3 == 0)


@pytest.mark.parametrize("device", CPU_AND_CUDA)
def test_lazy_conjugates_and_weights_packed_for_another_pass(device):
    src, weights = (torch.tensor(random(*shape, dtype="complex64"), device=device) for shape in ((2, 3, 9), (3, 3, 1)))
    testing.assert_close(convprim.conv(src.conj(), weights), torch.conv1d(src.conj().cpu(), weights.cpu()))
    imaginary = convprim.conv(src.conj().imag, weights.real)
    testing.assert_close(imaginary, torch.conv1d(-src.imag.cpu(), weights.real.cpu()))
    with pytest.raises(convprim.ArgumentError, match="conjugated view"):
        convprim.conv(src, weights, out=torch.empty_like(src).conj())
    desc = ConvDesc(src, weights)
    result = Primitive(desc.backward_data()).execute(src, weights=Primitive(desc).pack_weights(weights))
    testing.assert_close(result, testing.reference(desc.backward_data(), src, weights=weights))


def test_complex_takes_no_post_ops():
    with pytest.raises(convprim.ArgumentError, match="complex64 takes no post_ops"):
        ConvDesc(Spec((1, 1, 3), "complex64"), Spec((1, 1, 3), "complex64"), post_ops=[post.relu()])


@pytest.mark.parametrize("name", GENERAL)
@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_float32_gradients_from_16_bit_inputs(name, type_name):
    forward = Case("layer", False, (4, 8, 30, 30), (8, 8, 3, 3)).describe(
        "forward", type_name, "NXC", bias=True, impl=name
    )
    for accumulate in (False, True):
        desc = forward.backward_weights(dtype="float32", accumulate=accumulate)
        arrays, keywords = random_inputs(desc)
        assert [part.dtype for part in Primitive(desc).execute(*arrays, **keywords)] == [np.float32] * 2
        check_against_reference(desc)
    with pytest.raises(convprim.ArgumentError, match="dtype is float64"):
        forward.backward_weights(dtype="float64")


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
@pytest.mark.parametrize(("fpmath", "bound"), [("strict", 3e-7), ("tf32", 1e-3), ("bf16", 8e-3)])
def test_fpmath_bounds_the_rounding(backend, fpmath, bound):
    desc = POINTWISE.describe("forward", "float32", "NXC", fpmath=fpmath, backend=backend)
    assert errors(desc)[0] <= bound
