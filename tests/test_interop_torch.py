import copy
import gc
import pickle
import re
from collections import namedtuple
from inspect import signature

import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import convprim
from convprim.interop import _torch_kernels
from convprim.interop import torch as ours

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:`torch.jit.:DeprecationWarning")

Layer = namedtuple("Layer", "function input weight options")
LAYERS = [
    Layer("conv1d", (2, 4, 7), (6, 2, 3), {"stride": 2, "padding": 2, "groups": 2}),
    Layer("conv2d", (2, 3, 5, 4), (2, 3, 3, 2), {"stride": (2, 1), "padding": [1], "dilation": (1, 2)}),
    Layer("conv2d", (2, 2, 4, 5), (4, 1, 2, 4), {"padding": "same", "dilation": (3, 1), "groups": 2}),
    Layer("conv3d", (1, 2, 3, 4, 3), (3, 2, 2, 3, 1), {"padding": "valid", "stride": (1, 1, 2)}),
    Layer("conv_transpose1d", (2, 4, 3), (4, 3, 3), {"dilation": 3, "output_padding": 2, "groups": 2}),
    Layer("conv_transpose2d", (2, 2, 3, 2), (2, 3, 3, 2), {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}),
    Layer("conv_transpose3d", (1, 4, 2, 2, 3), (4, 2, 2, 1, 2), {"stride": 2, "padding": (1, 0, 0), "groups": 2}),
]
PLAIN, TRANSPOSED = LAYERS[1], LAYERS[5]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.function)
each_direction = pytest.mark.parametrize("layer", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])
each_format = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])
Call = namedtuple("Call", "desc arrays keywords")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def cuda():
    """With TF32 off."""
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    yield "cuda"
    torch.backends.cudnn.allow_tf32 = before


@pytest.fixture
def calls(monkeypatch):
    """Every execution of a primitive."""
    seen = []
    unwatched = convprim.Primitive.execute.fget

    def watched(primitive):
        def execute(*arrays, **keywords):
            seen.append(Call(primitive.desc, arrays, keywords))
            return unwatched(primitive)(*arrays, **keywords)

        return execute

    monkeypatch.setattr(convprim.Primitive, "execute", property(watched))
    return seen


def formatted(tensor, last):
    memory_format = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return tensor.to(memory_format=memory_format) if last and memory_format else tensor


def whole_numbers(shape, dtype=torch.float64, device="cpu"):
    """So small that every sum in these tests is exact, even in bfloat16."""
    values = torch.randint(-1, 2, (2, *shape)).double()
    return (torch.complex(*values) if dtype.is_complex else values[0]).to(device, dtype)


def operands(layer, dtype=torch.float64, device="cpu", last=False):
    channels = layer.weight[1] * layer.options.get("groups", 1) if "transpose" in layer.function else layer.weight[0]
    shapes = (layer.input, layer.weight, (channels,))
    return [formatted(whole_numbers(shape, dtype, device), last).requires_grad_() for shape in shapes]


def bound(library, layer):
    return lambda *tensors: getattr(library, layer.function)(*tensors, **layer.options)


def results(function, tensors, parameters=()):
    """The output, then each gradient."""
    output = function(*tensors)
    wanted = [tensor for tensor in (*tensors, *parameters) if tensor is not None and tensor.requires_grad]
    slope = (torch.arange(output.numel()) % 3 - 1).reshape(output.shape).to(output)
    return [output, *torch.autograd.grad(output, wanted, slope * (1 + 1j) if output.is_complex() else slope)]


def assert_equals_pytorch(layer, tensors, function=None):
    """PyTorch's answer is taken on the CPU, in 64 bits and its default format."""
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    plain = [
        None if one is None else one.detach().to("cpu", wide).contiguous().requires_grad_(one.requires_grad)
        for one in tensors
    ]
    found = results(function or bound(ours, layer), tensors)
    assert_close([one.to("cpu", wide) for one in found], results(bound(F, layer), plain), rtol=0, atol=0)
    return found


def assert_same_model(converted, original, *inputs):
    assert_close(*(results(model, inputs, model.parameters()) for model in (converted, original)))


def small_model(dtype=torch.float64):
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.Tanh(), nn.Sequential(nn.ConvTranspose2d(4, 2, 2, 2, bias=False))
    return nn.Sequential(*layers).to(dtype)


def images(*shape):
    return torch.randn(shape or (2, 3, 6, 5), dtype=torch.float64)


# The functions


def test_signatures_are_those_that_pytorch_documents():
    for name in set(ours.__all__) - {"convert"}:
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
    grad_input, grad_weight = torch.autograd.grad(output, (input, weight), grad_output)
    forward, data, weights = calls
    pairs = [
        *zip((*forward.arrays, forward.keywords["out"]), (input, weight, bias, output), strict=True),
        (data.arrays[0], grad_output),
        (data.keywords["weights"], weight),
        (data.keywords["out"], grad_input),
        (weights.keywords["src"], input),
        (weights.keywords["out"][0], grad_weight),
    ]
    assert all(passed.data_ptr() == own.data_ptr() and passed.is_contiguous() for passed, own in pairs)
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
    assert all(first.desc is second.desc for first, second in zip(calls[:3], calls[3:], strict=True))
    for length in range(1, _torch_kernels.CACHE_CAPACITY + 2):
        ours.conv1d(torch.ones(0, 1, length), torch.ones(1, 1, 1))
    bound(ours, PLAIN)(*tensors)
    assert calls[-1].desc is not calls[0].desc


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
    with pytest.raises(convprim.ArgumentError, match=message):
        ours.conv2d(**{"input": torch.ones(2, 4, 5, 5), "weight": torch.ones(6, 4, 3, 3)} | change)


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


# The operators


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


def test_pytorchs_precision_setting_is_read_at_each_call(device, calls):
    flags = torch.backends.cudnn.conv if device == "cuda" else torch.backends.mkldnn.conv
    tensors, before = operands(PLAIN, torch.float32, device), flags.fp32_precision
    try:
        for precision in ("tf32", "ieee", "tf32"):
            flags.fp32_precision = precision
            results(bound(ours, PLAIN), tensors)
    finally:
        flags.fp32_precision = before
    assert [call.desc._problem.fpmath for call in calls] == ["tf32"] * 3 + ["strict"] * 3 + ["tf32"] * 3


@pytest.mark.parametrize("allowed", [False, True])
def test_the_older_tf32_switch_counts_too(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert _torch_kernels._fpmath(is_cuda=True) == ("tf32" if allowed else "strict")
        assert _torch_kernels._fpmath(is_cuda=False) == "strict"


def test_meta_tensors_give_shapes():
    tensors = operands(TRANSPOSED, last=True)
    found, expected = (results(bound(ours, TRANSPOSED), [one.to(to) for one in tensors]) for to in ("meta", "cpu"))
    assert [(one.shape, one.stride()) for one in found] == [(one.shape, one.stride()) for one in expected]


def test_the_profiler_sees_the_operators():
    with torch.autograd.profiler.profile() as profile:
        results(bound(ours, PLAIN), operands(PLAIN))
    names = {f"convprim::convolution{suffix}" for suffix in ("", "_backward_data", "_backward_weights")}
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


# convert


def test_convert_keeps_the_model_its_parameters_and_its_keys(calls):
    model = small_model()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert ours.convert(ours.convert(model)) is model
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(original.state_dict())
    assert isinstance(model[0], nn.Conv2d) and repr(model[0]) == f"convprim.{original[0]!r}"
    assert_same_model(model, original, images())
    assert len(calls) == 5


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", 2])
def test_padding_modes(axes, mode, padding, device, calls):
    original = getattr(nn, f"Conv{axes}d")(2, 4, (4, 3, 2)[:axes], padding=padding, padding_mode=mode, groups=2)
    converted = ours.convert(copy.deepcopy(original.to(device, torch.float64)))
    input = formatted(images(2, 2, *(5, 4, 3)[:axes]).to(device), True).requires_grad_()
    assert_same_model(converted, original, input)
    assert_same_model(converted, original, input[0])
    assert len(calls) == 6
    assert converted(input).is_contiguous() == (axes == 1)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_output_size(axes, calls):
    original = getattr(nn, f"ConvTranspose{axes}d")(2, 3, 3, stride=3, padding=1).double()
    converted, input, size = ours.convert(copy.deepcopy(original)), images(2, 2, *[3] * axes), [9, 7, 8][:axes]
    assert_close(converted(input, output_size=size), original(input, output_size=size))
    assert_close(converted(input[0], size), original(input[0], size))
    assert len(calls) == 2
    with pytest.raises(ValueError, match="requested an output size"):
        converted(input, output_size=[10] * axes)


def test_hooks_and_shared_modules(calls):
    conv = nn.Conv2d(3, 3, 1).double()
    conv.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    conv.register_forward_hook(lambda module, inputs, output: output * 2)
    model = nn.Sequential(conv, conv)
    original = copy.deepcopy(model)
    assert_same_model(ours.convert(model), original, images())
    assert model[0] is model[1] is conv and len(calls) == 5


class Centred(nn.Conv2d):
    def forward(self, input):
        return self._conv_forward(input, self.weight - self.weight.mean(), self.bias)


class Doubled(nn.ConvTranspose2d):
    def forward(self, input):
        return 2 * super().forward(input)


class Independent(nn.Conv2d):
    def forward(self, input):
        return F.conv2d(input, -self.weight, self.bias)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize(("kind", "passes"), [(nn.Conv2d, 2), (Centred, 2), (Doubled, 2), (Independent, 0)])
def test_subclasses_and_copies(kind, passes, clone, calls):
    original = kind(3, 2, 2).double()
    converted = ours.convert(copy.deepcopy(original))
    twin = clone(converted)
    assert type(twin) is type(converted) and isinstance(twin, kind) and twin.weight is not converted.weight
    assert_same_model(twin, original, images())
    assert len(calls) == passes


def squashed(module):
    return parametrize.register_parametrization(module, "weight", nn.Tanh())


@pytest.mark.parametrize("kind", [nn.Conv2d, Doubled])
@pytest.mark.parametrize("convert_first", [False, True])
def test_parametrizations(kind, convert_first, calls):
    plain = kind(3, 2, 2).double()
    if convert_first:
        converted = squashed(ours.convert(copy.deepcopy(plain)))
        original = squashed(plain)
    else:
        original = squashed(plain)
        converted = ours.convert(copy.deepcopy(original))
    assert list(converted.state_dict()) == list(original.state_dict())
    assert_same_model(copy.deepcopy(converted), original, images())
    parametrize.remove_parametrizations(converted, "weight")
    input = images()
    assert_close(pickled(converted)(input), original(input))
    assert len(calls) == 3


@pytest.mark.parametrize("kind", [nn.LazyConv2d, nn.LazyConvTranspose2d])
def test_lazy_modules(kind, calls):
    converted, original = ours.convert(kind(2, 3, dtype=torch.float64)), kind(2, 3, dtype=torch.float64)
    converted(images())
    original.load_state_dict(converted.state_dict())
    assert_same_model(pickled(converted), original, images())
    assert len(calls) == 3


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, input: torch.fx.symbolic_trace(model),
        lambda model, input: torch.export.export(model, (input,)).module(),
        lambda model, input: torch.jit.trace(model, input),
        lambda model, input: lambda input: checkpoint(model, input, use_reentrant=False),
    ],
    ids=["fx", "export", "trace", "checkpoint"],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_converted_model_can_be_captured(capture, calls):
    original = small_model()
    captured = capture(ours.convert(copy.deepcopy(original)), images())
    calls.clear()
    input = images().requires_grad_()
    assert_close(results(captured, [input]), results(original, [input]))
    assert len(calls) >= 4


def test_convert_refuses_what_it_cannot_swap():
    with pytest.raises(convprim.ArgumentError, match=r"takes a torch\.nn\.Module, not a dict"):
        ours.convert({})
    with pytest.raises(convprim.ArgumentError, match="TorchScript"):
        ours.convert(torch.jit.trace(small_model(), images()))


def test_a_class_that_cannot_be_subclassed_leaves_the_model_unconverted():
    class Sealed(nn.Conv2d):
        def __init_subclass__(cls, *, key):
            pass

    model = nn.Sequential(nn.Conv2d(1, 1, 1), Sealed(1, 1, 1))
    with pytest.raises(convprim.UnsupportedError, match="Sealed can't be subclassed"):
        ours.convert(model)
    assert type(model[0]) is nn.Conv2d


def test_a_stored_model_opens(calls):
    """The file holds what the first release wrote for `ours.convert(stored_model())`."""
    loaded, original = torch.load(ROOT / "tests/converted_model_v1.pt", weights_only=False), stored_model()
    for converted, layer in zip(loaded, original, strict=True):
        input = whole_numbers((1, 1, *[3] * len(layer.kernel_size)), torch.float32)
        assert torch.equal(converted(input), layer(input))
    assert len(calls) == len(original)


def stored_model():
    kinds = [getattr(nn, f"Conv{kind}{axes}d") for kind in ("", "Transpose") for axes in (1, 2, 3)]
    layers = nn.ModuleList([*(kind(1, 2, 2) for kind in kinds), nn.modules.conv.LazyConv2d(2, 2)])
    layers[-1].cls_to_become = None  # so that it stays a subclass
    layers[-1](torch.ones(1, 1, 3, 3))
    for parameter in layers.parameters():
        parameter.data = torch.arange(float(parameter.numel())).reshape(parameter.shape)
    return layers


def test_scripting_a_converted_model_says_why_it_fails():
    with pytest.raises(convprim.UnsupportedError, match="script the original"):
        torch.jit.script(ours.convert(small_model()))


def run_one_rank(rank, store, device):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    train_one_rank(rank, device)
    # A wrapper that outlives the group joins Gloo's threads while it holds the GIL, which one of them may want.
    gc.collect()
    torch.distributed.destroy_process_group()


def train_one_rank(rank, device):
    torch.manual_seed(0)
    original = small_model().append(nn.Conv2d(2, 3, 1).double()).to(device, memory_format=torch.channels_last)
    parallel = nn.parallel.DistributedDataParallel(ours.convert(copy.deepcopy(original)))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (parallel, original)]
    for _ in range(3):
        batch = formatted(images(4, 3, 6, 5).to(device), True)
        for model, input, optimizer in zip(
            (parallel, original), (batch.chunk(2)[rank], batch), optimizers, strict=True
        ):
            optimizer.zero_grad()
            model(input).square().mean().backward()
            optimizer.step()
    assert_close(parallel.module.state_dict(), original.state_dict())


def test_two_processes_train_as_one(device, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = torch.multiprocessing.spawn(run_one_rank, (tmp_path / "store", device), nprocs=2, join=False, daemon=True)
    assert any(ranks.join(timeout=120) for _ in ranks.processes), "a process hangs"
    assert "strides do not match" not in capfd.readouterr().err


# CUDA

WIDE = Layer("conv2d", (16, 128, 28, 28), (128, 128, 3, 3), {"padding": 1})  # enough for the tensor cores


@pytest.mark.gpu
@each_format
def test_tf32_off_keeps_every_bit(last, cuda):
    input = formatted(torch.randn(4, 64, 12, 12, device=cuda), last)
    assert torch.equal(ours.conv2d(input, torch.eye(64, device=cuda)[..., None, None]), input)


@pytest.mark.gpu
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


@pytest.mark.gpu
@each_format
def test_a_cuda_graph_replays_a_step_after_the_cache_has_moved_on(last, cuda):
    def step(*tensors):
        output = bound(ours, WIDE)(*tensors)
        return output.detach(), *torch.autograd.grad(output, tensors, torch.ones_like(output))

    tensors, graph = operands(WIDE, torch.float32, cuda, last), torch.cuda.CUDAGraph()
    step(*(one.detach().requires_grad_() for one in tensors))
    with torch.cuda.graph(graph):
        found = step(*tensors)
    _torch_kernels._plan.cache_clear()
    fresh = operands(WIDE, torch.float32, cuda, last)
    for tensor, values in zip(tensors, fresh, strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    assert_close(found, step(*fresh), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_refuses_a_new_convolution(cuda):
    input, weight = torch.ones(1, 3, 41, device=cuda), torch.ones(5, 3, 7, device=cuda)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(convprim.BackendError, match="once beforehand"):
        ours.conv1d(input, weight)


@pytest.mark.gpu
def test_large_scratch_comes_from_pytorchs_allocator(cuda, calls, monkeypatch):
    monkeypatch.setattr(_torch_kernels, "POOLED_SCRATCH_BYTES", 0)
    assert_equals_pytorch(WIDE, operands(WIDE, torch.float32, cuda))
    needy = [call for call in calls if call.desc.scratchpad_bytes]
    assert needy and all(call.keywords["scratchpad"].nbytes == call.desc.scratchpad_bytes for call in needy)
