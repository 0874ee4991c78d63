"""`cpu:im2col` with the channels first, where pixels fill the lanes and the microkernel finishes the sums."""

import numpy as np
import pytest
from helpers import check_after_poisoning, check_against_reference, pick, problem, set_cpu_rates

import convprim
from convprim import post, testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.planning import Cpu
from convprim_conf.problem import PASSES
from convprim_cpu.direct import DIRECT
from convprim_cpu.gemm import planner

CHAINS = {
    "none": [],
    "clamp": [post.clip(-1, 2)],
    "activation": [post.silu()],
    "addend": [post.add("skip")],
    "addend-clamp": [post.add("skip"), post.relu()],
    "addend-activation": [post.add("skip"), post.tanh()],
    "by-channel": [post.add("shift", per="channel"), post.hardswish()],
    "unusual": [post.relu(), post.mul("gate"), post.tanh()],
}


def random_layer(rng):
    """Its outputs end in every kind of turn, its planes in every kind of panel, and its sums take several shares."""
    inputs = pick(rng, (1, 3, 17, 64, 65, 130, 300, 1100))
    outputs = pick(rng, (1, 2, 5, 7, 24, 25, 31, 37, 61, 250))
    groups, side = pick(rng, (1, 1, 2)), pick(rng, (1, 1, 3)) if inputs < 200 else 1
    size = rng.integers(1, 14, 2) + 15 * (side > 1)
    src = (int(rng.integers(1, 4)), groups * inputs, *size.tolist())
    return Case("planes", False, src, (groups * outputs, inputs, side, side), {"groups": groups, "padding": "same"})


@pytest.mark.parametrize("chain", CHAINS)
def test_chains_on_random_layers(chain, isa, eager_threads):
    rng = np.random.default_rng(list(CHAINS).index(chain))
    for trial in range(10):
        convprim.set_num_threads(pick(rng, (1, 2, 5)))
        options = {"bias": trial % 3 > 0, "post_ops": CHAINS[chain], "impl": "cpu:im2col"}
        desc = random_layer(rng).describe("forward", pick(rng, ("float32", "float32", "float64")), "NCX", **options)
        (src, weights, bias), keywords = random_inputs(desc)
        weights /= np.sqrt(weights[0].size)  # so that the activations don't saturate
        primitive = convprim.Primitive(desc)
        found = primitive.execute(src, primitive.pack_weights(weights) if trial % 2 else weights, bias, **keywords)
        testing.assert_close(found, testing.reference(desc, src, weights, bias, **keywords))


@pytest.mark.parametrize("pass_", PASSES[1:])
def test_accumulating_on_random_layers(pass_, isa, eager_threads):
    rng = np.random.default_rng(PASSES.index(pass_))
    for trial in range(8):
        desc = random_layer(rng).describe("forward", "float32", "NCX", bias=trial % 2 > 0, impl="cpu:im2col")
        check_against_reference(getattr(desc, pass_)(accumulate=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradients_of_a_narrow_side_go_by_dots(dtype, isa, eager_threads):
    rng = np.random.default_rng(0)
    for trial in range(16):
        sides = pick(rng, (1, 2, 3, 4, 5, 8)), pick(rng, (1, 6, 7, 13, 40))
        inputs, outputs = sides[:: pick(rng, (1, -1))]
        case = Case("dots", False, (pick(rng, (1, 3)), inputs, pick(rng, (512, 527, 2050, 9001))), (outputs, inputs, 1))
        desc = case.describe("forward", dtype, "NCX", impl="cpu:im2col").backward_weights(accumulate=trial % 2 > 0)
        check_against_reference(desc)
        with check_after_poisoning(desc) as data:
            data[0, 0, -1], data[-1, -1, 0] = np.inf, np.nan


@pytest.mark.parametrize("chain", ["clamp", "addend-activation"])
@pytest.mark.parametrize("cut", [np.s_[:, 1:-1], np.s_[:, ::2], np.s_[..., :-3], np.s_[:, ::-1], np.s_[..., ::-1]])
def test_a_view_as_the_output_keeps_its_neighbours(chain, cut, isa):
    whole = np.full((2, 15, 5, 10), 7, np.float32)
    out = whole[cut]
    case = Case("layer", False, (2, 140, *out.shape[2:]), (out.shape[1], 140, 1, 1))
    desc = case.describe("forward", "float32", "NCX", bias=True, post_ops=CHAINS[chain], impl="cpu:im2col")
    arrays, keywords = random_inputs(desc)
    convprim.Primitive(desc).execute(*arrays, **keywords, out=out)
    testing.assert_close(out, testing.reference(desc, *arrays, **keywords))
    out[...] = 7
    assert (whole == 7).all()


def test_the_output_may_be_its_own_addend(isa):
    case, chain = benchdnn.parse("mb2ic300ih9oc31kh1"), CHAINS["addend-activation"]
    desc = case.describe("forward", "float32", "NCX", bias=True, post_ops=chain, impl="cpu:im2col")
    arrays, keywords = random_inputs(desc)
    expected, out = testing.reference(desc, *arrays, **keywords), keywords["operands"]["skip"]
    convprim.Primitive(desc).execute(*arrays, **keywords, out=out)
    testing.assert_close(out, expected)


@pytest.mark.parametrize("pass_", PASSES)
def test_fetching_ahead_and_values_that_are_not_finite(pass_, isa, monkeypatch):
    set_cpu_rates(monkeypatch, near_image_l2s=0)
    desc = benchdnn.parse("mb2ic20ih11oc33kh1").describe(pass_, "float32", "NCX", impl="cpu:im2col")
    assert desc.conf.looks_ahead == (pass_ != "backward_weights")
    with check_after_poisoning(desc) as data:
        data[0, 1, 0, 0], data.flat[-1] = np.inf, np.nan


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_sums_of_several_shares_add_up_in_every_lane(dtype, isa):
    check_against_reference(benchdnn.parse("mb1ic300iw32oc7kw1").describe("forward", dtype, "NCX", impl="cpu:im2col"))


@pytest.mark.parametrize("isa_name", ["avx2", "avx512"])
@pytest.mark.parametrize("pass_", PASSES[:2])
@pytest.mark.parametrize(
    ("layer", "wins"), [("mb8ic24ih56oc144kh1", True), ("mb1ic64ih128oc3kh1", True), ("mb8ic256iw2oc256kw1", False)]
)
def test_it_is_expected_to_win_where_planes_fill_the_lanes(layer, wins, pass_, isa_name):
    own, cpu = problem(layer, pass_, layout="NCX"), Cpu(isa_name, 2, 1 << 20)
    assert (planner.plan(own, cpu, None).cost < DIRECT.plan(own, cpu, None).cost) == wins


@pytest.mark.parametrize(("layer", "spans"), [("mb8ic3ih64oc32kh3ph1", False), ("mb8ic3ih8oc32kh3ph1", True)])
def test_only_small_samples_share_a_block(layer, spans):
    conf = planner.plan(problem(layer, "forward", layout="NCX"), Cpu("avx2", 2, 1 << 20), None)
    assert conf.blocks_span_samples == spans
