"""torch.compile(backend="convprim"). Most tests run the graphs that Inductor would get, since it compiles slowly."""

import copy
import gc
import re

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import _disable_current_modes
from torch_helpers import FAR_APART, LAYERS, bound, each_format, formatted, images, operands, results

from convprim.interop import torch as ours
from convprim.interop.torch import _compiler

FROZEN = {"freezing": True}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def graphs(monkeypatch):
    """The graphs as Inductor would get them. They run as they are, where a wrong fake stride shows too."""
    seen = []

    def interpret(module, inputs, **keywords):
        seen.append(module)
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    monkeypatch.setattr(_compiler, "compile_fx_inner", interpret)
    return seen


def compiled(model, options=None, **keywords):
    return torch.compile(model, backend="convprim", options=options, fullgraph=True, **keywords)


def operators(graph):
    return [node.target.overloadpacket.__name__ for node in graph.graph.nodes if hasattr(node.target, "overloadpacket")]


def steps(calls):
    return [[step.kind for step in call.desc._problem.post_ops] for call in calls]


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.detach().uniform_(0.5, 2)
    return layer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), norm(8), nn.ReLU(True), nn.MaxPool2d(2))
        self.body = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=2), norm(8), nn.SiLU(), nn.Conv2d(8, 8, 1), norm(8)
        )
        self.head = nn.ConvTranspose2d(8, 2, 2, 2)

    def forward(self, input):
        skip = self.stem(input)
        return self.head((self.body(skip) + skip).relu())


@each_format
def test_a_frozen_model_is_folded_fused_and_packed(last, device, calls):
    model, input = Block().to(device).eval(), formatted(images(2, 3, 8, 6).float().to(device), last)
    with torch.no_grad():
        found, expected = compiled(model, FROZEN)(input), model(input)
    assert_close(found, expected)
    assert found.stride() == expected.stride()
    assert steps(calls) == [["relu"], ["silu"], ["add", "relu"], []]
    assert [(call.desc._problem.layout, call.copies, call.is_packed) for call in calls] == [("NXC", [], True)] * 4


def test_a_graph_from_inductors_cache_is_packed_and_has_its_own_weights(calls):
    for _ in range(2):
        torch.compiler.reset()
        calls.clear()
        model, input = nn.Sequential(nn.Conv2d(3, 16, 3), norm(16)).eval(), formatted(images(2, 3, 8, 6).float(), True)
        hits = counters["inductor"]["fxgraph_cache_hit"]
        with torch.no_grad():
            assert_close(compiled(model, FROZEN)(input), model(input))
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert [call.is_packed for call in calls] == [True]


def test_training_with_dynamic_shapes(device, calls):
    model = Block().to(device, torch.float64)
    twin = copy.deepcopy(model)
    function = compiled(twin, dynamic=True)
    for shape, stance in (((5, 3, 12, 14), "default"), ((7, 3, 16, 10), "fail_on_recompile")):
        input = images(*shape).to(device).requires_grad_()
        with torch.compiler.set_stance(stance):
            found = results(function, [input], twin.parameters())
        assert_close(found, results(model, [input], model.parameters()), check_stride=True)
    assert_close(twin.state_dict(), model.state_dict())
    assert [call.copies for call in calls] == [[]] * 24


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"triton.cudagraphs": True}, {"triton.cudagraphs": True} | FROZEN], ids=str)
def test_cuda_graphs(options, cuda, calls):
    model = Block().to(cuda).eval()
    function = compiled(model, options)
    for _ in range(5):
        input = torch.randn(2, 3, 8, 6, device=cuda)
        with torch.no_grad():
            assert_close(function(input), model(input), rtol=1e-4, atol=1e-4)
    assert len(calls) == 8  # a warm-up and the capture


@pytest.mark.parametrize("layer", [LAYERS[0], *LAYERS[2:5], LAYERS[6], *FAR_APART], ids=lambda one: one.function)
@pytest.mark.parametrize("library", [F, ours], ids=["PyTorch's", "converted"])
def test_every_kind_of_layer_and_its_gradients(layer, library, graphs, calls):
    tensors = operands(layer)
    assert_close(
        results(compiled(bound(library, layer)), tensors), results(bound(F, layer), tensors), check_stride=True
    )
    assert [call.desc._problem.layout for call in calls] == ["NXC"] * 3


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="Inductor lays out none for its own convolutions either")
def test_inductors_temporaries_before_a_convolution_are_channels_last():
    layer, parts = nn.Conv2d(16, 4, 1), [formatted(torch.randn(2, 8, size, size), last=True) for size in (3, 5)]

    def function(*parts):
        return layer(
            torch.cat([F.interpolate(part.sin() + part.cos() * part, 7, mode="bilinear") for part in parts], 1)
        )

    with torch.no_grad(), torch._inductor.config.patch(max_fusion_size=1):  # or it would keep none
        found, (code,) = run_and_get_code(compiled(function), *parts)
        assert_close(found, function(*parts))
    strides = re.findall(r"empty_strided_cpu\(\(2, \d+, 7, 7\), \(\d+, (\d+)", code)
    assert strides and set(strides) == {"1"}


ACTIVATIONS = [
    (nn.ReLU6(), "clip"),
    (nn.Hardtanh(-0.5, 0.25), "clip"),
    (nn.LeakyReLU(0.2), "leaky_relu"),
    (nn.ELU(0.7), "elu"),
    (nn.ELU(), "elu"),
    (nn.GELU(), "gelu"),
    (nn.GELU("tanh"), "gelu_tanh"),
    *(
        (kind(), kind.__name__.lower())
        for kind in (nn.Sigmoid, nn.Tanh, nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid)
    ),
    (nn.SELU(), None),
    (nn.Softplus(2), None),
]


def test_activations(graphs, calls):
    layers = [nn.Sequential(nn.Conv1d(3, 1 + index, 2), one).double() for index, (one, _) in enumerate(ACTIVATIONS)]
    input = images(2, 3, 40) * 4

    def function(input):
        return [layer(input) for layer in layers]

    with torch.no_grad():
        assert_close(compiled(function)(input), function(input))
    assert steps(calls) == [[kind] if kind else [] for _, kind in ACTIVATIONS]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (lambda y, x: y.relu() + x, ["relu", "add"]),
        (lambda y, x: (y + x).tanh().relu(), ["add", "tanh"]),
        (lambda y, x: (x + y).view(-1), ["add"]),
        (lambda y, x: (y.relu() + x).tanh(), ["relu", "add"]),
        (lambda y, x: y + x + x, ["add"]),
        (lambda y, x: (y.relu(), y), []),
        (lambda y, x: y + y, []),
        (lambda y, x: y.add(x, alpha=2), []),
        (lambda y, x: y + x[:, :, :1], []),
        (lambda y, x: y + x.float(), []),
        pytest.param(
            lambda y, x: y.half().double().relu(),
            [],
            marks=pytest.mark.skipif(torch.__version__ < (2, 12), reason="Inductor itself drops these casts"),
        ),
        (lambda y, x: y * x.sigmoid(), []),
        (lambda y, x: y.clamp(1, -1), []),
    ],
)
def test_only_what_means_the_same_is_fused(rest, expected, graphs, calls):
    conv, input = nn.Conv2d(3, 3, 1).double(), images()
    with torch.no_grad(), torch._inductor.config.patch(emulate_precision_casts=True):
        assert_close(compiled(lambda x: rest(conv(x), x))(input), rest(conv(input), input), check_stride=True)
    assert steps(calls) == [expected]


@pytest.mark.parametrize(
    "rest",
    [
        lambda y: y.relu().view(2, -1),
        lambda y: y[1].as_strided((4, 3), (5, 2)) * 2,
        lambda y: y.view(torch.int32) + 1,
        lambda y: torch.view_as_complex(y.tanh().unflatten(3, (-1, 2))).abs(),
        lambda y: y.split(2, 1),
        lambda y: F.scaled_dot_product_attention(y, y, y),
        lambda y: y.flatten(1) @ y.flatten(1).mT,
    ],
)
def test_what_reads_strides_gets_the_old_ones(rest, graphs, calls):
    conv, input = nn.Conv2d(3, 4, 1).double(), images(2, 3, 5, 6).round()
    conv.weight.detach().mul_(4).round_(), conv.bias.detach().zero_()
    with torch.no_grad():
        assert_close(compiled(lambda x: rest(conv(x)))(input), rest(conv(input)), check_stride=True)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "layers",
    [
        lambda: (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), norm(6)),
        lambda: (nn.Conv2d(4, 6, 2, groups=2, bias=False), norm(6), norm(6)),
    ],
    ids=["transposed", "twice"],
)
def test_batch_norms_fold(layers, graphs):
    model, input = nn.Sequential(*layers()).double().eval(), formatted(images(2, 4, 5, 6), True)
    with torch.no_grad():
        assert_close(compiled(model, FROZEN)(input), model(input))
    assert operators(*graphs) == ["convolution_forward"]


def test_16_bit_steps_fuse_through_their_casts(graphs, calls, device, monkeypatch):
    monkeypatch.setitem(_compiler._replacement._DTYPES, "cpu", (torch.bfloat16,))
    model, input = Block().to(device).eval(), torch.randn(2, 3, 8, 6, device=device)
    with torch.no_grad():
        expected = model(input)
        with torch.autocast(device, torch.bfloat16):
            found = compiled(model, FROZEN)(input)
    assert found.dtype == torch.bfloat16 and (found - expected).norm() < 2e-2 * expected.norm()
    assert steps(calls) == [["relu"], ["silu"], ["add", "relu"], []]
    assert operators(*graphs).count("convert_element_type") == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_frozen_weights_are_never_stale(mode, graphs):
    first, second = (nn.Sequential(nn.Conv2d(3, 4, 3), norm(4)).double().eval() for _ in range(2))
    input = images()
    with mode():
        for model in (first, second):
            assert_close(compiled(model, FROZEN)(input), model(input))
        function = compiled(first, FROZEN)
        first[1].running_mean += 1
        assert_close(function(input), first(input))
        first.load_state_dict(second.state_dict())
        assert_close(function(input), second(input))
    assert len(graphs) == 4


def test_weights_that_nothing_is_folded_into_are_never_stale(graphs):
    model, input = nn.Conv2d(8, 16, 3), images(2, 8, 6, 5).float()
    function, optimizer = compiled(model, FROZEN), torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    def train():
        model(input).sum().backward()
        optimizer.step()

    for change in (lambda: None, model.reset_parameters, train):
        change()
        with torch.no_grad():
            assert_close(function(input), model(input))
    assert len(graphs) == 3


def test_a_frozen_model_follows_a_change_of_its_type_or_format_alone(graphs):
    class Casting(nn.Conv2d):
        def forward(self, input):
            return super().forward(input.to(self.weight.dtype))

    model, input = Casting(3, 4, 3), images()
    function = compiled(model, FROZEN)
    with torch.no_grad():
        for change in ({}, {"dtype": torch.float64}, {"memory_format": torch.channels_last}):
            model.to(**change)
            assert_close(function(input), model(input), check_stride=True)


def test_a_change_during_the_compile_is_noticed_and_so_are_later_ones(graphs, monkeypatch):
    def fuse(module):
        real_fuse(module)
        if not graphs:
            with _disable_current_modes():
                model.weight.add_(1)

    model, input, real_fuse = nn.Conv2d(3, 4, 3).double(), images(), _compiler._fusion.fuse
    monkeypatch.setattr(_compiler._fusion, "fuse", fuse)
    function = compiled(model, FROZEN)
    with torch.no_grad():
        function(input)
        for _ in range(2):
            assert_close(function(input), model(input))
            model.reset_parameters()


def test_a_frozen_graph_that_turns_gradients_on_gives_them(graphs):
    def loss(input):
        with torch.enable_grad():
            return model(input).square().sum()

    model, input = nn.Conv2d(3, 4, 3).double(), images()
    with torch.no_grad():
        found = compiled(loss, FROZEN)(input)
    assert_close(*(torch.autograd.grad(one, model.weight) for one in (found, loss(input))))


def test_a_buffer_that_the_model_changes_is_not_frozen(graphs):
    class Counting(nn.Conv2d):
        def forward(self, input):
            return super().forward(input) * self.count.add_(1)

    model, input = Counting(3, 4, 3).double(), images()
    model.count = nn.Buffer(torch.zeros(4, 1, 1))
    twin = compiled(copy.deepcopy(model), FROZEN)
    with torch.no_grad():
        for _ in range(3):
            assert_close(twin(input), model(input))
    assert len(graphs) == 1


def test_packed_weights_go_with_the_compiled_model(graphs, calls):
    with torch.no_grad():
        compiled(nn.Sequential(nn.Conv2d(3, 4, 3), norm(4)).double().eval(), FROZEN)(images())
    assert len(calls) == 1
    graphs.clear(), torch.compiler.reset(), gc.collect()
    assert len(calls) == 0


def test_the_algorithm_is_passed_on(graphs, calls):
    with torch.no_grad():
        compiled(nn.Conv2d(3, 4, 3).double(), {"algorithm": "auto"})(images())
    assert [call.desc._problem.algorithm for call in calls] == ["auto"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "fft"}, 'must be "direct" or "auto"'),
        ({"freeze": True}, "'freeze' is no"),
        ({"joint_custom_pre_pass": print}, "use joint_custom_post_pass"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(nn.Conv2d(3, 4, 3).double(), options)(images())
