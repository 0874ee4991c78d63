"""Tiles, devices, streams and graphs, on a real GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_results_close, check_against_reference, random, run_python

import convprim
from convprim import ConvDesc, Primitive, Spec, post, testing
from convprim.cli.cases import Case
from convprim.cli.check import random_inputs
from convprim.conf import cuda_simt, cuda_sm90
from convprim.conf.problem import PASSES

pytestmark = pytest.mark.gpu

RAGGED = Case("ragged", False, (5, 136, 19, 23), (264, 136, 3, 2), {"padding": ((1, 2), (0, 1)), "stride": (1, 2)})
MANY_TILES = Case("many-tiles", False, (9, 72, 110, 111), (72, 72, 1, 2))
LAYER = Case("layer", False, (4, 64, 14, 14), (64, 64, 3, 3), {"padding": 1})


@pytest.fixture
def hopper():
    if "cuda:sm90" not in convprim.implementations("cuda"):
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("tile", cuda_sm90.TILES, ids=str)
def test_every_sm90_tile(tile, pass_, hopper, monkeypatch):
    monkeypatch.setattr(cuda_sm90, "TILES", (tile,))
    fused = {"bias": True, "post_ops": [post.add("skip"), post.relu()] if pass_ == "forward" else []}
    lean = {"scratchpad_limit": "3MiB"}  # too little to split the sum
    for case, layout, keywords in ((RAGGED, "NXC", fused), (RAGGED, "NCX", lean), (MANY_TILES, "NXC", {})):
        check_against_reference(case.describe(pass_, "bfloat16", layout, impl="cuda:sm90", **keywords))


def test_sm90_phases_over_many_waves(hopper):
    case = Case(
        "upsampling", True, (7, 128, 45, 46), (128, 72, 3, 1), {"stride": (2, 3), "groups": 2, "padding": (1, 0)}
    )
    ops = [post.add("skip"), post.relu()]
    check_against_reference(case.describe("forward", "float16", "NXC", bias=True, post_ops=ops, impl="cuda:sm90"))


@pytest.mark.parametrize(
    "case",
    [
        Case("1d", False, (2, 8, 70000), (8, 8, 3), {"dilation": 32767, "padding": ((32768, 32767),)}),
        Case("2d", False, (2, 8, 140, 9), (8, 8, 2, 2), {"dilation": (255, 1), "padding": ((128, 127), (0, 128))}),
        Case("3d", False, (2, 8, 3, 20, 33), (8, 8, 1, 2, 2), {"dilation": (1, 31, 1), "padding": (15, 16, -3)}),
        Case("strides", False, (2, 8, 20, 21, 22), (8, 8, 2, 1, 3), {"stride": (8, 3, 5)}),
    ],
    ids=lambda case: case.name,
)
def test_sm90_at_the_limits_of_tma(case, hopper):
    check_against_reference(case.describe("forward", "float16", "NXC", impl="cuda:sm90"))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tile", [*cuda_simt.FLOAT32_TILES, *cuda_simt.SMALL_TILES], ids=str)
def test_every_simt_tile(tile, splits, monkeypatch):
    monkeypatch.setattr(cuda_simt, "FLOAT32_TILES", {tile: 1})
    monkeypatch.setattr(cuda_simt, "_useful_splits", lambda *arguments: {splits})
    for pass_ in PASSES:
        for layout in ("NCX", "NXC"):
            desc = RAGGED.describe(pass_, "float32", layout, bias=True, impl="cuda:simt")
            assert (desc.conf.tile, desc.conf.splits) == (tile, splits)
            check_against_reference(desc)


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
    outs = [testing.fill(slot.spec) for slot in desc._problem.slots if slot.written]
    out, scratch = tuple(outs) if len(outs) == 2 else outs[0], cupy.cuda.alloc(desc.scratchpad_bytes)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        with pytest.raises(convprim.BackendError, match="Pass scratchpad="):
            primitive.execute(*arrays, **keywords, out=out)
        primitive.execute(*arrays, **keywords, out=out, scratchpad=scratch)
        graph = stream.end_capture()
        convprim.clear_cache()
        arrays[0].set(testing.fill(Spec(arrays[0].shape, type_name), seed=99))
        graph.launch(stream)
        assert_results_close(out, testing.reference(desc, *arrays, **keywords))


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
