"""The kernels of `cpu:depthwise` for channels-first planes, whatever they cost."""

import itertools
import random

import numpy as np
import pytest
from helpers import assert_results_close, check_after_poisoning, check_against_reference, problem

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.planning import Cpu
from convprim_conf.problem import PASSES
from convprim_cpu.depthwise import flat, planner

pytestmark = pytest.mark.usefixtures("isa", "eager_threads")

CHAINS = ([], [post.relu()], [post.silu()], [post.add("skip"), post.relu()], [post.tanh(), post.relu()])


@pytest.fixture(autouse=True)
def only_flat_planes(monkeypatch):
    monkeypatch.setattr(planner, "_with_channels_in_lanes", flat.FlatPlanes)
    convprim.clear_cache()
    yield
    convprim.clear_cache()


def describe(case, pass_, dtype="float32", **keywords):
    desc = case.describe(pass_, dtype, "NCX", impl="cpu:depthwise", **keywords)
    assert flat.has_flat_planes(desc._problem)
    assert getattr(desc.conf, "inner", desc.conf).method.kernel == "flat"
    return desc


def random_layers(seed):
    rng = random.Random(seed)
    while True:
        rank, channels, transposed = rng.choice((1, 2, 2, 2)), rng.choice((1, 2, 5, 19, 70)), rng.random() < 0.25
        sizes = [rng.choice((1, 2, 7, 8, 15, 16, 17, 33, 60)) for _ in range(rank)]
        options = {
            "groups": channels,
            "stride": [rng.randint(1, 2) for _ in sizes],
            "dilation": [rng.choice((1, 1, 2, 3)) for _ in sizes],
            "padding": [(rng.randint(-2, 6), rng.randint(-2, 6)) for _ in sizes],
            "flip": rng.random() < 0.3,
        }
        taps = [rng.choice((1, 2, 3, 3, 5, 7)) for _ in sizes]
        case = Case("random", transposed, (rng.randint(1, 3), channels, *sizes), (channels, 1, *taps), options)
        try:
            case.describe("forward", "float32", "NCX", impl="cpu:reference")
        except convprim.ArgumentError:  # it has no output
            continue
        yield case


@pytest.mark.parametrize("planes_bytes", [256, flat.PLANES_BYTES])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_random_layers(monkeypatch, dtype, planes_bytes):
    monkeypatch.setattr(flat, "PLANES_BYTES", planes_bytes)
    convprim.set_num_threads(3)
    for index, case in enumerate(itertools.islice(random_layers(len(dtype) + planes_bytes), 30)):
        for pass_ in PASSES[case.transposed :]:
            chain = CHAINS[index % len(CHAINS)] * (pass_ == "forward")
            desc = describe(case, pass_, dtype, bias=index % 3 > 0, post_ops=chain)
            check_against_reference(desc, index, packed=index % 2 == 0)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("pass_", PASSES)
def test_inf_and_nan_stay_in_their_windows(pass_, stride):
    case = Case("edges", False, (2, 5, 12, 14), (5, 1, 3, 3), {"groups": 5, "stride": stride})
    with check_after_poisoning(describe(case, pass_)) as data:
        data[0, 0, 3, 0], data[1, 1, 4, -1], data[1, 2, -1, -1], data[0, 3, 0, 0] = np.inf, np.inf, np.nan, -np.inf


@pytest.mark.parametrize("pass_", PASSES)
def test_views_of_any_strides(pass_):
    case = Case("views", False, (2, 6, 21, 19), (6, 1, 3, 5), {"groups": 6, "stride": (1, 2), "padding": 1})
    desc = describe(case, pass_)
    arrays, keywords = random_inputs(desc)
    expected = testing.reference(desc, *arrays, **keywords)

    def spread(array):
        return np.repeat(array[:, ::-1, ::-1], 2, -1)[:, ::-1, ::-1, ::2]

    out = spread(testing.fill(desc._problem.result))
    keywords = {name: spread(keywords[name]) for name in keywords.keys() & {"src", "weights"}}
    keywords["out"] = (out, None) if pass_ == "backward_weights" else out
    assert_results_close(convprim.Primitive(desc).execute(*map(spread, arrays[:2]), **keywords), expected)


@pytest.mark.parametrize("layer", ["g32mb1ic32ih81oc32kh3ph1", "g3mb69ic3ih31oc3kh7ph3sh2"])
def test_threads_are_not_evened_out_by_boxes_that_are_mostly_halo(layer):
    cpu = Cpu(isa="avx2", threads=2, l2_bytes=512 << 10)
    method = flat.FlatPlanes(problem(layer, "backward_weights", layout="NCX"), cpu)
    assert method.plan(None).cut.box[2] >= 2 * method.halo_rows
