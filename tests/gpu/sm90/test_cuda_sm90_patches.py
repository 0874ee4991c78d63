"""cuda:sm90 on unpadded layers as products of patches, and on gradients that go by way of scratch."""

import dataclasses

import numpy as np
import pytest
from gpu_helpers import change_rates
from helpers import H100, assert_results_close, check_against_reference, make_out, problem

import convprim
from convprim import Quant, post, testing
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs
from convprim_conf.planning import Declined
from convprim_conf.problem import PASSES
from convprim_gpu.sm90 import planner
from convprim_gpu.sm90.patches import patches_of

TILING = [
    "mb5ic3ih42iw28oc72kh14kw14sh14sw14",
    "mb70ic3id2ih4iw4oc40kd2kh4kw4sd2sh4sw4",
    "mb3ic4iw330oc24kw10sw10",
    "mb9ic3ih30oc16kh3sh3",
]
OTHERS = ["mb3ic1iw999oc64kw10sw5", "mb2ic3ih47iw35oc45kh3kw4sh11sw9dh1dw0"]
on_gpu = pytest.mark.gpu("cuda:sm90")


@pytest.fixture
def only_patches(monkeypatch):
    ways = planner._ways
    monkeypatch.setattr(planner, "_ways", lambda problem: [way for way in ways(problem) if way[0]])


def describe(layer, *arguments, **keywords):
    return benchdnn.parse(layer).describe(*arguments, impl="cuda:sm90", **keywords)


@pytest.mark.parametrize("pass_", PASSES)
def test_a_patch_embedding_is_planned_as_one_product(pass_):
    conf = planner.plan(problem("mb128ic3ih224oc768kh32sh32", pass_, "bfloat16"), H100, None)
    assert conf.patch_steps == (1, 3072, 96, 3)


@pytest.mark.parametrize("layout", ["NXC", "NCX"])
def test_whole_images_are_read_in_place(layout):
    layer = problem("mb4096ic3id2ih14iw14oc1280kd2kh14kw14sd2sh14sw14", "forward", "bfloat16", layout)
    conf = planner.plan(layer, H100, None)
    assert conf.patch_steps and conf.scratch.packed_bytes == 0


def test_tuning_is_offered_the_best_plan_of_another_way():
    layer = problem("mb128ic16ih112oc96kh1", "backward_data", "bfloat16")
    confs = [planner.plan(layer, dataclasses.replace(H100, runner_up=place), None) for place in range(3)]
    assert len({conf.operands for conf in confs}) > 1


def test_patches_that_repeat_too_much_are_named_as_the_reason():
    with pytest.raises(Declined, match="bound on scratch"):
        planner.plan(problem("mb64ic1iw480000oc512kw400sw160"), H100, None)


def test_patches_that_leave_gaps_or_overlap_are_not_written():
    for layer in (*OTHERS, "mb5ic3ih43oc72kh14sh14"):
        assert patches_of(problem(layer)) and not patches_of(problem(layer, "backward_data"))
    assert not patches_of(dataclasses.replace(problem(TILING[0], "backward_data"), accumulate=True))
    assert not patches_of(problem(TILING[0], padding=((0, 14), (0, 0))))


@on_gpu
@pytest.mark.usefixtures("only_patches")
@pytest.mark.parametrize(("dtype", "layout"), [("bfloat16", "NXC"), ("float16", "NCX"), ("float32", "NXC")])
@pytest.mark.parametrize("layer", TILING + OTHERS)
def test_every_pass(layer, dtype, layout):
    for pass_ in PASSES if layer in TILING else PASSES[::2]:
        ops = [post.add("skip")] if pass_ == "forward" else []
        desc = describe(layer, pass_, dtype, layout, bias=True, post_ops=ops)
        for packed in (False, True)[: 1 + (pass_ != "backward_weights")]:
            check_against_reference(desc, packed=packed)


@on_gpu
@pytest.mark.usefixtures("only_patches")
@pytest.mark.parametrize("options", [{"flip": True}, {"weights_layout": "XIO"}, {"weights_layout": "OIX"}], ids=str)
def test_weights_in_another_order(options):
    desc = describe(TILING[0], "forward", "bfloat16", "NXC", **options)
    for own in desc, desc.backward_data(), desc.backward_weights(accumulate=True, dtype="float32"):
        check_against_reference(own)


@on_gpu
@pytest.mark.usefixtures("only_patches")
def test_transposed_and_8_bit_layers():
    case = dataclasses.replace(benchdnn.parse(TILING[0]), transposed=True, src=(5, 72, 3, 2))
    for pass_ in PASSES:
        check_against_reference(case.describe(pass_, "bfloat16", "NCX", impl="cuda:sm90"))
    quant = Quant(src_zero_point=3, weights_zero_point=-2)
    for packed in False, True:
        check_against_reference(
            describe(TILING[0], "forward", "int8", "NCX", quant=quant, dst_dtype="int32"), 0, packed
        )


@on_gpu
@pytest.mark.usefixtures("only_patches")
@pytest.mark.parametrize("layer", TILING)
@pytest.mark.parametrize("pass_", PASSES)
def test_misaligned_and_strided_views(layer, pass_, cupy):
    desc = describe(layer, pass_, "float32", "NXC", device="cuda")
    arrays, keywords = random_inputs(desc)
    expected = testing.reference(desc, *arrays, **keywords)

    def spread(like, start, step):
        view = cupy.zeros(start + step * np.prod(like.shape), "float32")[start::step].reshape(like.shape)
        view[...] = like if isinstance(like, cupy.ndarray) else np.nan
        return view

    for how in (1, 1), (0, 2):
        views = [spread(one, *how) for one in arrays[:2]]
        named = {name: spread(one, *how) for name, one in keywords.items() if name != "operands"}
        out = make_out(desc, lambda spec, how=how: spread(spec, *how))
        assert_results_close(convprim.Primitive(desc).execute(*views, **named, out=out), expected)


@on_gpu
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "layer"), [("bfloat16", "mb2ic136ih6oc72kh3ph1"), ("float32", "g2mb9ic64ih20oc48kh2")]
)
def test_a_channels_first_gradient_goes_by_way_of_scratch(dtype, layer, accumulate, monkeypatch):
    change_rates(monkeypatch, scattered_store_cycles=1e4)
    desc = describe(layer, "forward", dtype, "NCX", flip=accumulate).backward_weights(accumulate=accumulate)
    assert "weights" in [region.name for region in desc.conf.scratch.regions]
    check_against_reference(desc)
