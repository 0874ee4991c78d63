import re
from inspect import signature

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch_helpers import (
    FAR_APART,
    LAYERS,
    PLAIN,
    Layer,
    assert_equals_pytorch,
    bound,
    each_direction,
    each_format,
    each_layer,
    formatted,
    operands,
    results,
    whole_numbers,
)

import convprim
from convprim.interop import torch as ours
from convprim.interop.torch import _layers


def test_signatures_are_those_that_pytorch_documents():
    for name in filter(re.compile(r"conv.*\dd").fullmatch, ours.__all__):
        documented = re.search(r"\((.*?)\) -> Tensor", getattr(F, name).__doc__)[1]
        parameters = signature(getattr(ours, name)).parameters.values()
        assert ", ".join(p.name + ("" if p.default is p.empty else f"={p.default}") for p in parameters) == documented


@each_layer
@each_format
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
def test_values_and_gradients(layer, last, dtype, device):
    tensors = operands(layer, getattr(torch, dtype), device, last)
    output, *gradients = assert_equals_pytorch(layer, tensors)
    assert (output.dtype, output.device.type) == (tensors[0].dtype, device)
    assert output.stride() == formatted(torch.empty(output.shape), last).stride()
    assert [one.stride() for one in gradients] == [one.stride() for one in tensors]


@pytest.mark.parametrize("layer", FAR_APART)
def test_a_large_dilation(layer, device, calls):
    for _ in range(2):
        assert_equals_pytorch(layer, operands(layer, device=device))
    assert len(calls) == 6


@each_layer
def test_no_batch_axis_and_no_bias(layer, device):
    input, weight, _ = operands(layer, device=device)
    assert_equals_pytorch(layer, [input[0], weight, None])


@each_layer
def test_an_empty_batch_gives_zero_gradients(layer, device):
    input, weight, bias = operands(layer, device=device)
    output, _, grad_weight, grad_bias = assert_equals_pytorch(layer, [input[:0], weight, bias])
    assert not (output.numel() or grad_weight.any() or grad_bias.any())


@each_direction
@pytest.mark.parametrize(("wanted", "passes"), [((0,), 2), ((1,), 2), ((2,), 1), ((0, 2), 2), ((1, 2), 2)])
def test_only_the_needed_passes_run(layer, wanted, passes, calls):
    assert_equals_pytorch(layer, [one.requires_grad_(index in wanted) for index, one in enumerate(operands(layer))])
    assert len(calls) == passes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode, device):
    tensors = operands(PLAIN, device=device)
    with mode():
        output = bound(ours, PLAIN)(*tensors)
        assert_close(output, bound(F, PLAIN)(*tensors))
    assert not output.requires_grad


def test_the_output_may_be_changed_in_place_but_not_a_saved_input():
    input, weight, bias = operands(PLAIN, last=True)
    assert_equals_pytorch(PLAIN, [input, weight, bias], lambda *tensors: bound(ours, PLAIN)(*tensors).add_(0))
    saved = input.clone()
    output = bound(ours, PLAIN)(saved, weight, bias)
    saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@each_format
def test_sliced_broadcast_and_lazy_views(last, device):
    input = formatted(whole_numbers((2, 7, 10, 4), torch.complex64, device), last)[:, 1:4, ::2].requires_grad_()
    weight = whole_numbers((2, 3, 2, 3), torch.complex64, device).transpose(2, 3).conj().requires_grad_()
    bias = whole_numbers((1,), torch.complex64, device).expand(2).requires_grad_()
    output, *_ = assert_equals_pytorch(PLAIN, [input, weight, bias])
    assert output.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


@each_direction
@each_format
def test_tensors_reach_the_primitives_without_a_copy(layer, last, device, calls):
    input, weight, bias = operands(layer, torch.float32, device, last)
    output = bound(ours, layer)(input, weight, bias)
    grad_output = torch.ones_like(output)
    torch.autograd.grad(output, (input, weight), grad_output)
    forward, data, weights = calls
    assert forward.copies == data.copies == weights.copies == []
    assert forward.desc.src.shape == (input.movedim(1, -1) if last else input).shape


@each_format
def test_the_input_decides_the_format_and_the_weight_its_own_gradient(last):
    input, weight, bias = operands(PLAIN)
    input, weight = formatted(input, last), formatted(weight, not last)
    output, grad_input, grad_weight, _ = assert_equals_pytorch(PLAIN, [input, weight, bias])
    assert output.is_contiguous() != last
    assert (grad_input.stride(), grad_weight.stride()) == (input.stride(), weight.stride())


@each_format
@pytest.mark.parametrize(
    "layer",
    [Layer("conv3d", (2, 1, 4, 4, 4), (3, 1, 2, 2, 2), {}), Layer("conv_transpose2d", (2, 3, 1, 1), (3, 2, 2, 2), {})],
    ids=["one channel", "one pixel"],
)
def test_an_input_in_both_formats_follows_the_weight(layer, last):
    input, weight, bias = operands(layer)
    output, *_ = assert_equals_pytorch(layer, [input, formatted(weight, last), bias])
    assert output.is_contiguous() != last


@each_format
@pytest.mark.parametrize(
    "arrange",
    [
        lambda ones: ones(8, 6, 3).permute(2, 0, 1)[None],
        lambda ones: ones(8, 6, 3).permute(2, 0, 1),
        lambda ones: ones(1, 8, 6, 3).permute(0, 3, 1, 2),
        lambda ones: ones(2, 8, 6, 3).permute(0, 3, 1, 2)[:, :, 1:, ::2],
    ],
    ids=["photo with a new axis", "photo", "batch of one", "crop"],
)
def test_photos_give_pytorchs_format(arrange, last):
    input, weight = arrange(torch.ones), formatted(torch.ones(4, 3, 2, 2), last)
    assert ours.conv2d(input, weight).is_contiguous() == F.conv2d(input, weight).is_contiguous()


@pytest.mark.parametrize("input", [torch.ones(2, 8, 6, 3).permute(0, 3, 2, 1), torch.ones(2, 8, 3).mT.unsqueeze(3)])
def test_other_orders_of_the_axes_give_a_contiguous_output_as_in_pytorch(input):
    assert all(library.conv2d(input, torch.ones(4, 3, 2, 1)).is_contiguous() for library in (ours, F))


def test_a_transposed_sequence_gives_a_contiguous_output_as_in_pytorch():
    input, weight, bias = operands(LAYERS[0])
    output, *_ = assert_equals_pytorch(LAYERS[0], [input.mT.contiguous().mT, weight, bias])
    assert output.is_contiguous()


def test_primitives_are_reused_and_bounded(calls):
    tensors = operands(PLAIN)
    for _ in range(2):
        results(bound(ours, PLAIN), tensors)
    assert [row.calls for row in ours.report()[-3:]] == [2, 2, 2]
    first = next(iter(calls)).desc
    with ours.enable():  # these layers are never planned, so they are quick to make
        for length in range(1, 3 * 4096):
            F.conv1d(torch.ones(0, 1, length), torch.ones(1, 1, 1))
            if length % 1000 == 0:
                bound(ours, PLAIN)(*tensors)
    assert len(ours.report()) < 4200
    assert {call.desc for call in calls} == {first}  # the backward passes have gone
    assert first in [notes.desc for notes in _layers.notes.values()] and len(_layers.notes) < 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": [[1.0]]}, "input must be a torch.Tensor, not a list"),
        ({"input": torch.ones(2, 4, 5, 5).to_sparse()}, "input must be a dense tensor"),
        ({"input": torch.ones(5, 5)}, r"input has shape \(5, 5\) but a 2D convolution takes 4 axes, or 3"),
        ({"input": torch.ones(2, 3, 5, 5)}, r"input has 3 channels but weight \(6, 4, 3, 3\) with groups=1 needs 4"),
        ({"input": torch.ones(2, 4, 0, 5)}, "only the batch may be empty"),
        ({"input": torch.ones(2, 4, 5, 5, dtype=torch.int8)}, "input is torch.int8 but must be one of"),
        ({"weight": torch.ones(6, 4, 3)}, "weight has shape"),
        ({"weight": torch.ones(6, 4, 3, 3).double()}, "input is torch.float32 but weight is torch.float64"),
        ({"weight": torch.ones(6, 4, 3, 3, dtype=torch.complex64)}, "cast all of them to torch.complex64"),
        ({"weight": torch.ones(6, 4, 3, 3, dtype=torch.int8)}, "cast weight to torch.float32"),
        ({"weight": torch.ones(6, 4, 3, 3, device="meta")}, "input is on cpu but weight is on meta"),
        ({"bias": torch.ones(5)}, r"bias has shape \(5,\) but the output has 6 channels"),
        ({"stride": 0}, "stride has 0 but must be 1 or more"),
        ({"stride": 1.0}, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, "stride must be an integer, or a tuple or list of 2"),
        ({"dilation": 3}, "the kernel spans 7 on spatial axis 0, but the padded input has only 5"),
        ({"padding": -1}, "padding has -1 but must be 0 or more"),
        ({"padding": "full"}, 'must be "valid", "same" or numbers'),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"groups": 4}, "groups=4 must divide"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 1.0}, "groups must be an integer"),
    ],
)
def test_bad_arguments(change, message):
    for mode in (torch.enable_grad, torch.inference_mode, torch.autograd.profiler.profile):
        with mode(), pytest.raises(convprim.ArgumentError, match=message) as caught:
            ours.conv2d(**{"input": torch.ones(2, 4, 5, 5), "weight": torch.ones(6, 4, 3, 3)} | change)
        assert isinstance(caught.value, RuntimeError)


@each_layer
def test_integers_go_to_pytorch(layer):
    tensors = [one.detach().long() for one in operands(layer)]
    try:
        expected = bound(F, layer)(*tensors)
    except RuntimeError as error:  # it has no kernel for some
        with pytest.raises(type(error), match=re.escape(str(error))):
            bound(ours, layer)(*tensors)
    else:
        assert_close(bound(ours, layer)(*tensors), expected)


@each_layer
@pytest.mark.parametrize("variable", [("CONVPRIM_IMPL", "cpu:reference"), ("CONVPRIM_VERBOSE", "2")], ids=str)
def test_variables_that_need_python_still_work(layer, variable, calls, monkeypatch, capfd):
    monkeypatch.setenv(*variable)
    assert_equals_pytorch(layer, operands(layer, last=True))
    is_verbose = capfd.readouterr().err.count("convprim: execute") == 3
    assert is_verbose != ([call.desc.impl for call in calls] == ["cpu:reference"] * 3)
    calls.clear()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_padding": 1}, "output_padding has 1 but must be below the stride"),
        ({"padding": 2}, "padding crops 4 from spatial axis 0, which has only 4"),
        ({"padding": "same"}, "padding must be an integer"),
    ],
)
def test_bad_transposed_arguments(options, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        ours.conv_transpose1d(torch.ones(1, 2, 3), torch.ones(2, 2, 2), **options)


def test_settings_follow_arguments_that_change():
    input, weight = torch.ones(1, 1, 9), torch.ones(1, 1, 1)
    listed, held = [1], (torch.tensor(1),)
    assert [ours.conv1d(input, weight, stride=stride).numel() for stride in (listed, held, (1,))] == [9, 9, 9]
    listed[0] = 3
    held[0].fill_(5)
    assert [ours.conv1d(input, weight, stride=stride).numel() for stride in (listed, held)] == [3, 2]
    with pytest.raises(convprim.ArgumentError, match="stride"):
        ours.conv1d(input, weight, stride=(1.0,))
