"""Layouts whose channels come in blocks."""

import re

import numpy as np
import pytest
from helpers import GENERAL, check_against_reference, poisoned, random

import convprim
from convprim import ConvDesc, Spec, post, testing
from convprim.cli.cases import Case
from convprim.cli.repertoires import describe_on
from convprim_conf.problem import PASSES


def in_blocks(array, block):
    return np.moveaxis(array.reshape(len(array), array.shape[1] // block, block, *array.shape[2:]), 2, -1)


@pytest.mark.without("cuda:filter", "cpu:fft", "cuda:fft")  # whose planes can't be channels last, or are too few
@pytest.mark.parametrize("block", [4, 8, 16, 32, 64])
def test_blocked_layouts(impl, dtype, block):
    rank = {4: 3, 8: 1}.get(block, 2)
    for transposed in (False, True):
        channels = (2 * block, 3 * block) if transposed else (3 * block, 2 * block)
        case = Case("blocked", transposed, (2, 2 * block, *(5, 4, 6)[:rank]), (*channels, *(2,) * rank), {"stride": 2})
        for pass_ in PASSES:
            ops = [post.add("skip"), post.mul("gain", per="channel")] if pass_ == "forward" else []
            keywords = {"bias": True, "post_ops": ops, "weights_layout": "IOX" if transposed else "OIX"}
            plain = describe_on(impl, case, pass_, dtype, "NXC", **keywords)
            src, dst = (in_blocks(np.moveaxis(poisoned(spec), -1, 1), block) for spec in (plain.src, plain.dst))
            desc = plain.replace(src=src, layout=f"ncx{block}C")
            assert desc.dst.shape == dst.shape
            check_against_reference(desc, packed=block == 8)


def test_the_reference_reads_blocks_as_documented():
    src, weights = random(2, 8, 5, dtype="float64"), random(12, 8, 3, dtype="float64")
    result = convprim.conv(in_blocks(src, 4), weights, layout="NCX4c", impl="cpu:reference")
    testing.assert_close(result, in_blocks(convprim.conv(src, weights), 4))


@pytest.mark.parametrize("name", GENERAL)
def test_blocked_scratch_accumulation_and_empty_batches(name):
    desc = ConvDesc(Spec((3, 2, 9, 4), "float32"), Spec((8, 8, 3), "float32"), layout="NCX4c", impl=name)
    check_against_reference(desc.backward_data(accumulate=True))
    check_against_reference(desc.replace(src=Spec((0, 2, 9, 4), "float32")).backward_weights())
    assert desc.replace(scratchpad_limit=3000).scratchpad_bytes <= 3000
    with pytest.raises(convprim.UnsupportedError, match="scratchpad_limit=500") as caught:
        desc.replace(scratchpad_limit=500)
    least = int(re.search(r"needs at least (\d+)", str(caught.value))[1])
    check_against_reference(desc.replace(scratchpad_limit=least))


def test_a_blocked_image_is_copied_only_once():
    desc = ConvDesc(Spec((15, 4, 512, 512, 16), "float16"), Spec((64, 64, 3, 3), "float16"), layout="NCX16c", padding=1)
    assert desc.scratchpad_bytes <= (2 * 480 + 256) << 20


@pytest.mark.parametrize(
    ("src", "weights", "message"),
    [
        ((1, 2, 9, 8), (8, 8, 3), r"needs \(N, C / 4, \*X, 4\)"),
        ((1, 2, 9, 4), (6, 8, 3), "multiple of 4 output channels"),
    ],
)
def test_bad_blocks_are_named(src, weights, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        ConvDesc(Spec(src, "float32"), Spec(weights, "float32"), layout="NCX4c")
