"""convprim.interop.ndimage against scipy.ndimage."""

import inspect
from fractions import Fraction

import numpy as np
import pytest
from helpers import host, peak_bytes, pick

import convprim
from convprim.interop import ndimage

scipy_ndimage = pytest.importorskip("scipy.ndimage")

PAD_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
MODES = [*PAD_MODES, "grid-mirror", "grid-wrap", "grid-constant"]
FILTERS = ["correlate", "convolve", "correlate1d", "convolve1d"]
INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
FLOATS = ["float32", "float64"]
COMPLEX = ["complex64", "complex128"]


@pytest.fixture
def xp(library):
    return library


def seeds(xp, count):
    """Fewer on a GPU, where a new type or mode compiles a kernel."""
    return range(count if xp is np else max(2, count // 4))


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.7
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -(2**20)), min(limits.max, 2**20), shape, endpoint=True).astype(dtype)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def random_image(rng, dtype):
    ndim = rng.integers(1, 4)
    return random_array(rng, [rng.integers(1, pick(rng, (5, 40))) for _ in range(ndim)], dtype)


def random_axes(rng, ndim):
    return [int(axis - ndim * rng.integers(2)) for axis in rng.permutation(ndim)[: rng.integers(1, ndim + 1)]]


def random_call(rng, name, image, weights_dtype="float64"):
    """Weights and keywords. Filters may be longer than the image, and axes in any order."""
    keywords = {"mode": pick(rng, MODES), "cval": pick(rng, (0.0, 2.5, -7))}
    if image.dtype.kind == "c":
        keywords["cval"] += pick(rng, (0, 1.5j))
    axes = random_axes(rng, image.ndim)
    if name.endswith("1d"):
        axes = axes[:1]
    elif rng.random() < 0.5:
        axes = list(range(image.ndim))
    taps = {axis: int(rng.integers(1, 8)) for axis in sorted(axis % image.ndim for axis in axes)}
    owners = taps if len(axes) == image.ndim else [axis % image.ndim for axis in axes]
    origins = [int(rng.integers(-(taps[axis] // 2), (taps[axis] + 1) // 2)) for axis in owners]
    keywords |= {"axis": axes[0], "origin": origins[0]} if name.endswith("1d") else {"axes": axes, "origin": origins}
    return random_array(rng, list(taps.values()), weights_dtype), keywords


def random_gaussian(rng, ndim):
    axes = random_axes(rng, ndim) if rng.random() < 0.5 else None

    def one_or_each(choices):
        return pick(rng, choices) if rng.random() < 0.5 else [pick(rng, choices) for _ in axes or range(ndim)]

    return {
        "sigma": one_or_each((0, 0.12, 0.6, 1, 1.7, np.float32(2.3), 5.0)),
        "order": one_or_each((0, 0, 0, 1, 2, 3, 4)),
        "mode": one_or_each(MODES),
        "radius": one_or_each((None, None, None, 0, 1, 6)),
        "cval": pick(rng, (0.0, 3, -1.5)),
        "truncate": pick(rng, (4.0, 2.5)),
        "axes": axes,
    }


def both(xp, name, image, *arguments, **keywords):
    moved = [xp.array(each) if isinstance(each, np.ndarray) else each for each in (image, *arguments)]
    actual = getattr(ndimage, name)(*moved, **keywords)
    keywords.pop("precision", None)
    expected = getattr(scipy_ndimage, name)(image, *arguments, **keywords)
    assert type(actual) is xp.ndarray and actual.flags.c_contiguous
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(host(moved[0]), image)
    return host(actual), expected


def assert_within_rounding(actual, expected, scale, note=""):
    """`scale` bounds the sum of the sizes of an output's terms."""
    error = np.abs(actual - expected).max()
    assert error <= 4 * np.finfo(expected.dtype).eps * scale, note


def term_scale(image, weights, cval=0):
    return np.abs(weights).sum() * max(np.abs(image.astype(complex)).max(), abs(cval))


@pytest.mark.parametrize("name", ndimage.OWN)
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (ndimage, scipy_ndimage))
    assert [(p.name, p.kind, p.default) for p in ours if p.name not in ("precision", "method")] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


@pytest.mark.parametrize("name", FILTERS)
def test_floats_match_within_rounding(xp, name):
    for seed in seeds(xp, 150):
        rng = np.random.default_rng(seed)
        image = random_image(rng, pick(rng, [*FLOATS, *FLOATS, "uint8", "int32", "bool"]))
        weights, keywords = random_call(rng, name, image, pick(rng, [*FLOATS, "int8"]))
        output = pick(rng, [*FLOATS, None, None] if image.dtype.kind == "f" else FLOATS)
        keywords["precision"] = pick(rng, ("double", "single"))
        actual, expected = both(xp, name, image, weights, output=output, **keywords)
        assert_within_rounding(actual, expected, term_scale(image, weights.astype(float), keywords["cval"]), seed)


@pytest.mark.parametrize("name", FILTERS)
def test_complex_numbers_match_within_rounding(xp, name):
    for seed in seeds(xp, 60):
        rng = np.random.default_rng(seed)
        image = random_image(rng, pick(rng, [*COMPLEX, *COMPLEX, *FLOATS, "uint8", "int32"]))
        weights_dtype = pick(rng, [*COMPLEX, "float64"] if image.dtype.kind == "c" else COMPLEX)
        weights, keywords = random_call(rng, name, image, weights_dtype)
        actual, expected = both(xp, name, image, weights, **keywords)
        assert_within_rounding(actual, expected, term_scale(image, weights, keywords["cval"]), seed)


@pytest.mark.parametrize("dtype", [*COMPLEX, ">c8"])
@pytest.mark.parametrize("output", COMPLEX)
def test_complex_products_round_as_in_scipy(dtype, output):
    rng = np.random.default_rng(0)
    image, weights = random_array(rng, (20, 30), dtype), random_array(rng, (3, 4), "complex128")
    for name in ("correlate", "convolve"):
        np.testing.assert_array_equal(*both(np, name, image, weights, output=output, mode="constant", cval=2 - 3j))


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_integers_are_truncated_and_wrap_as_in_scipy(xp, dtype):
    """Eighths sum exactly, so every result must be equal."""
    for seed in seeds(xp, 30):
        rng = np.random.default_rng(seed)
        name, image = pick(rng, FILTERS), random_image(rng, pick(rng, [dtype, dtype, "int16"]))
        weights, keywords = random_call(rng, name, image)
        actual, expected = both(xp, name, image, np.round(weights * 8) / 8, output=np.dtype(dtype), **keywords)
        np.testing.assert_array_equal(actual, expected != 0 if dtype == "bool" else expected, str(seed))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_averages_of_integers_equal_scipys(xp, dtype):
    for seed in seeds(xp, 20):
        rng = np.random.default_rng(seed)
        name, image = pick(rng, FILTERS), random_image(rng, dtype)
        image[: len(image) // 2] = image.max()
        weights, keywords = random_call(rng, name, image)
        weights = np.abs(weights) / np.abs(weights).sum()
        actual, expected = both(xp, name, image, weights, **keywords | {"cval": 2.5})
        np.testing.assert_array_equal(actual, expected, str(seed))


def test_the_ends_of_the_wide_integer_types(xp):
    for dtype, values in [("uint32", [2**32 - 1]), ("int32", [-(2**31), 2**31 - 1]), ("uint64", [2**63 + 2**12, 1])]:
        image = np.array(values, dtype)
        np.testing.assert_array_equal(both(xp, "correlate1d", image, [1.0])[0], image)


def test_gaussians_of_floats_match_within_rounding(xp):
    for seed in seeds(xp, 200):
        rng = np.random.default_rng(seed)
        image = random_image(rng, pick(rng, FLOATS + FLOATS + COMPLEX))
        keywords = random_gaussian(rng, image.ndim)
        actual, expected = both(xp, "gaussian_filter", image, precision=pick(rng, ("double", "single")), **keywords)
        impulse = np.zeros((41,) * image.ndim)
        impulse[(20,) * image.ndim] = 1
        response = scipy_ndimage.gaussian_filter(impulse, **keywords | {"mode": "constant", "cval": 0})
        # A late pass adds cval to what the earlier ones may have shrunk.
        scale = max(term_scale(image, response, keywords["cval"]), np.abs(expected).max())
        assert_within_rounding(actual, expected, image.ndim * scale, seed)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "int64", "bool"])
def test_gaussians_of_integers_equal_scipys(xp, dtype):
    for seed in seeds(xp, 40):
        rng = np.random.default_rng(seed)
        image = random_image(rng, dtype)
        image[: rng.integers(len(image) + 1)] = image.flat[-1]
        keywords = random_gaussian(rng, image.ndim)
        actual, expected = both(xp, "gaussian_filter", image, **keywords)
        np.testing.assert_array_equal(actual, expected != 0 if dtype == "bool" else expected, str(seed))


@pytest.mark.parametrize("sigma", [0.7, 1, 1.5, 2, 3])
def test_flat_regions_and_ramps_dont_drift_from_scipy_pass_by_pass(xp, sigma):
    levels = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 5, 40)).copy()
    for axes in (None, (1, 2), (2, 1, 0)):
        np.testing.assert_array_equal(*both(xp, "gaussian_filter", levels, sigma, axes=axes))


def test_a_gaussian_from_integers_to_floats_is_not_truncated(xp):
    image = random_array(np.random.default_rng(0), (20, 30), "uint8")
    assert_within_rounding(*both(xp, "gaussian_filter", image, 1.5, output=np.float32), 255)


@pytest.mark.parametrize("mode", PAD_MODES)
def test_a_filter_many_times_longer_than_the_image(xp, mode):
    """Against np.pad, since SciPy's N-D reflect goes wrong here."""
    rng = np.random.default_rng(0)
    weights = rng.integers(-9, 9, 38).astype(float)
    for size in (1, 2, 3, 5):
        image = rng.integers(-9, 9, size).astype(float)
        for origin in (-19, 0, 18):
            expected = np.correlate(np.pad(image, (19 + origin, 18 - origin), PAD_MODES[mode]), weights)
            actual = ndimage.correlate(xp.asarray(image), weights, mode=mode, origin=origin)
            np.testing.assert_array_equal(host(actual), expected)


@pytest.mark.parametrize(
    ("shape", "taps"),
    [((300, 517), (5, 5)), ((400, 517), (6, 9)), ((200, 300, 3), (4, 7, 1)), ((3, 90, 70), (1, 3, 6))],
)
def test_images_of_many_tiles(xp, shape, taps):
    rng = np.random.default_rng(0)
    image, weights = random_array(rng, shape, "float32"), rng.standard_normal(taps)
    for mode in ("reflect", "constant"):
        results = both(xp, "convolve", image, weights, mode=mode, precision="single")
        assert_within_rounding(*results, term_scale(image, weights))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "complex64"])
@pytest.mark.parametrize("mode", ["reflect", "constant"])
@pytest.mark.parametrize(
    ("name", "argument"), [("convolve", np.arange(12.0).reshape(3, 4)), ("correlate1d", [1, 2]), ("gaussian_filter", 1)]
)
def test_output_may_be_a_view_or_overlap_the_input(xp, dtype, mode, name, argument):
    function, values = getattr(ndimage, name), random_array(np.random.default_rng(0), (21, 40), dtype)
    if values.dtype.kind != "u":
        values = np.round(values * 8)
    expected = host(function(xp.asarray(values[:20, :20].copy()), argument, mode=mode))
    for place in (np.s_[:20, :20], np.s_[1:, 3:23], np.s_[:20, 20:], np.s_[:0:-1, ::2]):
        memory, after = xp.array(values), values.copy()
        output, after[place] = memory[place], expected
        assert function(memory[:20, :20], argument, output=output, mode=mode) is output
        convprim.testing.assert_close(host(memory), after)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_input_weights_and_output_may_be_one_array(xp, dtype):
    values = np.round(8 * random_array(np.random.default_rng(0), (4, 5), dtype))
    array = xp.array(values)
    ndimage.convolve(array, array, array)
    np.testing.assert_array_equal(host(array), scipy_ndimage.convolve(values, values))


def test_any_memory_order_and_lists():
    image, weights = np.arange(600, dtype=np.float32).reshape(20, 30) % 17, np.arange(6.0).reshape(2, 3)
    views = [image.T, image[::-1, ::2], np.broadcast_to(image[0], (4, 30)), image.astype(">f4"), image.tolist()]
    for view in views:
        for given in (weights.T, weights[::-1].astype(">f8"), weights.tolist(), weights > 1):
            for output in (None, ">f8", int):
                actual, expected = (module.correlate(view, given, output) for module in (ndimage, scipy_ndimage))
                np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("shape", [(0,), (0, 4), (3, 0, 2)])
def test_empty_images(xp, shape):
    image = np.empty(shape, np.float32)
    for name, argument in [("correlate", np.ones((3,) * len(shape))), ("convolve1d", [1, 2]), ("gaussian_filter", 1)]:
        assert both(xp, name, image, argument)[0].shape == shape


def test_no_axes(xp):
    image = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(*both(xp, "correlate", image, 2.0, axes=()))
    for keywords in ({"sigma": 1, "axes": ()}, {"sigma": 0}, {"sigma": -1}):
        copy, _ = both(xp, "gaussian_filter", image, **keywords)
        assert np.array_equal(copy, image) and not np.shares_memory(copy, image)


@pytest.mark.parametrize("mode", PAD_MODES)
def test_a_nan_reaches_exactly_the_windows_that_hold_it(xp, mode):
    image, weights = np.ones((9, 20), np.float32), np.arange(1, 13).reshape(3, 4)
    image[0, 1] = image[5, 12] = np.nan
    np.testing.assert_array_equal(*both(xp, "correlate", image, weights, mode=mode, cval=np.nan))


def test_inf_stays_inf_under_positive_weights(xp):
    image = np.ones((30, 30), np.float32)
    image[4, 4] = np.inf  # under outer weights that are below float32's range
    actual, expected = both(xp, "gaussian_filter", image, 0.3, radius=5, precision="single")
    np.testing.assert_array_equal(np.isposinf(actual), np.isposinf(expected))
    assert not np.isnan(actual).any()


@pytest.mark.parametrize(("value", "weight", "cval"), [(1e30, 1e-50, 0), (1e-30, 1e50, 0), (1, 1e-10, 1e45)])
def test_operands_beyond_float32_on_a_float32_image(xp, value, weight, cval):
    image = np.full(5, value, np.float32)
    actual, expected = both(
        xp, "correlate1d", image, np.full(3, weight), mode="constant", cval=cval, precision="single"
    )
    convprim.testing.assert_close(actual, expected, ulps=1)


@pytest.mark.parametrize(("dtype", "precision"), [("uint8", "double"), ("float32", "double"), ("float32", "single")])
@pytest.mark.parametrize(
    ("name", "arguments"), [("correlate", [np.full((5, 5), 0.04)]), ("gaussian_filter", [2]), ("sobel", [])]
)
def test_an_image_is_not_copied(dtype, precision, name, arguments):
    image, function = np.ones((2048, 2048), dtype), getattr(ndimage, name)
    output = function(image, *arguments, precision=precision)
    convprim.clear_cache()
    assert peak_bytes(lambda: function(image, *arguments, output=output, precision=precision)) < image.nbytes // 4


def random_arguments(rng, name, shape):
    """For any of the functions, with filters that may be longer than the image."""
    keywords = {"mode": pick(rng, MODES), "cval": pick(rng, (0, 3.5))}
    axes = random_axes(rng, len(shape))
    if name in ("sobel", "prewitt"):
        return (axes[0],), keywords
    if not name.endswith("1d"):
        keywords |= {"axes": axes} if name in FILTERS else {"axes": axes, "mode": [pick(rng, MODES) for _ in axes]}
    if name in ("correlate", "convolve"):  # SciPy's reflection leaves its pattern farther out
        taps = [
            rng.integers(1, min(2 + 12 // len(axes), 2 * shape[axis] + 2))
            for axis in sorted(a % len(shape) for a in axes)
        ]
        return (rng.standard_normal(taps) * (rng.random(taps) < 0.8) / np.prod(taps),), keywords
    if name.startswith("gaussian"):
        order = {"order": rng.integers(3)} if "filter" in name else {}
        return (pick(rng, (0.5, 1.7, np.float32(2.3))), *axes[: name.endswith("1d")]), keywords | order
    if not name.endswith("1d"):
        return (pick(rng, (2, 3, 13)),) * (name != "laplace"), keywords
    taps = int(rng.integers(1, pick(rng, (6, 90))))
    keywords["origin"], line = int(rng.integers(-(taps // 2), (taps + 1) // 2)), rng.standard_normal(taps) / taps
    return (taps if name.startswith("uniform") else line + pick(rng, (0, 1, -1)) * line[::-1], axes[0]), keywords


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # both sides take roots of integers that have wrapped
@pytest.mark.parametrize("name", ndimage.OWN)
def test_every_result_equals_scipys(xp, name):
    for seed in seeds(xp, 40):
        rng = np.random.default_rng(seed)
        rank = rng.integers(1, 6)
        shape = [rng.integers(1, pick(rng, (4, 2 * 3000 ** (1 / rank)))) for _ in range(rank)]
        image = random_array(rng, shape, pick(rng, [*INTEGERS, *FLOATS, *FLOATS, "bool", "complex64"]))
        image[: rng.integers(len(image))] = image.flat[-1]
        arguments, keywords = random_arguments(rng, name, shape)
        actual, expected = both(xp, name, pick(rng, (image, np.asfortranarray(image))), *arguments, **keywords)
        # CuPy's complex arithmetic rounds in its own way.
        if xp is not np and image.dtype.kind == "c" and "magnitude" in name:
            assert_within_rounding(actual, expected, 8 * max(np.abs(image).max(), 3.5), seed)
        else:
            np.testing.assert_array_equal(actual, expected != 0 if image.dtype == bool else expected, str(seed))


def test_sums_that_float32_would_spoil(xp):
    warm = (290 + 0.03 * np.random.default_rng(0).standard_normal((40, 50))).astype(np.float32)
    np.testing.assert_allclose(*both(xp, "gaussian_filter", warm, 3, order=(0, 1)), rtol=2e-7, atol=1e-12)
    no_data = np.full((9, 9), np.finfo(np.float32).min)
    np.testing.assert_array_equal(*both(xp, "correlate", no_data, np.full((3, 3), 1 / 9)))


def test_sums_that_another_order_would_spoil(xp):
    assert not ndimage.gaussian_filter(xp.full((20, 20), 30000, np.float32), 3, order=(0, 1)).any()
    for ones in (np.ones(30, int), np.ones(30, bool)):
        np.testing.assert_array_equal(*both(xp, "correlate1d", ones, np.full(13, 1 / 13)))
    for weights in ([1, 0, 1], xp.array([1, 0, 1])):
        assert ndimage.correlate(xp.array([1, 1, np.inf, 1, 1]), weights).tolist() == [2, np.inf, 2, np.inf, 2]


def test_only_a_filter_that_is_tiny_throughout_keeps_the_weights_that_scipy_drops(xp):
    spike = xp.array([0, 1.0, 0])
    np.testing.assert_array_equal(*both(xp, "correlate", host(spike), np.array([1e-20, 1, 0])))
    for function in (ndimage.correlate, ndimage.correlate1d):
        assert function(spike, xp.array([1e-20, 2e-20, 3e-20])).tolist() == [3e-20, 2e-20, 1e-20]
    for zeros in ([0, 0], xp.zeros(2)):
        assert ndimage.correlate(xp.array([1, np.nan]), zeros).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["laplace", "gaussian_gradient_magnitude"])
def test_derivatives_that_are_joined_may_write_over_their_input(xp, name):
    image, arguments = random_array(np.random.default_rng(0), (9, 11), "float64"), [1] * (name != "laplace")
    expected = getattr(scipy_ndimage, name)(image, *arguments)
    image = xp.asarray(image)
    np.testing.assert_array_equal(host(getattr(ndimage, name)(image, *arguments, output=image)), expected)


def test_a_remembered_filter_follows_its_arguments():
    image, weights = np.arange(9.0) ** 2, np.array([1.0, 2, 3])
    for change in (0, 5, -5):
        weights[0] += change
        for given in (weights, weights.view(np.int64), weights[::-1]):
            np.testing.assert_array_equal(*both(np, "correlate1d", image, given))
    for sigma in ([np.float32(2.3)], [float(np.float32(2.3))]):
        np.testing.assert_array_equal(*both(np, "gaussian_filter", image, sigma))
    with pytest.raises(convprim.ArgumentError, match="order must be an integer"):
        [ndimage.gaussian_filter(image, 1, order) for order in ([1], [1.0])]


@pytest.mark.parametrize("dtype", ["float64", "uint16"])
def test_an_fft_runs_only_when_asked_for(xp, dtype):
    rng = np.random.default_rng(0)
    image, weights = rng.integers(9, size=(130, 120)).astype(dtype), rng.integers(2, size=(70, 71))
    direct, by_fft = (
        host(ndimage.convolve(xp.asarray(image), weights, origin=(3, -5), method=method))
        for method in ("direct", "fft")
    )
    np.testing.assert_allclose(by_fft, direct, rtol=1e-13)
    assert (direct == direct.round()).all() and np.array_equal(by_fft, direct) == (dtype == "uint16")


def test_large_whole_sums_survive_an_fft():
    image = np.random.default_rng(0).integers(2 * 10**9, size=(120, 120))
    direct, by_fft = (ndimage.correlate(image, np.ones((61, 61)), method=method) for method in ("direct", "fft"))
    np.testing.assert_array_equal(by_fft, direct)


def test_odd_settings_of_a_gaussian_that_scipy_takes():
    image = np.random.default_rng(0).random((9, 8))
    for sigma in (np.array(2.1, np.float32), np.float16(2.1)):
        np.testing.assert_array_equal(*both(np, "gaussian_filter", image, sigma, order=np.zeros(2)))
    np.testing.assert_array_equal(*both(np, "gaussian_filter", image, (0, 1), order=(None, 1), mode=(None, "wrap")))
    np.testing.assert_array_equal(*both(np, "gaussian_filter1d", image, -2, radius=4))


def test_a_dask_array_of_unknown_size_is_computed():
    lazy = pytest.importorskip("dask.array").arange(9.0, chunks=3)
    np.testing.assert_array_equal(ndimage.laplace(lazy[lazy > 5]), np.array([1.0, 0, -1]), strict=True)


def test_float16_is_summed_in_float64_too(xp):
    image = random_array(np.random.default_rng(0), (9, 40), "float16")
    expected = scipy_ndimage.gaussian_filter1d(image.astype(np.float32), 2).astype(np.float16)
    np.testing.assert_array_equal(host(ndimage.gaussian_filter1d(xp.asarray(image), 2)), expected, strict=True)


def test_arrays_and_numbers_as_people_load_them():
    xarray, units = pytest.importorskip("xarray"), pytest.importorskip("astropy.units")
    image = random_array(np.random.default_rng(0), (6, 7), "float32")
    expected, output = scipy_ndimage.gaussian_filter(image, 1.5), xarray.DataArray(np.zeros_like(image))
    for sigma in (3 * units.m / (2 * units.m), [150, 150] * units.percent, Fraction(3, 2)):
        ndimage.gaussian_filter(np.ma.masked_invalid(image), sigma, output=output)
        np.testing.assert_array_equal(output, expected)
    with pytest.raises(convprim.ArgumentError, match="sigma must be a number"):
        ndimage.gaussian_filter(image, 1.5 * units.arcsec)
    with pytest.raises(convprim.ArgumentError, match="not this DataArray"):
        ndimage.gaussian_filter(image, 1.5, output=output.chunk())
    with pytest.warns(UserWarning, match="the mask is ignored") as caught:
        np.testing.assert_array_equal(ndimage.gaussian_filter(np.ma.masked_less(image, 0), 1.5), expected)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(*both(np, "convolve", image, [[Fraction(1, 3), 2]]))
    np.testing.assert_array_equal(*both(np, "gaussian_filter", np.array(3.0), 1))


@pytest.mark.parametrize("name", ndimage.OWN)
def test_a_dask_array_stays_lazy(name):
    da = pytest.importorskip("dask.array")
    for seed in range(8):
        rng = np.random.default_rng(seed)
        image = random_image(rng, "uint16")
        arguments, keywords = random_arguments(rng, name, image.shape)
        chunks = [int(rng.integers(size // 4, size)) + 1 for size in image.shape]
        lazy = getattr(ndimage, name)(da.from_array(image, chunks), *arguments, **keywords)
        expected = getattr(scipy_ndimage, name)(image, *arguments, **keywords)
        np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, str(seed), strict=True)


def test_dask_names_a_filter_alike_before_and_after_its_first_use():
    lazy = pytest.importorskip("dask.array").ones((40, 50), chunks=20)
    before = ndimage.gaussian_filter(lazy, 1.375).name
    ndimage.gaussian_filter(np.ones((4, 4)), 1.375)
    assert ndimage.gaussian_filter(lazy, 1.375).name == before != ndimage.gaussian_filter(lazy, 1.376).name


def test_scipys_other_names_pass_through():
    assert ndimage.median_filter is scipy_ndimage.median_filter and ndimage.__all__ == scipy_ndimage.__all__
    assert not hasattr(ndimage, "blur")


def test_a_real_output_type_is_promoted_for_a_complex_result():
    with pytest.warns(UserWarning, match="promoted to complex128") as caught:
        result = ndimage.convolve1d([1, 2], [1j], output=np.float64)
    np.testing.assert_array_equal(result, np.array([1j, 2j]), strict=True)
    with pytest.warns(UserWarning, match="promoted to complex64") as by_gaussian:
        ndimage.gaussian_filter([1j, 2], 1, output=np.float32)
    assert caught[0].filename == by_gaussian[0].filename == __file__


BAD_CALLS = [
    ("correlate", {"input": [[1, 2], [3]]}, "input is no CuPy array"),
    ("correlate", {"input": np.ones((4, 5), np.clongdouble)}, "cast it to complex128"),
    ("correlate", {"input": None}, "input is object"),
    ("correlate", {"precision": "half"}, "precision must be"),
    ("correlate", {"weights": np.ones(3)}, r"weights has shape \(3,\) but needs a dimension for each"),
    ("correlate", {"weights": np.ones((0, 3))}, "empty"),
    ("correlate", {"weights": [["1"]]}, "weights must hold numbers"),
    ("correlate", {"weights": [[1j]]}, "output is float64 but the result is complex"),
    ("correlate", {"mode": "symmetric"}, "mode must be one of 'reflect'"),
    ("correlate", {"mode": ["wrap", "wrap"]}, "only the separable filters"),
    ("correlate", {"cval": 1j}, "cval is 1j but input is float64"),
    ("correlate", {"cval": "1"}, "cval must be a number"),
    ("correlate", {"cval": 10**400}, "cval is too large"),
    ("correlate", {"origin": 1}, "origin is 1 on axis 1, where a filter of length 2 allows -1 to 0"),
    ("convolve", {"origin": (-2, 0)}, "origin is -2 on axis 0"),
    ("convolve", {"origin": (0, 0, 0)}, "origin has length 3"),
    ("convolve", {"origin": 0.5}, "origin must be an integer"),
    ("convolve", {"axes": (0, -2)}, "names an axis twice"),
    ("convolve", {"axes": (0, 2)}, "axis 2 is out of range"),
    ("convolve", {"output": np.ones((5, 4))}, r"output has shape \(5, 4\)"),
    ("convolve", {"output": np.broadcast_to(1.0, (4, 5))}, "output is read-only"),
    ("convolve", {"output": np.lib.stride_tricks.as_strided(np.ones(5, int), (4, 5), (0, 8))}, "overlaps itself"),
    ("convolve", {"output": [1]}, "output must be an array, a dtype or None"),
    ("convolve", {"output": "wrap"}, "names no dtype"),
    ("convolve", {"output": np.longdouble}, "output is float128"),
    ("convolve", {"output": complex}, "the result is real"),
    ("correlate1d", {"weights": np.ones((3, 3))}, "weights has shape"),
    ("correlate1d", {"axis": None}, "axis must be an integer"),
    ("convolve1d", {"axis": -3}, "axis -3 is out of range"),
    ("gaussian_filter", {"sigma": (1, np.nan)}, "sigma must be a finite real number"),
    ("gaussian_filter", {"sigma": (1, 2, 3)}, "sigma has length 3"),
    ("gaussian_filter", {"order": (0, -1)}, "order must be at least 0"),
    ("gaussian_filter", {"radius": (1, 2.0)}, "radius must be an integer"),
    ("gaussian_filter", {"truncate": -4}, "negative radius"),
    ("gaussian_filter", {"mode": ("wrap", "edge")}, "not 'edge'"),
]


@pytest.mark.parametrize(("name", "changes", "message"), BAD_CALLS)
def test_bad_input_is_named_and_nothing_is_written(name, changes, message):
    output = np.full((4, 5), 7.0)
    own = {"sigma": 1} if name == "gaussian_filter" else {"weights": np.ones(3 if name.endswith("1d") else (3, 2))}
    with pytest.raises(convprim.ArgumentError, match=message):
        getattr(ndimage, name)(**{"input": np.ones((4, 5)), "output": output} | own | changes)
    assert (output == 7).all()


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("sobel", {"axis": 2}),
        ("sobel", {"mode": "edge"}),
        ("laplace", {"axes": [0.0]}),
        ("laplace", {"output": np.ones(3)}),
        ("uniform_filter", {"size": (1, 2, 3)}),
        ("uniform_filter1d", {"size": 0}),
        ("uniform_filter1d", {"size": 3, "origin": 2}),
    ],
)
def test_errors_are_of_scipys_types_too(name, keywords):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as theirs:
        getattr(scipy_ndimage, name)(np.ones((4, 5)), **keywords)
    with pytest.raises(convprim.ArgumentError) as ours:
        getattr(ndimage, name)(np.ones((4, 5)), **keywords)
    assert isinstance(ours.value, theirs.type)


def test_sizes_that_cant_be_served():
    with pytest.raises(convprim.UnsupportedError, match="above the limit"):
        ndimage.uniform_filter(np.ones(3), 2**70)
    with pytest.raises(convprim.UnsupportedError, match="radius"):
        ndimage.gaussian_filter(np.ones(3), 1e308)


@pytest.mark.gpu
def test_only_weights_may_stay_on_the_host(cupy):
    image = cupy.arange(5.0)
    np.testing.assert_array_equal(ndimage.correlate(image, np.array([2.0])).get(), 2 * np.arange(5.0))
    with pytest.raises(convprim.ArgumentError, match="output is on cpu but input is on cuda"):
        ndimage.correlate(image, [1], np.empty(5))
    with pytest.raises(convprim.ArgumentError, match=r"weights is on cuda:\d+ but input is on cpu"):
        ndimage.correlate(np.ones(5), cupy.ones(1))


@pytest.mark.gpu
def test_a_remembered_filter_follows_arrays_on_a_gpu(cupy):
    image = np.arange(9.0) ** 2
    for name, values in [
        ("correlate1d", [1.0, 2, 1]),
        ("correlate", [1j, 2, 0]),
        ("convolve", [1j, 2, 0]),
        ("gaussian_filter", [1.0]),
    ]:
        argument = cupy.array(values)
        for _ in range(2):
            expected = getattr(scipy_ndimage, name)(image, argument.get())
            np.testing.assert_array_equal(getattr(ndimage, name)(cupy.asarray(image), argument).get(), expected)
            argument[-1] += 2


@pytest.mark.gpu
def test_a_graph_captures_a_filter_whose_weights_change(cupy):
    image, weights = cupy.arange(600.0).reshape(20, 30) ** 2, cupy.ones(5)
    output = ndimage.correlate1d(image, weights)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ndimage.correlate1d(image, weights, output=output)
        graph = stream.end_capture()
        weights[1] = -3
        graph.launch(stream)
        np.testing.assert_array_equal(output.get(), scipy_ndimage.correlate1d(image.get(), weights.get()))


@pytest.mark.gpu
def test_work_follows_the_current_stream(cupy):
    """The input is filled behind a long delay, so work on any other stream would read zeros."""
    torch = pytest.importorskip("torch")
    image, stream = random_array(np.random.default_rng(0), (1000, 1000), "float32"), torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        actual, expected = both(cupy, "gaussian_filter", image, 2)
        assert_within_rounding(actual, expected, np.abs(image).max())
        values, late = cupy.asarray(image), cupy.zeros(image.shape, image.dtype)
        ndimage.gaussian_filter(late, 2)  # so that no recycled memory holds the answer
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        late[...] = values
        assert_within_rounding(ndimage.gaussian_filter(late, 2).get(), expected, np.abs(image).max())
