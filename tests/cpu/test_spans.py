"""Axes that the kernels never see: those that a filter spans, and those of one pixel."""

import itertools
import re

import numpy as np
import pytest
from helpers import FLOATS, assert_results_close, check_against_reference, make_out, pick, poisoned, random

import convprim
from convprim import post, testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case, from_layer
from convprim.cli.random_problems import random_inputs
from convprim_conf.planning.repertoire import Axis, Layer
from convprim_conf.problem import PASSES
from convprim_cpu.recast import inner_problems, planner

CHAIN = [post.add("skip"), post.mul("gate", per="sample_channel"), post.relu()]


@pytest.fixture
def always_flattens(monkeypatch):
    ways = planner._ways

    def only_way(problem, cpu, is_inner):
        can = not is_inner and inner_problems.flat_layouts(problem)
        return [inner_problems.flattened] if can else ways(problem, cpu, is_inner)

    monkeypatch.setattr(planner, "_ways", only_way)


def random_descriptor(rng, spanned_taps, dtypes, impl):
    """Some axes have one result, from a filter of one of those lengths."""
    rank, transposed = int(rng.integers(1, 4)), rng.random() < 0.3
    axes = []
    for _ in range(rank):
        stride, taps = pick(rng, (1, 1, 2)), pick(rng, spanned_taps)
        free = Axis(pick(rng, (5, 9, 18)), pick(rng, (1, 2, 3)), stride, pick(rng, (1, 1, 2)), (pick(rng, (0, 1)), 0))
        axes.append(pick(rng, (free, Axis(1 if transposed else taps, taps, stride, 1, (0, 0)))))
    channels = (pick(rng, (1, 1, 3)), pick(rng, (1, 1, 2, 7)), pick(rng, (1, 4, 19)))
    case = from_layer("spans", Layer(transposed, pick(rng, (0, 1, 2, 3, 3)), *channels, axes), flip=rng.random() < 0.2)
    pass_, layout = pick(rng, PASSES), pick(rng, ("NCX", "NXC"))
    options = {"bias": rng.random() < 0.5, "impl": impl}
    options["weights_layout"] = pick(rng, ("IOX", "IXO") if transposed else ("OIX", "OXI", "XIO"))
    if not transposed and pass_ != "backward_data":
        options["padding_mode"] = pick(rng, ("zeros", "zeros", "wrap"))
    dtype = pick(rng, dtypes)
    if pass_ == "forward" and "complex" not in dtype:
        options |= pick(rng, ({}, {"post_ops": CHAIN}, {"scatter_rows": 40}))
    desc = case.describe("forward", dtype, layout, **options)
    return desc if pass_ == "forward" else getattr(desc, pass_)(accumulate=rng.random() < 0.5)


def spaced(array):
    """The same values in a view that has gaps, and runs backwards."""
    view = np.zeros([2 * size for size in array.shape], array.dtype)[(slice(None, None, -2),) * array.ndim]
    view[...] = array
    return view


def each_array(change, value):
    if isinstance(value, dict):
        return {name: each_array(change, own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(each_array(change, own) for own in value)
    return None if value is None else change(value)


def check_with_views(desc):
    check_against_reference(desc)
    if desc._problem.pass_ != "backward_weights":
        check_against_reference(desc, packed=True)
    arrays, keywords = random_inputs(desc)
    expected = testing.reference(desc, *arrays, **keywords)
    keywords.setdefault("out", make_out(desc, poisoned))
    for change in spaced, lambda array: array.copy("F"):
        own_arrays, own_keywords = each_array(change, (arrays, keywords))
        assert_results_close(convprim.Primitive(desc).execute(*own_arrays, **own_keywords), expected, desc.explain())


@pytest.mark.usefixtures("isa", "eager_threads", "always_flattens")
def test_random_filters_that_span_an_axis():
    rng = np.random.default_rng(0)
    descs = (random_descriptor(rng, (2, 3, 6), FLOATS, "cpu:direct") for _ in itertools.count())
    for desc in itertools.islice((one for one in descs if getattr(one.conf, "kernel", "") == "flattened"), 80):
        check_with_views(desc)


@pytest.mark.parametrize("impl", ["cpu:direct", "cpu:depthwise", "cpu:rows", "cpu:im2col", "cpu:gemm"])
@pytest.mark.usefixtures("eager_threads")
def test_random_images_with_unit_axes(impl):
    rng = np.random.default_rng(1)
    for _ in range(60):
        check_with_views(random_descriptor(rng, (1,), (*FLOATS, "complex64"), [impl, "cpu:direct"]))


@pytest.mark.parametrize(
    ("text", "impl", "dtype"),
    [
        ("mb2ic3ih300iw1oc2kh9kw1ph4pw0", "cpu:fft", "float32"),
        ("mb2ic8id9ih8iw1oc8kd3kh3kw1pd1ph1pw0", "cpu:winograd", "float32"),
        ("g32mb2ic32ih30iw1oc32kh5kw1ph2pw0", "cpu:depthwise", "int8"),
    ],
)
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_a_column_runs_on_the_other_kernels_too(text, impl, dtype, layout):
    check_with_views(benchdnn.parse(text).describe("forward", dtype, layout, impl=impl, algorithm="auto"))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_a_column_is_planned_as_a_signal(pass_, layout):
    texts = "mb8ic1ih8000iw1oc32kh5kw1sh3sw1ph2pw0", "mb8ic1iw8000oc32kw5sw3pw2"
    column, signal = (benchdnn.parse(text).describe(pass_, "float32", layout, backend="cpu") for text in texts)
    assert (column.impl, column.conf.details()) == (signal.impl, signal.conf.details())


@pytest.mark.parametrize("text", ["mb64ic1ih50iw300oc100kh4kw300", "mb64ic512ih4oc100kh4"])
def test_backward_data_of_a_spanning_filter_is_flattened(text):
    assert benchdnn.parse(text).describe("backward_data", "float32", "NCX", backend="cpu").conf.kernel == "flattened"


@pytest.mark.parametrize("batch", [1, 8, 64])
@pytest.mark.usefixtures("isa")
def test_a_global_depthwise_filter_has_its_channels_in_the_lanes(batch):
    case = benchdnn.parse(f"g512mb{batch}ic512ih7oc512kh7")
    assert case.describe("forward", "float32", "NCX", backend="cpu").impl == "cpu:depthwise"


@pytest.mark.parametrize("pass_", ["forward", "backward_data"])
@pytest.mark.parametrize("taps", [(4, 4), (4, 1)])
@pytest.mark.usefixtures("isa", "always_flattens")
def test_packed_weights_serve_images_that_lose_other_axes(pass_, taps):
    weights, sizes = random(20, 1, *taps), itertools.product((taps[0], 9), (taps[1], 9))
    cases = [Case("sizes", False, (2, 1, *size), weights.shape) for size in sizes]
    descs = [case.describe(pass_, "float32", "NCX", impl="cpu:direct") for case in cases]
    for packer, desc in itertools.permutations(descs, 2):
        primitive, packed = convprim.Primitive(desc), convprim.Primitive(packer).pack_weights(weights)
        image = random_inputs(desc)[0][0]
        assert_results_close(primitive.execute(image, weights=packed), testing.reference(desc, image, weights=weights))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.usefixtures("always_flattens")
def test_samples_that_lie_apart_are_flattened_where_they_are(pass_):
    desc = benchdnn.parse("mb5ic3ih4oc7kh4").describe(pass_, "float32", "NCX", bias=True, impl="cpu:direct")
    arrays, keywords = random_inputs(desc)
    expected, keywords["out"] = testing.reference(desc, *arrays, **keywords), make_out(desc, poisoned)
    arrays, keywords = each_array(lambda array: array[::-1].repeat(2, axis=0)[::-2], (arrays, keywords))
    assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords), expected)


def test_sliding_windows_are_right_and_large_ones_get_no_copy():
    frames, weights = np.lib.stride_tricks.sliding_window_view(random(900), 512)[:, None], random(4, 1, 512)
    desc = convprim.ConvDesc(frames, weights)
    testing.assert_close(convprim.Primitive(desc).execute(frames, weights), testing.reference(desc, frames, weights))
    for count, limit in (2_000_000, None), (20_000, 4 << 20):
        large = convprim.ConvDesc(convprim.Spec((count, 1, 512), "float32"), weights, scratchpad_limit=limit)
        assert "flattened" not in large.conf.details()


def test_a_column_keeps_its_axis_where_only_that_fits_the_limit():
    case = Case("column", False, (2, 1, 1600, 1), (64, 1, 400, 1), {"stride": (160, 1)})
    desc = case.describe("forward", "float32", "NCX", impl="cpu:depthwise")
    with pytest.raises(convprim.UnsupportedError) as refusal:
        desc.replace(scratchpad_limit=0)
    lean = desc.replace(scratchpad_limit=int(re.search(r"at least (\d+)", str(refusal.value))[1]))
    assert desc.conf.is_squeezed and not lean.conf.is_squeezed
    check_with_views(lean)
