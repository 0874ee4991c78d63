"""The variants of the `impl` fixture against the reference, and against each other."""

import itertools

import numpy as np
import pytest
from helpers import (
    FLOATS,
    TENSOR_CORES,
    assert_results_close,
    check_against_reference,
    describe,
    hard_cases,
    random,
)

import convprim
from convprim import testing
from convprim.cli.cases import Case
from convprim.cli.check import capped_at, variants
from convprim.cli.random_problems import random_cases, random_inputs
from convprim.conf.problem import PASSES

WEIGHTS_LAYOUTS = {False: ("OIX", "OXI", "XIO"), True: ("IOX", "IXO", "XOI")}


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("type_name", FLOATS)
def test_random_problems(impl, type_name, layout):
    seed = FLOATS.index(type_name)
    if impl in TENSOR_CORES and type_name == "float64":
        type_name = "bfloat16"
    checked = 0
    for index, case in enumerate(random_cases(seed, 24)):
        keywords = {"bias": index % 2 == 0, "weights_layout": WEIGHTS_LAYOUTS[case.transposed][index % 3]}
        for pass_ in PASSES:
            if desc := describe(case, pass_, type_name, layout, impl, **keywords):
                check_against_reference(desc, index, packed=index % 4 >= 2)
                checked += 1
    assert checked >= 8


@pytest.mark.parametrize("part", range(3))
def test_hard_cases(impl, part):
    checked = 0
    for case, type_name, layout in hard_cases()[part::3]:
        if impl in TENSOR_CORES and type_name not in ("float16", "float32"):
            type_name = "bfloat16"
        is_float = type_name in FLOATS
        for pass_ in PASSES if is_float else ["forward"]:
            if desc := describe(case, pass_, type_name, layout, impl, bias=is_float):
                check_against_reference(desc)
                checked += 1
    assert checked >= 8


# Big enough for several blocks on every axis of the plans.
BLOCKED = [
    Case("deep", False, (2, 160, 9, 11), (200, 160, 3, 3), {"padding": 1}),
    Case("wide", False, (3, 24, 70, 90), (40, 24, 3, 3), {"padding": 1, "stride": (2, 1)}),
    Case("pointwise", False, (3, 1100, 15, 14), (1060, 1100, 1, 1)),
    Case("one-block", False, (1, 128, 7, 7), (256, 128, 3, 3), {"padding": 1}),
    Case("groups", False, (2, 192, 20, 20), (192, 64, 3, 3), {"groups": 3, "dilation": 2}),
    Case("long", False, (1, 16, 30000), (16, 16, 3), {"padding": "causal", "dilation": 500}),
    Case("upsampling", True, (2, 48, 12, 13, 14), (48, 24, 2, 4, 3), {"stride": 2, "padding": (0, 1, 1)}),
]


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_problems_of_many_blocks(impl, dtype, layout):
    for case in BLOCKED:
        for pass_ in PASSES:
            check_against_reference(case.describe(pass_, dtype, layout, impl=impl, bias=True))


MIXED = [
    Case("dense", False, (2, 24, 9, 8), (20, 24, 3, 3)),
    Case("whole-lines", False, (2, 64, 9, 8), (64, 64, 3, 3), {"padding": 1}),
    Case("depthwise", False, (2, 32, 9, 8), (32, 1, 3, 3), {"groups": 32}),
    Case("transposed", True, (2, 32, 5, 4), (32, 8, 2, 2), {"stride": 2, "groups": 2}),
]


@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_float32_dst_and_bias_beside_16_bit_inputs(impl, type_name):
    """The backward passes then read a float32 grad_dst, which some must leave to the fallback."""
    listed = f"{impl},{'cuda:simt' if impl.startswith('cuda') else 'cpu:gemm'}"
    for case, pass_ in itertools.product(MIXED, PASSES):
        desc = case.describe(pass_, type_name, "NXC", bias=True, dst_dtype="float32", impl=listed)
        assert desc.dst.dtype == np.float32
        check_against_reference(desc.replace(bias=convprim.Spec(desc.bias.shape, "float32")))


@pytest.mark.parametrize("backend", ["cpu", pytest.param(None, id="all", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("type_name", ["float32", "bfloat16"])
def test_implementations_give_the_same_bits_when_sums_are_exact(backend, type_name):
    for case, pass_ in itertools.product(random_cases(seed=11, count=12), PASSES):
        desc = case.describe(pass_, type_name, "NXC", impl="cpu:reference")
        arrays, keywords = random_inputs(desc)
        arrays = [None if array is None else np.rint(array) for array in arrays]
        keywords = {name: np.rint(array) for name, array in keywords.items() if name != "operands"}
        outcomes = [convprim.Primitive(desc).execute(*arrays, **keywords)]
        for name, isa in variants(backend):
            with capped_at(isa):
                other = describe(case, pass_, type_name, "NXC", name)
                outcomes += [convprim.Primitive(other).execute(*arrays, **keywords)] if other else []
        assert len(outcomes) > 1
        for one, other in itertools.pairwise(outcomes):
            assert_results_close(one, other, desc.explain(), ulps=0)


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_the_three_passes_are_adjoint(impl, layout):
    """<conv(x, w), g> = <x, backward_data(g, w)> = <w, backward_weights(g, x)>."""
    type_name, tolerance = ("bfloat16", 2e-2) if impl in TENSOR_CORES else ("float64", 1e-12)
    listed = f"{impl},{'cuda:simt' if impl.startswith('cuda') else 'cpu:gemm'}"
    for case in random_cases(seed=5, count=20):
        desc = case.describe("forward", type_name, layout, impl=listed)
        x, w, g = (testing.fill(spec, seed=seed) for seed, spec in enumerate((desc.src, desc.weights, desc.dst)))
        pairs = [
            (convprim.Primitive(desc).execute(x, w), g),
            (convprim.Primitive(desc.backward_data()).execute(g, weights=w), x),
            (convprim.Primitive(desc.backward_weights()).execute(g, src=x)[0], w),
        ]
        terms = [a.astype(np.float64) * b.astype(np.float64) for a, b in pairs]
        scale = max(np.linalg.norm(term.ravel()) for term in terms)
        assert np.ptp([term.sum() for term in terms]) <= tolerance * scale, desc.explain()


def test_gemm_without_a_blas(isa, no_blas):
    for index, case in enumerate([*random_cases(seed=3, count=12), *BLOCKED[:2]]):
        for pass_ in PASSES:
            layout, type_name = ("NCX", "NXC")[index % 2], ("float32", "float64")[index % 3 == 0]
            check_against_reference(case.describe(pass_, type_name, layout, impl="cpu:gemm"))


def test_an_empty_batch_gives_empty_outputs_and_zero_gradients(impl, dtype):
    src, weights = random(0, 8, 6, 7, dtype=dtype), random(5, 8, 3, 3, dtype=dtype)
    dst = convprim.conv(src, weights, impl=impl)
    assert dst.shape == (0, 5, 4, 5)
    backend = impl.partition(":")[0]
    gradients = convprim.conv_backward_weights(dst, src=src, weights_shape=weights.shape, bias=True, backend=backend)
    assert [(array.shape, array.any()) for array in gradients] == [(weights.shape, False), ((5,), False)]


@pytest.mark.parametrize("impl_name", ["cpu:gemm", "cpu:direct", pytest.param("cuda:simt", marks=pytest.mark.gpu)])
def test_the_largest_steps(impl_name):
    step = 2**31 - 1
    case = Case("far", False, (2, 3, 5, 4), (4, 3, 2, 2), {"stride": step, "dilation": (step, 1)})
    case.options["padding"] = ((step, step), (step, 0))
    for pass_ in PASSES:
        check_against_reference(case.describe(pass_, "float32", "NCX", impl=impl_name, bias=True))


def test_a_batch_past_65535(impl, dtype):
    case = Case("long-batch", False, (70001, 2, 3), (3, 2, 2))
    for pass_ in PASSES:
        check_against_reference(case.describe(pass_, dtype, "NCX", impl=impl))
