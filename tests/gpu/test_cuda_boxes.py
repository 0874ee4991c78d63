"""`cuda:depthwise` and `cuda:narrow` by name, on the layers that they are for."""

import numpy as np
import pytest
from helpers import assert_results_close, check_after_poisoning, check_against_reference, named

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim_conf.problem import PASSES

pytestmark = pytest.mark.gpu("cuda:depthwise", "cuda:narrow")

DEPTHWISE = [
    Case("3x3", False, (5, 144, 29, 30), (144, 1, 3, 3), {"groups": 144, "padding": 1}),
    Case("strided", False, (3, 200, 23, 20), (200, 1, 5, 4), {"groups": 200, "padding": (3, -1), "stride": (2, 3)}),
    Case("7x7", False, (2, 40, 15, 13), (40, 1, 7, 7), {"groups": 40, "padding": 3, "flip": True}),
    Case(
        "dilated",
        False,
        (2, 8, 19, 21),
        (8, 1, 3, 2),
        {"groups": 8, "padding": 4, "dilation": (2, 3), "stride": (2, 1)},
    ),
    Case("1d", False, (3, 24, 700), (24, 1, 4), {"groups": 24, "padding": "causal"}),
    Case("unread-pixels", True, (37, 16, 3, 4), (16, 1, 1, 2), {"groups": 16, "stride": 3, "output_padding": (2, 1)}),
]
NARROW = [
    Case("groups-of-4", False, (5, 88, 17, 21), (88, 4, 3, 3), {"groups": 22, "padding": 1}),
    Case("strided-groups", False, (3, 96, 15, 14), (48, 32, 3, 3), {"groups": 3, "padding": (2, -1), "stride": (2, 3)}),
    Case("groups-of-12", False, (2, 72, 9, 10), (120, 12, 2, 3), {"groups": 6, "dilation": (3, 2), "flip": True}),
    Case("volume", False, (2, 32, 7, 18, 9), (64, 32, 3, 3, 3), {"padding": 1, "stride": 2}),
    Case("1d", False, (3, 40, 300), (24, 40, 5), {"padding": "causal", "dilation": 3}),
    Case("unread-pixels", True, (37, 16, 3, 4), (16, 8, 1, 2), {"stride": 3, "output_padding": (2, 1)}),
]
FIRST = [("cuda:depthwise", DEPTHWISE[0]), ("cuda:narrow", NARROW[0])]
STRIDED = [("cuda:depthwise", DEPTHWISE[1]), ("cuda:narrow", NARROW[1])]


@pytest.mark.parametrize(
    ("impl", "case", "dtype"),
    [
        *(("cuda:depthwise", case, dtype) for case in DEPTHWISE for dtype in ("float16", "float32")),
        *(("cuda:narrow", case, dtype) for case in NARROW for dtype in ("float16", "bfloat16")),
    ],
    ids=named,
)
def test_every_pass(impl, case, dtype):
    for pass_ in PASSES:
        ops = [post.add("skip"), post.prelu("slope")] if pass_ == "forward" else []
        desc = case.describe(pass_, dtype, "NXC", bias=True, post_ops=ops, impl=impl)
        check_against_reference(desc, packed=dtype == "float16")


@pytest.mark.parametrize(("impl", "case"), FIRST, ids=named)
def test_float32_results_and_sums_into_out(impl, case):
    desc = case.describe("forward", "bfloat16", "NXC", impl=impl)
    for own in (
        desc.replace(dst_dtype="float32"),
        desc.backward_data(accumulate=True),
        desc.backward_weights(accumulate=True, dtype="float32"),
    ):
        check_against_reference(own)


@pytest.mark.parametrize("pass_", PASSES[:2])
@pytest.mark.parametrize("width", [24, 40, 56])
def test_narrow_pads_odd_eights_of_columns_unless_scratch_is_limited(width, pass_):
    case = Case("eights", False, (2, 3 * width, 11, 13), (3 * width, width, 3, 3), {"groups": 3, "stride": (1, 2)})
    for limit, columns in (None, width + 8), ("1MiB", width):
        desc = case.describe(pass_, "float16", "NXC", bias=True, impl="cuda:narrow", scratchpad_limit=limit)
        assert desc.conf.bundles.columns == columns
        check_against_reference(desc)


def test_narrow_stores_any_count_of_channels():
    for outputs in (1, 6):
        check_against_reference(
            Case("few", False, (2, 16, 9, 9), (outputs, 16, 3, 3)).describe(
                "forward", "float16", "NXC", impl="cuda:narrow"
            )
        )


@pytest.mark.parametrize(("impl", "case"), FIRST, ids=named)
@pytest.mark.parametrize("pass_", PASSES)
def test_many_boxes_to_a_block(impl, case, pass_):
    many = Case("many", False, (150, *case.src[1:]), case.weights, case.options)
    check_against_reference(many.describe(pass_, "bfloat16", "NXC", impl=impl))


@pytest.mark.parametrize(("impl", "case"), FIRST + STRIDED, ids=named)
@pytest.mark.parametrize("pass_", PASSES)
def test_inf_and_nan_stay_in_their_windows(impl, case, pass_):
    desc = case.describe(pass_, "bfloat16", "NXC", impl=impl, padding=(0, 1))
    with check_after_poisoning(desc) as data:
        data[0, -1, -1, ::5], data[1, 2, 3, 1] = np.inf, np.nan


@pytest.mark.parametrize(("impl", "case"), FIRST, ids=named)
def test_an_infinite_weight_meets_nothing_beyond_the_edge_of_grad_dst(impl, case):
    desc = case.describe("backward_data", "bfloat16", "NXC", impl=impl)
    with check_after_poisoning(desc, "weights") as weights:
        weights[3, 0, 0, 0] = np.inf


@pytest.mark.parametrize(("impl", "case"), STRIDED, ids=named)
def test_packed_weights_serve_another_size(impl, case):
    desc = case.describe("backward_data", "float16", "NXC", impl=impl, padding="same")
    weights = testing.fill(desc.weights)
    packed = convprim.Primitive(desc).pack_weights(weights)
    batch, height, width, channels = desc.src.shape
    other = desc.replace(src=convprim.Spec((batch, height + 1, width + 1, channels), "float16"))
    grad_dst = testing.fill(other.dst)
    expected = testing.reference(other, grad_dst, weights=weights)
    testing.assert_close(convprim.Primitive(other).execute(grad_dst, weights=packed), expected)


@pytest.mark.parametrize(("impl", "case"), FIRST, ids=named)
@pytest.mark.parametrize("first_channel", [1, 8])
def test_views(impl, case, first_channel, cupy):
    """TMA and vector stores reach a slice from channel 8, but not one from channel 1."""
    desc = case.describe("forward", "float16", "NXC", device="cuda", impl=impl)

    def view(spec):
        whole = testing.fill(convprim.Spec((*spec.shape[:3], spec.shape[3] + 16), "float16", device="cuda"))
        return whole, whole[..., first_channel : first_channel + spec.shape[3]]

    (_, src), (whole, out), weights = view(desc.src), view(desc.dst), testing.fill(desc.weights)
    before = whole.copy()
    convprim.Primitive(desc).execute(src[:, ::-1] if first_channel == 1 else src, weights, out=out[:, :, ::-1])
    testing.assert_close(out[:, :, ::-1], testing.reference(desc, src[:, ::-1] if first_channel == 1 else src, weights))
    gradients = desc.backward_weights()
    assert_results_close(
        convprim.Primitive(gradients).execute(out, src=src), testing.reference(gradients, out, src=src)
    )
    out[...] = before[..., first_channel : first_channel + out.shape[3]]
    assert bool((whole == before).all())


def test_they_are_the_default_for_their_layers():
    for impl, groups in (("cuda:depthwise", 128), ("cuda:narrow", 32)):
        case = Case("layer", False, (64, 128, 56, 56), (128, 128 // groups, 3, 3), {"groups": groups, "padding": 1})
        assert {case.describe(pass_, "float16", "NXC", device="cuda").impl for pass_ in PASSES} == {impl}
