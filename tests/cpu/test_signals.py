"""Signal handlers during a CPU convolution."""

import pytest
from helpers import run_python

# Each would take minutes, far beyond run_python's patience.
ENDLESS = [
    ("cpu:rows", "forward", "mb1ic1ih4000oc1kh2001"),
    ("cpu:rows", "backward_weights", "mb1ic1ih4000oc1kh2001"),
    ("cpu:depthwise", "forward", "mb1g8ic8ih2000oc8kh1001"),
    ("cpu:direct", "backward_data", "mb1ic16ih1500oc16kh301"),
    ("cpu:direct", "backward_weights", "mb1ic16ih1500oc16kh301"),
    ("cpu:im2col", "forward", "mb1ic1ih3000oc1kh1001"),
    ("cpu:gemm", "backward_weights", "mb1ic1ih3000oc1kh1001"),
]


def test_ctrl_c_stops_a_long_call_and_the_library_goes_on():
    script = f"""
        import signal, numpy as np, convprim
        from convprim.cli import benchdnn
        from convprim.cli.random_problems import random_inputs
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x, w = np.ones((4, 32, 30, 30), np.float32), np.ones((32, 32, 3, 3), np.float32)
        for name, pass_, text in {ENDLESS}:
            desc = benchdnn.parse(text).describe(pass_, "float32", "NXC", impl=name)
            primitive, (arrays, keywords) = convprim.Primitive(desc), random_inputs(desc)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                primitive.execute(*arrays, **keywords)
            except KeyboardInterrupt:
                print((convprim.conv(x, w) == 288).all())
    """
    done = run_python(script, CONVPRIM_NUM_THREADS="3")
    assert done.stdout == "True\n" * len(ENDLESS), done.stderr


@pytest.mark.parametrize(("size", "calls", "period"), [(12, 3000, 1e-3), (1200, 2, 0.05)], ids=["short", "long"])
def test_a_handler_may_convolve(size, calls, period):
    """Both results are right, wherever the signal lands: in the cache, while staging, or in a kernel."""
    script = f"""
        import signal, numpy as np, convprim
        rng = np.random.default_rng(0)
        def job(size, taps):
            x, w = (rng.standard_normal(shape, np.float32) for shape in ((1, 2, size, size), (2, 2, taps, taps)))
            expected = convprim.conv(x, w)
            return lambda index: np.array_equal(convprim.conv(x.astype(">f4") if index % 2 else x, w), expected)
        outer, inner, handled = job({size}, {size // 16 + 2}), job(40, 5), []
        def handler(*_):
            handled.append(inner(len(handled)))
            signal.setitimer(signal.ITIMER_REAL, {period})
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, {period})
        right = all(map(outer, range({calls})))
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(right, len(handled) > 0, all(handled))
    """
    done = run_python(script)
    assert done.stdout == "True True True\n", done.stderr


def test_a_last_validation_on_sigterm():
    script = """
        import os, signal, sys, threading, numpy as np, convprim
        def validate(*_):
            print(convprim.conv(np.ones((4, 32, 30, 30), np.float32), np.ones((32, 32, 3, 3), np.float32)).mean())
            sys.exit(3)
        signal.signal(signal.SIGTERM, validate)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
        convprim.conv(np.ones((1, 1, 4000, 4000), np.float32), np.ones((1, 1, 2001, 2001), np.float32))
    """
    done = run_python(script)
    assert (done.stdout, done.returncode) == ("288.0\n", 3), done.stderr


def test_the_child_of_a_handler_that_forks_is_told_that_it_cannot_finish():
    script = """
        import os, signal, sys, numpy as np, convprim
        def fork(*_):
            if os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        x, w = np.ones((1, 1, 4000, 4000), np.float32), np.ones((1, 1, 2001, 2001), np.float32)
        primitive = convprim.Primitive(convprim.ConvDesc(x, w))
        signal.signal(signal.SIGALRM, fork)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            primitive.execute(x, w)
        except convprim.BackendError as error:
            print("forked" in str(error), convprim.conv(x, w[..., :3, :3]).mean())
    """
    done = run_python(script, CONVPRIM_NUM_THREADS="3")
    assert (done.stdout, done.returncode) == ("True 9.0\n", 0), done.stderr
