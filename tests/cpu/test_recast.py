"""Problems that run as others, where that takes several turns or has little room."""

import re

import numpy as np
import pytest
from helpers import assert_results_close, check_after_poisoning, check_against_reference, random_inputs

import convprim
from convprim import testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case
from convprim_conf.problem import PASSES
from convprim_cpu.recast import planner

CASE = benchdnn.parse("mb7ic24ih40oc20kh3ph1")


@pytest.mark.parametrize(
    ("dtype", "layout", "mode"),
    [("complex64", "NCX", "zeros"), ("float32", "NXC", "wrap"), ("complex64", "NCX", "edge")],
)
def test_overlapping_turns_add_each_sample_once(dtype, layout, mode, monkeypatch):
    monkeypatch.setattr("convprim_cpu.runtime.processor.L2_BYTES", 1 << 20)  # a smaller one takes a sample at a time
    forward = CASE.describe("forward", dtype, layout, padding_mode=mode, impl="cpu:direct")
    descs = (forward.replace(scratchpad_limit=limit << 19).backward_data(accumulate=True) for limit in range(3, 20))
    desc = next(one for one in descs if CASE.src[0] % one.conf.samples)
    arrays, keywords = random_inputs(desc)
    expected, start = testing.reference(desc, *arrays, **keywords), keywords["out"]
    for out in start.copy(), np.moveaxis(np.moveaxis(start, 1, -1).copy(), -1, 1):
        assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords | {"out": out}), expected)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize(
    ("size", "padding", "dtype"),
    [((50,), [(3, 1)], "float64"), ((7, 6), [(2, 3), (-1, 2)], "float32"), ((3, 4, 5), 1, "bfloat16")],
)
@pytest.mark.usefixtures("isa", "eager_threads")
def test_small_planes_are_folded_in_blocks_of_channels(size, padding, dtype, mode):
    options = {"groups": 101, "padding": padding, "padding_mode": mode}
    case = Case("planes", False, (3, 101, *size), (101, 1, *[3] * len(size)), options)
    for accumulate in (False, True):
        desc = case.describe("forward", dtype, "NCX", impl="cpu:depthwise").backward_data(accumulate=accumulate)
        assert desc.conf.kernel == "folded"
        check_against_reference(desc)


def test_a_limit_shortens_the_turns():
    desc = CASE.describe("backward_data", "float32", "NXC", padding_mode="reflect", impl="cpu:direct")
    lean = desc.replace(scratchpad_limit=220_000)
    assert lean.conf.samples == 1 < desc.conf.samples and lean.scratchpad_bytes <= 220_000
    check_against_reference(lean)


@pytest.mark.usefixtures("isa")
def test_every_limit_from_the_least_on_has_a_plan():
    case = Case("edge", False, (5, 40, 129), (200, 40, 5), {"stride": 3, "padding": ((-2, 1),), "padding_mode": "edge"})
    desc = case.describe("backward_data", "float32", "NXC", impl="cpu:direct")
    with pytest.raises(convprim.UnsupportedError) as refusal:
        desc.replace(scratchpad_limit=0)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    for limit in range(least, 2 * least, 5000):
        assert desc.replace(scratchpad_limit=limit).scratchpad_bytes <= limit


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("size", "taps", "padding", "dilation"),
    [((5,), (4,), [(2, 1)], 1), ((4, 5), (3, 2), [(1, 1), (-1, 3)], 1), ((5, 2, 3), (2, 1, 3), 1, (3, 1, 1))],
)
@pytest.mark.usefixtures("isa")
def test_a_gradient_of_few_pixels_is_swapped_under_any_filter(
    size, taps, padding, dilation, transposed, flip, monkeypatch
):
    ways = planner._ways
    monkeypatch.setattr(planner, "_ways", lambda *facts: ways(*facts)[-1:])  # whatever it costs
    channels = (61, 64) if transposed else (64, 61)
    options = {"padding": padding, "dilation": dilation, "flip": flip}
    size = tuple(side + 2 * transposed for side in size)
    case = Case("few", transposed, (1, 61, *size), (*channels, *taps), options)
    for accumulate in (False, True):
        desc = case.describe("forward", "float32", "NXC", bias=True, impl="cpu:direct")
        desc = desc.backward_weights(accumulate=accumulate)
        assert desc.conf.kernel == "swapped"
        check_against_reference(desc)


@pytest.mark.usefixtures("isa", "eager_threads")
def test_random_gradients_of_few_outputs_are_right_when_swapped(monkeypatch):
    ways, rng = planner._ways, np.random.default_rng(0)
    monkeypatch.setattr(planner, "_ways", lambda *facts: ways(*facts)[-1:])
    for _ in range(20):
        rank, inputs, outputs = (int(rng.integers(*ends)) for ends in ((1, 4), (17, 100), (3, 17)))
        size, taps = rng.integers(7, 13, rank).tolist(), rng.integers(2, 4, rank).tolist()
        options = {"padding": rng.integers(-1, 4, (rank, 2)).tolist(), "dilation": int(rng.integers(1, 3))}
        case = Case("few", False, (2, inputs, *size), (outputs, inputs, *taps), options | {"flip": rank == 2})
        desc = case.describe("backward_weights", "float32", "NXC", bias=True, impl="cpu:direct")
        assert desc.conf.kernel == "swapped"
        check_against_reference(desc)


@pytest.mark.usefixtures("isa")
def test_a_swapped_gradient_counts_the_pixels_of_output_padding():
    src, weights = np.ones((1, 4, 16), np.float32), convprim.Spec((16, 2, 16), "float32")
    options = {"dilation": 2, "padding": [(0, 3)], "output_padding": 1, "layout": "NXC", "weights_layout": "IXO"}
    desc = convprim.ConvTransposeDesc(src, weights, impl="cpu:direct", **options).backward_weights()
    assert desc.conf.kernel == "swapped"
    gradient, _ = convprim.Primitive(desc).execute(np.ones(desc.dst.shape, np.float32), src=src)
    assert (gradient == [[4], [2]]).all()


@pytest.mark.parametrize("weights_layout", ["OIX", "OXI", "XIO"])
@pytest.mark.parametrize(("outputs", "dtype"), [(3, "float32"), (5, "float64"), (4, "bfloat16"), (11, "float16")])
@pytest.mark.usefixtures("isa")
def test_a_gradient_of_few_outputs_is_swapped_in_any_layout(outputs, dtype, weights_layout, monkeypatch):
    ways = planner._ways
    monkeypatch.setattr(planner, "_ways", lambda *facts: ways(*facts)[-1:])  # whatever it costs
    shape = {"OIX": (outputs, 43, 3, 2), "OXI": (outputs, 3, 2, 43), "XIO": (3, 2, 43, outputs)}[weights_layout]
    src, weights = convprim.Spec((3, 21, 23, 43), dtype), convprim.Spec(shape, dtype)
    options = {"padding": [(1, 4), (-1, 1)], "layout": "NXC", "weights_layout": weights_layout}
    desc = convprim.ConvDesc(src, weights, impl="cpu:direct", **options).backward_weights()
    assert desc.conf.kernel == "swapped"
    check_against_reference(desc)


@pytest.mark.parametrize("text", ["mb1ic64ih4oc64kh3ph1", "mb1ic64ih40oc3kh3ph1"])
@pytest.mark.usefixtures("isa")
def test_a_swapped_gradient_keeps_inf_to_the_taps_that_meet_it(text):
    desc = benchdnn.parse(text).describe("backward_weights", "float32", "NXC", impl="cpu:direct")
    assert desc.conf.kernel == "swapped"
    with check_after_poisoning(desc) as src:
        src[0, 0, 0, 5] = np.inf


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pointwise_gradient_of_few_pixels_is_swapped(dtype):
    forward = benchdnn.parse("mb8ic300ih1oc21kh1").describe("forward", dtype, "NXC", bias=True, impl="cpu:direct")
    for desc in forward.backward_weights(), forward.backward_weights(accumulate=True):
        assert desc.conf.kernel == "swapped"
        check_against_reference(desc)


@pytest.mark.parametrize("text", ["mb2ic328ih37oc24kh1", "mb2ic24ih37oc328kh1"])
def test_a_pointwise_gradient_reads_its_wider_side_in_place(text, isa):
    desc = benchdnn.parse(text).describe("backward_weights", "float32", "NXC", bias=True, impl="cpu:direct")
    method = getattr(desc.conf, "inner", desc.conf).method
    assert (method.inputs, method.copy) == (328, "in_place") or isa in ("avx512", "xeon")
    check_against_reference(desc)


@pytest.mark.usefixtures("isa")
def test_a_swapped_gradient_has_room_to_copy_a_view():
    desc = benchdnn.parse("mb8ic40ih3oc21kh1").describe("backward_weights", "float32", "NXC", impl="cpu:direct")
    assert (desc.conf.kernel, desc.conf.inner.copy) == ("swapped", "in_place")
    (grad_dst,), keywords = random_inputs(desc)
    memory = np.full(2 * desc.scratchpad_bytes, 0xFF, np.uint8)
    scratchpad, beyond = np.split(memory, 2)
    found, _ = convprim.Primitive(desc).execute(np.asfortranarray(grad_dst), **keywords, scratchpad=scratchpad)
    testing.assert_close(found, testing.reference(desc, grad_dst, **keywords)[0])
    assert (beyond == 0xFF).all()


@pytest.mark.parametrize("pass_", PASSES)
def test_depthwise_complex128_is_shuffled(pass_, isa):
    desc = benchdnn.parse("g13mb2ic13ih9oc13kh3ph1").describe(pass_, "complex128", "NCX", impl="cpu:direct")
    assert (desc.conf.inner.form == "shuffled") == (isa != "generic")
    check_against_reference(desc)


@pytest.mark.parametrize("layer", ["g21mb3ic21ih7oc21kh5ph2", "mb1ic10id6oc3kd3pd1", "mb2ic1ih300oc1kh3ph1"])
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.usefixtures("isa", "eager_threads")
def test_planes_are_folded_a_few_at_a_time(layer, mode):
    desc = benchdnn.parse(layer).describe("forward", "float32", "NCX", padding_mode=mode, impl="cpu:direct")
    for accumulate in (False, True):
        check_against_reference(desc.backward_data(accumulate=accumulate))
