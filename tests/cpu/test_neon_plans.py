"""The plans for Graviton and Grace, on any machine. `.ci/arm` runs their kernels."""

import dataclasses
import itertools

import pytest
from helpers import problem

from convprim._registry import IMPLEMENTATIONS
from convprim.cli.sets import workloads
from convprim_conf.planning import ISAS, Cpu
from convprim_conf.problem import PASSES, nbytes
from convprim_conf.runtime import WORKING_BYTES
from convprim_cpu.direct import planner as direct
from convprim_cpu.isa import isa_constant
from convprim_cpu.micro.tiles import TILE_ROWS
from convprim_cpu.rates import rates_of

GRAVITON2, GRAVITON4 = Cpu("neon", 64, 1 << 20), Cpu("neon", 96, 2 << 20, has_vnni=True)
LAYER = "mb8ic256ih28oc256kh3ph1"


def test_a_tile_fits_the_registers_and_keeps_the_multipliers_busy():
    vectors, rates = isa_constant(GRAVITON4, "kTileVectors"), rates_of(GRAVITON4)
    assert rates.products_per_cycle * rates.sum_latency_cycles <= TILE_ROWS * vectors <= 32 - vectors - 1


def test_a_deep_layer_is_estimated_a_little_below_the_peak():
    one, rates = problem(LAYER), rates_of(GRAVITON4)
    seconds = direct.method(one, dataclasses.replace(GRAVITON4, threads=1)).plan(None).seconds
    assert 0.8 < one.geometry.flops / seconds / (rates.clock_hz * 4 * rates.vector_flops_per_cycle) < 1


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (LAYER, "broadcast"),
        ("ic64ih56oc1kh3", "dot"),
        ("g32ic128ih56oc128kh3", "shuffled"),
        ("ic64ih56oc4kh3", "repeated"),
    ],
)
def test_each_form_has_its_layers(text, form):
    assert direct.method(problem(text), GRAVITON4).form == form


def test_bytes_go_four_at_a_time_only_with_i8mm():
    assert [direct.method(problem(LAYER, dtype="int8"), cpu).word_values for cpu in (GRAVITON2, GRAVITON4)] == [2, 4]


def test_packed_weights_are_told_from_those_of_other_instruction_sets():
    formats = {direct.method(problem(LAYER), Cpu(isa, 1, 1 << 20)).packed_format for isa in ISAS}
    assert len(formats) == len(ISAS)


@pytest.mark.parametrize("cpu", [GRAVITON2, GRAVITON4], ids=["graviton2", "graviton4"])
def test_resnet_is_planned_within_the_bounds_on_scratch_and_time(cpu):
    tuned = [one for one in IMPLEMENTATIONS if one.name in ("cpu:direct", "cpu:gemm")]
    for case, pass_, implementation in itertools.product(workloads("cpu")["resnet50"], PASSES, tuned):
        one = problem(case, pass_)
        conf = implementation.plan(one, cpu, None)
        assert conf.isa == "neon"
        assert conf.scratch.nbytes <= WORKING_BYTES + nbytes(one.weights)
        assert conf.seconds >= implementation.least_seconds(one, cpu) * (1 - 1e-9)
