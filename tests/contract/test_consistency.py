"""The variants of the `impl` fixture against the reference, and against each other."""

import itertools
import re

import numpy as np
import pytest
from helpers import (
    CPU_AND_CUDA,
    FLOATS,
    H100,
    TENSOR_CORES,
    TMA_BOXES,
    assert_results_close,
    check_against_reference,
    errors,
    hard_cases,
    problem,
    random_cases_for,
)

import convprim
from convprim import Spec, testing
from convprim.cli.cases import Case, arranged
from convprim.cli.check import capped_at, variants
from convprim.cli.random_problems import random_cases, random_inputs
from convprim.cli.repertoires import REPERTOIRES, describe_on, reshaped
from convprim_conf.planning import Declined
from convprim_conf.problem import PASSES
from convprim_conf.problem.problem import kernel_axes
from convprim_gpu.sm80 import planner as cuda_sm80
from convprim_gpu.sm90 import planner as cuda_sm90

WEIGHTS_LAYOUTS = {False: ("OIX", "OXI", "XIO"), True: ("IOX", "IXO", "XOI")}


def in_weights_layout(desc, index):
    old, new = desc._problem.weights_layout, WEIGHTS_LAYOUTS[desc._problem.transposed][index]
    order = WEIGHTS_LAYOUTS[desc._problem.transposed][0]
    shape = [desc.weights.shape[axis] for axis in kernel_axes(old, desc._problem.rank) if axis is not None]
    return desc.replace(weights=Spec(arranged(tuple(shape), order, new), desc.weights.dtype), weights_layout=new)


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize("wanted", FLOATS)
def test_random_problems(impl, takes, wanted, layout):
    for index, case in enumerate(random_cases_for(impl, FLOATS.index(wanted), 24)):
        for pass_ in takes.passes:
            desc = describe_on(impl, case, pass_, takes.dtype_for(wanted), layout, bias=index % 2 == 0)
            check_against_reference(in_weights_layout(desc, index % 3), index, packed=index % 4 >= 2)


@pytest.mark.parametrize("part", range(3))
def test_hard_cases(impl, takes, part):
    for case, wanted, layout in hard_cases()[part::3]:
        # On tensor cores, test_quantised.py has the 8-bit inputs.
        type_name = "bfloat16" if impl in TENSOR_CORES and wanted not in FLOATS else takes.dtype_for(wanted)
        is_float = type_name in FLOATS
        for pass_ in takes.passes if is_float else ["forward"]:
            check_against_reference(describe_on(impl, case, pass_, type_name, takes.layout_for(layout), bias=is_float))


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
def test_problems_of_many_blocks(impl, takes, dtype, layout):
    for case in BLOCKED:
        for pass_ in takes.passes:
            desc = describe_on(impl, case, pass_, dtype, layout, bias=True)
            if impl == "cpu:winograd":  # whose promise, for sums this long, is on the L2 error
                assert max(errors(desc)) <= 1e-5, desc.explain()
            else:
                check_against_reference(desc)


@pytest.mark.parametrize(
    ("planner", "reasons"), [(cuda_sm90, "TMA|groups need"), (cuda_sm80, "too large for shared memory")]
)
def test_tensor_cores_need_a_case_reshaped_only_for_their_stated_limits(planner, reasons):
    """Else a planner that began to decline too much would go unnoticed."""
    cases = [*BLOCKED, *(case for case, _, _ in hard_cases()), *random_cases(0, 24)]
    forms = itertools.cycle(itertools.product(("bfloat16", "float32"), ("NXC", "NCX")))
    for case, pass_ in itertools.product(cases, PASSES):
        try:
            planner.plan(problem(case, pass_, *next(forms)), H100, None)
        except Declined as reason:
            assert case not in BLOCKED and re.search(reasons, str(reason)), f"{case.name} {pass_}: {reason}"


MIXED = [
    Case("dense", False, (2, 24, 9, 8), (20, 24, 3, 3)),
    Case("whole-lines", False, (2, 64, 9, 8), (64, 64, 3, 3), {"padding": 1}),
    Case("depthwise", False, (2, 32, 9, 8), (32, 1, 3, 3), {"groups": 32}),
    Case("transposed", True, (2, 32, 5, 4), (32, 8, 2, 2), {"stride": 2, "groups": 2}),
]


@pytest.mark.without("cpu:winograd", "cpu:fft", "cuda:fft")
@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_float32_dst_and_bias_beside_16_bit_inputs(impl, type_name):
    """The backward passes then read a float32 grad_dst, which some decline."""
    for case, pass_ in itertools.product(MIXED, PASSES[:1] if impl in (*TENSOR_CORES, *TMA_BOXES) else PASSES):
        desc = describe_on(impl, case, pass_, type_name, "NXC", bias=True, dst_dtype="float32")
        assert desc.dst.dtype == np.float32
        check_against_reference(desc.replace(bias=convprim.Spec(desc.bias.shape, "float32")))


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
@pytest.mark.parametrize("type_name", ["float32", "bfloat16"])
def test_implementations_give_the_same_bits_when_sums_are_exact(backend, type_name):
    for name, isa in variants(backend):
        takes = REPERTOIRES[name]
        passes = takes.passes if takes.algorithm == "direct" and type_name in takes.dtypes else ()
        for case, pass_ in itertools.product(random_cases_for(name, seed=11, count=12), passes):
            with capped_at(isa):
                desc = describe_on(name, case, pass_, type_name, "NXC")
            arrays, keywords = random_inputs(desc)
            arrays = [None if array is None else np.rint(array) for array in arrays]
            keywords = {name: np.rint(array) for name, array in keywords.items() if name != "operands"}
            expected = convprim.Primitive(desc.replace(impl="cpu:reference")).execute(*arrays, **keywords)
            actual = convprim.Primitive(desc).execute(*arrays, **keywords)
            assert_results_close(actual, expected, desc.explain(), ulps=0)


@pytest.mark.without("cuda:filter", "cpu:fft", "cuda:fft")
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_the_three_passes_are_adjoint(impl, takes, layout):
    """<conv(x, w), g> = <x, backward_data(g, w)> = <w, backward_weights(g, x)>."""
    type_name = takes.dtype_for("float64")
    tolerance = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2e-2}[type_name]
    for case in random_cases_for(impl, seed=5, count=20):
        desc = describe_on(impl, reshaped(impl, case, "forward", type_name, layout), "forward", type_name, layout)
        x, w, g = (testing.fill(spec, seed=seed) for seed, spec in enumerate((desc.src, desc.weights, desc.dst)))
        pairs = [
            (convprim.Primitive(desc).execute(x, w), g),
            (convprim.Primitive(desc.backward_data()).execute(g, weights=w), x),
            (convprim.Primitive(desc.backward_weights()).execute(g, src=x)[0], w),
        ]
        terms = [a.astype(np.float64) * b.astype(np.float64) for a, b in pairs]
        scale = max(np.linalg.norm(term.ravel()) for term in terms)
        assert np.ptp([term.sum() for term in terms]) <= tolerance * scale, desc.explain()


def test_complex_numbers_in_the_microkernel(isa):
    for index, case in enumerate([*random_cases(seed=3, count=12), *BLOCKED[:2]]):
        for pass_ in PASSES:
            layout, type_name = ("NCX", "NXC")[index % 2], ("complex64", "complex128")[index % 3 == 0]
            check_against_reference(case.describe(pass_, type_name, layout, impl="cpu:im2col"))


EMPTY = Case("empty", False, (0, 8, 6, 7), (5, 8, 3, 3))


@pytest.mark.without(*TMA_BOXES)
def test_an_empty_batch_gives_an_empty_output(impl, dtype):
    desc = describe_on(impl, EMPTY, "forward", dtype, "NCX")
    (src, weights, _), _ = random_inputs(desc)
    dst = convprim.conv(src, weights, groups=desc._problem.groups, algorithm=desc._problem.algorithm, impl=impl)
    assert dst.shape == (0, len(weights), 4, 5)


def check_zero_gradients(dtype, **keywords):
    dst, src, shape = np.empty((0, 5, 4, 5), dtype), np.empty(EMPTY.src, dtype), EMPTY.weights
    gradients = convprim.conv_backward_weights(dst, src=src, weights_shape=shape, bias=True, **keywords)
    assert [(array.shape, array.any()) for array in gradients] == [(shape, False), ((5,), False)]


@pytest.mark.without("cuda:sm90", "cuda:filter", "cpu:fft", "cuda:fft", *TMA_BOXES)
def test_an_empty_batch_gives_zero_gradients(impl, takes, dtype):
    check_zero_gradients(dtype, impl=impl, algorithm=takes.algorithm)


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_dispatch_finds_a_kernel_for_the_gradients_of_an_empty_batch(backend):
    for dtype in ("float32", "bfloat16"):
        check_zero_gradients(dtype, backend=backend)


@pytest.mark.parametrize("impl_name", ["cpu:gemm", "cpu:direct", pytest.param("cuda:simt", marks=pytest.mark.gpu)])
def test_the_largest_steps(impl_name):
    step = 2**31 - 1
    case = Case("far", False, (2, 3, 5, 4), (4, 3, 2, 2), {"stride": step, "dilation": (step, 1)})
    case.options["padding"] = ((step, step), (step, 0))
    for pass_ in PASSES:
        check_against_reference(case.describe(pass_, "float32", "NCX", impl=impl_name, bias=True))


def test_a_batch_past_65535(impl, takes, dtype):
    case = Case("long-batch", False, (70001, 2, 3), (3, 2, 2))
    for pass_ in takes.passes:
        check_against_reference(describe_on(impl, case, pass_, dtype, takes.layout_for("NCX")))
