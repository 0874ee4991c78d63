"""What may happen inside a graph capture, and beside one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import random

import convprim
from convprim import ConvDesc, Primitive, Quant, Spec, testing
from convprim.interop.torch import convert

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]


def on_gpu(*shape):
    return torch.tensor(random(*shape), device="cuda")


def bytes_on_gpu(*shapes):
    return [testing.fill(Spec(shape, "int8", device="cuda")) for shape in shapes]


def at_an_odd_offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def test_pack_weights_is_refused():
    src, weights, graph = on_gpu(2, 8, 9), on_gpu(8, 8, 3), torch.cuda.CUDAGraph()
    primitive = Primitive(ConvDesc(src, weights))
    with torch.cuda.graph(graph):
        with pytest.raises(convprim.BackendError, match="Pack beforehand"):
            primitive.pack_weights(weights)
        doubled = 2 * src
    graph.replay()
    assert torch.equal(doubled, 2 * src)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_copies_to_or_from_the_host_are_refused(backend):
    src, weights, graph = on_gpu(2, 8, 9), random(8, 8, 3), torch.cuda.CUDAGraph()
    primitive = Primitive(ConvDesc(src, weights, backend=backend))
    with torch.cuda.graph(graph):
        with pytest.raises(convprim.BackendError, match="put every array on the GPU"):
            primitive.execute(src, weights)
        doubled = 2 * src
    graph.replay()
    assert torch.equal(doubled, 2 * src)


def test_a_call_that_would_miss_the_capture_is_refused(cupy):
    src, weights, out = cupy.ones((1, 1, 9), np.float32), on_gpu(1, 1, 3), on_gpu(1, 1, 7)
    primitive, graph = Primitive(ConvDesc(src, weights, scratchpad_limit=0)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(convprim.BackendError, match="pass stream="):
            primitive.execute(src, weights, out=out)
        primitive.execute(src, weights, out=out, stream=torch.cuda.current_stream())
    graph.replay()
    testing.assert_close(out, testing.reference(primitive.desc, src, weights))


@pytest.mark.parametrize("library", ["torch", "blocking"])
def test_another_threads_work_spoils_no_capture(library, cupy):
    src, weights = bytes_on_gpu((2, 8, 9), (8, 8, 3))
    quant, out, side = Quant(weights_scale=range(1, 9)), cupy.empty((2, 8, 7), np.float32), torch.cuda.Stream()
    counter, graph = on_gpu(4), torch.cuda.CUDAGraph()
    expected = counter + 1

    def work():
        primitive = Primitive(ConvDesc(src, weights, quant=quant))
        for given in (weights, primitive.pack_weights(weights, stream=side)):
            primitive.execute(src, given, out=out, stream=side)
        with cupy.cuda.Stream.from_external(side):  # beside PyTorch's default stream
            primitive.execute(src, tensor, out=out)
        convprim.clear_cache()

    blocking, tensor = cupy.cuda.Stream(), torch.from_dlpack(weights)
    stream = torch.cuda.ExternalStream(blocking.ptr) if library == "blocking" else None
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph, stream=stream):
        counter += 1
        other.submit(work).result()
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(counter, expected)
    testing.assert_close(out, testing.reference(ConvDesc(src, weights, quant=quant), src, weights))


def test_a_one_call_forms_scales_outlive_the_cache(cupy):
    src, weights = bytes_on_gpu((1, 1, 9), (2, 1, 3))
    keywords = {"quant": Quant(weights_scale=[2, 3]), "scratchpad_limit": 0}
    out = convprim.conv(src, weights, **keywords)
    expected = out.get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        convprim.conv(src, weights, out=out, **keywords)
        graph = stream.end_capture()
        convprim.clear_cache()
        _successors = [Primitive(ConvDesc(src, weights, quant=Quant(weights_scale=[7, 8]))) for _ in range(4)]
        out.fill(0)
        graph.launch(stream)
        testing.assert_close(out, expected, ulps=0)


@pytest.mark.gpu("cuda:sm90")
@pytest.mark.parametrize("odd", ["src", "weights", "out"])
def test_arrays_at_an_odd_offset(odd):
    arrays = {"src": on_gpu(4, 14, 14, 64), "weights": on_gpu(64, 3, 3, 64), "out": on_gpu(4, 12, 12, 64)}
    arrays = {name: array.bfloat16() for name, array in arrays.items()}
    arrays[odd] = at_an_odd_offset(arrays[odd])
    (src, weights, out), graph = arrays.values(), torch.cuda.CUDAGraph()
    desc = ConvDesc(src, weights, layout="NXC", weights_layout="OXI", impl="cuda:sm90")
    primitive, scratch = Primitive(desc), torch.empty(desc.scratchpad_bytes, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph):
        primitive.execute(src, weights, out=out, scratchpad=scratch)
    for _ in range(2):
        src.normal_(), weights.normal_()
        graph.replay()
        testing.assert_close(out, testing.reference(desc, src, weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_parameters_lie_in_one_flat_buffer(dtype):
    layers = (torch.nn.Conv2d(3, 5, 1), torch.nn.Conv2d(5, 128, 1), torch.nn.Conv2d(128, 128, 1))
    model, graph = convert(torch.nn.Sequential(*layers).to("cuda", dtype)), torch.cuda.CUDAGraph()
    flat = at_an_odd_offset(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    torch.nn.utils.vector_to_parameters(flat, model.parameters())
    images = on_gpu(16, 3, 28, 28).to(dtype, memory_format=torch.channels_last)
    assert layers[2].weight.data_ptr() % 16

    def step():
        output = model(images)
        return output.detach(), *torch.autograd.grad(output.square().mean(), model.parameters())

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(2):
        flat.normal_(std=0.1)
        graph.replay()
        torch.testing.assert_close(found, step(), rtol=0, atol=0)
