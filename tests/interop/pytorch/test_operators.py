import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import (
    LAYERS,
    PLAIN,
    TRANSPOSED,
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

from convprim.interop import torch as ours
from convprim.interop.torch import _layers


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "convprim":
            self.operators.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("layer", "last"), [(LAYERS[0], False), (LAYERS[2], True), (LAYERS[6], True)])
def test_opcheck(layer, last, device):
    with Recorder() as recorder:
        assert_equals_pytorch(layer, operands(layer, device=device, last=last))
    assert len({op for op, _ in recorder.operators}) == 3
    for op, arguments in recorder.operators:
        leaves = [one.detach().requires_grad_() if torch.is_tensor(one) else one for one in arguments]
        assert set(torch.library.opcheck(op, tuple(leaves)).values()) == {"SUCCESS"}


@each_layer
@pytest.mark.parametrize(("dtype", "last"), [(torch.float64, False), (torch.complex128, True)], ids=["real", "complex"])
def test_gradcheck_and_gradgradcheck(layer, dtype, last, device):
    tensors, function = operands(layer, dtype, device, last), bound(ours, layer)
    options = {"fast_mode": dtype.is_complex or layer is not PLAIN, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **options)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_direction
def test_function_transforms(layer):
    input, weight, bias = (one.detach() for one in operands(layer))

    def transformed(function):
        def loss(input, weight, bias):
            return function(input, weight, bias).square().sum()

        return (
            torch.func.jvp(function, (input, weight, bias), (input + 1, weight + 1, bias + 1)),
            torch.func.vmap(torch.func.grad(loss, (0, 1, 2)), (0, None, None))(input, weight, bias),
            torch.func.hessian(loss, (1, 2))(input, weight, bias),
            torch.func.grad(lambda weight: torch.func.grad(loss)(input, weight, bias).square().sum())(weight),
        )

    assert_close(transformed(bound(ours, layer)), transformed(bound(F, layer)))


@each_direction
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_nested_forward_mode(layer):
    tensors, one = [one.detach() for one in operands(layer)], torch.ones((), dtype=torch.float64)

    def transformed(function):
        def loss(scale):
            return function(*(tensor * scale for tensor in tensors)).square().sum()

        twice = torch.func.jacfwd(torch.func.jacfwd(loss))
        thrice = torch.func.jacfwd(torch.func.jacfwd(torch.func.grad(loss)))
        return twice(one), thrice(one), torch.func.linearize(function, *tensors)[1](*tensors)

    assert_close(transformed(bound(ours, layer)), transformed(bound(F, layer)))


@each_direction
@pytest.mark.parametrize("count", [0, 3])
def test_vmap_over_any_axis_of_any_operand(layer, count):
    input, weight, bias = (one.detach() for one in operands(layer))
    inputs, weights = whole_numbers((*input.shape, count)), whole_numbers((count, *weight.shape))
    found = torch.vmap(bound(ours, layer), (-1, 0, None))(inputs, weights, bias)
    assert found.shape == (count, *bound(F, layer)(input, weight).shape)
    for index in range(count):
        assert torch.equal(found[index], bound(F, layer)(inputs[..., index], weights[index], bias))


@each_layer
@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_vmap_of_grad_takes_one_call_for_each_pass(layer, axes, calls):
    tensors = [whole_numbers((4,) * (axis == 0) + one.shape) for one, axis in zip(operands(layer), axes, strict=True)]

    def per_sample(library):
        gradients = torch.func.grad(lambda *tensors: bound(library, layer)(*tensors).square().sum(), (0, 1, 2))
        return torch.vmap(gradients, axes)(*tensors)

    assert_close(per_sample(ours), per_sample(F))
    assert len(calls) == 3


@pytest.mark.parametrize("layer", [PLAIN, TRANSPOSED, LAYERS[3]])
def test_a_flop_counter_counts_as_for_pytorch(layer):
    def count(library):
        with FlopCounterMode(display=False) as counter:
            results(bound(library, layer), operands(layer))
        return counter.get_total_flops()

    assert count(ours) == count(F) > 0


def test_the_functions_can_be_traced_symbolically():
    traced = torch.fx.symbolic_trace(lambda input, weight, bias: bound(ours, PLAIN)(input, weight, bias))
    assert_equals_pytorch(PLAIN, operands(PLAIN), traced)


@each_direction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("watched", [False, True], ids=["directly", "through the dispatcher"])
def test_autocast(layer, dtype, watched, device):
    def function(*tensors):
        with torch.autocast(device, dtype), Recorder() if watched else torch.enable_grad():
            return bound(ours, layer)(*tensors)

    input, weight, bias = operands(layer, torch.float32, device, last=True)
    found = assert_equals_pytorch(layer, [input.to(dtype), weight, bias], function)
    assert [one.dtype for one in found] == [dtype, dtype, torch.float32, torch.float32]
    assert function(*operands(layer, torch.float64, device)).dtype == torch.float64


@each_format
@each_direction
@pytest.mark.parametrize("watched", [False, True], ids=["directly", "through the dispatcher"])
def test_a_gradient_penalty_reaches_float32_parameters_through_autocast(layer, last, watched, device):
    def penalty_gradients(library, tensors):
        with torch.autocast(tensors[0].device.type, torch.float16), Recorder() if watched else torch.enable_grad():
            output = bound(library, layer)(*tensors)
        gradients = torch.autograd.grad(output.to(tensors[0].dtype).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.sum() for gradient in gradients), tensors)

    tensors = operands(layer, torch.float32, device, last)
    expected = penalty_gradients(F, [tensor.detach().cpu().double().requires_grad_() for tensor in tensors])
    for found, wanted in zip(penalty_gradients(ours, tensors), expected, strict=True):
        assert found.dtype == torch.float32
        assert (found.cpu() - wanted).norm() < 5e-3 * wanted.norm()


def test_under_autocast_a_parameter_may_change_and_a_penalty_may_come_first(device):
    input, weight = (torch.ones(1, 1, length, device=device, requires_grad=True) for length in (5, 1))
    with torch.autocast(device, torch.bfloat16):
        output = ours.conv1d(input, weight)
    with torch.no_grad():
        weight += 1  # backward reads the cast copy, as PyTorch's does
    (slope,) = torch.autograd.grad(output.sum(), input, create_graph=True)
    slope.square().sum().backward()
    assert slope.sum() == 5 and weight.grad == 10
    output.sum().backward()
    assert input.grad.sum() == 5 and weight.grad == 15


def test_a_dropped_graph_frees_what_hooks_have_saved(device):
    input, weight = torch.ones(1, 1, 5, dtype=torch.bfloat16, device=device), torch.ones(1, 1, 1, device=device)
    with torch.autocast(device, torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(*[lambda one: one] * 2):
        ours.conv1d(input, weight.requires_grad_())
    input = weakref.ref(input)
    assert input() is None


@each_direction
def test_a_second_derivative_under_autocast_keeps_its_type(layer, device):
    tensors = operands(layer, torch.float32, device)

    def second_derivatives(under_autocast):
        gradients = torch.autograd.grad(bound(ours, layer)(*tensors).square().sum(), tensors, create_graph=True)
        with torch.autocast(device, torch.bfloat16, enabled=under_autocast):
            return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), tensors)

    assert_close(second_derivatives(True), second_derivatives(False), rtol=0, atol=0)


def test_pytorchs_precision_setting_is_read_at_each_call(device, calls):
    flags = torch.backends.cudnn.conv if device == "cuda" else torch.backends.mkldnn.conv
    tensors, before = operands(PLAIN, torch.float32, device), flags.fp32_precision
    try:
        for precision in ("tf32", "ieee", "tf32"):
            flags.fp32_precision = precision
            results(bound(ours, PLAIN), tensors)
    finally:
        flags.fp32_precision = before
    assert [call.desc._problem.fpmath for call in calls] == ["tf32"] * 6 + ["strict"] * 3


@pytest.mark.parametrize("allowed", [False, True])
def test_the_older_tf32_switch_counts_too(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert _layers._fpmath(is_cuda=True) == ("tf32" if allowed else "strict")
        assert _layers._fpmath(is_cuda=False) == "strict"


def test_meta_tensors_give_shapes():
    tensors = operands(TRANSPOSED, last=True)
    found, expected = (results(bound(ours, TRANSPOSED), [one.to(to) for one in tensors]) for to in ("meta", "cpu"))
    assert [(one.shape, one.stride()) for one in found] == [(one.shape, one.stride()) for one in expected]


def test_the_profiler_sees_the_operators():
    with torch.autograd.profiler.profile() as profile:
        results(bound(ours, PLAIN), operands(PLAIN))
    names = {f"convprim::convolution_{name}" for name in ("forward", "backward_data", "backward_weights")}
    assert names <= {event.name for event in profile.function_events}


def test_a_tensor_subclass_is_kept():
    class Tagged(torch.Tensor):
        pass

    input, weight, bias = operands(PLAIN)
    assert type(bound(ours, PLAIN)(input.as_subclass(Tagged), weight, bias)) is Tagged


@pytest.mark.parametrize("layer", [LAYERS[2], TRANSPOSED], ids=["same", "transposed"])
@each_format
def test_one_compiled_graph_serves_every_size(layer, last, device):
    torch.compiler.reset()
    compiled = torch.compile(bound(ours, layer), backend="aot_eager", fullgraph=True, dynamic=True)
    for growth, stance in ((4, "default"), (7, "fail_on_recompile")):
        batch, channels, height, width = layer.input
        grown = layer._replace(input=(batch + growth + 5, channels, height + growth, width + growth))
        with torch.compiler.set_stance(stance):
            assert_equals_pytorch(layer, operands(grown, device=device, last=last), compiled)


def test_inductor_under_autocast_with_channels_last(device, calls):
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ConvTranspose2d(4, 2, 2, 2))
    model = ours.convert(model.to(device, memory_format=torch.channels_last))
    input = formatted(torch.randn(2, 1, 5, 6, device=device), True)

    def forward(input):
        with torch.autocast(device, torch.bfloat16):
            return model(input)

    found = results(torch.compile(forward, fullgraph=True), [input], model.parameters())
    assert [str(call.desc.src.dtype) for call in calls] == ["bfloat16"] * 5
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    assert_close(found, results(forward, [input], model.parameters()), rtol=0, atol=0)
