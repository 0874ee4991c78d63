"""The promises of docs/promises.md that no other file tests. That page says where each one's test is."""

import ctypes
import gc
import mmap
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from helpers import (
    CPU_AND_CUDA,
    HARD,
    TENSOR_CORES,
    assert_results_close,
    check_against_reference,
    make_out,
    random,
    run_python,
)

import convprim
from convprim import ConvDesc, Primitive, Spec, post, testing
from convprim.cli.cases import Case, random_cases
from convprim.cli.check import random_inputs, results
from convprim.conf.problem import PASSES
from convprim.cpu.device import HOST


@pytest.mark.parametrize("depth", [9, 576, 4608])
def test_float32_error_is_within_twice_a_plain_loops(impl, depth):
    rows, columns = random(96, depth), random(64, depth, seed=1)
    exact = rows.astype(np.float64) @ columns.astype(np.float64).T
    plain = np.zeros(exact.shape, np.float32)
    for index in range(depth):
        plain += np.outer(rows[:, index], columns[:, index])
    keywords = {"layout": "NXC", "impl": impl}
    outcomes = [convprim.conv(rows[None], columns[..., None], **keywords)[0]]
    keywords |= {"src_shape": (1, 96, 64), "weights": columns.T[..., None]}
    outcomes.append(convprim.conv_backward_data(rows[None], **keywords)[0])
    keywords = {"src": columns[:, None].transpose(1, 2, 0), "weights_shape": (96, 64, 1), "layout": "NXC"}
    outcomes.append(convprim.conv_backward_weights(rows.T[None], impl=impl, **keywords)[0][..., 0])
    for outcome in outcomes:
        assert testing.relative_error(outcome, exact) <= max(2 * testing.relative_error(plain, exact), 3e-7)


def test_an_identity_filter_returns_every_bit_of_float32(impl):
    bits = np.random.default_rng(0).integers(0, 2**32, (1, 12, 12, 64), np.uint32)
    src = np.nan_to_num(bits.view(np.float32), nan=1e-45)
    src.flat[:4] = np.finfo(np.float32).max, -np.finfo(np.float32).max, 1e-45, np.finfo(np.float32).tiny
    weights = testing.fill(Spec((64, 64, 3, 3), "float32"), "identity")
    assert testing.ulp_distance(convprim.conv(src, weights, padding=1, layout="NXC", impl=impl), src) == 0


def test_an_outlier_changes_only_its_windows(impl, dtype):
    case = HARD["winograd-deep"]
    desc = case.describe("forward", dtype, "NXC", algorithm="direct", impl=impl)
    desc = desc.replace(src=Spec((2, *desc.src.shape[1:]), dtype))
    (src, weights, _), _ = random_inputs(desc)
    before = Primitive(desc).execute(src, weights)
    assert testing.relative_error(before, testing.reference(desc, src, weights)) <= (
        1e-5 if dtype == "float32" else 4e-3
    )
    src[1, 4, 5, 7] = 1e30
    untouched = np.ones(before.shape, bool)
    untouched[1, 3:6, 4:7] = False
    assert (Primitive(desc).execute(src, weights) == before)[untouched].all()


def test_inf_times_positive_weights_stays_inf(impl, dtype):
    case = HARD["inf-wide-3x3"]
    weights = (np.abs(random(*case.weights)) + 0.01).astype(dtype)
    assert (convprim.conv(np.full(case.src, np.inf, dtype), weights, impl=impl) == np.inf).all()


def test_nan_in_the_next_pixel_stays_there(impl):
    case = HARD["nan-next-row-bf16"]
    src = random(2, 35, 45, dtype="bfloat16")
    src[:, 1::2] = np.nan
    result = convprim.conv(src, random(*case.weights[:3], dtype="bfloat16"), layout="NXC", impl=impl).astype(np.float32)
    assert np.isnan(result[:, 1::2]).all() and np.isfinite(result[:, ::2]).all()


@pytest.mark.parametrize("name", ["cpu:*", pytest.param("cuda:*", marks=pytest.mark.gpu)])
def test_inf_weights_meet_no_zeros_when_transposed(name):
    case = HARD["inf-weights-transpose"]
    result = convprim.conv_transpose(
        np.ones(case.src, np.float16), np.full(case.weights, np.inf, np.float16), impl=name
    )
    assert (result == np.inf).all()


def test_subnormal_weights(impl):
    case = HARD["denormal-pointwise"]
    src, weights = np.rint(3 * random(*case.src)), np.rint(999 * random(*case.weights)) * np.float32(2**-146)
    desc = ConvDesc(src, weights, impl=impl)
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights), ulps=0)


def test_columns_of_wider_arrays_and_one_filter_for_all_groups(impl_or_simt):
    src, weights = random(1, 1, 5, 7)[..., 3:4], random(1, 1, 5, 4)[..., 2:3]
    assert convprim.conv(src, weights, impl=impl_or_simt).item() == pytest.approx((src * weights).sum(), abs=1e-5)
    case = HARD["broadcast-weights"]
    src, weights = random(*case.src), np.broadcast_to(random(1, 1, 3, 3), case.weights)
    desc = ConvDesc(src, weights, groups=16, impl=impl_or_simt)
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights))


def test_a_depthwise_sum_of_2809_halves(impl_or_simt):
    case = HARD["half-long-sum"]
    result = convprim.conv(
        np.ones(case.src, np.float16), np.ones(case.weights, np.float16), groups=8, impl=impl_or_simt
    )
    assert (result == 2808).all()  # the nearest float16


def test_a_batch_past_65535(impl, dtype):
    case = Case("long-batch", False, (70001, 2, 3), (3, 2, 2))
    for pass_ in PASSES:
        check_against_reference(case.describe(pass_, dtype, "NCX", impl=impl))


def between_guard_pages(array, at_end):
    """A copy that touches memory which faults."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        start = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(start, mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_an_array_is_touched(impl, at_end):
    def guard(value):
        if isinstance(value, dict):
            return {name: guard(item) for name, item in value.items()}
        return between_guard_pages(value, at_end)

    for index, case in enumerate(random_cases(seed=51, count=4 if impl.startswith("cuda") else 24)):
        for pass_ in PASSES:
            ops = [post.add("skip"), post.prelu("slope")] if pass_ == "forward" else []
            dtype, layout = ("float32", "float16", "float64")[index % 3], ("NCX", "NXC")[index % 2]
            desc = case.describe(
                pass_, dtype, layout, bias=True, post_ops=ops, impl="cuda:*" if impl in TENSOR_CORES else impl
            )
            arrays, keywords = random_inputs(desc)
            expected = testing.reference(desc, *arrays, **keywords)
            keywords = guard(keywords) | {"out": make_out(desc, lambda spec: guard(np.empty(spec.shape, spec.dtype)))}
            if desc.backend == "cpu":
                keywords["scratchpad"] = guard(np.empty(desc.scratchpad_bytes, np.uint8))
            assert_results_close(Primitive(desc).execute(*map(guard, arrays), **keywords), expected)


def test_arrays_go_in_without_a_copy(impl, dtype, xp):
    src, weights = (
        xp.asarray(random(4, 40, 40, 80, dtype=dtype))[..., :64],
        xp.asarray(random(8, 64, 1, 1, dtype=dtype)),
    )
    primitive = Primitive(ConvDesc(src, weights, layout="NXC", impl=impl))
    out = results(primitive.execute(src, weights))[0]
    tracemalloc.start()
    primitive.execute(src, weights, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < src.nbytes / 10
    assert out.flags.c_contiguous
    convprim.clear_cache()
    primitive.execute(src, weights, out=out)
    assert [queue[-1] for queue in primitive.desc._choice.winner.device.allocator.leases] in ([], ["kernel"])


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_10000_shapes_leave_memory_flat(backend, monkeypatch):
    monkeypatch.setenv("CONVPRIM_CACHE_CAPACITY", "50")
    ones, weights = np.ones((100, 1, 103), np.float32), np.ones((1, 1, 3), np.float32)
    device = HOST if backend == "cpu" else convprim.gpu.device.open_device("cuda:0")

    def held_after(batches):
        for batch in batches:
            for width in range(103, 3, -1):
                assert convprim.conv(ones[:batch, :, :width], weights, backend=backend).min() == 3
        gc.collect()
        return np.array([sys.getallocatedblocks(), len(gc.get_objects()), device.allocator.held_bytes])

    convprim.clear_cache()
    early = held_after(range(100, 90, -1))
    assert (held_after(range(90, 0, -1)) - early < 1000).all()
    assert len(getattr(device, "_modules", ())) < 1000


def test_execute_releases_the_gil():
    """With so long a switch interval, this thread can resume only if the other one lets go."""
    src, weights = random(4, 64, 40, 40), random(64, 64, 3, 3)
    primitive, stage, started = Primitive(ConvDesc(src, weights)), [], threading.Event()
    out = primitive.execute(src, weights)
    scratch = bytearray(primitive.desc.scratchpad_bytes)

    def work():
        started.set()
        for _ in range(200):
            if not stage:
                primitive.execute(src, weights, out=out, scratchpad=scratch)
        stage.append("finished")

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)
    try:
        worker.start()
        started.wait()
        stage.append("resumed")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert stage == ["resumed", "finished"]


def test_the_one_call_cache_serves_many_threads():
    script = """
        import sys, numpy as np, convprim
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        def work(index):
            ones = np.ones((1, 1, 1 + index % 5), np.float32)
            return convprim.conv(ones, ones, post_ops=[convprim.post.relu()]).item() == ones.size
        print(all(ThreadPoolExecutor(4).map(work, range(4000))))
    """
    assert run_python(script, CONVPRIM_CACHE_CAPACITY="3").stdout == "True\n"


@pytest.mark.parametrize("order", ["convprim, torch, sklearn.linear_model", "sklearn.linear_model, torch, convprim"])
def test_any_import_order(order):
    script = f"""
        import {order}, numpy as np
        x = torch.ones(4, 32, 20, 20)
        fit = sklearn.linear_model.LinearRegression().fit([[0.0], [1.0]], [0.0, 2.0])
        w = x[..., :3, :3]
        print(torch.equal(convprim.conv(x, w, impl="cpu:gemm"), torch.conv2d(x, w)), round(fit.coef_[0]))
    """
    assert run_python(script).stdout == "True 2\n"


@pytest.mark.parametrize("limit", [1, 2])
def test_at_most_the_limit_of_threads_work_and_then_they_sleep(limit):
    script = f"""
        import pathlib, time, numpy as np, convprim

        def ticks():
            paths = sorted(pathlib.Path("/proc/self/task").glob("*/stat"))
            stats = (path.read_text().rpartition(")")[2].split() for path in paths)
            return np.array([int(stat[11]) + int(stat[12]) for stat in stats])

        def busy_during(work):
            before = ticks()
            work()
            return int((ticks() - before > 1).sum())

        x, w = np.ones((8, 128, 40, 40), np.float32), np.ones((128, 128, 3, 3), np.float32)
        primitive = convprim.Primitive(convprim.ConvDesc(x, w, impl="cpu:gemm"))
        primitive.execute(x, w)
        convprim.set_num_threads({limit})
        time.sleep(0.5)
        working = busy_during(lambda: [primitive.execute(x, w) for _ in range(8)])
        print(1 <= working <= {limit}, busy_during(lambda: time.sleep(0.3)))
    """
    done = run_python(script, CONVPRIM_NUM_THREADS="4", OPENBLAS_NUM_THREADS="4")
    assert done.stdout == "True 0\n", done.stderr
