import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch_helpers import Layer, assert_equals_pytorch, bound, each_format, formatted, operands, settled

import convprim
from convprim.interop import torch as ours

pytestmark = pytest.mark.gpu

WIDE = Layer("conv2d", (16, 128, 28, 28), (128, 128, 3, 3), {"padding": 1})  # enough for the tensor cores


@each_format
def test_tf32_off_keeps_every_bit(last, cuda):
    input = formatted(torch.randn(4, 64, 12, 12, device=cuda), last)
    assert torch.equal(ours.conv2d(input, torch.eye(64, device=cuda)[..., None, None]), input)


def test_work_goes_on_the_current_stream(cuda):
    tensors = operands(WIDE, torch.float32, cuda, last=True)
    assert_equals_pytorch(WIDE, tensors)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()

    def late(input, *parameters):
        torch.cuda._sleep(200_000_000)  # work on another stream would read the input before it is written
        return bound(ours, WIDE)(input * 1, *parameters)

    with torch.cuda.stream(stream):
        assert_equals_pytorch(WIDE, operands(WIDE, torch.float32, cuda, last=True), late)


@each_format
def test_a_cuda_graph_replays_a_step_after_the_cache_has_moved_on(last, cuda, calls):
    def step(*tensors):
        output = bound(ours, WIDE)(*tensors)
        return output.detach(), *torch.autograd.grad(output, tensors, torch.ones_like(output))

    tensors, graph = operands(WIDE, torch.float32, cuda, last), torch.cuda.CUDAGraph()
    step(*(one.detach().requires_grad_() for one in tensors))
    with torch.cuda.graph(graph):
        found = step(*tensors)
    calls.clear()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # needs no second warm-up
        step(*tensors)
    fresh = operands(WIDE, torch.float32, cuda, last)
    for tensor, values in zip(tensors, fresh, strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    assert_close(found, step(*fresh), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_refuses_a_new_convolution(cuda):
    input, weight = torch.ones(1, 3, 41, device=cuda), torch.ones(5, 3, 7, device=cuda)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(convprim.BackendError, match="once beforehand"):
        ours.conv1d(input, weight)


def test_scratch_comes_from_pytorchs_allocator(cuda, calls):
    input, weight, _ = (one.detach() for one in operands(WIDE, torch.float32, cuda))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = ours.conv2d(input, weight, padding=1)
    (call,) = calls
    assert torch.cuda.max_memory_allocated() - before >= output.nbytes + input.nbytes  # it reorders the input
    assert call.desc.scratchpad_bytes >= input.nbytes


def test_enable_follows_the_current_stream(cuda, calls):
    def late(input, *parameters):
        torch.cuda._sleep(200_000_000)
        return bound(F, WIDE)(input * 1, *parameters)

    with ours.enable(fallback=False), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            assert_equals_pytorch(WIDE, operands(WIDE, torch.float32, cuda, last=True), late)
    assert sum(call.desc.backend == "cuda" for call in calls) == 6


@pytest.mark.parametrize("fallback", [False, True])
def test_a_capture_neither_times_nor_compiles(fallback, cuda, calls):
    input, weight = (one.detach() for one in operands(WIDE, torch.float32, cuda, last=True)[:2])

    def step():
        return F.conv2d(input, weight, dilation=2 + fallback)

    def captured():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [step() for _ in range(12)]
        input.neg_()
        graph.replay()
        assert all(
            torch.equal(output, F.conv2d(input.double(), weight.double(), dilation=2 + fallback))
            for output in outputs[::11]
        )
        return [row for row in ours.report() if f"dilation {2 + fallback}" in row.layer and "float32" in row.layer]

    step()  # PyTorch's own warm-up
    with ours.enable(fallback=fallback):
        assert captured() == []
        step()
        assert captured()[0].why == ("seen too seldom so far" if fallback else "fallback=False")
        (row,) = settled(step)
        assert captured()[0][3:] == row[3:]


def test_running_out_of_memory_is_pytorchs_error(cuda):
    input, weight = torch.ones(4, 8, 1 << 20, device=cuda), torch.ones(64, 8, 1, device=cuda)  # the output takes 1 GiB
    with ours.enable(fallback=False):
        F.conv1d(input, weight), ours.conv1d(input, weight)
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + (256 << 20)
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
        try:
            for library in (F, ours):
                with pytest.raises(torch.OutOfMemoryError):
                    library.conv1d(input, weight)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert F.conv1d(input, weight).min() == 8
