"""cpu:fft and cuda:fft on filters that are long enough for several blocks."""

import threading
import time

import numpy as np
import pytest
from helpers import H100, check_against_reference, errors, problem

import convprim
from convprim import ConvDesc, Spec, post
from convprim_conf.planning import Declined
from convprim_cpu.fft.team import run_tasks
from convprim_gpu.fft import FFT, cufft


@pytest.fixture(params=["cpu:fft", pytest.param("cuda:fft", marks=pytest.mark.gpu)])
def fft(request):
    return request.param


def describe(impl, src, weights, dtype="float32", **options):
    return ConvDesc(Spec(src, dtype), Spec(weights, dtype), impl=impl, **{"algorithm": "auto"} | options)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    ("src", "weights", "options"),
    [
        ((3, 1, 90000), (1, 1, 40), {"padding": "full", "flip": True}),
        ((1, 4, 300, 500), (6, 2, 5, 4), {"padding": ((7, -2), (-3, 1)), "groups": 2, "padding_mode": "reflect"}),
        ((2, 1, 500, 300), (1, 1, 30, 1), {"padding": "same", "padding_mode": "wrap"}),
        ((1, 1, 30, 70, 80), (2, 1, 4, 3, 3), {"padding": (3, 0, 1)}),
    ],
)
def test_many_blocks(src, weights, options, dtype, fft):
    for limit in (None, 300_000):
        desc = describe(fft, src, weights, dtype, scratchpad_limit=limit, **options)
        assert max(errors(desc)) <= 8 * np.finfo(dtype).eps, desc.explain()


def test_one_block_shares_its_zeros_between_both_ends(fft):
    for size in range(90, 130, 1 if fft == "cpu:fft" else 5):
        for padding in ((40, 40), (80, 80), (7, 60), (90, 3)):
            check_against_reference(describe(fft, (1, 1, size), (1, 1, 81), "float64", padding=[padding]))


def test_bias_post_ops_and_scatter(fft):
    options = {"bias": Spec((2,), "float32"), "padding": "same", "post_ops": [post.add("skip"), post.relu()]}
    check_against_reference(describe(fft, (2, 1, 9000), (2, 1, 33), **options))
    if fft == "cpu:fft":
        check_against_reference(describe(fft, (2, 1, 9, 8), (2, 1, 3, 3), scatter_rows=200))


def test_it_is_chosen_for_large_filters_and_only_when_permitted(fft):
    for src, large, small in (((10**6,), (16385,), (31,)), ((128,) * 3, (31,) * 3, (3,) * 3)):
        for taps, algorithm in ((large, "auto"), (large, "direct"), (small, "auto")):
            desc = describe(None, (1, 1, *src), (1, 1, *taps), backend=fft.partition(":")[0], algorithm=algorithm)
            assert (desc.impl == fft) == ((taps, algorithm) == (large, "auto"))


def test_a_nan_stays_in_its_sample_and_group(fft):
    src = np.ones((5, 2, 300), np.float32)
    src[1, 0, 7] = np.nan
    dst = convprim.conv(src, np.ones((2, 1, 50), np.float32), groups=2, algorithm="auto", impl=fft)
    assert np.argwhere(np.isnan(dst).any(axis=2)).tolist() == [[1, 0]]


@pytest.mark.gpu
def test_a_captured_call_outlives_the_caches(cupy):
    src, weights, out = cupy.ones((1, 1, 50000)), cupy.ones((1, 1, 999)), cupy.empty((1, 1, 49002))
    for _ in range(2):
        convprim.conv(src, weights, out=out, algorithm="auto", impl="cuda:fft")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        convprim.conv(src, weights, out=out, algorithm="auto", impl="cuda:fft")
        graph = stream.end_capture()
        convprim.clear_cache()
        cufft.transforms.cache_clear()
        src.fill(2)
        graph.launch(stream)
        np.testing.assert_allclose(out.get(), 1998, rtol=1e-13)


def test_without_cufft_another_implementation_is_left(monkeypatch):
    monkeypatch.setattr(cufft, "library", lambda: None)
    with pytest.raises(Declined, match="needs cuFFT"):
        FFT.plan(problem("ic1iw99999oc1kw9999", algorithm="auto"), H100, None)


def test_no_task_outlives_a_ctrl_c_while_a_helper_starts(monkeypatch):
    start, has_begun, finished = threading.Thread.start, threading.Event(), []

    def interrupted_start(thread):
        start(thread)
        has_begun.wait()
        raise KeyboardInterrupt

    def run(task, worker):
        has_begun.set()
        time.sleep(0.05)
        finished.append(task)

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        run_tasks(run, 1000, 2)
    at_return = finished.copy()
    time.sleep(0.15)
    assert finished == at_return != []


def test_a_failure_in_any_task_is_raised(monkeypatch):
    def fail(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(np.fft, "irfft", fail)
    with pytest.raises(KeyboardInterrupt):
        convprim.conv(np.ones((1, 1, 10**6)), np.ones((1, 1, 999)), algorithm="auto", impl="cpu:fft")
