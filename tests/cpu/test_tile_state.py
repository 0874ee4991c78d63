"""AMX's tiles, which Linux lends on request, beside signals, threads and forks. Each test has a process of its own."""

import textwrap

import pytest
from helpers import run_python

from convprim_cpu.runtime import processor

pytestmark = pytest.mark.skipif(processor.facts("amx").tile_unit is None, reason="this CPU lacks amx")

# The sums of bytes are exact, so any line of a tile that is lost shows.
LAYER = """
import numpy as np, convprim
rng = np.random.default_rng(0)
x, w = rng.integers(0, 256, (2, 12, 12, 128), np.uint8), rng.integers(-128, 128, (64, 3, 3, 128), np.int8)
options = {"layout": "NXC", "weights_layout": "OXI"}
expected = convprim.conv(x, w, impl="cpu:reference", **options)
def prepare():
    desc = convprim.ConvDesc(x, w, impl="cpu:direct", **options)
    primitive = convprim.Primitive(desc)
    return desc.conf.method.tile_unit, lambda *_: np.array_equal(primitive.execute(x, w), expected)
"""


def output_of(*scripts):
    done = run_python("".join(map(textwrap.dedent, scripts)), CONVPRIM_MAX_CPU_ISA="amx", CONVPRIM_NUM_THREADS="3")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_threads_share_the_unit_under_a_storm_of_signals():
    script = """
        import signal
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(2)
        pool.submit(int).result()  # a thread that is older than the request
        unit, is_right = prepare()
        caught = []
        signal.signal(signal.SIGALRM, lambda *_: caught.append(1))
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        others = pool.map(is_right, range(20))
        print(unit, all(map(is_right, range(20))), all(others), bool(caught))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    assert output_of(LAYER, script) == "amx True True True\n"


def test_a_forked_child_keeps_the_unit():
    script = """
        import os
        unit, is_right = prepare()
        assert is_right()
        if os.fork() == 0:
            os._exit(not is_right())
        print(unit, os.wait()[1], is_right())
    """
    assert output_of(LAYER, script) == "amx 0 True\n"


def test_vectors_serve_where_a_small_signal_stack_makes_linux_refuse():
    before = """
        import ctypes
        stack = ctypes.create_string_buffer(8192)
        stack_t = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
        assert ctypes.CDLL(None).sigaltstack(stack_t, None) == 0
    """
    assert output_of(before, LAYER, "unit, is_right = prepare(); print(unit, is_right())") == "None True\n"
