"""Every kernel on allocations of exactly the arrays' sizes, so that `.ci/sanitize-cuda` sees any stray access."""

import pytest
from helpers import assert_results_close

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases, random_inputs
from convprim.cli.repertoires import REPERTOIRES, describe_on
from convprim_gpu.sm90 import planner as cuda_sm90

pytestmark = pytest.mark.gpu

CASES = [
    *random_cases(seed=71, count=5),
    Case("tiles", False, (3, 136, 9, 11), (264, 136, 3, 2), {"padding": 1, "stride": (1, 2)}),
    Case("depthwise", False, (2, 24, 9, 11), (24, 1, 5, 3), {"padding": 2, "stride": 2, "groups": 24}),
    Case("filter", False, (2, 2, 4, 37, 70), (2, 1, 3, 4, 5), {"padding": 2, "groups": 2}),
    Case("stem", False, (2, 3, 13, 15), (16, 3, 5, 5), {"padding": 2, "stride": 2}),
    Case("sliding", False, (2, 64, 11, 13), (64, 64, 2, 3), {"padding": 1}),
    Case("groups", False, (2, 80, 9, 11), (40, 8, 3, 3), {"padding": 1, "groups": 10}),
    Case("split", False, (2, 64, 40, 41), (8, 64, 1, 1)),
    Case("planes", False, (3, 75, 10, 12), (70, 75, 1, 1)),
]
QUANT = convprim.Quant(src_zero_point=3, weights_zero_point=-2)
FORMS = {
    "float32": ("float32", "NXC", {"impl": "cuda:simt"}),
    "channels-first": ("float64", "NCX", {"impl": "cuda:simt"}),
    "tensor-cores": ("bfloat16", "NXC", {"impl": "cuda:sm90"}),
    "tensor-cores-reordered": ("float16", "NCX", {"impl": "cuda:sm90"}),
    "limbs-channels-first": ("float32", "NCX", {"impl": "cuda:sm90"}),
    "sliding": ("bfloat16", "NXC", {"impl": "cuda:sm90"}),
    "paired": ("bfloat16", "NXC", {"impl": "cuda:sm90"}),
    "limbs": ("float32", "NXC", {"impl": "cuda:sm90"}),
    "patches": ("bfloat16", "NXC", {"impl": "cuda:sm80"}),
    "gathered-limbs": ("float32", "NCX", {"impl": "cuda:sm80"}),
    "direct": ("bfloat16", "NXC", {"impl": "cuda:direct"}),
    "direct-planes": ("float32", "NCX", {"impl": "cuda:direct"}),
    "direct-mirrored": ("float32", "NCX", {"impl": "cuda:direct", "padding_mode": "symmetric"}),
    "filter": ("float32", "NCX", {"impl": "cuda:filter"}),
    "filter-wrapped": ("float64", "NCX", {"impl": "cuda:filter", "padding_mode": "wrap"}),
    "depthwise": ("float16", "NXC", {"impl": "cuda:depthwise"}),
    "narrow": ("bfloat16", "NXC", {"impl": "cuda:narrow"}),
    "reflected": ("complex64", "NXC", {"impl": "cuda:simt", "padding_mode": "reflect"}),
    **{
        f"quantised-{name}": ("int8", "NXC", {"quant": QUANT, "impl": f"cuda:{name}"})
        for name in ("simt", "sm80", "sm90")
    },
}


@pytest.fixture
def unpooled(cupy):
    with cupy.cuda.using_allocator(None):
        yield cupy


@pytest.mark.parametrize("form", FORMS)
def test_within_bounds(form, unpooled, monkeypatch):
    cases = CASES
    if form == "sliding":
        cases = [case for case in CASES if case.name in ("sliding", "groups")]  # with three taps along w
        monkeypatch.setattr(cuda_sm90, "TILES", [tile for tile in cuda_sm90.TILES if tile.slides])
    dtype, layout, keywords = FORMS[form]
    takes = REPERTOIRES[keywords["impl"]]
    passes = takes.padding_mode_passes if "padding_mode" in keywords else takes.passes
    if form == "paired":
        cases, passes = [case for case in CASES if case.name in ("tiles", "planes")], ["backward_weights"]
        monkeypatch.setattr(cuda_sm90, "TILES", [tile for tile in cuda_sm90.TILES if tile.paired])
    for case in (case for case in cases if not (case.transposed and "padding_mode" in keywords)):
        for pass_ in ["forward"] if "quant" in keywords else passes:
            ops = [post.add("skip"), post.prelu("slope")] if pass_ == "forward" and dtype != "complex64" else []
            options = {"device": "cuda", "bias": "quant" not in keywords, "post_ops": ops, **keywords}
            desc = describe_on(options.pop("impl"), case, pass_, dtype, layout, **options)
            arrays, named = random_inputs(desc)
            scratchpad = unpooled.empty(desc.scratchpad_bytes, "uint8")
            result = convprim.Primitive(desc).execute(*arrays, **named, scratchpad=scratchpad)
            assert_results_close(result, testing.reference(desc, *arrays, **named), desc.explain())
