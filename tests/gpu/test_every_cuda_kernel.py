"""The quick GPU tier: every CUDA kernel and its main variants against the reference, with few compiles."""

import itertools
import re

import numpy as np
import pytest
from gpu_helpers import BY_NAME, KERNEL_FILES, SAMPLES, change_rates, describe, kernel_file, loaded_kernels
from helpers import H100, check_against_reference

from convprim import ConvDesc, Primitive, Quant, Spec, testing
from convprim._transfer import to_numpy
from convprim_conf.planning import Sample
from convprim_conf.problem import PASSES
from convprim_gpu.runtime import kernel_cache
from convprim_gpu.runtime.device import REORDER_SOURCE
from convprim_gpu.sm90 import planner as cuda_sm90

MOST_SOURCES = 70  # at up to 1.1 s each
REORDER_UNITS = (1, 2, 4, 8)
MACRO_OF_AN_ENTRY = r"#define (\w+) .*__global__"

# These variants win only on layers too large for a quick reference, so they need a nudge.
LIMBS_AHEAD = Sample("limbs-ahead", "mb9ic120ih19oc128kh3ph1", "float32", lambda conf: conf.operands.splits_ahead)
SLIDING = Sample("sliding", "mb2ic64ih13oc64kh3ph1", "float16", lambda conf: conf.slide)
PAIRED = Sample("paired", "mb9ic200ih19oc232kh1", "bfloat16", lambda conf: conf.schedule.tile.paired)
VARIANTS = [
    *SAMPLES,
    *(("cuda:sm90", sample, "backward_weights") for sample in (LIMBS_AHEAD, PAIRED)),
    *(("cuda:sm90", SLIDING, pass_) for pass_ in PASSES),
]


def nudge(sample, monkeypatch):
    if sample is LIMBS_AHEAD:
        change_rates(monkeypatch, sm90_splitting_b_slowdown=1e4)
    if sample is SLIDING:
        monkeypatch.setattr(cuda_sm90, "TILES", [tile for tile in cuda_sm90.TILES if tile.slides])
    if sample is PAIRED:
        monkeypatch.setattr(cuda_sm90, "TILES", [tile for tile in cuda_sm90.TILES if tile.paired])


@pytest.mark.parametrize(
    ("name", "sample", "pass_"),
    [pytest.param(*one, marks=pytest.mark.gpu(one[0]), id=f"{one[0]}-{one[1].subject}-{one[2]}") for one in VARIANTS],
)
def test_a_variant_agrees_with_the_reference(name, sample, pass_, monkeypatch):
    nudge(sample, monkeypatch)
    desc = describe(sample, pass_, name)
    assert desc.impl == name and sample.shows(desc.conf), desc.explain()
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


def kernel_entries():
    """(file, entry) for each .cu file, with the entries that its headers bring."""
    entries = set()
    for name in KERNEL_FILES:
        whole = "\n".join(kernel_cache.headers(f'#include "{name}"').values())
        marker = rf"\b(?:{'|'.join(['__global__', *re.findall(MACRO_OF_AN_ENTRY, whole)])})\b"
        text = re.sub(r"#define.*|//.*", "", whole)
        found = re.findall(rf"{marker}\s+(?:void\s+)?(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", text)
        assert 0 < len(found) == len(re.findall(marker, text)), f"can't read the entries of {name}"
        entries.update(itertools.product([name], found))
    return entries


def launched_on_an_h100(name, sample, pass_):
    with pytest.MonkeyPatch.context() as monkeypatch:
        nudge(sample, monkeypatch)
        problem = describe(sample, pass_, "cpu:reference")._problem
        conf = BY_NAME[name].plan(problem, H100, sample.options.get("scratchpad_limit"))
    assert sample.shows(conf), (name, sample.subject, pass_)
    # This one is loaded even where it is not launched.
    return [pair for pair in loaded_kernels(name, problem, conf, H100) if pair[1] != "simt_reduce" or conf.splits > 1]


def test_the_tier_reaches_every_entry_with_few_compiles():
    loaded = [pair for variant in VARIANTS for pair in launched_on_an_h100(*variant)]
    reached = {(kernel_file(source), entry) for source, entry in loaded}
    reached |= {
        (kernel_file(REORDER_SOURCE), entry)
        for entry in ("write_words", *(f"reorder_{unit}" for unit in REORDER_UNITS))
    }
    assert reached == {pair for pair in kernel_entries() if "/stencil/" not in pair[0]}  # which test_stencils.py runs
    assert len({source for source, _ in loaded}) + 2 <= MOST_SOURCES  # with reorder.cu and write_words' layer
