"""Devices, streams and graphs, on a real GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import TENSOR_CORES, assert_results_close, make_out, random, run_python

import convprim
from convprim import ConvDesc, Primitive, Quant, Spec, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES

pytestmark = pytest.mark.gpu

LAYER = Case("layer", False, (4, 64, 14, 14), (64, 64, 3, 3), {"padding": 1})


def test_results_return_to_the_device_and_library_of_src(cupy):
    src, weights = random(2, 8, 9), random(8, 8, 3)
    expected = convprim.conv(src, weights)
    for move in (np.asarray, cupy.asarray, torch.tensor, lambda array: torch.tensor(array, device="cuda")):
        given = move(src)
        for backend in ("auto", "cpu", "cuda", "fastest"):
            result = convprim.conv(given, move(weights), backend=backend)
            assert (type(result), str(result.device)) == (type(given), str(given.device))
            testing.assert_close(result, expected)


def test_arrays_on_different_devices_need_a_named_backend(cupy):
    src, weights = cupy.asarray(random(2, 8, 9))[:, :, ::2], random(8, 8, 3)
    with pytest.raises(convprim.ArgumentError, match="src is on cuda:0 but weights on cpu"):
        convprim.conv(src, weights)
    with pytest.raises(convprim.ArgumentError, match="weights is on cpu but the primitive runs on cuda:0"):
        Primitive(ConvDesc(src, cupy.asarray(weights))).execute(src, weights)
    for backend in ("cpu", "cuda"):
        out = cupy.zeros((2, 8, 6), np.float32)[:, :, ::2]
        convprim.conv(src, weights, backend=backend, out=out)
        testing.assert_close(out, convprim.conv(src.get(), weights))


def test_fastest_counts_the_copies():
    def backend(size, device):
        src, weights = Spec((size, 256, size), "float32", device=device), Spec((256, 256, 1), "float32", device=device)
        return ConvDesc(src, weights, backend="fastest").backend

    assert [backend(2, "cpu"), backend(512, "cpu"), backend(2, "cuda")] == ["cpu", "cuda", "cuda"]


def test_a_missing_device_and_too_much_memory():
    with pytest.raises(convprim.BackendError, match="there is no cuda:99"):
        ConvDesc(Spec((1, 1, 3), "float32", device="cuda:99"), Spec((1, 1, 3), "float32", device="cuda:99"))
    huge = np.broadcast_to(np.float32(1), (1, 2**20, 2**20))
    with pytest.raises(convprim.OutOfMemoryError, match="cuda:0"):
        convprim.conv(huge, random(1, 2**20, 1), backend="cuda")


@pytest.mark.parametrize("how", ["current", "object", "handle"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_work_goes_on_the_stream(library, how, cupy):
    """src is filled behind a long delay, so a kernel on any other stream would read zeros."""
    stream, weights = torch.cuda.Stream(), torch.ones(8, 8, 3, device="cuda")
    src = torch.zeros(2, 8, 9, device="cuda")
    arrays = (src, weights) if library == "torch" else (cupy.from_dlpack(src), cupy.from_dlpack(weights))
    own = stream if library == "torch" else cupy.cuda.Stream.from_external(stream)
    with torch.cuda.stream(stream):
        convprim.conv(*arrays, stream=stream)
        torch.cuda.synchronize()
        torch.cuda._sleep(50_000_000)
        src.fill_(1)
    if how == "current":
        with torch.cuda.stream(stream) if library == "torch" else own:
            result = convprim.conv(*arrays)
    else:
        result = convprim.conv(*arrays, stream=own if how == "object" else stream.cuda_stream)
    stream.synchronize()
    testing.assert_close(result, np.full((2, 8, 7), 24.0), ulps=0)


@pytest.mark.parametrize("shared", [False, True])
def test_threads_and_streams_keep_their_scratch_apart(shared, cupy):
    desc = LAYER.describe("backward_weights", "float32", "NXC", device="cuda", bias=True)
    primitive, inputs = Primitive(desc), [random_inputs(desc, seed) for seed in range(4)]
    assert desc.scratchpad_bytes > 0
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]

    def work(index):
        arrays, keywords = inputs[index]
        return [primitive.execute(*arrays, **keywords, stream=streams[0 if shared else index]) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(work, range(4)))
    cupy.cuda.Device().synchronize()
    for (arrays, keywords), results in zip(inputs, outcomes, strict=True):
        expected = primitive.execute(*arrays, **keywords)
        for result in results:
            assert_results_close(result, expected, ulps=0)


@pytest.mark.parametrize(("type_name", "pass_"), list(itertools.product(("bfloat16", "float32"), PASSES)))
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_a_graph_captures_execute(type_name, pass_, layout, cupy):
    desc = LAYER.describe(pass_, type_name, layout, device="cuda", bias=True, weights_layout="OIX")
    primitive, (arrays, keywords) = Primitive(desc), random_inputs(desc)
    out, scratch = make_out(desc, testing.fill), cupy.cuda.alloc(desc.scratchpad_bytes)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        primitive.execute(*arrays, **keywords, out=out, scratchpad=scratch if layout == "NXC" else None)
        graph = stream.end_capture()
        convprim.clear_cache()
        arrays[0].set(testing.fill(Spec(arrays[0].shape, type_name), seed=99))
        graph.launch(stream)
        assert_results_close(out, testing.reference(desc, *arrays, **keywords))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=pytest.mark.gpu(one)) for one in ("cuda:simt", *TENSOR_CORES)]
)
def test_a_graph_keeps_the_per_channel_values_of_its_call(name, packed, cupy):
    channels = 2000  # more than one launch can carry
    src, weights = (testing.fill(Spec(shape, "int8", device="cuda")) for shape in ((2, 9, 32), (channels, 32, 3)))
    desc = ConvDesc(src, weights, layout="NXC", padding=1, quant=Quant(), impl=name)
    primitive, scratch = Primitive(desc), cupy.cuda.alloc(desc.scratchpad_bytes)
    given = primitive.pack_weights(weights) if packed else weights
    rng = np.random.default_rng(0)
    quants = [
        Quant(weights_scale=rng.uniform(1, 2, channels), weights_zero_point=rng.integers(-9, 9, channels)) for _ in "ab"
    ]
    outs = [cupy.empty(desc.dst.shape, np.float32) for _ in quants]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for quant, out in zip(quants, outs, strict=True):
            primitive.execute(src, given, quant=quant, out=out, scratchpad=scratch)
        stream.end_capture().launch(stream)
        for quant, out in zip(quants, outs, strict=True):
            testing.assert_close(out, testing.reference(desc, src, weights, quant=quant))


def test_per_channel_values_without_any_scratch(cupy):
    src, weights = cupy.ones((1, 1, 1), np.int8), cupy.ones((2, 1, 1), np.int8)
    primitive = Primitive(ConvDesc(src, weights, quant=Quant(), scratchpad_limit=0))
    out = primitive.execute(src, weights, quant=Quant(weights_scale=[2, 3]))
    assert out.ravel().tolist() == [2, 3]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(convprim.BackendError, match="scratchpad_limit leaves"):
            primitive.execute(src, weights, quant=Quant(weights_scale=[4, 5]), out=out)
        stream.end_capture()


def test_a_one_call_form_does_not_compile_during_capture(cupy):
    src, stream = cupy.ones((1, 1, 5), np.float32), cupy.cuda.Stream(non_blocking=True)
    convprim.clear_cache()
    stream.begin_capture()
    with pytest.raises(convprim.BackendError, match="create it beforehand"):
        convprim.conv(src, src, stream=stream)
    stream.end_capture()


def test_a_forked_child_is_told_to_spawn():
    script = """
        import os, numpy as np, convprim
        x = np.ones((1, 1, 3), np.float32)
        convprim.conv(x, x, backend="cuda")
        if os.fork() == 0:
            try:
                convprim.conv(x, x, backend="cuda")
            except convprim.BackendError as error:
                print("spawn" in str(error), convprim.conv(x, x, backend="fastest").item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(script).stdout == "True 3.0\n"
