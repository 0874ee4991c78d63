"""Rounding, the ends of each type's range, and how far NaN and Inf spread."""

import numpy as np
import pytest
from helpers import (
    HARD,
    assert_results_close,
    random,
)

import convprim
from convprim import ConvDesc, Primitive, Spec, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs, results
from convprim.conf.problem import PASSES


@pytest.mark.parametrize("depth", [9, 576, 4608])
def test_float32_error_is_within_twice_a_plain_loops(impl, depth):
    rows, columns = random(96, depth), random(64, depth, seed=1)
    exact = rows.astype(np.float64) @ columns.astype(np.float64).T
    plain = np.zeros(exact.shape, np.float32)
    for index in range(depth):
        plain += np.outer(rows[:, index], columns[:, index])
    keywords = {"layout": "NXC", "impl": impl}
    outcomes = [convprim.conv(rows[None], columns[..., None], **keywords)[0]]
    keywords |= {"src_shape": (1, 96, 64), "weights": columns.T[..., None]}
    outcomes.append(convprim.conv_backward_data(rows[None], **keywords)[0])
    keywords = {"src": columns[:, None].transpose(1, 2, 0), "weights_shape": (96, 64, 1), "layout": "NXC"}
    outcomes.append(convprim.conv_backward_weights(rows.T[None], impl=impl, **keywords)[0][..., 0])
    for outcome in outcomes:
        assert testing.relative_error(outcome, exact) <= max(2 * testing.relative_error(plain, exact), 3e-7)


def test_an_identity_filter_returns_every_bit_of_float32(impl):
    bits = np.random.default_rng(0).integers(0, 2**32, (1, 12, 12, 64), np.uint32)
    src = np.nan_to_num(bits.view(np.float32), nan=1e-45)
    src.flat[:4] = np.finfo(np.float32).max, -np.finfo(np.float32).max, 1e-45, np.finfo(np.float32).tiny
    weights = testing.fill(Spec((64, 64, 3, 3), "float32"), "identity")
    assert testing.ulp_distance(convprim.conv(src, weights, padding=1, layout="NXC", impl=impl), src) == 0


def test_an_outlier_changes_only_its_windows(impl, dtype):
    case = HARD["winograd-deep"]
    desc = case.describe("forward", dtype, "NXC", algorithm="direct", impl=impl)
    desc = desc.replace(src=Spec((2, *desc.src.shape[1:]), dtype))
    (src, weights, _), _ = random_inputs(desc)
    before = Primitive(desc).execute(src, weights)
    assert testing.relative_error(before, testing.reference(desc, src, weights)) <= (
        1e-5 if dtype == "float32" else 4e-3
    )
    src[1, 4, 5, 7] = 1e30
    untouched = np.ones(before.shape, bool)
    untouched[1, 3:6, 4:7] = False
    assert (Primitive(desc).execute(src, weights) == before)[untouched].all()


def test_inf_times_positive_weights_stays_inf(impl, dtype):
    case = HARD["inf-wide-3x3"]
    weights = (np.abs(random(*case.weights)) + 0.01).astype(dtype)
    assert (convprim.conv(np.full(case.src, np.inf, dtype), weights, impl=impl) == np.inf).all()


def test_nan_in_the_next_pixel_stays_there(impl):
    case = HARD["nan-next-row-bf16"]
    src = random(2, 35, 45, dtype="bfloat16")
    src[:, 1::2] = np.nan
    result = convprim.conv(src, random(*case.weights[:3], dtype="bfloat16"), layout="NXC", impl=impl).astype(np.float32)
    assert np.isnan(result[:, 1::2]).all() and np.isfinite(result[:, ::2]).all()


@pytest.mark.parametrize("name", ["cpu:*", pytest.param("cuda:*", marks=pytest.mark.gpu)])
def test_inf_weights_meet_no_zeros_when_transposed(name):
    case = HARD["inf-weights-transpose"]
    result = convprim.conv_transpose(
        np.ones(case.src, np.float16), np.full(case.weights, np.inf, np.float16), impl=name
    )
    assert (result == np.inf).all()


def test_subnormal_weights(impl):
    case = HARD["denormal-pointwise"]
    src, weights = np.rint(3 * random(*case.src)), np.rint(999 * random(*case.weights)) * np.float32(2**-146)
    desc = ConvDesc(src, weights, impl=impl)
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights), ulps=0)


def test_a_depthwise_sum_of_2809_halves(impl_or_simt):
    case = HARD["half-long-sum"]
    result = convprim.conv(
        np.ones(case.src, np.float16), np.ones(case.weights, np.float16), groups=8, impl=impl_or_simt
    )
    assert (result == 2808).all()  # the nearest float16


def test_an_identity_filter_is_exact_over_the_whole_range(impl, dtype):
    """Every finite bfloat16, which as float32 includes the subnormals and the largest exponent."""
    values = np.arange(2**16, dtype=np.uint16).view("bfloat16").astype(np.float32)
    src = np.where(np.isfinite(values), values, 0).astype(dtype).reshape(1, 32, 32, 64)
    weights = testing.fill(convprim.Spec((64, 64, 3, 3), dtype), "identity")
    assert testing.ulp_distance(convprim.conv(src, weights, padding="same", layout="NXC", impl=impl), src) == 0


@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_16_bit_results_are_rounded_once_to_nearest_even(impl, type_name):
    """Every 16-bit value, Inf and NaN included, times factors that reach ties, subnormals and overflow."""
    src = np.arange(2**16, dtype=np.uint16).view(type_name).reshape(1, -1, 1)
    weights = np.array([1, 1.5, 0.75, 1.25, 3, 2**-10, 0.3, 7], type_name).reshape(8, 1, 1)
    with np.errstate(all="ignore"):
        expected = (src.astype(np.float32) * weights.astype(np.float32).ravel()).astype(type_name)
    testing.assert_close(convprim.conv(src, weights, layout="NXC", impl=impl), expected, ulps=0)


def test_16_bit_sums_accumulate_in_float32(impl):
    ones = np.ones((1, 8, 53, 53), np.float16)
    assert convprim.conv(ones, ones, dst_dtype="float32", impl=impl).item() == 8 * 53 * 53


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_nan_and_inf_reach_exactly_their_windows(impl, dtype, layout, poison):
    case = Case("poisoned", False, (2, 45, 9, 11), (19, 45, 3, 3), {"padding": 1, "stride": (1, 2)})
    for pass_ in PASSES:
        desc = case.describe(pass_, dtype, layout, impl=impl)
        arrays, keywords = random_inputs(desc)
        data = keywords["src"] if pass_ == "backward_weights" else arrays[0]
        data.flat[[0, data.size // 3, -1]] = poison
        if pass_ == "forward":
            arrays[1] = np.abs(arrays[1])
        expected = testing.reference(desc, *arrays, **keywords)
        assert 0 < np.isfinite(results(expected)[0]).mean() < 1
        assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords), expected, desc.explain())
