"""Rounding, the ends of each type's range, and how far NaN and Inf spread."""

import math

import numpy as np
import pytest
from helpers import HARD, SPECIALISTS, TMA_BOXES, assert_results_close, fan_in, full, lacking, random
from numpy.lib.stride_tricks import sliding_window_view

import convprim
from convprim import Primitive, Spec, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs, results
from convprim.cli.repertoires import REPERTOIRES, describe_on

pytestmark = pytest.mark.without(
    "cpu:winograd", "cpu:fft", "cuda:fft"
)  # these promises are those of algorithm="direct"


@pytest.mark.without(*SPECIALISTS)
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


@pytest.mark.without("cuda:sm90", *lacking("float32"))
@pytest.mark.parametrize("taps", [3, 9])
def test_float32_error_over_a_window_is_within_twice_a_plain_loops(impl, takes, taps):
    """For those that sum few channels. Each pass slides its second factor over the padded image."""
    image, filters, gradient = random(1, 8, 24, 24), random(8, 1, taps, taps, seed=1), random(1, 8, 24, 24, seed=2)
    padded, layout = np.pad(image[0], ((0, 0), *[(taps // 2, taps // 2)] * 2)), takes.layouts[0]
    x, y = (array if layout == "NCX" else np.moveaxis(array, 1, -1) for array in (image, gradient))
    keywords = {"groups": 8, "padding": "same", "layout": layout, "impl": impl}
    outcomes = [(filters, convprim.conv(x, filters, **keywords))]
    if impl != "cuda:filter":
        grad_src = convprim.conv_backward_data(x, weights=filters, src_shape=x.shape, **keywords)
        grad_weights, _ = convprim.conv_backward_weights(y, src=x, weights_shape=filters.shape, **keywords)
        outcomes += [(filters[..., ::-1, ::-1], grad_src), (gradient, grad_weights)]
    for factor, outcome in outcomes:
        windows = sliding_window_view(padded, factor.shape[2:], (1, 2))
        terms = windows.astype(np.float64) * factor.reshape(8, 1, 1, *factor.shape[2:])
        exact, plain = terms.sum((3, 4)), terms.astype(np.float32).reshape(*terms.shape[:3], -1).cumsum(-1)[..., -1]
        planes = np.moveaxis(outcome, -1, 1) if layout == "NXC" and factor is not gradient else outcome
        error = testing.relative_error(planes.reshape(exact.shape), exact)
        assert error <= max(2 * testing.relative_error(plain, exact), 3e-7)


def through_an_identity_filter(impl, values):
    """The result and src, which holds the values of 64 square planes."""
    side = math.isqrt(values.size // 64)
    case = Case("identity", False, (1, 64, side, side), (64, 64, 3, 3), {"padding": "same"})
    desc = describe_on(impl, case, "forward", values.dtype.name, REPERTOIRES[impl].layouts[0], weights_layout="OIX")
    src = values.reshape(desc.src.shape)
    return Primitive(desc).execute(src, testing.fill(desc.weights, "identity")), src


@pytest.mark.without(*lacking("float32"))
def test_an_identity_filter_returns_every_bit_of_float32(impl):
    bits = np.random.default_rng(0).integers(0, 2**32, 12 * 12 * 64, np.uint32)
    values = np.nan_to_num(bits.view(np.float32), nan=1e-45)
    values[:4] = np.finfo(np.float32).max, -np.finfo(np.float32).max, 1e-45, np.finfo(np.float32).tiny
    assert testing.ulp_distance(*through_an_identity_filter(impl, values)) == 0


def test_an_outlier_changes_only_its_windows(impl, dtype):
    case = HARD["winograd-deep"]
    desc = describe_on(impl, case, "forward", dtype, "NXC")
    desc = desc.replace(src=Spec((2, *desc.src.shape[1:]), dtype))
    (src, weights, _), _ = random_inputs(desc)
    before = Primitive(desc).execute(src, weights)
    assert testing.relative_error(before, testing.reference(desc, src, weights)) <= (
        1e-5 if dtype == "float32" else 4e-3
    )
    src[1, 4, 5, 7 % src.shape[3]] = 1e30
    untouched = np.ones(before.shape, bool)
    untouched[1, 3:6, 4:7] = False
    assert (Primitive(desc).execute(src, weights) == before)[untouched].all()


def test_inf_times_positive_weights_stays_inf(impl, takes, dtype):
    desc = describe_on(impl, HARD["inf-wide-3x3"], "forward", dtype, takes.layout_for("NCX"))
    weights = (np.abs(random(*desc.weights.shape)) + 0.01).astype(dtype)
    assert (Primitive(desc).execute(full(desc.src, np.inf), weights) == np.inf).all()


def test_nan_in_the_next_pixel_stays_there(impl, takes):
    case = Case("row", False, (2, 45, 35), HARD["nan-next-row-bf16"].weights[:3])
    desc = describe_on(impl, case, "forward", takes.dtype_for("bfloat16"), "NXC", weights_layout="OIX")
    (src, weights, _), _ = random_inputs(desc)
    src[:, 1::2] = np.nan
    result = Primitive(desc).execute(src, weights).astype(np.float32)
    assert np.isnan(result[:, 1::2]).all() and np.isfinite(result[:, ::2]).all()


@pytest.mark.parametrize("name", ["cpu:*", pytest.param("cuda:*", marks=pytest.mark.gpu)])
def test_inf_weights_meet_no_zeros_when_transposed(name):
    case = HARD["inf-weights-transpose"]
    result = convprim.conv_transpose(
        np.ones(case.src, np.float16), np.full(case.weights, np.inf, np.float16), impl=name
    )
    assert (result == np.inf).all()


@pytest.mark.without(*lacking("float32"))
def test_subnormal_weights(impl, takes):
    desc = describe_on(impl, HARD["denormal-pointwise"], "forward", "float32", takes.layout_for("NCX"))
    src = np.rint(3 * random(*desc.src.shape))
    weights = np.rint(999 * random(*desc.weights.shape)) * np.float32(2**-146)
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights), ulps=0)


@pytest.mark.without("cuda:sm90", *TMA_BOXES, *lacking("float16"))
def test_a_depthwise_sum_of_2809_halves(impl):
    case = HARD["half-long-sum"]
    result = convprim.conv(np.ones(case.src, np.float16), np.ones(case.weights, np.float16), groups=8, impl=impl)
    assert (result == 2808).all()  # the nearest float16


def test_an_identity_filter_is_exact_over_the_whole_range(impl, dtype):
    """Every finite bfloat16, which as float32 includes the subnormals and the largest exponent."""
    values = np.arange(2**16, dtype=np.uint16).view("bfloat16").astype(np.float32)
    finite = np.where(np.isfinite(values), values, 0).astype(dtype)
    assert testing.ulp_distance(*through_an_identity_filter(impl, finite)) == 0


@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_16_bit_results_are_rounded_once_to_nearest_even(impl, type_name):
    """Every 16-bit value, Inf and NaN included, times factors that reach ties, subnormals and overflow."""
    src = np.arange(2**16, dtype=np.uint16).view(type_name).reshape(1, -1, 1)
    weights = np.array([1, 1.5, 0.75, 1.25, 3, 2**-10, 0.3, 7], type_name).reshape(8, 1, 1)
    with np.errstate(all="ignore"):
        expected = (src.astype(np.float32) * weights.astype(np.float32).ravel()).astype(type_name)
    groups = 8 if impl in TMA_BOXES else 1  # TMA loads no single channel
    result = convprim.conv(src.repeat(groups, 2), weights, groups=groups, layout="NXC", impl=impl)
    testing.assert_close(result, expected, ulps=0)


@pytest.mark.without(*lacking("float16"))
@pytest.mark.parametrize("value", [1, 255])  # the second takes even a short sum past what float16 counts
def test_16_bit_sums_accumulate_in_float32(impl, takes, value):
    case = Case("long-sum", False, (1, 8, 53, 53), (1, 8, 53, 53))
    desc = describe_on(impl, case, "forward", "float16", takes.layout_for("NCX"), dst_dtype="float32")
    assert value * fan_in(desc) > 2048 or value == 1
    assert (Primitive(desc).execute(full(desc.src, value), full(desc.weights, 1)) == value * fan_in(desc)).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_nan_and_inf_reach_exactly_their_windows(impl, takes, dtype, layout, poison):
    case = Case("poisoned", False, (2, 45, 9, 11), (19, 45, 3, 3), {"padding": 1, "stride": (1, 2)})
    for pass_ in takes.passes:
        desc = describe_on(impl, case, pass_, dtype, layout)
        arrays, keywords = random_inputs(desc)
        data = keywords["src"] if pass_ == "backward_weights" else arrays[0]
        data.flat[[0, data.size // 3, -1]] = poison
        if pass_ == "forward":
            arrays[1] = np.abs(arrays[1])
        expected = testing.reference(desc, *arrays, **keywords)
        assert 0 < np.isfinite(results(expected)[0]).mean() < 1
        assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords), expected, desc.explain())
