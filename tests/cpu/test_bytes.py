"""8-bit layers on the tuned kernels: their zero points, woven words, and requantising in the registers."""

import re

import numpy as np
import pytest
from helpers import between_guard_pages, random

import convprim
from convprim import Quant, Spec, post, testing
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs
from convprim_cpu.depthwise.bytes import WovenBytes

pytestmark = pytest.mark.usefixtures("isa", "eager_threads")


@pytest.mark.parametrize("src_type", ["uint8", "int8"])
@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("inputs", [3, 36])
def test_bytes_at_their_extremes_and_with_a_calls_own_zero_points(src_type, padding, inputs):
    src = testing.fill(Spec((2, 7, 9, inputs), src_type))
    weights = testing.fill(Spec((96, inputs, 3, 3), "int8"), seed=1)
    src[0], weights[:8] = np.iinfo(src_type).max, -128
    options = {"layout": "NXC", "padding": padding, "impl": "cpu:direct"}
    desc = convprim.ConvDesc(src, weights, dst_dtype="int32", quant=Quant(src_zero_point=5), **options)
    primitive = convprim.Primitive(desc)
    packed = primitive.pack_weights(weights)
    for quant in (None, Quant(src_zero_point=100, weights_zero_point=np.linspace(-128, 127, 96).astype(int))):
        expected = testing.reference(desc, src, weights, quant=quant)
        testing.assert_close(primitive.execute(src, packed, quant=quant), expected, ulps=0)


@pytest.mark.parametrize("ops", [[], [post.relu()], [post.clip(-30, 75)]], ids=str)
@pytest.mark.parametrize("dst_type", ["uint8", "int8"])
def test_requantising_in_registers_rounds_ties_to_even(dst_type, ops):
    src, weights = (
        np.arange(-128, 128, dtype=np.int8).reshape(1, 256, 1),
        np.arange(-48, 48, dtype=np.int8).reshape(96, 1, 1),
    )
    quant = Quant(dst_scale=6, dst_zero_point=7)
    for bias in (np.arange(96, dtype=np.int32), np.arange(96, dtype=np.float32)):
        desc = convprim.ConvDesc(
            src, weights, bias, layout="NXC", dst_dtype=dst_type, quant=quant, post_ops=ops, impl="cpu:direct"
        )
        testing.assert_close(
            convprim.Primitive(desc).execute(src, weights, bias), testing.reference(desc, src, weights, bias), ulps=0
        )


def test_requantising_in_registers_rounds_the_product_before_the_bias():
    """The bias cancels the rounded product, so a fused one would leave its rounding error as the level."""
    src, weights = np.full((1, 8, 1), 101, np.int8), np.ones((32, 1, 1), np.int8)
    scales = np.geomspace(1e6, 1e7, 32, dtype=np.float32)
    options = {"layout": "NXC", "dst_dtype": "int8", "quant": Quant(weights_scale=scales)}
    for name in ("cpu:direct", "cpu:gemm"):
        assert not convprim.conv(src, weights, -101 * scales, impl=name, **options).any()


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_bytes_at_any_address_keep_to_their_scratch(offset):
    src = testing.fill(Spec((offset + 28 * 28 * 64,), "uint8"))[offset:].reshape(1, 28, 28, 64)
    weights = testing.fill(Spec((32, 64, 1, 1), "int8"))
    desc = convprim.ConvDesc(src, weights, layout="NXC", dst_dtype="int32", impl="cpu:direct")
    memory = np.full(desc.scratchpad_bytes + (1 << 20), 0xA5, np.uint8)
    result = convprim.Primitive(desc).execute(src, weights, scratchpad=memory[: desc.scratchpad_bytes])
    testing.assert_close(result, testing.reference(desc, src, weights), ulps=0)
    assert (memory[desc.scratchpad_bytes :] == 0xA5).all()


@pytest.mark.parametrize("bias", [None, random(64)], ids=["plain", "bias"])
def test_levels_do_not_depend_on_the_strides_of_out(bias):
    src, weights = testing.fill(Spec((4, 56, 56, 16), "uint8")), testing.fill(Spec((64, 16, 1, 1), "int8"))
    quant = Quant(src_scale=0.02, weights_scale=0.01, dst_scale=0.05)
    options = {"layout": "NXC", "dst_dtype": "uint8", "quant": quant}
    dense = convprim.conv(src, weights, bias, impl="cpu:direct", **options)
    fortran = convprim.conv(src, weights, bias, impl="cpu:direct", out=np.empty_like(dense, order="F"), **options)
    assert (dense == fortran).all() and (dense == convprim.conv(src, weights, bias, impl="cpu:gemm", **options)).all()


@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize(
    "layer",
    [
        "mb3ic600ih5iw7oc70kh3kw3ph1pw1",
        "mb7ic4ih6oc16kh5ph2",  # a tap is one word
        "mb2ic3ih21oc80kh7sh2ph3",
        "g3mb2ic36id4ih5iw6oc48kd3kh2kw3dw1pd1ph1pw2",
        "mb8ic64iw9oc64kw3dw3pw11",  # some windows meet only padding
    ],
)
def test_zero_points_count_only_for_the_taps_inside(layer, layout):
    plain = benchdnn.parse(layer).describe("forward", "int8", layout, impl="cpu:direct")
    desc = plain.replace(src=Spec(plain.src.shape, "uint8"), dst_dtype="int32", quant=Quant())
    assert desc.conf.copy != "padded"
    primitive, (arrays, _) = convprim.Primitive(desc), random_inputs(desc)
    for quant in (None, Quant(src_zero_point=201), Quant(src_zero_point=9, weights_zero_point=-77)):
        expected = testing.reference(desc, *arrays, quant=quant)
        testing.assert_close(primitive.execute(*arrays, quant=quant), expected, ulps=0)


@pytest.mark.parametrize("ops", [[], [post.relu()], [post.clip(-(2.0**70), 2.0**-27)]], ids=str)
@pytest.mark.parametrize("dst_type", ["uint8", "int8"])
@pytest.mark.parametrize("largest_bias", [2.0**89, np.inf])
def test_requantising_saturates_however_large_the_value(largest_bias, dst_type, ops):
    src, weights = np.arange(-128, 128, dtype=np.int8).reshape(1, 256, 1), np.full((64, 1, 1), 127, np.int8)
    bias = np.resize(np.float32([0, 0, 0, largest_bias, -largest_bias]), 64)
    scales = 2.0 ** np.linspace(-29, 29, 64).round()
    for src_scale in (2.0**-29, 2.0**29):
        quant = Quant(src_scale=src_scale, weights_scale=scales, dst_scale=2.0**-29, dst_zero_point=7)
        options = {"layout": "NXC", "dst_dtype": dst_type, "quant": quant, "post_ops": ops}
        levels = [convprim.conv(src, weights, bias, impl=name, **options) for name in ("cpu:direct", "cpu:gemm")]
        np.testing.assert_array_equal(*levels)


@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("g72mb3ic72ih9iw14oc72kh3kw3ph1pw1", {}),
        ("g5mb2ic5ih20oc5kh5sh2ph2", {"padding_mode": "reflect"}),  # pixels run on within a vector
        ("g256mb1ic256ih7oc256kh7ph3", {"flip": True}),
        ("g33mb2ic33iw700oc33kw10sw3dw1pw4", {}),  # a row is several pieces, and a filter's last line is short
        ("g16mb1ic16id5ih6iw7oc16kd3kh2kw4pd1ph1pw2", {}),
        ("g130mb2ic130ih30iw5oc130kh11kw1ph5", {}),
    ],
    ids=str,
)
def test_depthwise_lines_are_woven_into_words(layer, options, layout, isa):
    plain = benchdnn.parse(layer).describe(
        "forward", "int8", layout, impl="cpu:depthwise", dst_dtype="int32", **options
    )
    zero_points = np.linspace(-128, 127, plain.weights.shape[0]).astype(int)
    for src_type, weights_type in ("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"):
        desc = plain.replace(src=Spec(plain.src.shape, src_type), weights=Spec(plain.weights.shape, weights_type))
        assert isinstance(desc.conf.method, WovenBytes) == (desc.conf.isa != "generic")
        primitive, (src, weights) = convprim.Primitive(desc), random_inputs(desc)[0][:2]
        src[0], weights[:3] = np.iinfo(src_type).max, np.iinfo(weights_type).min
        own = Quant(src_zero_point=9, weights_zero_point=zero_points + 128 * (weights_type == "uint8"))
        for quant, given in (
            (None, weights),
            (Quant(src_zero_point=101), primitive.pack_weights(weights)),
            (own, weights),
        ):
            expected = testing.reference(desc, src, weights, quant=quant)
            testing.assert_close(primitive.execute(src, given, quant=quant), expected, ulps=0)


@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize("ops", [[post.clip(-3, 9)], [post.add("skip"), post.hardswish()]], ids=str)
@pytest.mark.parametrize(
    ("layer", "impl"),
    [
        *((f"mb2ic12ih9oc{outputs}kh3ph1", "cpu:direct") for outputs in (1, 7, 24, 58, 83)),
        ("g3mb2ic24ih9oc63kh1", "cpu:direct"),
        *(("g21mb2ic21ih11iw37oc21kh3kw3ph1pw1", impl) for impl in ("cpu:depthwise", "cpu:rows")),
        ("mb2ic3ih11iw37oc10kh3kw3sh2sw2", "cpu:rows"),
    ],
)
def test_spare_lanes_are_not_stored_and_levels_agree(layer, impl, ops, layout):
    plain = benchdnn.parse(layer).describe("forward", "int8", layout, impl=impl)
    channels = plain.weights.shape[0]
    scales = np.geomspace(0.002, 0.02, channels)
    quant = Quant(src_scale=0.03, src_zero_point=-7, weights_scale=scales, dst_scale=0.1, dst_zero_point=3)
    for bias_type in "int32", "float32":
        desc = plain.replace(bias=Spec(channels, bias_type), dst_dtype="int8", quant=quant, post_ops=ops)
        arrays, keywords = random_inputs(desc)
        expected = convprim.Primitive(desc.replace(impl="cpu:im2col")).execute(*arrays, **keywords)
        testing.assert_close(expected, testing.reference(desc, *arrays, **keywords))
        guarded = between_guard_pages(np.zeros_like(expected), at_end=True)
        wider = np.full((*expected.shape[:-1], expected.shape[-1] + 5), 77, np.int8)
        for out in guarded, wider[..., :-5]:
            np.testing.assert_array_equal(convprim.Primitive(desc).execute(*arrays, out=out, **keywords), expected)
        assert (wider[..., -5:] == 77).all()


@pytest.mark.parametrize("impl", ["cpu:direct", "cpu:depthwise", "cpu:rows"])
@pytest.mark.parametrize("layer", ["g40mb1ic40ih6oc40kh3ph1", "g32mb1ic32ih9oc32kh5dh2ph6"])
def test_the_least_scratch_goes_without_the_requantisers_tables(layer, impl):
    plain = benchdnn.parse(layer).describe("forward", "int8", "NXC", impl=impl)
    desc = plain.replace(dst_dtype="int8", quant=Quant(dst_scale=300))
    arrays, _ = random_inputs(desc)

    def least(own):
        with pytest.raises(convprim.UnsupportedError) as error:
            own.replace(scratchpad_limit=0)
        return max(map(int, re.findall(r"(\d+) bytes", str(error.value).replace(",", ""))))

    assert least(desc) == least(plain)
    lean = convprim.Primitive(desc.replace(scratchpad_limit=least(desc)))
    np.testing.assert_array_equal(lean.execute(*arrays), convprim.Primitive(desc).execute(*arrays))
