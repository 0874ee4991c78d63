"""How convprim shares a process: the GIL, the one-call cache, other libraries and the cores."""

import sys
import threading

import pytest
from helpers import random, run_python

from convprim import ConvDesc, Primitive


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


def test_a_thread_with_a_small_stack():
    script = """
        import threading, numpy as np, convprim
        def work():
            for name, dtype in (("cpu:im2col", "complex64"), ("cpu:im2col", "float32"), ("cpu:direct", "float32")):
                x, w = np.ones((1, 64, 20, 20), dtype), np.ones((64, 64, 3, 3), dtype)
                print(convprim.conv(x, w, impl=name).real.mean())
        threading.stack_size(128 << 10)
        threading.Thread(target=work).start()
    """
    assert run_python(script).stdout == "576.0\n" * 3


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
