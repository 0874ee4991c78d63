"""convprim.interop.signal against scipy.signal."""

import inspect

import numpy as np
import pytest
from helpers import pick

import convprim

scipy_signal = pytest.importorskip("scipy.signal")

from convprim.interop import signal  # noqa: E402
from convprim.interop.scipy import _polyphase, _products  # noqa: E402

TYPES = ["uint8", "int16", "int64", "float32", "float32", "float64", "float64", "complex64", "complex128"]
MODES = ["full", "same", "valid"]


@pytest.fixture
def planned(monkeypatch):
    """Ours takes even the smallest call. This lists the implementations that ran."""
    for module, name in (
        (_products, "LEAST_LINE_PRODUCTS"),
        (_products, "LEAST_PRODUCTS"),
        (_products, "LEAST_GPU_PRODUCTS"),
        (_products, "LEAST_LINE_FFT_POINTS"),
        (_products, "LEAST_FFT_POINTS"),
        (_products, "LEAST_LINE_FILTERS"),
        (_polyphase, "LEAST_PRODUCTS"),
    ):
        monkeypatch.setattr(module, name, 0)
    names, conv = [], convprim.conv

    def spy(src, weights, **options):
        names.append(convprim.ConvDesc(src, weights, **options).impl)
        return conv(src, weights, **options)

    monkeypatch.setattr(convprim, "conv", spy)
    return names


def random_array(rng, shape, dtype):
    values = rng.uniform(0 if dtype == "uint8" else -9, 9, (2, *shape))
    return (values[0] + 1j * values[1] if "complex" in dtype else values[0]).astype(dtype)


def assert_same(name, *arguments, note="", xp=np, **keywords):
    """What is left to CuPy has CuPy's results and errors, so only ours are compared."""
    try:
        expected = getattr(scipy_signal, name)(*arguments, **keywords)
    except (ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            getattr(signal, name)(*arguments, **keywords)
        return
    function = getattr(signal, name) if xp is np else getattr(signal, name).__wrapped__
    found = function(*(xp.asarray(one) if isinstance(one, np.ndarray) else one for one in arguments), **keywords)
    if found is None and xp is not np:
        return
    assert type(found) is (type(expected) if xp is np else xp.ndarray)
    found = found if xp is np else found.get()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
    # SciPy transforms a float32 operand in float32, whatever the other is.
    types = [one.dtype for one in (found, *arguments) if isinstance(one, np.ndarray) and one.dtype.kind in "fc"]
    error = (
        32
        * max(np.finfo(dtype).eps for dtype in types)
        * np.max(np.abs(expected), initial=9, where=np.isfinite(expected))
        if found.dtype.kind in "fc"
        else 0
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=error, err_msg=str(note))


@pytest.mark.parametrize("name", signal.OWN)
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (signal, scipy_signal))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("name", signal.OWN[:6])
def test_convolutions(name, planned, library):
    for seed in range(count := 200 if library is np else 40):
        rng = np.random.default_rng(seed)
        rank = 2 if name.endswith("2d") else rng.integers(1, 5)
        first = pick(rng, TYPES)
        shapes = [[rng.integers(1, pick(rng, (2, 7, 40 // rank, 40 // rank))) for _ in range(rank)] for _ in "ab"]
        a, b = random_array(rng, shapes[0], first), random_array(rng, shapes[1], pick(rng, [first, pick(rng, TYPES)]))
        keywords = {"method": pick(rng, ("auto", "direct", "fft"))}
        if name.endswith("2d"):
            keywords = {"boundary": pick(rng, ("fill", "wrap", "symm")), "fillvalue": pick(rng, (0, 0, 2))}
        elif name.endswith(("fftconvolve", "oaconvolve")):
            keywords = {"axes": pick(rng, (None, None, -1, rng.permutation(rank)[:2].tolist()))}
        assert_same(name, a, b, pick(rng, MODES), note=seed, xp=library, **keywords)
    assert len(planned) > (75 if library is np else count // 4)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int32"])
@pytest.mark.parametrize(
    "shapes", [((60000,), (9000,)), ((300, 280), (90, 101)), ((40, 50, 60), (25, 24, 31))], ids=str
)
def test_large_filters_take_an_fft(shapes, dtype, planned, library):
    a, b = (random_array(np.random.default_rng(0), shape, dtype) for shape in shapes)
    assert_same("correlate", a, b, "same", xp=library)
    assert planned == ["cpu:fft" if library is np else "cuda:fft"]


def test_what_scipy_sums_directly_keeps_a_nan_local(planned):
    image, weights = np.ones((120, 120)), np.ones((50, 50))
    image[60, 60] = np.nan
    assert_same("convolve2d", image, weights, "same")
    assert_same("convolve", image.ravel(), weights.ravel(), method="direct")
    assert len(planned) == 2
    with pytest.warns(RuntimeWarning, match="may spread a NaN"):
        signal.convolve(image, weights)


def test_large_integers_stay_exact(planned):
    rng = np.random.default_rng(0)
    for bits in (13, 19, 30):
        a, b = rng.integers(2**bits, size=(2, 6000))
        np.testing.assert_array_equal(signal.convolve(a, b, method="direct"), np.convolve(a, b))
    assert planned[0] == "cpu:fft" != planned[1] and len(planned) == 2


def test_what_our_fft_cant_take_goes_to_scipys_and_not_to_direct_sums(planned):
    loud, cube = np.random.default_rng(0).integers(2**17, size=10**4), np.ones((90, 90, 90))
    assert_same("correlate", loud, loud)
    assert signal.fftconvolve(cube, cube, "valid").round().item() == cube.size
    assert not planned


@pytest.mark.parametrize(("shape", "taps"), [((5000,), (900,)), ((200_000,), (150_000,)), ((200, 200), (40, 40))])
def test_a_single_transform_is_scipys(shape, taps, monkeypatch):
    monkeypatch.setattr(convprim, "conv", None)
    a, b = np.ones(shape), np.ones(taps)
    np.testing.assert_array_equal(signal.fftconvolve(a, b), scipy_signal.fftconvolve(a, b))


def test_a_nan_in_the_filter_meets_no_padding(planned):
    assert_same("convolve", np.ones(50), np.array([1, np.nan, 1]), method="direct")


@pytest.mark.parametrize("name", ["upfirdn", "resample_poly"])
def test_resampling(name, planned, library):
    for seed in range(count := 100 if library is np else 24):
        rng = np.random.default_rng(seed)
        shape, axis = pick(rng, [([0], 0), ([0, 2], 0), ([3, 0], -1), ([2, 0, 3], 1)])
        shape[axis] = rng.integers(1500, 4000)
        x, h = (
            random_array(rng, shape, pick(rng, TYPES)),
            random_array(rng, [rng.integers(1, 90)], pick(rng, TYPES[3:])),
        )
        factors, mode = (
            rng.choice([1, 1, 2, 3, 4, 6, 21], 2),
            pick(rng, [*_polyphase.PADDING_MODES, "constant", "line"]),
        )
        if name == "upfirdn":
            assert_same(name, h, x, *factors, axis, mode, note=seed, xp=library)
        else:
            window = pick(rng, [("kaiser", 5.0), "hann", h])
            if library is not np and window is not h:  # where CuPy's result is in double precision
                x = x.astype(np.result_type(x, np.float64))
            assert_same(
                name, x, *factors, axis, window, pick(rng, [mode, mode, "mean", "minimum"]), note=seed, xp=library
            )
    assert len(planned) > count // (2 if library is np else 3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, complex(0, np.nan)])
def test_resampling_keeps_a_nan_or_inf_as_local_as_scipy_does(value, planned):
    x = np.ones(5000, type(value))
    x[100] = value
    assert_same("resample_poly", x, 2, 3)


@pytest.mark.gpu
def test_what_is_small_or_captured_is_cupys(cupy, monkeypatch):
    a, b = cupy.ones((1000, 1000)), cupy.ones((15, 15))
    expected = signal.convolve2d(a, b).get()
    monkeypatch.setattr(convprim, "conv", None)
    assert signal.convolve2d(b, b).get()[14, 14] == 225
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        found = signal.convolve2d(a, b)
        stream.end_capture().launch(stream)
        np.testing.assert_array_equal(found.get(), expected)


@pytest.mark.gpu
def test_the_size_of_a_cupy_array_changes_neither_the_type_nor_what_is_taken(cupy):
    for size in (50, 200_000):
        x = np.random.default_rng(0).random(size, np.float32)
        assert signal.resample_poly(cupy.asarray(x), 3, 2).dtype == np.float64
        found = signal.resample_poly(cupy.asarray(x), 3, 2, padtype="edge").get()
        np.testing.assert_allclose(found, scipy_signal.resample_poly(x, 3, 2, padtype="edge"), atol=2e-6, strict=True)


def test_odd_calls_are_scipys():
    for a, b in ((2, 3), ([], [1]), ([1, 2], [[1]]), (np.ones(3, object), [1, 2])):
        assert_same("fftconvolve", a, b)
    assert signal.firwin is scipy_signal.firwin
