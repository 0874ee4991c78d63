"""examples/classify_resnet18.py against the same network in PyTorch. RESNET18_WEIGHTS may name a local file."""

import contextlib
import gc
import os
import runpy
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU_AND_CUDA, ROOT, SPECIALISTS, run_example
from torch import nn

import convprim
from convprim import testing
from convprim.interop import torch as ours

SCRIPT = ROOT / "examples" / "classify_resnet18.py"
WEIGHTS = os.environ.get("RESNET18_WEIGHTS")


@pytest.fixture(scope="module")
def example():
    module = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    module.parameters, module.image = module.load_parameters(WEIGHTS), module.load_cat()
    return module


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shrink = nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shrink if stride > 1 else ())

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def pretrained(example):
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    layers["pool"] = nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    layers |= {"mean": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(OrderedDict(layers)).eval().requires_grad_(False)
    model.load_state_dict({name: torch.tensor(array) for name, array in example.parameters.items()})
    return model, torch.tensor(example.image).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def expected(example):
    model, image = pretrained(example)
    return model(image)[0]


def calls_of_ours():
    gc.collect()  # a compiled model's layers go with it
    return sum(row.calls for row in ours.report() if row.runs != "PyTorch")


@pytest.mark.parametrize("device", CPU_AND_CUDA)
@pytest.mark.parametrize("route", ["enable", "convert", "compile"])
def test_each_route_from_pytorch_gives_the_same_answer(example, expected, route, device):
    torch.compiler.reset()
    model, image = (one.to(device) for one in pretrained(example))
    if route == "convert":
        ours.convert(model)
    if route == "compile":
        model = torch.compile(model, backend="convprim", options={"freezing": True, "algorithm": "auto"})
    calls_before = calls_of_ours()
    switch = ours.enable(fallback=False) if route == "enable" else contextlib.nullcontext()
    with switch, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = model(image)[0].cpu()
    assert calls_of_ours() == 20 + calls_before
    assert int(logits.argmax()) in example.CATS and testing.relative_error(logits, expected) <= 1e-4


@pytest.mark.without(
    "cpu:winograd", "cpu:rows", "cpu:fft", "cuda:fft", "cuda:filter", "cuda:depthwise"
)  # for none of its layers
def test_logits_match_pytorch(example, expected, impl, dtype, xp):
    """A specialist runs the layers that it takes, and must take some."""
    backend = impl.partition(":")[0]
    names = [impl, {"cpu": "cpu:im2col", "cuda": "cuda:simt"}[backend]] if impl in SPECIALISTS else [impl]
    network = example.ResNet18(example.parameters, backend, dtype, ",".join(names))
    assert {layer.primitive.desc.impl for layer in network.layers} == set(names)
    logits = network(example.image)
    error = testing.relative_error(logits, expected)
    assert logits.argmax() == expected.argmax() and logits.argmax() in example.CATS
    assert error <= (1e-4 if dtype == "float32" else 5e-2)


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_the_script(backend):
    done = run_example(SCRIPT, "--backend", backend, *(["--weights", WEIGHTS] if WEIGHTS else []))
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert any(name in lines[0] for name in convprim.implementations(backend))
    assert lines[1].endswith(" cat")


def test_a_missing_file_is_named(tmp_path):
    done = run_example(SCRIPT, "--weights", tmp_path / "none")
    assert done.stderr.startswith(f"could not load {tmp_path}")
