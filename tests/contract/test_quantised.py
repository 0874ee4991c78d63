import dataclasses
import itertools

import numpy as np
import pytest
from helpers import HARD, dirty_out, lacking

import convprim
from convprim import ConvDesc, Primitive, Quant, Spec, post, testing
from convprim.cli.random_problems import random_cases, random_inputs
from convprim.cli.repertoires import describe_on

pytestmark = pytest.mark.without(*lacking("int8"))

BYTES = ("uint8", "int8")


def quantised(case, impl, src_type, weights_type, layout="NXC", bias=None, per_channel=False, **keywords):
    """With zero points away from zero, and scales that spread the results over an 8-bit range."""
    desc = describe_on(impl, case, "forward", src_type, layout)
    channels = desc.dst.shape[1 if layout == "NCX" else -1]
    rng, count = np.random.default_rng(channels), channels if per_channel else 1
    fields = {"src_zero_point": 121 if src_type == "uint8" else -7}
    fields["weights_zero_point"] = rng.integers(-20, 20, count) + 128 * (weights_type == "uint8")
    dst = keywords.get("dst_dtype", "float32")
    if dst != "int32":
        fields |= {
            "src_scale": 0.02,
            "weights_scale": rng.uniform(0.5, 2, count) / 100 / np.prod(desc.weights.shape[1:]) ** 0.5,
        }
    if dst in BYTES:
        fields |= {"dst_scale": 0.03, "dst_zero_point": 5}
    weights, bias = Spec(desc.weights.shape, weights_type), bias and Spec(channels, bias)
    return desc.replace(weights=weights, bias=bias, quant=Quant(**fields), **keywords)


def check(desc, packed=False, **call):
    arrays, keywords = random_inputs(desc)
    if desc.bias and desc.bias.dtype == np.int32 and desc.dst.dtype != np.int32:
        arrays[2] >>= 18
    expected = testing.reference(desc, *arrays, **keywords, **call)
    primitive = Primitive(desc)
    if packed:
        arrays[1] = primitive.pack_weights(arrays[1])
    result = primitive.execute(*arrays, **keywords, **call, out=dirty_out(desc))
    if result.dtype.name not in BYTES:
        return testing.assert_close(result, expected)
    # float32 and float64 may fall on either side of a tie.
    testing.assert_close(result, expected, ulps=1)
    assert (result != expected).sum() <= 1 + result.size // 1000


@pytest.mark.parametrize(("src_type", "weights_type"), list(itertools.product(BYTES, BYTES)))
def test_int32_is_exact(impl, src_type, weights_type):
    for index, case in enumerate(random_cases(seed=21, count=12)):
        layout, bias = ("NCX", "NXC")[index % 2], "int32" if index % 3 else None
        desc = quantised(case, impl, src_type, weights_type, layout, bias, index % 4 > 0, dst_dtype="int32")
        check(desc, packed=index % 4 > 1)


@pytest.mark.parametrize("dst", ["float32", "float16", "bfloat16", *BYTES])
def test_every_dst_type(impl, dst):
    ops = [post.add("skip", scale=0.01, zero_point=2), post.leaky_relu(0.5), post.mul("gain", per="channel")]
    for index, case in enumerate(random_cases(seed=22, count=8)):
        layout, bias = ("NCX", "NXC")[index % 2], (None, "int32", "float32")[index % 3]
        check(
            quantised(
                case, impl, "uint8", "int8", layout, bias, index > 2, dst_dtype=dst, post_ops=ops[: index % 2 * 3]
            )
        )


@pytest.mark.parametrize("packed", [False, True])
def test_execute_replaces_the_values_for_one_call(impl, packed):
    desc = quantised(HARD["int8-relu-last"], impl, "int8", "int8", per_channel=True, dst_dtype="uint8")
    own = desc._problem.quant
    for changes in (
        {"src_scale": 0.01, "src_zero_point": 9, "dst_zero_point": 100},
        {"weights_zero_point": 3},
        {"weights_scale": own.weights_scale[::-1], "weights_zero_point": own.weights_zero_point[::-1]},
    ):
        check(desc, packed, quant=dataclasses.replace(own, **changes))
    check(desc, packed)


def test_packed_weights_follow_each_descriptors_zero_point(impl):
    src, weights = np.ones((1, 1, 1), np.int8), np.full((1, 1, 1), 10, np.int8)
    descs = [ConvDesc(src, weights, quant=Quant(weights_zero_point=zero), impl=impl) for zero in (0, 4)]
    packed = Primitive(descs[1]).pack_weights(weights)
    assert [Primitive(desc).execute(src, packed).item() for desc in descs] == [10, 6]


@pytest.mark.parametrize(
    ("name", "src", "weight", "expected"),
    [
        ("u8s8-pair-saturation", np.uint8(255), 127, 8 * 255 * 127),
        ("u8s8-pair-saturation", np.uint8(255), -128, 8 * 255 * -128),
        ("s8-odd-weights", np.int8(-3), 1, -3 * 75),
        ("s32-beyond-2p24", np.int8(127), 127, 1201 * 127 * 127),
    ],
)
def test_sums_neither_saturate_nor_round(impl, name, src, weight, expected):
    src, weights = np.full(HARD[name].src, src), np.full(HARD[name].weights, weight, np.int8)
    if impl == "cpu:depthwise" and name == "s32-beyond-2p24":  # its long sums run over taps
        src, weights = (array.reshape(len(array), 1, 1201, -1) for array in (src, weights))
    result = convprim.conv(src, weights, impl=impl)
    assert result.dtype == np.int32
    assert (result == expected).all()


def test_int32_wraps(impl):
    full = np.full((1, 8, 5000) if impl == "cpu:depthwise" else (1, 40000, 1), 255, np.uint8)
    assert convprim.conv(full, full, np.int32([7]), impl=impl).item() == 40000 * 255 * 255 + 7 - 2**32


def test_padding_is_real_zero(impl):
    case = HARD["zero-point-padding"]
    src, weights = np.full(case.src, 77, np.uint8), testing.fill(Spec(case.weights, "int8"))
    assert not convprim.conv(src, weights, quant=Quant(src_zero_point=77), impl=impl, **case.options).any()


def test_rounding_saturation_and_nan(impl):
    src, one = np.zeros((1, 1, 9), np.int8), np.ones((1, 1, 1), np.int8)
    values = np.float32([[[1, 3, 5, -3, 1000, -1000, np.inf, -np.inf, np.nan]]])
    keywords = {"post_ops": [post.add("x", dtype="float32")], "operands": {"x": values}, "impl": impl}
    for dst, expected in (("int8", [2, 2, 4, 0, 127, -128, 127, -128, 1]), ("uint8", [2, 2, 4, 0, 255, 0, 255, 0, 1])):
        result = convprim.conv(src, one, quant=Quant(dst_scale=2, dst_zero_point=1), dst_dtype=dst, **keywords)
        assert result.tolist() == [[expected]]


@pytest.mark.parametrize(
    ("scales", "expected"),
    [((3e38, 0, 1), 7), ((3e38, -1, 1), 0), ((2.0**-70, 2.0**-70, 2.0**-140), 12), ((2.0**100, 2.0**24, 2.0**127), 8)],
)
def test_scales_at_the_ends_of_float32(impl, scales, expected):
    quant = Quant(src_scale=scales[0], weights_scale=scales[1], dst_scale=scales[2], dst_zero_point=7)
    assert (
        convprim.conv(np.int8([[[5]]]), np.int8([[[1]]]), quant=quant, dst_dtype="uint8", impl=impl).item() == expected
    )


def test_a_tie_is_exact_where_the_inverse_of_the_scale_is_not(impl):
    src, quant = (
        np.arange(-127, 128, 2).astype(np.int8)[None, None],
        Quant(src_scale=24.5, dst_scale=49, dst_zero_point=3),
    )
    result = convprim.conv(src, np.int8([[[1]]]), quant=quant, dst_dtype="int8", impl=impl)
    assert (result == np.rint(src / 2 + 3)).all()


def test_a_large_zero_point_does_not_make_a_tie(impl):
    quant = Quant(src_scale=0.25000003, dst_zero_point=128)
    assert convprim.conv(np.uint8([[[2]]]), np.int8([[[1]]]), quant=quant, dst_dtype="uint8", impl=impl).item() == 129


def test_a_residual_is_added_before_saturating(impl):
    src, weights, skip = (np.full((1, 1, 1), value, np.int8) for value in (100, 2, -120))
    keywords = {"post_ops": [post.add("skip")], "operands": {"skip": skip}, "out": skip}
    assert convprim.conv(src, weights, quant=Quant(), dst_dtype="int8", impl=impl, **keywords).item() == 80


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dst_dtype": "float32"}, "only int32, unless you pass quant"),
        ({"post_ops": [post.relu()]}, "int32 takes no post_ops"),
        ({"bias": Spec(2, "int64")}, "cast bias to int32"),
        ({"bias": Spec(2, "float32")}, 'pass quant and dst_dtype="float32"'),
        ({"bias": Spec(2, "float64"), "quant": Quant()}, "cast bias to float32"),
        ({"weights": Spec((2, 2, 1), "float8_e4m3fn")}, "cast both to float32"),
        ({"weights": Spec((2, 2, 1), "float32")}, "cast src to float32"),
        ({"quant": Quant(src_scale=2), "dst_dtype": "int32"}, "int32 takes no src_scale"),
        ({"quant": Quant(dst_zero_point=2)}, "float32 takes no dst_zero_point"),
        ({"quant": Quant(src_zero_point=-1)}, "outside the 0 to 255 of uint8"),
        ({"quant": Quant(weights_scale=[1, 2, 3])}, "3 values but dst has 2 channels"),
        ({"quant": {"src_scale": 1}}, "must be a convprim.Quant"),
        ({"quant": Quant(), "src": Spec((1, 2, 3), "float32"), "weights": Spec((2, 2, 1), "float32")}, "drop it"),
    ],
)
def test_what_a_type_cannot_take_is_named(changes, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        ConvDesc(Spec((1, 2, 3), "uint8"), Spec((2, 2, 1), "int8")).replace(**changes)


def test_a_scale_may_be_any_float32():
    limits = np.finfo(np.float32)
    for scale in (limits.max, -limits.max, limits.smallest_subnormal):
        assert Quant(src_scale=scale).src_scale == scale
    assert not np.signbit(Quant(src_scale=-0.0).src_scale)


def test_bad_quant_fields_and_backward_passes():
    for fields in (
        {"dst_scale": 0},
        {"src_scale": [1, 2]},
        {"src_scale": np.inf},
        {"src_zero_point": 0.5},
        {"scale": 1},
    ):
        with pytest.raises(convprim.ArgumentError, match=next(iter(fields))):
            Quant(**fields)
    with pytest.raises(convprim.ArgumentError, match="forward only"):
        ConvDesc(Spec((1, 2, 3), "uint8"), Spec((2, 2, 1), "int8")).backward_data()
