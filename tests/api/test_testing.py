import numpy as np
import pytest
import torch

import convprim
from convprim import Spec, testing


def test_fills():
    spec = Spec((2, 3), "float32")
    assert testing.fill(spec, "sequential").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert testing.fill(Spec((5,), "float64"), "linear").tolist() == [-1, -0.5, 0, 0.5, 1]
    assert testing.fill(Spec((2050,), "float16"), "sequential")[-3:].tolist() == [2047, 0, 1]
    assert (testing.fill(spec, seed=3) == testing.fill(spec, "random", seed=3)).all()
    assert (testing.fill(spec, seed=3) != testing.fill(spec, seed=4)).all()
    with pytest.raises(convprim.ArgumentError, match="'identity'"):
        testing.fill(spec, "ones")


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_the_identity_fill_copies_its_input(groups):
    src = testing.fill(Spec((2, 4, 6, 7), "float64"))
    weights = testing.fill(Spec((4, 4 // groups, 3, 4), "float64"), "identity")
    assert (convprim.conv(src, weights, padding="same", groups=groups) == src).all()


def test_relative_error():
    assert testing.relative_error([3, 4.5], [3, 4]) == pytest.approx(0.1)
    assert testing.relative_error([3e300, 4.5e300], [3e300, 4e300]) == pytest.approx(0.1)
    assert testing.relative_error([0.0, np.nan, np.inf], [0.0, np.nan, np.inf]) == 0
    assert testing.relative_error([np.nan], [1.0]) == testing.relative_error([1.0], [0.0]) == np.inf


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_ulp_distance(dtype):
    def from_bits(*bits):
        return np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype)

    assert testing.ulp_distance(from_bits(100, 7), from_bits(103, 6)) == 3
    assert testing.ulp_distance(from_bits(0), -from_bits(0)) == 0
    assert testing.ulp_distance(from_bits(2), -from_bits(3)) == 5
    assert testing.ulp_distance(np.array([np.nan], dtype), [np.nan]) == 0
    assert testing.ulp_distance(np.array([np.nan], dtype), [np.inf]) == 2**64 - 1


def test_a_failure_names_the_worst_element():
    expected = np.ones((3, 4))
    actual = expected.astype(np.float32)
    actual[0, 1], actual[2, 3] = 1.25, 3
    for keywords in ({}, {"ulps": 2}, {"rtol": 0.1, "atol": 0}):
        with pytest.raises(AssertionError, match=r"2 of 12 elements .* worst is at \(2, 3\): 3.0, expected 1.0"):
            testing.assert_close(actual, expected, **keywords)
    testing.assert_close(actual, expected, atol=2)


@pytest.mark.parametrize(
    ("actual", "expected"), [([np.nan], [1.0]), ([1.0], [np.inf]), ([np.inf], [-np.inf]), ([1.0, 1.0], [1.0])]
)
def test_what_is_never_close(actual, expected):
    with pytest.raises(AssertionError):
        testing.assert_close(actual, expected, rtol=10)


def test_default_tolerances_follow_the_type():
    testing.assert_close(torch.tensor([1.0, np.inf], dtype=torch.float16), [1.001, 1e6])
    with pytest.raises(AssertionError):
        testing.assert_close(torch.tensor([1.0]), [1.001])
