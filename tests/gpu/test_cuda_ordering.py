"""Operands are ready before a kernel reads them, and stay until it has. Each test queues its call behind a delay."""

import gc
import importlib.util
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from helpers import assert_results_close, random, run_python

import convprim
from convprim import ConvDesc, Primitive, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs

pytestmark = pytest.mark.gpu

SRC, WEIGHTS, DST = (2, 8, 9), (8, 8, 3), (2, 8, 7)
LEGACY, PER_THREAD = 1, 2


def delay(stream):
    """Keeps a PyTorch or CuPy stream busy for about a fifth of a second."""
    handle = stream.cuda_stream if isinstance(stream, torch.cuda.Stream) else stream.ptr
    with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()):
        torch.cuda._sleep(400_000_000)


def assert_gives_24(scenario):
    """The first run compiles, loads and allocates, which would wait the delay out."""
    for _ in range(2):
        torch.cuda.synchronize()
        result = scenario()
        torch.cuda.synchronize()
        testing.assert_close(result, np.full(DST, 24.0), ulps=0)


def ones(shape):
    array = torch.ones(shape, device="cuda")
    torch.cuda.synchronize()
    return array


class Producer:
    """An array of a library with a stream of its own and a caching allocator, known only through DLPack."""

    def __init__(self, stream, shape, value):
        self.stream = stream
        with torch.cuda.stream(stream):
            self.tensor = torch.full(shape, float(value), device="cuda")

    def __dlpack__(self, **keywords):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def test_a_dlpack_temporary_outlives_the_kernel(cupy):
    own, weights = torch.cuda.Stream(), cupy.ones(WEIGHTS, np.float32)

    def scenario():
        delay(cupy.cuda.get_current_stream())
        result = convprim.conv(Producer(own, SRC, 1), weights)
        _successors = [Producer(own, SRC, 7) for _ in range(4)]
        return result

    assert_gives_24(scenario)


def test_a_jax_temporary_outlives_the_kernel():
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    script = """
        import jax.numpy as jnp, torch, convprim
        x, w = jnp.ones((2, 8, 9)), jnp.ones((8, 8, 3))
        for _ in range(3):
            torch.cuda._sleep(400_000_000)
            y = convprim.conv(x * 1.0, w)
            successors = [(x * 7.0).block_until_ready() for _ in range(4)]
            print(int(y.min()), int(y.max()))
    """
    done = run_python(script, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert done.stdout == "24 24\n" * 3, done.stderr


def test_a_dlpack_out_is_ready_for_its_producer(cupy):
    own, src, weights = torch.cuda.Stream(), cupy.ones(SRC, np.float32), cupy.ones(WEIGHTS, np.float32)

    def scenario():
        out = Producer(own, DST, 0)
        delay(cupy.cuda.get_current_stream())
        convprim.conv(src, weights, out=out)
        with torch.cuda.stream(own):
            return out.tensor.clone()

    assert_gives_24(scenario)


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "sliced"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_temporary_outlives_a_kernel_on_a_named_stream(library, step, cupy):
    full = cupy.full if library == "cupy" else lambda shape, value, _: torch.full(shape, value, device="cuda")
    stream, weights, shape = torch.cuda.Stream(), full(WEIGHTS, 1.0, np.float32), (*SRC[:2], SRC[2] * step)

    def scenario():
        delay(stream)
        result = convprim.conv(full(shape, 1.0, np.float32)[..., ::step], weights, stream=stream)
        _successors = [full(shape, 7.0, np.float32) for _ in range(4)]
        return result

    assert_gives_24(scenario)


def test_what_was_held_is_released_without_another_call():
    stream, src, weights = torch.cuda.Stream(), ones(SRC), ones(WEIGHTS)
    convprim.conv(src, weights, stream=stream)
    delay(stream)
    convprim.conv(src, weights, stream=stream)
    alive = weakref.ref(src)
    del src
    assert alive() is not None or stream.query()
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


def test_a_host_that_runs_ahead_holds_a_bounded_number_of_results(monkeypatch):
    stream, image, weights = torch.cuda.Stream(), ones((16, 1, 1 << 16)), ones((1, 1, 1))
    monkeypatch.setattr("convprim_gpu.runtime.in_flight.MOST_BYTES", 8 * image.nbytes)
    convprim.conv(image, weights, stream=stream)
    torch.cuda.synchronize(), torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    delay(stream)
    for _ in range(100):
        image = convprim.conv(image, weights, stream=stream)
    stream.synchronize()
    assert torch.cuda.max_memory_allocated() - before <= 8 * image.nbytes and (image == 1).all()


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "sliced"])
def test_a_named_stream_waits_for_the_current_one(step):
    stream, weights, whole = torch.cuda.Stream(), ones(WEIGHTS), ones((*SRC[:2], SRC[2] * step))

    def scenario():
        whole.zero_()
        delay(torch.cuda.current_stream())
        return convprim.conv(whole.fill_(1)[..., ::step], weights, stream=stream)

    assert_gives_24(scenario)


def test_weights_of_another_library_are_ready(cupy):
    side, src, weights = torch.cuda.Stream(), cupy.ones(SRC, np.float32), ones(WEIGHTS)

    def scenario():
        with torch.cuda.stream(side):
            weights.zero_()
            delay(side)
            return convprim.conv(src, weights.fill_(1))

    assert_gives_24(scenario)


def test_another_library_waits_before_it_changes_an_operand_or_reads_the_result(cupy):
    side, src, weights, out = torch.cuda.Stream(), cupy.ones(SRC, np.float32), ones(WEIGHTS), ones(DST)

    def scenario():
        weights.fill_(1), out.zero_(), torch.cuda.synchronize()
        delay(cupy.cuda.get_current_stream())
        with torch.cuda.stream(side):
            convprim.conv(src, weights, out=out)
            weights.fill_(7)
            return out.clone()

    assert_gives_24(scenario)


@pytest.mark.gpu("cuda:sm80")
def test_a_scratchpad_of_another_library_is_free_first(cupy):
    """Its library may have handed it out while earlier work on the current stream still reads it."""
    side, src, weights = torch.cuda.Stream(), cupy.ones(SRC, np.float32), cupy.ones(WEIGHTS, np.float32)
    primitive = Primitive(ConvDesc(src, weights, impl="cuda:sm80"))
    memory = torch.empty(primitive.desc.scratchpad_bytes, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        with torch.cuda.stream(side):
            memory.fill_(9), torch.cuda.synchronize()
            delay(side)
            earlier = memory.clone()
            primitive.execute(src, weights, scratchpad=memory)
        torch.cuda.synchronize()
        assert (earlier == 9).all() and not (memory == 9).all()


def test_packed_weights_are_ready_for_any_stream(cupy):
    side, src, weights = cupy.cuda.Stream(non_blocking=True), np.ones(SRC, np.float32), cupy.ones(WEIGHTS, np.float32)
    primitive, kept = Primitive(ConvDesc(src, weights, backend="cuda")), []

    def scenario():
        with side:
            delay(side)
            kept.append(primitive.pack_weights(weights))  # so that the next get fresh memory
        return primitive.execute(src, kept[-1])

    assert_gives_24(scenario)


def test_packed_weights_outlive_the_kernel():
    src, weights = ones(SRC), ones(WEIGHTS)
    primitive, side = Primitive(ConvDesc(src, weights)), torch.cuda.Stream()

    def scenario():
        packed = primitive.pack_weights(weights)
        delay(torch.cuda.current_stream())
        result = primitive.execute(src, packed)
        del packed
        with torch.cuda.stream(side):
            _successors = [primitive.pack_weights(7 * weights) for _ in range(2)]
        return result

    assert_gives_24(scenario)


def test_threads_in_turn_on_the_per_thread_stream_keep_their_scratch_apart(cupy):
    """The second thread inherits the first's id, and both wait at one gate, so that their kernels run together."""
    layer = Case("layer", False, (4, 64, 14, 14), (64, 64, 3, 3), {"padding": 1})
    desc = layer.describe("backward_weights", "float32", "NXC", device="cuda", bias=True)
    primitive, inputs = Primitive(desc), [random_inputs(desc, seed) for seed in (0, 9)]
    expected = [primitive.execute(*arrays, **keywords) for arrays, keywords in inputs]
    outs = [[tuple(map(cupy.zeros_like, one)) for _ in range(40)] for one in expected]
    gate = cupy.cuda.Stream(non_blocking=True)
    assert desc.scratchpad_bytes > 0
    cupy.cuda.Device().synchronize()

    def work(arrays, keywords, own):
        with cupy.cuda.Stream.ptds as stream:
            stream.wait_event(opened)
            for out in own:
                primitive.execute(*arrays, **keywords, out=out)

    delay(gate)
    opened = gate.record()
    for (arrays, keywords), own in zip(inputs, outs, strict=True):
        thread = threading.Thread(target=work, args=(arrays, keywords, own))
        thread.start(), thread.join()
        time.sleep(0.01)  # until the system has the thread's stack back
    cupy.cuda.Device().synchronize()
    for own, wanted in zip(outs, expected, strict=True):
        for out in own:
            assert_results_close(out, wanted, ulps=0)


@pytest.mark.parametrize("handle", [0, LEGACY, PER_THREAD])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_the_default_streams_by_handle(library, handle, cupy):
    move = cupy.asarray if library == "cupy" else torch.as_tensor
    src, weights = move(ones(SRC)), move(ones(WEIGHTS))
    assert_gives_24(lambda: convprim.conv(src, weights, stream=handle))
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        assert_gives_24(lambda: convprim.conv(src, weights, stream=handle))


@pytest.mark.gpu("cuda:sm80")
def test_a_dropped_stream_leaves_its_scratch_to_no_other(cupy):
    """The driver gives the next stream the same handle."""
    src, weights = (cupy.asarray(random(*shape)) for shape in (SRC, WEIGHTS))
    primitive = Primitive(ConvDesc(src, weights, impl="cuda:sm80"))
    convprim.clear_cache()
    for _ in range(3):
        with cupy.cuda.Stream(non_blocking=True):
            primitive.execute(src, weights)
        gc.collect()
    assert len(primitive.desc._choice.winner.device.allocator.pools) == 3
