"""cpu:direct on words of several values: AVX-512's products of bfloat16, AMX, and the stand-in for AMX."""

import dataclasses

import numpy as np
import pytest
from helpers import assert_results_close, check_after_poisoning, check_against_reference, problem

import convprim
from convprim import Quant, post, testing
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_cases, random_inputs
from convprim_conf.planning import Cpu
from convprim_conf.problem import BFLOAT16, PASSES
from convprim_cpu.direct import planner
from convprim_cpu.runtime import processor

LAYERS = [
    "mb3ic64ih9iw21oc80kh3kw3ph1pw1",
    "mb4ic37ih11oc21kh3sh2ph1",
    "mb1ic96ih12oc40kh1sh2",
    "g3mb5ic30iw50oc57kw4sw3dw1pw2",
    "mb2ic6id5oc34kd3pd1",
    "mb2ic3ih20oc16kh7sh2ph3",
]


@pytest.fixture(params=["dots", "amx", "stand_in", "stand_in generic"])
def unit(request, monkeypatch):
    """Plans use it whatever it costs. Returns the `tile_unit` that they must then have."""
    name, *isa = request.param.split()
    real = processor.facts("amx" if name == "amx" else isa[0] if isa else None)
    if name != "stand_in" and not (real.tile_unit if name == "amx" else real.has_bfloat16_dots):
        pytest.skip(f"this CPU lacks {name}")
    facts, methods = dataclasses.replace(real, tile_unit=None if name == "dots" else name), planner._methods
    monkeypatch.setattr(processor, "facts", lambda _, threads=None: dataclasses.replace(facts, threads=threads or 2))
    monkeypatch.setattr(planner, "_methods", lambda *given: [*methods(*given)][-1:])
    return facts.tile_unit


def describe(layer, pass_, dtype, unit, layout="NXC", **keywords):
    case = benchdnn.parse(layer) if isinstance(layer, str) else layer
    desc = case.describe(pass_, dtype, layout, impl="cpu:direct", **keywords)
    conf = desc.conf
    while hasattr(conf, "inner"):
        conf = conf.inner
    g, method = desc._problem.geometry, conf.method
    is_single = unit is None and (g.batch if pass_ == "backward_weights" else desc._problem.gemm_channels[0]) <= 1
    assert method.tile_unit == unit and (method.word_values > 1 or is_single)
    return desc


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("layout", ["NXC", "NCX"])
def test_every_pass_in_bfloat16(unit, layer, layout):
    for pass_ in PASSES:
        ops = [post.add("skip"), post.relu()] if pass_ == "forward" else []
        desc = describe(layer, pass_, "bfloat16", unit, layout, bias=True, post_ops=ops)
        check_against_reference(desc, packed=layout == "NXC" and pass_ != "backward_weights")


@pytest.mark.parametrize("weights_layout", ["OXI", "XIO"])
@pytest.mark.parametrize("pass_", PASSES[:2])
def test_adjacent_weights_are_paired_wherever_they_start(unit, pass_, weights_layout):
    desc = describe("g2mb2ic68ih6oc140kh3ph1", pass_, "bfloat16", unit, weights_layout=weights_layout)
    arrays, keywords = random_inputs(desc)
    expected = testing.reference(desc, *arrays, **keywords)
    holder, key = (arrays, 1) if pass_ == "forward" else (keywords, "weights")
    weights = holder[key]
    for before, after in (0, 0), (1, 1), (0, 1), (2, 0):
        holder[key] = np.pad(weights, [(0, 0)] * 3 + [(before, after)])[..., before : before + weights.shape[-1]]
        assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords), expected)


def test_random_layers(unit):
    for index, case in enumerate(random_cases(7, 24)):
        check_against_reference(describe(case, PASSES[index % 3], "bfloat16", unit, ("NXC", "NCX")[index % 2]))


@pytest.mark.parametrize("pass_", PASSES)
def test_float32_is_rounded_to_bfloat16_where_fpmath_permits_it(unit, pass_):
    desc = describe(LAYERS[1], pass_, "float32", unit, fpmath="bf16")
    arrays, keywords = random_inputs(desc)

    def rounded(array):
        return array.astype(BFLOAT16).astype("float32") if isinstance(array, np.ndarray) else array

    expected = testing.reference(desc, *map(rounded, arrays), **{name: rounded(one) for name, one in keywords.items()})
    assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords), expected)
    assert benchdnn.parse(LAYERS[1]).describe(pass_, "float32", "NXC", impl="cpu:direct").conf.method.word_values == 1


@pytest.mark.parametrize("pass_", PASSES)
def test_inf_reaches_only_its_windows(unit, pass_):
    with check_after_poisoning(describe("mb3ic37ih10oc21kh3sh2", pass_, "bfloat16", unit)) as image:
        image[2, -1, -1, 36 % image.shape[-1]] = image[0, 2, 1, 0] = np.inf


def test_deep_sums_go_by_sections(unit):
    desc = describe("mb2ic8192ih3oc64kh3ph1", "forward", "bfloat16", unit)
    assert desc.conf.method.sections > 1
    check_against_reference(desc)


def test_subnormal_values_count_as_zero(unit):
    desc = describe("mb2ic32ih4oc32kh1", "forward", "bfloat16", unit)
    src, weights = np.full(desc.src.shape, 2.0**-127, BFLOAT16), np.full(desc.weights.shape, 2.0**20, BFLOAT16)
    assert not convprim.Primitive(desc).execute(src, weights).astype("float32").any()
    assert (convprim.Primitive(desc).execute(src * BFLOAT16.type(2), weights).astype("float32") == 2.0**-101).all()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("dtype", "result"), [("uint8", "uint8"), ("int8", "int32")])
def test_bytes(unit, layer, dtype, result):
    case, quant = benchdnn.parse(layer), Quant(src_zero_point=3, dst_scale=900 if result == "uint8" else 1)
    specs = case.describe("forward", "int8", "NXC")
    src = convprim.Spec(specs.src.shape, dtype)
    options = {"layout": "NXC", "weights_layout": "OXI", "impl": "cpu:direct", **case.options}
    desc = convprim.ConvDesc(src, specs.weights, quant=quant, dst_dtype=result, **options)
    assert (desc.conf.method.tile_unit, desc.conf.method.word_values) == (unit, 4)
    check_against_reference(desc)


def test_amx_is_planned_for_wide_layers_only_when_asked_for():
    assert processor.facts(None).tile_unit is None
    cpu = Cpu("avx512", 2, 2 << 20, has_vnni=True, tile_unit="amx")
    for pass_ in PASSES:
        assert planner.method(problem("mb8ic256ih14oc256kh3ph1", pass_, "bfloat16"), cpu).tile_unit == "amx"
        assert planner.method(problem("mb8ic256ih14oc256kh3ph1", pass_, "float32"), cpu).tile_unit is None
