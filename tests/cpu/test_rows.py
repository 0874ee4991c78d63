"""`cpu:rows` on random layers: the ends of its rows, the phases of a stride, and each way that results take."""

import numpy as np
import pytest
from helpers import between_guard_pages, check_against_reference, pick, problem, set_cpu_rates

import convprim
from convprim import post, testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.planning import Cpu
from convprim_conf.problem import PASSES
from convprim_cpu.rows import planner

CHAINS = {
    "in-registers": ([], [post.relu()], [post.clip(-0.5, 2)]),
    "in-a-buffer": ([post.hardswish()], [post.add("skip")], [post.add("skip"), post.relu()]),
    "general": ([post.relu(), post.add("skip")], [post.tanh(), post.relu()]),
}


def random_layer(rng, transposed):
    groups, inputs, outputs = (pick(rng, (1, 1, 3)) for _ in range(3))
    taps, size = rng.integers(1, 6, 2).tolist(), (int(rng.integers(13, 30)), pick(rng, (13, 70, 400)))
    options = {"stride": pick(rng, (1, 2, 2, (1, 2), 3)), "dilation": pick(rng, (1, 1, 2, 3)), "groups": groups}
    options["padding"] = int(rng.integers(3))
    weights = (groups * inputs, outputs, *taps) if transposed else (groups * outputs, inputs, *taps)
    return Case("rows", transposed, (2, groups * inputs, size[0], size[1] + int(rng.integers(32))), weights, options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("way", CHAINS)
def test_a_bias_and_post_ops(way, transposed, isa, eager_threads):
    rng = np.random.default_rng([len(way), transposed])
    for trial in range(24):
        dtype, layout = pick(rng, ("float32", "float32", "float64", "bfloat16")), pick(rng, ("NCX", "NCX", "NXC"))
        options = {"bias": trial % 3 > 0, "post_ops": pick(rng, CHAINS[way]), "impl": "cpu:rows"}
        check_against_reference(random_layer(rng, transposed).describe("forward", dtype, layout, **options))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_row_of_any_width_writes_nothing_beyond_its_end(stride, isa):
    for width in range(1, 70):
        case = Case("ends", False, (1, 1, 7, width), (1, 1, 3, 3), {"stride": stride, "padding": 1})
        desc = case.describe("backward_data", "float32", "NCX", impl="cpu:rows")
        (grad_dst,), keywords = random_inputs(desc)
        wider = np.full((1, 1, 7, width + 32), np.nan, np.float32)
        convprim.Primitive(desc).execute(grad_dst, **keywords, out=wider[..., :width])
        testing.assert_close(wider[..., :width], testing.reference(desc, grad_dst, **keywords))
        assert np.isnan(wider[..., width:]).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_short_and_long_rows_of_grey_and_colour_are_read_only_to_their_ends(channels, isa):
    for width in (*range(1, 35), *range(254, 260)):
        options = {"groups": channels, "padding": 1}
        case = Case("colour", False, (1, channels, 3, width), (channels, 1, 3, 3), options)
        desc = case.describe("forward", "float32", "NXC", impl="cpu:rows")
        (src, *others), keywords = random_inputs(desc)
        result = convprim.Primitive(desc).execute(between_guard_pages(src, at_end=True), *others, **keywords)
        testing.assert_close(result, testing.reference(desc, src, *others, **keywords))


@pytest.mark.parametrize("pass_", PASSES[:2])
def test_fetching_the_next_plane(pass_, isa, monkeypatch):
    set_cpu_rates(monkeypatch, depthwise_near_bytes=0)
    desc = benchdnn.parse("g3mb2ic3ih45oc3kh3sh2ph1").describe(pass_, "float32", "NCX", impl="cpu:rows")
    assert desc.conf.looks_ahead
    check_against_reference(desc)


def test_only_planes_that_outgrow_the_caches_and_are_mostly_read_are_fetched():
    cpu = Cpu(isa="avx2", threads=2, l2_bytes=1 << 20)
    texts = ["g4mb8ic4ih112oc4kh3", *(f"g256mb8ic256ih112iw112oc256kh3kw3{s}" for s in ("", "sh99sw1", "sh1sw99"))]
    layers = (problem(text, layout="NCX") for text in texts)
    assert [planner.method(layer, cpu).plan(None).looks_ahead for layer in layers] == [False, True, False, False]


@pytest.mark.parametrize("stride", [2, 3, 4, (2, 1), (1, 3)])
def test_backward_weights_by_squares_under_a_stride(stride, isa):
    rng = np.random.default_rng(stride)
    for taps, dilation in (((3, 3), 1), ((5, 4), (2, 1)), ((12, 7), 1), ((4, 3), (1, 2)), ((3, 3), (1, 150))):
        size = (np.array([50, 120]) * stride + rng.integers(40, size=2) + np.multiply(taps, dilation)).tolist()
        options = {"stride": stride, "dilation": dilation, "padding": int(rng.integers(3))}
        case = Case("squares", False, (1, 2, *size), (2, 2, *taps), options)
        check_against_reference(case.describe("backward_weights", "float32", "NCX", impl="cpu:rows"))


def test_backward_weights_leaves_out_the_lanes_that_read_on_into_the_next_row(isa):
    for stride, width in ((1, 103), (2, 205), (1, 5)):
        case = Case("inf", False, (1, 1, 120, width), (1, 1, 3, 3), {"stride": stride})
        desc = case.describe("backward_weights", "float32", "NCX", impl="cpu:rows")
        arrays, keywords = random_inputs(desc)
        keywords["src"][..., 0] = np.inf  # which only the first taps across meet
        assert np.isfinite(convprim.Primitive(desc).execute(*arrays, **keywords)[0][..., 1:]).all()


@pytest.mark.usefixtures("isa")
def test_a_signal_of_many_phases_is_left_to_others():
    case = benchdnn.parse("mb1ic1iw480000oc1kw160sw160")
    assert case.describe("backward_data", "float32", "NCX", backend="cpu").impl != "cpu:rows"
