import copy
import gc
import pickle

import pytest
import torch
from helpers import ROOT, run_python
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_helpers import (
    PLAIN,
    TRANSPOSED,
    assert_equals_pytorch,
    assert_same_model,
    formatted,
    images,
    operands,
    results,
    small_model,
    whole_numbers,
)

import convprim
from convprim.interop import torch as ours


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


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d, Doubled])
@pytest.mark.parametrize("change", [lambda module: module, squashed], ids=["plain", "parametrized"])
def test_unconvert(kind, change, calls):
    original = change(kind(3, 2, 2).double())
    model = nn.Sequential(ours.convert(copy.deepcopy(original)), nn.Identity())
    assert ours.unconvert(ours.unconvert(model)) is model
    assert_same_model(model, original, images())
    assert repr(model[0]) == repr(original) and len(calls) == 0
    if change is squashed:
        parametrize.remove_parametrizations(model[0], "weight")
    assert type(model[0]) is kind


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
def test_a_kernel_size_that_was_set_to_a_plain_number(kind):
    original = kind(3, 2, 2).double()
    input = images(2, 3, *[4] * len(original.kernel_size))
    original.kernel_size = 2
    assert_same_model(ours.convert(copy.deepcopy(original)), original, input)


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
    loaded, original = torch.load(ROOT / "tests/data/converted_model_v1.pt", weights_only=False), stored_model()
    for converted, layer in zip(loaded, original, strict=True):
        input = whole_numbers((1, 1, *[3] * len(layer.kernel_size)), torch.float32)
        assert torch.equal(converted(input), layer(input))
    assert len(calls) == len(original)


def test_a_stored_model_opens_before_any_import_and_is_stored_under_the_same_names():
    script = f"""
        import pickle, torch
        stored = pickle.dumps(torch.load("{ROOT}/tests/data/converted_model_v1.pt", weights_only=False))
        print(b"convprim.interop._torch_modules" in stored, b"convprim.interop.torch" in stored)
    """
    assert run_python(script).stdout == "True False\n"


def test_the_operator_in_the_first_releases_traces_and_exports_runs():
    operator = torch.ops.convprim.convolution.default
    assert str(operator._schema) == (
        "convprim::convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
        "bool transposed, int[] output_padding, int groups, bool channels_last) -> Tensor"
    )
    for layer, settings in (
        (PLAIN, ([2, 1], [1] * 4, [1, 2], False, [], 1, False)),
        (TRANSPOSED, ([2, 3], [1] * 4, [1, 1], True, [1, 2], 1, True)),
    ):
        assert_equals_pytorch(layer, operands(layer), lambda *tensors, settings=settings: operator(*tensors, *settings))


def test_a_forked_child_convolves_after_its_parent():
    script = """
        import os, signal, torch
        from convprim.interop.torch import conv2d

        torch.set_num_threads(2)
        input, weight = torch.ones(8, 32, 32, 32), torch.ones(32, 32, 3, 3)
        conv2d(input, weight)
        if os.fork() == 0:
            signal.alarm(30)
            print(conv2d(input, weight).numpy().min())
        else:
            os.wait()
    """
    assert run_python(script).stdout == "288.0\n"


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
