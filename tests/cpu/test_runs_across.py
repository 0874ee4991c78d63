"""`cpu:depthwise`'s runs across the channels: each kernel that is built, and where the planner takes it."""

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
from convprim_cpu.depthwise import across, planner

# The pass, the taps and the stride along a run, and its results.
KERNELS = [
    *((pass_, taps, 1, 8) for pass_ in PASSES[:2] for taps in range(3, 15, 2)),
    *((pass_, taps, 1, 8) for pass_ in PASSES for taps in (4, 6, 8, 10, 15, 17, 27)),
    *((pass_, taps, 1, 4) for pass_ in PASSES[:2] for taps in (1, 3)),
    *(("backward_weights", taps, 1, 4) for taps in (*range(1, 15, 2), 4, 21)),
    *((pass_, taps, 2, 8 if pass_ == "backward_data" else 4) for pass_ in PASSES for taps in (3, 5, 7)),
    *((pass_, 3, 2, 4 if pass_ == "backward_data" else 2) for pass_ in PASSES),
]


def force(monkeypatch, axis, pixels):
    def method(layer, cpu, could_walk):
        kind = across.AcrossWeights if layer.pass_ == "backward_weights" else across.AcrossImage
        return kind(layer, cpu, axis, pixels)

    monkeypatch.setattr(across, "method", method)


def random_layer(rng, taps, stride, axis, is_padded):
    """Its channels end in every kind of panel, and its rows in every length of run."""
    channels, others = int(rng.integers(16, 70)), int(rng.integers(1, 5))
    filter_size = (int(rng.integers(1, 3)), *((others, taps) if axis == across.ALONG_W else (taps, 1)))
    gap = pick(rng, (1, 1, 2, 3)) if stride == 1 else 1
    size = [gap * count + int(rng.integers(2, most)) for count, most in zip(filter_size, (3, 14, 22), strict=True)]
    padding = tuple(tuple(rng.integers(-1, count + 2, 2).tolist()) for count in filter_size) if is_padded else 0
    options = {"groups": channels, "stride": (1, stride, stride), "dilation": gap, "padding": padding}
    options["flip"] = bool(rng.integers(2))
    return Case("runs", False, (int(rng.integers(1, 4)), channels, *size), (channels, 1, *filter_size), options)


@pytest.mark.parametrize(("pass_", "taps", "stride", "pixels"), KERNELS)
def test_each_kernel_on_random_layers(pass_, taps, stride, pixels, isa, eager_threads, monkeypatch):
    rng = np.random.default_rng([PASSES.index(pass_), taps, stride, pixels])
    for trial in range(6):
        axis = across.ALONG_H if trial % 3 == 2 and taps > 1 and stride == 1 else across.ALONG_W
        force(monkeypatch, axis, pixels)
        convprim.set_num_threads(pick(rng, (1, 2, 5)))
        case, dtype = random_layer(rng, taps, stride, axis, trial < 4), pick(rng, ("float32", "float32", "float64"))
        chains = ([], [post.clip(0, 6)], [post.add("skip"), post.relu()], [post.tanh(), post.add("skip")])
        ops = pick(rng, chains) if pass_ == "forward" and trial < 4 else []
        desc = case.describe(pass_, dtype, "NXC", bias=bool(ops), post_ops=ops, impl="cpu:depthwise")
        assert (desc.conf.method.run_axis, desc.conf.method.run_pixels) == (axis, pixels)
        if trial < 4:
            check_against_reference(desc, packed=trial % 2)
        else:
            with check_after_poisoning(desc) as data:
                data[-1, -1, -1, -1, ::2], data.flat[data.size // 3] = np.inf, np.nan


@pytest.mark.parametrize(("pass_", "taps", "stride", "pixels"), [one for one in KERNELS if one[0] in PASSES[:2]])
def test_each_kernel_on_a_copy(pass_, taps, stride, pixels, isa, eager_threads, monkeypatch):
    rng = np.random.default_rng([PASSES.index(pass_), taps, stride, pixels, 1])
    for dtype, layout, mode in (("bfloat16", "NXC", "zeros"), ("float16", "NCX", "zeros"), ("float32", "NXC", "wrap")):
        axis = pick(rng, (across.ALONG_H, across.ALONG_W)) if taps > 1 and stride == 1 else across.ALONG_W
        force(monkeypatch, axis, pixels)
        case = random_layer(rng, taps, stride, axis, is_padded=True)
        ops = [post.add("skip"), post.relu()] * (pass_ == "forward")
        desc = case.describe(pass_, dtype, layout, bias=True, post_ops=ops, padding_mode=mode, impl="cpu:depthwise")
        assert getattr(desc.conf, "inner", desc.conf).method.run_pixels == pixels
        check_against_reference(desc)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("step", [1, 2], ids=["in-place", "copied"])
def test_views_and_fetching_ahead(pass_, step, isa, monkeypatch):
    force(monkeypatch, across.ALONG_W, 4)
    set_cpu_rates(monkeypatch, depthwise_near_bytes=0)
    desc = benchdnn.parse("g43mb3ic43ih21oc43kh3sh2ph1").describe(pass_, "float32", "NXC", impl="cpu:depthwise")
    assert desc.conf.looks_ahead

    def among_nans(array):
        wider = np.full([size * step + 2 for size in array.shape], np.nan, array.dtype)
        view = wider[(slice(1, -1, step),) * array.ndim][::-1, :, ::-1]
        view[...] = array
        return view

    arrays, keywords = random_inputs(desc)
    views = {name: among_nans(array) for name, array in keywords.items() if array is not None and name != "operands"}
    found = convprim.Primitive(desc).execute(*map(among_nans, arrays[:2]), **views)
    expected = testing.reference(desc, *arrays, **keywords)
    testing.assert_close(*((found[0], expected[0]) if pass_ == "backward_weights" else (found, expected)))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("axis", [across.ALONG_H, across.ALONG_W])
def test_pieces_of_a_line_that_is_longer_than_the_image(pass_, axis, isa, eager_threads, monkeypatch):
    force(monkeypatch, axis, 8)
    rng = np.random.default_rng([PASSES.index(pass_), axis])
    for _ in range(12):
        taps, gap = int(rng.integers(4, 65)), pick(rng, (1, 1, 2, 3))
        size, reach = rng.integers(1, 20, 2).tolist(), (taps - 1) * gap
        before = int(rng.integers(0, reach + 12))
        along, aside = (taps, (before, max(reach - before, 0) + int(rng.integers(0, 12)))), (1, (0, 1))
        filter_size, padding = zip(*((along, aside) if axis == across.ALONG_H else (aside, along)), strict=True)
        options = {"groups": 19, "dilation": gap, "padding": padding}
        case = Case("line", False, (2, 19, *size), (19, 1, *filter_size), options)
        check_against_reference(case.describe(pass_, "float32", "NXC", impl="cpu:depthwise"))


@pytest.mark.parametrize("dilation", [12, 36, 10**7])
def test_a_wide_dilation_needs_no_room_for_its_padding(dilation, isa):
    case = Case(
        "atrous", False, (1, 256, 33, 33), (256, 1, 3, 3), {"groups": 256, "dilation": dilation, "padding": dilation}
    )
    desc = case.describe("backward_weights", "float32", "NXC", scratchpad_limit=32768)
    assert desc.impl == "cpu:depthwise"
    (grad_dst,), keywords = random_inputs(desc)
    expected, _ = testing.reference(desc, grad_dst, **keywords)
    testing.assert_close(convprim.Primitive(desc).execute(grad_dst, **keywords)[0], expected)

    desc = case.describe("backward_weights", "float32", "NXC", impl="cpu:depthwise")
    assert desc.conf.scratch.strided_bytes < 4 << 20
    testing.assert_close(
        convprim.Primitive(desc).execute(grad_dst, src=np.asfortranarray(keywords["src"]))[0], expected
    )


@pytest.mark.parametrize("dilation", [4, 512, 40000])
def test_a_dilated_column_keeps_its_sums_short_and_its_scratch_small(dilation, isa, monkeypatch):
    force(monkeypatch, across.ALONG_H, 8)
    case = Case("column", False, (1, 16, 100000, 2), (16, 1, 7, 1), {"groups": 16, "padding": "same"})
    options = {"dilation": (dilation, 1), "impl": "cpu:depthwise", "scratchpad_limit": 1 << 20}
    desc = case.describe("backward_weights", "float32", "NXC", **options)
    src = np.full(desc.src.shape, 0.1, np.float32)
    pixels = 2 * np.maximum(100000 - dilation * abs(np.arange(-3, 4)), 0)
    found, _ = convprim.Primitive(desc).execute(src, src=src)
    np.testing.assert_allclose(found[0].ravel(), pixels * float(src.flat[0]) ** 2, rtol=1e-5)


# The axis and the results of a run in each pass: with narrow tiles, on a Xeon, and with other AVX-512.
@pytest.mark.parametrize(
    ("channels", "rest", "narrow", "xeon", "wide"),
    [
        (24, "ih40kh3ph1", "- - -", "- - -", "- - -"),
        (144, "ih40kh3ph1", "w4 w4 -", "- - -", "- - -"),
        (256, "ih11kh3ph1", "w4 w4 w4", "- - -", "- - -"),
        (1024, "ih20kh3ph1", "- - w4", "w4 w4 -", "w4 w4 w4"),
        (613, "ih7kh3ph1", "w4 w4 -", "w8 w8 -", "w8 w8 -"),
        (32, "ih40kh3sh2ph1", "w4 - w4", "- - -", "- - -"),
        (128, "ih21kh3sh2ph1", "w4 w4 w4", "w2 - -", "- - -"),
        (512, "ih14kh3sh2ph1", "w2 w4 w2", "w2 - -", "- - w2"),
        (21, "ih40kh5sh2ph2", "w4 w8 w4", "w4 w8 -", "w4 w8 w4"),
        (19, "id9kd3pd1", "w4 w4 w4", "w8 w8 -", "w8 w8 -"),
        (19, "ih12kh11ph5", "w8 w8 w4", "w8 w8 -", "w8 w8 w8"),
        (96, "ih33kh3dh1ph2", "w4 w4 w4", "- - -", "- - w4"),
        (96, "ih33kh5dh2ph6", "w8 w8 -", "w8 w8 -", "w8 w8 w8"),
        (45, "ih19iw19kh3kw1", "w4 w4 w4", "- - -", "- - h4"),
        (512, "ih19iw19kh3kw1", "h4 h4 h4", "- - -", "- - h4"),
        (48, "ih64iw64kh7kw1", "w4 w4 w4", "- - -", "- - h8"),
        (40, "ih27iw5kh13kw1", "h8 h8 h4", "h8 h8 -", "h8 h8 h8"),
        (96, "ih28iw28kh1kw21ph0pw10", "w8 w8 w4", "w8 w8 -", "w8 w8 w8"),
        (256, "ih96iw96kh21kw1ph10pw0", "- - -", "- - -", "- - -"),
        (80, "ih28kh4ph2", "w8 w8 w4", "w8 w8 -", "w8 w8 w8"),
        (80, "ih56kh21ph10", "- - -", "- - -", "- - w8"),
        (80, "ih7kh21ph10", "w8 w8 w4", "w8 w8 -", "w8 w8 w8"),
        (8, "iw500kw15pw7", "- - -", "w8 w8 -", "w8 w8 w8"),
        (80, "iw500kw127pw63", "- - -", "- - -", "- - -"),
    ],
)
def test_where_the_planner_takes_them(channels, rest, narrow, xeon, wide):
    layer = f"g{channels}mb1ic{channels}oc{channels}{rest}"
    for isa, is_xeon, expected in (("avx2", False, narrow), ("avx512", True, xeon), ("avx512", False, wide)):
        cpu = Cpu(isa=isa, threads=2, l2_bytes=1 << 20, is_xeon=is_xeon)
        methods = (planner.method(problem(layer, pass_), cpu) for pass_ in PASSES)
        runs = (f"{'dhw'[one.run_axis]}{one.run_pixels}" if one.run_pixels else "-" for one in methods)
        assert " ".join(runs) == expected, cpu
