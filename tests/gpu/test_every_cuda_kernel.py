"""The quick GPU tier: every CUDA kernel and its main variants against the reference, with few compiles."""

import itertools
import re
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from helpers import H100, check_against_reference, named

from convprim import ConvDesc, Primitive, Quant, Spec, post, testing
from convprim._registry import IMPLEMENTATIONS
from convprim._transfer import to_numpy
from convprim.cli import benchdnn
from convprim_conf.problem.problem import PASSES
from convprim_conf.runtime.abi import ffi
from convprim_gpu.runtime import kernel_cache
from convprim_gpu.sm90 import planner as cuda_sm90

FORWARD, DATA, WEIGHTS = ([pass_] for pass_ in PASSES)
MOST_SOURCES = 70  # at up to 1.1 s each
REORDER_UNITS = (1, 2, 4, 8)

DENSE = "mb3ic72ih13oc80kh3ph1"
STRIDED = "mb3ic72ih13oc80kh3sh2ph1"
DEEP = "mb1ic512ih4oc24kh3ph1"
POINTWISE = "mb3ic72ih12oc80kh1"
DEPTHWISE = "g24mb3ic24ih19oc24kh3sh2ph1"
GROUPED = "g10mb3ic80ih13oc80kh3sh2ph1"
STEM = "mb2ic3ih21oc16kh5sh2ph2"
BYTES = {"quant": Quant(src_zero_point=3, weights_zero_point=-2), "dst_dtype": "int32"}
# These variants win only on layers too large for a quick reference.
SM90_NUDGES = {
    "limbs-ahead": ("SPLITTING_SLOWDOWN", 1e4),
    "sliding": ("TILES", [tile for tile in cuda_sm90.TILES if tile.slides]),
}


class Variant(NamedTuple):
    impl: str
    subject: str
    layer: str
    pass_: str
    dtype: str
    layout: str
    options: dict
    shows: object  # says whether a conf is of this variant

    @property
    def name(self):
        return f"{self.impl}-{self.subject}-{self.pass_}"

    def describe(self, impl, monkeypatch):
        if self.subject in SM90_NUDGES:
            monkeypatch.setattr(cuda_sm90, *SM90_NUDGES[self.subject])
        is_float = "quant" not in self.options
        ops = [post.add("skip")] if is_float and self.pass_ == "forward" else []
        case = benchdnn.parse(self.layer)
        return case.describe(
            self.pass_, self.dtype, self.layout, bias=is_float, post_ops=ops, impl=impl, **self.options
        )


def variants(impl, subject, layer, passes, dtype, layout="NXC", shows=lambda conf: True, **options):
    return [Variant(f"cuda:{impl}", subject, layer, pass_, dtype, layout, options, shows) for pass_ in passes]


VARIANTS = [
    *variants("simt", "float32", STRIDED, PASSES, "float32"),
    *variants("simt", "split", DEEP, FORWARD, "float64", "NCX", lambda conf: conf.splits > 1),
    *variants("simt", "whole", POINTWISE, FORWARD, "float16", "NCX", lambda conf: conf.splits == 1, scratchpad_limit=0),
    *variants("simt", "complex", STEM, DATA, "complex64", padding_mode="reflect"),
    *variants("simt", "8-bit", STEM, FORWARD, "int8", **BYTES),
    *variants("sm90", "halves", STRIDED, PASSES, "bfloat16"),
    *variants(
        "sm90", "limbs", STRIDED, PASSES, "float32", shows=lambda conf: conf.limbs == 3 and not conf.splits_ahead
    ),
    *variants(
        "sm90", "limbs-ahead", "mb9ic120ih19oc128kh3ph1", WEIGHTS, "float32", shows=lambda conf: conf.splits_ahead
    ),
    *variants("sm90", "split", "mb8ic64ih40oc72kh1", WEIGHTS, "float16", shows=lambda conf: conf.splits > 1),
    *variants("sm90", "sliding", "mb2ic64ih13oc64kh3ph1", PASSES, "float16", shows=lambda conf: conf.slide),
    *variants("sm90", "planes", POINTWISE, PASSES, "float16", "NCX", lambda conf: conf.padded_plane),
    *variants("sm90", "planes-of-limbs", POINTWISE, FORWARD, "float32", "NCX", lambda conf: conf.padded_plane),
    *variants("sm90", "reordered", DENSE, FORWARD, "bfloat16", "NCX", lambda conf: not conf.padded_plane),
    *variants("sm90", "8-bit", DENSE, FORWARD, "int8", **BYTES),
    *variants("sm80", "bundles", GROUPED, PASSES, "bfloat16"),
    *variants("sm80", "limbs", STRIDED, PASSES, "float32", "NCX", lambda conf: conf.limbs == 3),
    *variants("sm80", "merged-taps", STEM, FORWARD, "float16", padding_mode="reflect"),
    *variants("sm80", "8-bit", DENSE, FORWARD, "int8", **BYTES),
    *variants("depthwise", "halves", DEPTHWISE, PASSES, "float16"),
    *variants("depthwise", "float32", "g24mb3ic24ih19oc24kh5ph2", FORWARD, "float32"),
    *variants("narrow", "groups", GROUPED, PASSES, "bfloat16"),
    *variants("narrow", "volume", "mb2ic16id7oc24kd3pd1", FORWARD, "float16"),
    *variants("filter", "image", "g3mb2ic3ih70oc3kh5ph2", FORWARD, "float32", "NCX"),
    *variants("filter", "volume", "mb2ic1id11oc1kd3pd1", FORWARD, "float64", "NCX", padding_mode="wrap"),
    *variants("direct", "lanewise", DEPTHWISE, PASSES, "bfloat16", shows=lambda conf: conf.block.lanewise),
    *variants("direct", "few-channels", STEM, FORWARD + WEIGHTS, "float32", "NCX", padding_mode="symmetric"),
]


@pytest.mark.parametrize("variant", [pytest.param(one, marks=pytest.mark.gpu(one.impl)) for one in VARIANTS], ids=named)
def test_a_variant_agrees_with_the_reference(variant, monkeypatch):
    desc = variant.describe(variant.impl, monkeypatch)
    assert desc.impl == variant.impl and variant.shows(desc.conf), desc.explain()
    check_against_reference(desc)
    check_against_reference(desc, seed=7, packed=True)


@pytest.mark.gpu
@pytest.mark.parametrize("unit", REORDER_UNITS)
def test_reorder_moves_elements_of_each_size(unit, cupy):
    """A view leaves the GPU by way of a dense copy, with or without a transposition."""
    dtype = {1: "int8", 2: "float16", 4: "float32", 8: "float64"}[unit]
    host = testing.fill(Spec((3, 37, 70), dtype))
    for view_of in (lambda array: array[:, ::-1, ::3], lambda array: array.transpose(0, 2, 1)):
        np.testing.assert_array_equal(to_numpy("view", view_of(cupy.asarray(host))), view_of(host))


@pytest.mark.gpu
def test_write_words_brings_a_calls_per_channel_values():
    src, weights = testing.fill(Spec((2, 8, 9), "int8")), testing.fill(Spec((24, 8, 3), "int8"))
    desc = ConvDesc(src, weights, quant=Quant(), dst_dtype="int32", impl="cuda:simt")
    assert "weights_zero_point" in [region.name for region in desc.conf.scratch.regions]
    quant = Quant(weights_zero_point=np.arange(24) - 9)
    expected = testing.reference(desc, src, weights, quant=quant)
    testing.assert_close(Primitive(desc).execute(src, weights, quant=quant), expected, ulps=0)


def with_includes(name, files):
    included = re.findall(r'#include "(.+)"', files[name])
    return {name}.union(*(with_includes(other, files) for other in included if other in files))


def kernel_entries():
    """(file, entry) for each .cu file, with the entries that its headers bring."""
    files = kernel_cache.headers()
    macros = re.findall(r"#define (\w+) .*__global__", "\n".join(files.values()))
    marker = rf"\b(?:{'|'.join(['__global__', *macros])})\b"
    entries = set()
    for name in (name for name in files if name.endswith(".cu")):
        text = re.sub(r"#define.*|//.*", "", "\n".join(files[part] for part in with_includes(name, files)))
        found = re.findall(rf"{marker}\s+(?:void\s+)?(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", text)
        assert 0 < len(found) == len(re.findall(marker, text)), f"can't read the entries of {name}"
        entries.update(itertools.product([name], found))
    return entries


def loaded_on_an_h100(variant):
    """(source, entry) for each kernel that the variant launches."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        problem = variant.describe("cpu:reference", monkeypatch)._problem
        implementation = next(one for one in IMPLEMENTATIONS if one.name == variant.impl)
        conf = implementation.plan(problem, H100, variant.options.get("scratchpad_limit"))
    assert variant.shows(conf), variant.name
    loaded = []

    def function(source, entry, shared_bytes=0):
        if entry != "simt_reduce" or conf.splits > 1:  # the one that is loaded even where it is not launched
            loaded.append((source, entry))
        return ffi.NULL

    device = SimpleNamespace(function=function, facts=H100, context=ffi.NULL, reorder_kernels=[{}])
    implementation.build(problem, conf, device)
    return loaded


def test_the_tier_reaches_every_entry_with_few_compiles():
    loaded = [pair for variant in VARIANTS for pair in loaded_on_an_h100(variant)]
    reached = {(re.findall(r'#include "(.+\.cu)"', source)[0], entry) for source, entry in loaded}
    reached |= {("reorder.cu", entry) for entry in ("write_words", *(f"reorder_{unit}" for unit in REORDER_UNITS))}
    assert reached == kernel_entries()
    assert len({source for source, _ in loaded}) + 2 <= MOST_SOURCES  # with reorder.cu and write_words' layer
