"""enable(): who runs a layer, and when."""

import functools
import json
import re
import threading

import pytest
import torch
from helpers import run_python
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import (
    LAYERS,
    PLAIN,
    bound,
    each_format,
    each_layer,
    formatted,
    images,
    operands,
    results,
    settled,
    small_model,
    whole_numbers,
)

import convprim
from convprim.interop import torch as ours
from convprim.interop.torch import _layers, _timings

captured_earlier = []  # a graph's layers are never dropped


@pytest.fixture(autouse=True)
def fresh(calls, tmp_path, monkeypatch):
    """No layer has been seen, and no trial is remembered. Compiled kernels stay shared."""
    path_for = _timings.path_for
    monkeypatch.setattr(_timings, "path_for", lambda *arguments: tmp_path / path_for(*arguments).name)
    captured_earlier[:] = ours.report()
    yield
    ours.disable()


def rows():
    return ours.report()[len(captured_earlier) :]


@each_layer
@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_strides_are_pytorchs(layer, last, dtype, device, calls):
    tensors = operands(layer, dtype, device, last)
    expected = results(bound(F, layer), tensors)
    with ours.enable(fallback=False):
        for _ in range(2):
            assert_close(results(bound(F, layer), tensors), expected, rtol=0, atol=0, check_stride=True)
    assert len(calls) == 6


@pytest.mark.parametrize(
    "arrange",
    [
        lambda input, weight: (formatted(input, True), weight),
        lambda input, weight: (input, formatted(weight, True)),
        lambda input, weight: (input[:, :, 1:, ::2], weight.mT.contiguous().mT),
        lambda input, weight: (input[:1].expand(3, -1, -1, -1), weight.conj()),
        lambda input, weight: (input.flatten()[1:].narrow(0, 0, 126).view(1, 3, 6, 7), -weight._neg_view()),
        lambda input, weight: (input[:0], weight),
    ],
    ids=["last input", "last weight", "views", "broadcast", "misaligned", "empty"],
)
def test_tensors_as_they_come(arrange, device, calls):
    arranged = arrange(*(whole_numbers(shape, torch.float32, device) for shape in ((2, 3, 6, 7), (4, 3, 2, 2))))
    tensors = [tensor.requires_grad_() for tensor in arranged]
    expected = results(F.conv2d, tensors)
    with ours.enable(fallback=False):
        assert_close(results(F.conv2d, tensors), expected, rtol=0, atol=0, check_stride=True)
    assert len(calls) == 3


def test_a_layer_is_compiled_timed_and_remembered(device, calls, tmp_path):
    tensors = operands(PLAIN, torch.float32, device)
    expected = results(bound(F, PLAIN), tensors)

    def step():
        assert_close(results(bound(F, PLAIN), tensors), expected, rtol=0, atol=0)

    ours.enable()
    step()
    assert [(row.runs, row.why) for row in rows()] == [("PyTorch", "seen too seldom so far")] * 3
    first = settled(step)
    assert [row.pass_ for row in first] == ["forward", "backward_data", "backward_weights"]
    assert all((row.runs != "PyTorch") == (row.convprim_seconds < 0.97 * row.pytorch_seconds) for row in first)
    assert re.search(r"2x3x5x4 \* 2x3x3x2, stride 2x1, .* forward +\d+ .* us .* us +convprim's is", str(ours.report()))

    stored = sorted(tmp_path.iterdir())
    for path, text in zip(stored, (json.dumps([True, 1, 2]), json.dumps([False, 4, 3]), '[true, "'), strict=True):
        path.write_text(text)
    calls.clear()
    found = {(row.runs == "PyTorch", row.convprim_seconds) for row in settled(step) if "earlier run" in row.why}
    assert found == {(False, 1), (True, 4)}


def test_a_slower_kernel_is_dropped(monkeypatch, request):
    monkeypatch.setenv("CONVPRIM_IMPL", "cpu:reference")
    input, weight = torch.ones(1, 1, 4), torch.ones(1, 1, 3)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, two would wait for each other in every lap
    with ours.enable():
        (row,) = settled(lambda: F.conv1d(input, weight))
    assert (row.runs, row.why) == ("PyTorch", "convprim's is no quicker")


def test_a_seen_layer_runs_no_python(device, monkeypatch, calls):
    tensors = operands(PLAIN, torch.float32, device)
    with ours.enable(fallback=False):
        results(bound(F, PLAIN), tensors)
        monkeypatch.setattr(_layers, "ffi", None)  # the listener's first step
        results(bound(F, PLAIN), tensors)
    monkeypatch.undo()
    assert len(calls) == 6


def test_lengths_that_keep_changing_are_not_planned():
    weight = torch.ones(2, 2, 3)
    with ours.enable():
        for length in [*range(10, 60)] * 3:
            F.conv1d(torch.ones(1, 2, length), weight)
        assert {row.why for row in rows()} == {"seen too seldom so far"}
        assert settled(lambda: F.conv1d(torch.ones(1, 2, 10), weight))[0].convprim_seconds


def test_deterministic_mode_times_nothing(device, calls):
    tensors = operands(PLAIN, torch.float32, device)
    torch.use_deterministic_algorithms(True)
    try:
        for fallback in (True, True, True, False):
            with ours.enable(fallback=fallback):
                results(bound(F, PLAIN), tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [row.why.split(";")[0] for row in rows()] == ["deterministic mode"] * 3 + ["fallback=False"] * 3
    assert len(calls) == 3


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda: F.conv2d(torch.ones(1, 3, 5, 5), torch.ones(2, 4, 3, 3)),
        lambda: F.conv2d(torch.ones(1, 3, 5, 5), torch.ones(2, 3, 3, 3).double()),
        lambda: F.conv2d(torch.ones(1, 3, 5, 5), torch.ones(2, 3, 3, 3), torch.ones(3)),
        lambda: F.conv2d(torch.ones(1, 3, 5, 5), torch.ones(2, 3, 3, 3), stride=(1, 1, 1)),
        lambda: F.conv2d(torch.ones(1, 3, 5, 5), torch.ones(2, 3, 3, 3), padding=-1),
        lambda: F.conv1d(torch.ones(1, 3, 5).bool(), torch.ones(2, 3, 3).bool()),
        lambda: torch.convolution(torch.ones([1] * 7), torch.ones([1] * 7), None, [1], [0], [1], False, [0], 1),
    ],
)
def test_errors_are_pytorchs(function, fallback):
    with pytest.raises(RuntimeError) as expected:
        function()
    with ours.enable(fallback=fallback), pytest.raises(expected.type) as found:
        function()
    assert str(found.value) == str(expected.value)


def test_integers_go_to_pytorch():
    tensors = [one.detach().long() for one in operands(LAYERS[0])]
    expected = bound(F, LAYERS[0])(*tensors)
    with ours.enable(fallback=False):
        assert_close(bound(F, LAYERS[0])(*tensors), expected)
    assert [(row.runs, row.why[:20]) for row in rows()] == [("PyTorch", "input is torch.int64")]


def test_with_puts_back_what_held_before(calls):
    def is_ours():
        before = len(calls)
        F.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
        return len(calls) > before

    with ours.enable(fallback=False):
        with ours.enable(fallback=False, algorithm="auto"):
            assert is_ours()
        assert is_ours()
    assert not is_ours()
    ours.enable(fallback=False)
    assert is_ours()
    ours.disable(), ours.disable()
    assert not is_ours()
    assert [call.desc._problem.algorithm for call in calls] == ["auto", "direct", "direct"]


def test_pytorchs_features_stay_its_own(calls):
    model, input = small_model(), images()

    def features():
        with FlopCounterMode(display=False) as counter:
            model(input).sum().backward()
        with torch.autocast("cpu"):
            narrow = F.conv1d(torch.ones(1, 2, 5), torch.ones(2, 2, 2))
        per_sample = torch.vmap(torch.func.grad(lambda one: model(one).square().sum()))(input)
        return torch.tensor(counter.get_total_flops()), narrow, per_sample, torch.func.jvp(model, (input,), (input,))

    expected = features()
    with ours.enable(fallback=False):
        assert_close(features(), expected)
        assert "convprim" not in str(torch.export.export(model, (input,)).graph)
    assert {row.runs for row in rows()} <= set(convprim.implementations())


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize("records_gradients", [False, True])
def test_a_trace_keeps_its_convolutions(records_gradients, calls):
    model, example, other = small_model(), images(), images()
    with ours.enable(fallback=False), torch.set_grad_enabled(records_gradients):
        model(example)
        assert len(calls) == 2
        traced = torch.jit.trace(model, example)
    assert_close(traced(other), model(other))


def test_switching_while_other_threads_convolve():
    script = """
        import threading, torch
        from convprim.interop import torch as ours

        def work():
            for _ in range(20_000):
                assert torch.conv1d(input, weight).sum() == 6

        torch.set_num_threads(1)
        input, weight = torch.ones(1, 1, 4), torch.ones(1, 1, 2)
        threads = [threading.Thread(target=work) for _ in range(2)]
        with ours.enable():
            list(map(threading.Thread.start, threads))
        while any(map(threading.Thread.is_alive, threads)):
            ours.enable(fallback=False), ours.disable()
    """
    done = run_python(script)
    assert (done.returncode, done.stderr) == (0, "")


def test_work_runs_on_pytorchs_threads():
    script = """
        import os, torch
        from convprim.interop import torch as ours
        from convprim.interop.torch import _layers

        input, weight = torch.ones(8, 32, 32, 32), torch.ones(32, 32, 3, 3)
        for count in (1, 3):
            torch.set_num_threads(count)
            expected = torch.conv2d(input, weight)
            before = len(os.listdir("/proc/self/task"))
            with ours.enable(fallback=False):
                assert torch.equal(torch.conv2d(input, weight), expected)
            assert len(os.listdir("/proc/self/task")) == before
        print([notes.desc.conf.threads for notes in _layers.notes.values()])
    """
    done = run_python(script)
    assert (done.stdout, done.stderr) == ("[1, 3]\n", "")


def test_threads_share_the_layers():
    tensors, failures = operands(PLAIN), []
    expected = results(bound(F, PLAIN), tensors)

    def work():
        for _ in range(100):
            failures.extend(
                not torch.equal(*pair) for pair in zip(results(bound(F, PLAIN), tensors), expected, strict=True)
            )

    with ours.enable():
        threads = [threading.Thread(target=work) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert len(settled(work)) == 3
    assert len(failures) >= 2000 and not any(failures)


def test_exit_and_fork_while_compiles_are_pending(tmp_path):
    script = """
        import os, time, torch, convprim
        from convprim.interop import torch as ours

        torch.set_num_threads(1)
        parent, build = os.getpid(), convprim.Primitive
        convprim.Primitive = lambda desc: (os.getpid() == parent and time.sleep(1)) or build(desc)
        ours.enable()
        def step(taps):
            assert torch.conv1d(torch.ones(1, 1, 999), torch.ones(1, 1, taps))[0, 0, 0] == taps
        for taps in [*range(1, 999)] * 2:  # finishing these would pass the time limit
            step(taps)
        assert ours.report()[-1].why == "compiling"
        if os.fork() == 0:
            while not ours.report()[-1].is_settled:
                step(998)
            print("child")
        else:
            print(os.wait()[1])
    """
    done = run_python(script, CONVPRIM_CACHE_DIR=str(tmp_path), PYTHONWARNINGS="ignore")
    assert (done.stdout, done.stderr, done.returncode) == ("child\n0\n", "", 0)


@pytest.mark.parametrize("route", ["enable", "function"])
def test_ctrl_c_during_planning_arrives(route, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    convolve = F.conv1d if route == "enable" else ours.conv1d
    with ours.enable(fallback=False):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_layers, "Plan", interrupt)
            try:
                convolve(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
            finally:
                list(map(lambda _: None, range(10)))  # where Python looks for it
        assert convolve(torch.ones(1, 1, 4), torch.ones(1, 1, 2)).sum() == 6


def test_a_missing_compiler_warns_and_leaves_the_layer(monkeypatch):
    def fail(_):
        raise convprim.BackendError("no compiler")

    monkeypatch.setattr(convprim, "Primitive", fail)
    with ours.enable(fallback=False), pytest.warns(RuntimeWarning, match="leaves convolutions to PyTorch: no compiler"):
        assert nn.Conv1d(1, 1, 2)(torch.ones(1, 1, 4)).shape == (1, 1, 3)
    assert [(row.runs, row.why) for row in rows()] == [("PyTorch", "no compiler")]


def test_bad_options(monkeypatch):
    for options, message in (({"fallback": "no"}, "fallback must be True or"), ({"algorithm": "fft"}, "algorithm is")):
        with pytest.raises(convprim.ArgumentError, match=message):
            ours.enable(**options)
    monkeypatch.setenv("CONVPRIM_BACKEND", "gpu")
    with pytest.raises(convprim.ArgumentError, match="CONVPRIM_BACKEND"):
        ours.enable()
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1+cpu"))
    with pytest.raises(convprim.UnsupportedError, match=r"needs PyTorch 2\.10 or later, not 2\.9\.1"):
        ours.enable()
