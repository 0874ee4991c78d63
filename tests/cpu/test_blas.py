"""The process survives what happens to it while a thread is in a convolution, BLAS or not."""

import pytest
from helpers import run_python

from convprim import ConvDesc, Spec

EACH = pytest.mark.parametrize("name", [None, "cpu:gemm"])


def beside_a_busy_thread(name, script, src=(2, 64, 24, 24), groups=1):
    start = f"""
        import os, threading, time, numpy as np, threadpoolctl, convprim
        x, w = np.ones({src}, np.complex64), np.ones(({src[1]}, {src[1] // groups}, 3, 3), np.complex64)
        primitive = convprim.Primitive(convprim.ConvDesc(x, w, groups={groups}, impl={name!r}))
        is_right = lambda: bool((primitive.execute(x, w) == w[0].size).all())
        started, stop = threading.Event(), threading.Event()
        def work():
            while not stop.is_set() and is_right():
                started.set()
        busy = threading.Thread(target=work, daemon=True)
        busy.start(), started.wait()
    """
    return run_python(start.rstrip(" ") + script, OPENBLAS_NUM_THREADS="2", CONVPRIM_NUM_THREADS="2")


@pytest.mark.parametrize("impl", [None, "*", "cpu:*"])
def test_blas_runs_only_when_named(impl):
    desc = ConvDesc(Spec((2, 64, 24), "complex64"), Spec((64, 64, 3), "complex64"), impl=impl)
    assert desc.impl == "cpu:im2col" and "not cpu:gemm: runs only when named" in desc.explain()


@EACH
def test_the_interpreter_exits(name):
    """The call lasts longer than Python takes to shut down."""
    for _ in range(8 if name else 2):
        done = beside_a_busy_thread(name, "        time.sleep(0.02)", (12, 128, 48, 48))
        assert (done.returncode, done.stderr) == (0, "")


@EACH
def test_forks(name):
    """With so many tiny products, OpenBLAS's lock is often held."""
    script = """
        statuses = set()
        for index in range(300):
            if os.fork() == 0:
                os._exit(0 if index % 30 or is_right() else 1)
            statuses.add(os.wait()[1])
        print(statuses, busy.is_alive())
    """
    done = beside_a_busy_thread(name, script, (1, 5000, 4, 4), groups=5000)
    assert done.stdout == "{0} True\n", done.stderr


def test_an_overlapping_thread_limit_leaves_blas_as_it_was():
    script = """
        with threadpoolctl.threadpool_limits(1):
            stop.set(), busy.join()
        print([one["num_threads"] for one in threadpoolctl.threadpool_info() if one["user_api"] == "blas"])
    """
    untouched = run_python(
        "import numpy, threadpoolctl; print([one['num_threads'] for one in threadpoolctl.threadpool_info()])",
        OPENBLAS_NUM_THREADS="2",
    )
    assert beside_a_busy_thread(None, script).stdout == untouched.stdout != ""


@EACH
def test_a_cap_on_memory_gives_a_result_or_a_memory_error(name):
    script = f"""
        import resource, numpy as np, convprim
        x, w = np.ones((8, 64, 96, 96), np.complex64), np.ones((64, 64, 3, 3), np.complex64)
        primitive, outcomes = convprim.Primitive(convprim.ConvDesc(x, w, impl={name!r})), []
        for room in range(4, 100, 12):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (room << 20), resource.RLIM_INFINITY))
            try:
                outcomes.append(complex(primitive.execute(x, w).mean()))
            except MemoryError:
                outcomes.append("no memory")
        print(*dict.fromkeys(outcomes), sep=", ")
    """
    done = run_python(script, CONVPRIM_NUM_THREADS="2")
    assert done.stdout == "no memory, (576+0j)\n", done.stderr
