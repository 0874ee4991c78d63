"""`cpu:direct`, `cpu:depthwise` and `cpu:rows` by name, on the layers that each of their kernels is for."""

import itertools

import numpy as np
import pytest
from helpers import assert_results_close, check_after_poisoning, check_against_reference, named, random

import convprim
from convprim import Spec, post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES
from convprim_conf.runtime import ALIGNMENT, Copies, book
from convprim_cpu.depthwise import across
from convprim_cpu.tasks import method

pytestmark = pytest.mark.usefixtures("isa", "eager_threads")

SAME = {"padding": 1}
DIRECT = [
    Case("dense", False, (3, 70, 9, 11), (144, 70, 3, 3), {"padding": 1, "stride": (1, 2)}),
    Case("stem", False, (2, 3, 23, 25), (32, 3, 7, 7), {"padding": 3, "stride": 2}),
    Case("to-one", False, (1, 40, 5, 6, 13), (1, 40, 3, 3, 3), SAME),
    Case("unread-pixels", False, (2, 24, 17, 19), (48, 24, 1, 1), {"stride": (2, 3)}),
    *(Case(f"groups-of-{n}", False, (2, 6 * n, 9, 15), (6 * n, n, 3, 3), {"groups": 6, **SAME}) for n in (2, 4, 8, 16)),
    *(
        Case(f"{n}-outputs", False, (2, 72, 7, 13), (2 * n, 36, 3, 3), {"groups": 2, "stride": (2, 1), **SAME})
        for n in (7, 8, 15, 27, 32)
    ),
    # With AVX2, panels of three vectors and narrower ones take turns, and a narrow one may come first.
    Case("uneven-panels", False, (2, 56, 7, 13), (56, 56, 1, 1)),
    Case("wide-panels", False, (2, 72, 7, 13), (133, 72, 1, 1)),  # with AVX-512, of five vectors
    *(Case(f"dots-for-{n}", False, (1, 150, 5, 13), (n, 150, 3, 3), SAME) for n in (4, 5, 9)),
    Case("uneven-panels-of-groups", False, (1, 80, 5, 7), (2080, 2, 1, 1), {"groups": 40}),
    Case("far-taps", False, (1, 8, 150, 160), (16, 8, 3, 3), {"dilation": 70, "padding": (70, 30)}),
    Case("transposed", True, (2, 32, 7, 9), (32, 4, 4, 4), {"stride": 2, "groups": 8, **SAME}),
]
FEW_CHANNELS = [
    Case(f"3x3-of-{n}", False, (2, n, 9, 41), (n, 1, 3, 3), {"groups": n, "stride": stride, **SAME})
    for n, stride in ((3, 2), (6, 1))
]
DEPTHWISE = [
    Case("3x3", False, (2, 144, 12, 29), (144, 1, 3, 3), {"groups": 144, **SAME}),
    Case(
        "3x3-ragged", False, (2, 21, 9, 71), (21, 1, 3, 3), {"groups": 21, "padding": ((4, 0), (-1, 5)), "flip": True}
    ),
    Case("3x3-strided", False, (3, 544, 8, 6), (544, 1, 3, 3), {"groups": 544, "stride": (3, 2), **SAME}),
    *(
        Case(
            f"3x3-quads-{index}",
            index == 2,
            (2, 37, 9, width),
            (37, 1, 3, 3),
            {"groups": 37, "stride": 2, "padding": padding},
        )
        for index, (width, padding) in enumerate([(14, 1), (131, ((0, 4), (-1, 3))), (6, ((3, 0), (0, 1)))])
    ),
    Case("5x5", False, (2, 37, 9, 71), (37, 1, 5, 5), {"groups": 37, "padding": ((6, 0), (-1, 7)), "flip": True}),
    Case("7x7", False, (9, 48, 7, 8), (48, 1, 7, 7), {"groups": 48, "padding": 3}),
    *FEW_CHANNELS,
    Case("3x3-of-1", False, (1, 1, 40, 200), (1, 1, 3, 3), SAME),
    Case("3x3-one-column", False, (1, 16, 5, 3), (16, 1, 3, 3), {"groups": 16}),
    Case("strided", False, (3, 38, 23, 20), (38, 1, 5, 4), {"groups": 38, "padding": (3, -1), "stride": (2, 3)}),
    Case("31x31", False, (1, 20, 35, 33), (20, 1, 31, 31), {"groups": 20, "padding": 15, "flip": True}),
    Case("multiplier", False, (2, 12, 5, 11, 9), (36, 1, 2, 3, 3), {"groups": 12, "dilation": (1, 2, 3), **SAME}),
    Case("crowded", False, (2, 256, 5, 11), (256, 1, 3, 3), {"groups": 256, "padding": ((1, 2), (4, -1))}),
    Case("one-set", False, (1, 1024, 3, 17), (1024, 1, 3, 3), {"groups": 1024, **SAME}),
    Case("halving-1d", False, (2, 67, 900), (67, 1, 3), {"groups": 67, "stride": 2, **SAME}),
    Case("halving-5", False, (2, 21, 9, 40), (21, 1, 4, 5), {"groups": 21, "stride": 2, "padding": (2, 1)}),
    Case("wide-3x3", False, (1, 613, 4, 9), (613, 1, 3, 3), {"groups": 613, "padding": (1, 40)}),
    Case("9-taps", False, (2, 21, 70), (21, 1, 9), {"groups": 21, "padding": "causal", "flip": True}),
    Case("1x13", True, (1, 24, 3, 29), (24, 1, 1, 13), {"groups": 24, "padding": (0, 6)}),
    Case("13x1", False, (2, 37, 27, 5), (37, 1, 13, 1), {"groups": 37, "padding": ((15, -1), (2, -1))}),
    Case("2x3x1", False, (1, 45, 4, 19, 3), (45, 1, 2, 3, 1), {"groups": 45, "dilation": (2, 1, 3), **SAME}),
    Case("volume", False, (1, 19, 6, 7, 9), (19, 1, 2, 3, 5), {"groups": 19, "stride": (2, 2, 1), **SAME}),
    Case("dilated-lines", True, (1, 16, 6, 9), (16, 1, 3, 7), {"groups": 16, "dilation": (3, 1), **SAME}),
    Case("groups-of-3", False, (2, 33, 70), (55, 3, 5), {"groups": 11, "padding": "causal"}),
]
WIDE_MARGIN = Case("margin", False, (2, 2, 8, 8), (2, 1, 3, 3), {"groups": 2, "padding": ((1, 1), (100, 1))})
ROWS = [
    Case("31x31", False, (2, 1, 41, 150), (1, 1, 31, 31), {"padding": 15, "flip": True}),
    Case("whole-runs", False, (1, 1, 9, 320), (3, 1, 5, 5), {"padding": 2}),
    Case("volume", False, (1, 4, 5, 8, 77), (6, 2, 2, 3, 4), {"groups": 2, "dilation": (2, 2, 3), **SAME}),
    Case("1d", False, (3, 1, 5000), (1, 1, 9), {"dilation": 500}),
    Case("squares", False, (1, 1, 130, 421), (11, 1, 7, 6), {"padding": (3, 1)}),
    Case("squares-of-a-volume", False, (1, 9, 14, 39, 70), (1, 9, 2, 3, 4), {"dilation": (2, 1, 3), **SAME}),
    *(
        Case(f"halving-{width}", False, (2, 1, 9, width), (2, 1, 5, 4), {"stride": 2, "padding": (2, width % 3)})
        for width in (5, 64, 771)
    ),
    *(
        Case(f"strips-{i}", False, (1, 1, 23, 283), (2, 1, 3, 7), {"stride": stride, "dilation": gap, "padding": pad})
        for i, (stride, gap, pad) in enumerate(
            [(3, 1, 3), ((1, 2), 1, (1, -3)), (2, 3, 40), (4, (1, 2), 5), ((2, 1), 1, 1), (2, 2, 0)]
        )
    ),
    Case("flatter-than-a-square", False, (1, 1, 6, 9000), (1, 1, 5, 3)),
]
EXACT = [
    (f"cpu:{name}", case)
    for name, cases in (("direct", DIRECT), ("depthwise", DEPTHWISE), ("rows", ROWS))
    for case in cases
]
FORMS = [("float32", "NXC"), ("float32", "NCX"), ("float64", "NXC"), ("bfloat16", "NCX")]
FUSED = [post.add("skip"), post.relu()]


@pytest.mark.parametrize(("impl_name", "case"), EXACT, ids=named)
def test_every_pass(impl_name, case):
    convprim.set_num_threads(3)
    for index, (dtype, layout) in enumerate(FORMS):
        for pass_ in PASSES:
            ops = FUSED * (pass_ == "forward" and index != 1)
            desc = case.describe(pass_, dtype, layout, bias=index != 1, post_ops=ops, impl=impl_name)
            check_against_reference(desc, packed=index % 2 == 0)


@pytest.mark.parametrize(("impl_name", "case"), EXACT, ids=named)
def test_dense_arrays_need_none_of_the_scratch_that_is_booked_for_views(impl_name, case):
    for pass_, layout in itertools.product(PASSES, ("NXC", "NCX")):
        desc = case.describe(pass_, "float32", layout, impl=impl_name)
        arrays, keywords = random_inputs(desc)
        size = desc.scratchpad_bytes
        memory = np.full(size + desc.conf.scratch.strided_bytes, 0xFF, np.uint8)
        convprim.Primitive(desc).execute(*arrays, **keywords, scratchpad=memory[:size])
        assert (memory[size:] == 0xFF).all()


@pytest.mark.parametrize(("impl_name", "case"), EXACT, ids=named)
def test_inf_and_nan_stay_in_their_windows(impl_name, case):
    for pass_ in PASSES:
        desc = case.describe(pass_, "float32", "NXC", impl=impl_name, padding=0)
        with check_after_poisoning(desc) as data:
            data.flat[-1], data.flat[data.size // 3] = np.inf, np.nan


@pytest.mark.parametrize("pass_", PASSES[:2])
def test_5x5_and_7x7_filters_walk_or_go_across(pass_, isa):
    for case in (case for case in DEPTHWISE if case.name in ("5x5", "7x7")):
        conf = case.describe(pass_, "float32", "NXC", impl="cpu:depthwise").conf
        assert conf.method.kernel == "depthwise"
        assert (conf.method.run_pixels == 0) == (isa == "neon" or (isa in ("avx512", "xeon") and case.name == "5x5"))


@pytest.fixture
def without_runs_across(monkeypatch):
    monkeypatch.setattr(across, "method", lambda *_: None)


@pytest.mark.parametrize(
    ("src", "weights", "options"),
    [
        ((2, 9, 5, 6), (9, 1, 17, 16), {"padding": ((25, 8), (19, -1))}),
        ((1, 9, 3, 7, 4), (18, 1, 5, 6, 8), {"dilation": (4, 2, 3), "padding": ((12, 9), (-2, 15), (11, 12))}),
        ((1, 9, 9, 7), (9, 1, 15, 15), {"stride": (3, 1), "padding": 7}),
    ],
)
def test_sliding_runs_under_a_filter_larger_than_the_image(src, weights, options, without_runs_across):
    convprim.set_num_threads(3)
    case = Case("layer", False, src, weights, {"groups": 9, **options})
    for pass_ in PASSES[: 1 if "stride" in options else 2]:
        desc = case.describe(pass_, "float32", "NXC", impl="cpu:depthwise")
        assert desc.conf.method.kernel == "sliding"
        check_against_reference(desc)


@pytest.mark.parametrize("case", FEW_CHANNELS, ids=named)
def test_walks_read_less_than_a_vector_of_channels_in_place(case):
    for pass_ in PASSES[:2]:
        method = case.describe(pass_, "float32", "NXC", impl="cpu:depthwise").conf.method
        assert (method.kernel, method.copy) == ("depthwise", "in_place")


@pytest.mark.parametrize(
    ("change", "differing"),
    [({"stride": 2}, ["avx512", "xeon"]), ({"stride": 3}, ["generic", "avx2"])],
)
def test_packed_weights_serve_a_layer_whose_panels_have_another_width(change, differing, isa):
    weights = random(64, 1, 5, 5)
    first = convprim.ConvDesc(Spec((1, 9, 9, 64), "float32"), weights, groups=64, layout="NXC", impl="cpu:depthwise")
    second = first.replace(**change)
    assert (first.conf.method.width != second.conf.method.width) == (isa in differing)
    src, packed = random(*second.src.shape), convprim.Primitive(first).pack_weights(weights)
    testing.assert_close(convprim.Primitive(second).execute(src, packed), testing.reference(second, src, weights))


@pytest.mark.parametrize(
    ("channels", "taps", "narrow_kernel"), [(1024, (3, 3), "sliding"), (20, (1, 15), "direct"), (64, (15, 1), "direct")]
)
@pytest.mark.parametrize("pass_", PASSES[:2])
def test_narrow_tiles_copy_an_image_only_where_that_pays(
    channels, taps, narrow_kernel, pass_, isa, without_runs_across
):
    case = Case("layer", False, (2, channels, 6, 17), (channels, 1, *taps), {"groups": channels, "padding": "same"})
    desc = case.describe(pass_, "float32", "NXC", impl="cpu:depthwise")
    assert (desc.conf.method.kernel == narrow_kernel) == {"avx512": taps[0] > 6, "xeon": 1 in taps}.get(isa, True)
    check_against_reference(desc)


@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1), (9, 1)])
def test_an_infinite_weight_meets_nothing_around_a_transposed_layers_src(side, stride, layout):
    case = Case("up", True, (1, 32, 6, 6), (32, 1, side, side), {"groups": 32, "stride": stride})
    desc = case.describe("forward", "float32", layout, impl="cpu:depthwise")
    src, weights = testing.fill(desc.src), testing.fill(desc.weights)
    weights.flat[0] = np.inf
    testing.assert_close(convprim.Primitive(desc).execute(src, weights), testing.reference(desc, src, weights))


@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.parametrize(("impl_name", "case"), [*EXACT, ("cpu:depthwise", WIDE_MARGIN)], ids=named)
def test_no_kernel_writes_past_a_region_of_its_scratch(impl_name, case, layout, monkeypatch):
    """A sanitizer sees only the ends of the whole scratchpad."""

    copies = {}

    def with_gaps(always, **tiers):
        regions = {}
        for name, size in always.items():
            own = copies[f"{name} gap"] = size[0] if isinstance(size, tuple) else Copies(1)
            regions |= {name: size, f"{name} gap": own.of(2048)}
        return book(regions, **tiers)

    monkeypatch.setattr(method, "book", with_gaps)
    for pass_ in PASSES:
        desc = case.describe(pass_, "float32", layout, impl=impl_name)
        arrays, keywords = random_inputs(desc)
        scratch = np.full(desc.scratchpad_bytes, 0xFF, np.uint8)
        convprim.Primitive(desc).execute(*arrays, **keywords, scratchpad=scratch)
        aligned = scratch[-scratch.ctypes.data % ALIGNMENT :]
        for name, offset, size, pitch in (own for own in desc.conf.scratch.regions if own.name in copies):
            for copy in range(copies[name].number):
                assert (aligned[offset + copy * pitch :][:size] == 0xFF).all(), (pass_, name)


@pytest.mark.parametrize(("outputs", "is_round"), [(128, True), (320, True), (160, False), (512, False)])
def test_backward_weights_reads_round_pixels_of_y_in_place(outputs, is_round, isa):
    case = Case("pointwise", False, (2, 64, 29, 31), (outputs, 64, 1, 1), {})
    desc = case.describe("backward_weights", "float32", "NXC", impl="cpu:direct")
    assert isa != "avx512" or desc.conf.method.y_in_place == is_round
    check_against_reference(desc)


@pytest.mark.parametrize("inputs", [3, 16])
def test_backward_weights_reads_views_in_place(inputs, isa):
    padding = ((2, -1), (-2, 3)) if inputs > 3 else (-1, 0)
    case = Case("views", False, (3, inputs, 11, 12), (8, inputs, 3, 2), {"padding": padding, "stride": (1, 2)})
    desc = case.describe("backward_weights", "float64", "NXC", impl="cpu:direct")
    assert desc.conf.copy == "in_place"
    is_copied = isa == "generic" or (isa, inputs) == ("xeon", 16)  # y is two panels wide, or many rows read it
    assert desc.conf.method.y_in_place != is_copied

    def among_nans(array):
        padded = np.pad(array[::-1, :, ::-1], 2, constant_values=np.nan)
        return padded[2:-2, 2:-2, 2:-2, 2:-2][::-1, :, ::-1]

    (grad_dst,), keywords = random_inputs(desc)
    found, _ = convprim.Primitive(desc).execute(among_nans(grad_dst), src=among_nans(keywords["src"]))
    testing.assert_close(found, testing.reference(desc, grad_dst, **keywords)[0])


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": 1, "groups": 2, "flip": True}, {"stride": 2}])
@pytest.mark.parametrize("inputs", [3, 20])
def test_sums_that_go_straight_into_the_weights_keep_to_their_view(inputs, options):
    groups = options.get("groups", 1)
    x, weights = Spec((2, 5, 6, inputs * groups), "float32"), Spec((3, 3, inputs, 74), "float32")
    desc = convprim.ConvDesc(x, weights, layout="NXC", weights_layout="XIO", impl="cpu:direct", **options)
    arrays, keywords = random_inputs(gradient := desc.backward_weights())
    wider = np.full((3, 3, inputs + 1, 99), 7, np.float32)
    view = wider[::-1, :, 1:, 5:79]
    found = convprim.Primitive(gradient).execute(*arrays, **keywords | {"out": (view, None)})
    assert_results_close(found, testing.reference(gradient, *arrays, **keywords))
    view[...] = 7
    assert (wider == 7).all()


def test_weights_in_sections_get_each_post_op_once():
    deep = Case("deep", False, (1, 6144, 3, 3), (64, 6144, 3, 3), SAME)
    for dtype, layout, ops in (("float32", "NXC", FUSED), ("float32", "NCX", FUSED[1:]), ("bfloat16", "NXC", FUSED)):
        desc = deep.describe("forward", dtype, layout, bias=True, post_ops=ops, impl="cpu:direct")
        assert desc.conf.method.sections > 1
        check_against_reference(desc)

    desc = deep.describe("forward", "float32", "NXC", bias=True, post_ops=FUSED, impl="cpu:direct")
    arrays, keywords = random_inputs(desc)
    expected = testing.reference(desc, *arrays, **keywords)
    in_place = convprim.Primitive(desc).execute(*arrays, **keywords, out=keywords["operands"]["skip"])
    assert_results_close(in_place, expected)


@pytest.mark.parametrize("l2_kib", [256, 512])
def test_sections_keep_inf_inside_its_group(monkeypatch, l2_kib):
    monkeypatch.setattr("convprim_cpu.runtime.processor.L2_BYTES", l2_kib << 10)
    convprim.set_num_threads(1)
    for inputs, outputs in ((576, 20), (160, 70)):
        case = Case("ragged", False, (1, 2 * inputs, 3, 3), (2 * outputs, inputs, 3, 3), {"groups": 2, **SAME})
        desc = case.describe("forward", "float32", "NXC", impl="cpu:direct")
        (src, *others), keywords = random_inputs(desc)
        src[0, 1, 1, inputs - 1] = np.inf
        result = convprim.Primitive(desc).execute(src, *others, **keywords)
        assert np.isinf(result[..., :outputs]).all() and np.isfinite(result[..., outputs:]).all()


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(6, 16, 64), (3, 72, 24), (2, 72, 80)])
def test_large_images_are_right_when_fetched_ahead(batch, inputs, outputs):
    case = Case("large", False, (batch, inputs, 96, 96), (outputs, inputs, 1, 1), {})
    desc = case.describe("forward", "float32", "NXC", post_ops=FUSED, impl="cpu:direct")
    assert desc.conf.looks_ahead
    check_against_reference(desc)


def test_far_taps_need_little_scratch():
    src, weights = Spec((1, 64, 2048, 2048), "float32"), Spec((64, 64, 3, 3), "float32")
    assert convprim.ConvDesc(src, weights, dilation=600, padding="same", impl="cpu:direct").scratchpad_bytes < 16 << 20


@pytest.mark.parametrize("channels", [1, 5, 24, 32, 72])
@pytest.mark.parametrize("activation", [[], [post.relu()], [post.silu()]], ids=str)
def test_a_residual_in_the_output_and_an_activation_apply_once(isa, channels, activation):
    layers = [
        ("cpu:direct", (channels, 20, 3, 3), {}),
        ("cpu:direct", (2 * channels, 10, 3, 3), {"groups": 2}),
        ("cpu:winograd", (max(channels, 24), 32, 3, 3), {"algorithm": "auto"}),
        ("cpu:depthwise", (4 + channels, 1, 3, 3), {"groups": 4 + channels}),
        ("cpu:depthwise", (4 + channels, 1, 5, 5), {"groups": 4 + channels, "stride": 2}),
    ]
    for impl, shape, options in layers:
        specs = [Spec(one, "float32") for one in ((2, 13, 14, shape[1] * options.get("groups", 1)), shape, shape[:1])]
        desc = convprim.ConvDesc(*specs, layout="NXC", post_ops=[post.add("skip"), *activation], impl=impl, **options)
        *arrays, out = (testing.fill(spec, seed=seed) for seed, spec in enumerate((*specs, desc.dst)))
        expected = testing.reference(desc, *arrays, operands={"skip": out})
        testing.assert_close(convprim.Primitive(desc).execute(*arrays, operands={"skip": out}, out=out), expected)


@pytest.mark.parametrize("padding", [1, ((9, 0), (-1, 2)), ((-2, -1), (3, 8))], ids=str)
@pytest.mark.parametrize(("impl_name", "groups"), [("cpu:direct", 1), ("cpu:depthwise", 40)])
def test_backward_weights_copies_no_padding_that_its_taps_skip(impl_name, groups, padding):
    case = Case("clipped", False, (3, 40, 7, 7), (40, 40 // groups, 3, 3), {"groups": groups, "padding": padding})
    desc = case.describe("backward_weights", "float32", "NCX", impl=impl_name)
    assert desc.conf.copy == "clipped"
    check_against_reference(desc)


@pytest.mark.parametrize("ops", [[], [post.clip(-1, 2)]], ids=str)
def test_depthwise_kernels_with_a_bias_and_no_addend(ops):
    for case in DEPTHWISE:
        check_against_reference(
            case.describe("forward", "float32", "NXC", bias=True, post_ops=ops, impl="cpu:depthwise")
        )


@pytest.mark.parametrize("outputs", [48, 56, 135])
def test_deep_panels_take_turns_on_any_number_of_pixels(outputs):
    convprim.set_num_threads(1)
    for pixels, inputs in itertools.product((2, 12, 13, 14, 15, 25, 49), (65, 256, 257)):
        case = Case("turns", False, (1, inputs, pixels), (outputs, inputs, 1))
        ops = [post.add("skip")] * (pixels == 25) + [post.clip(-3, 6)]
        desc = case.describe("forward", "float32", "NXC", bias=True, post_ops=ops, impl="cpu:direct")
        assert not desc.conf.looks_ahead
        check_against_reference(desc)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("width", range(3, 9))
def test_short_rows_are_transposed_into_their_padding(pass_, width):
    for channels in (8, 21):
        case = Case("short", False, (2, channels, 5, width), (24, channels, 3, 3), SAME | {"padding_mode": "wrap"})
        check_against_reference(case.describe(pass_, "float32", "NCX", impl="cpu:direct"))
