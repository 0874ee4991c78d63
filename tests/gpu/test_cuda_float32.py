"""float32 on tensor cores, at the ends of its range and under `fpmath`."""

import numpy as np
import pytest
from helpers import TENSOR_CORES

import convprim
from convprim import testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs, results
from convprim_conf.problem import PASSES

pytestmark = pytest.mark.gpu

LAYER = Case("layer", False, (3, 40, 10, 9), (48, 40, 3, 3), {"padding": 1, "stride": (1, 2)})


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu(name)) for name in TENSOR_CORES])
def name(request):
    return request.param


def run(pass_, name, change, **options):
    """The result and the reference's, after change(first operand, second operand)."""
    desc = LAYER.describe(pass_, "float32", "NXC", impl=name, **options)
    arrays, keywords = random_inputs(desc)
    change(arrays[0], arrays[1] if pass_ == "forward" else keywords["weights" if pass_ == "backward_data" else "src"])
    outcomes = convprim.Primitive(desc).execute(*arrays, **keywords), testing.reference(desc, *arrays, **keywords)
    return [results(outcome)[0] for outcome in outcomes]


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    "exponents", [(-135, 100), (100, -135), (-60, -60), (124, -20), (-20, 124), (50, 50), (46, 45)]
)
def test_strict_keeps_its_accuracy_over_the_whole_range(name, pass_, exponents):
    def scale(*operands):
        for operand, exponent in zip(operands, exponents, strict=True):
            operand[...] = np.ldexp(operand, exponent)

    actual, expected = run(pass_, name, scale)
    assert testing.relative_error(actual, expected) < 6e-7


@pytest.mark.parametrize("pass_", PASSES)
def test_huge_products_that_cancel(name, pass_):
    """Their limbs overflow on the way, which must not leave a finite, wrong sum."""

    def alternate(first, second):
        first[...] = np.sign(first) * 2.0**50
        second[...] = np.sign(second) * 2.0**50

    testing.assert_close(*run(pass_, name, alternate), ulps=0)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("fpmath", ["strict", "tf32"])
def test_inf_and_nan_reach_their_windows_alone(name, pass_, fpmath):
    def spoil(first, second):
        first[0, 2, 3, 5], first[2, -1, -1, 7], first[1, 0, 0, 9] = np.inf, -np.inf, np.nan

    actual, expected = run(pass_, name, spoil, fpmath=fpmath)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert testing.relative_error(actual[finite], expected[finite]) < (3e-7 if fpmath == "strict" else 5e-4)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("fpmath", "bound"), [("strict", 3e-7), ("tf32", 4e-4), ("bf16", 3e-3)])
def test_fpmath_rounds_no_further_than_it_may(name, pass_, fpmath, bound):
    assert testing.relative_error(*run(pass_, name, lambda *operands: None, fpmath=fpmath)) < bound
