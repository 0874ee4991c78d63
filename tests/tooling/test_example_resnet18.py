"""examples/classify_resnet18.py against the same network in PyTorch. RESNET18_WEIGHTS may name a local file."""

import os
import runpy
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU_AND_CUDA, ROOT, SPECIALISTS, run_example
from torch.nn import functional

import convprim
from convprim import testing

SCRIPT = ROOT / "examples" / "classify_resnet18.py"
WEIGHTS = os.environ.get("RESNET18_WEIGHTS")


@pytest.fixture(scope="module")
def example():
    module = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    module.parameters, module.image = module.load_parameters(WEIGHTS), module.load_cat()
    return module


@pytest.fixture(scope="module")
def expected(example):
    p = {name: torch.tensor(array) for name, array in example.parameters.items()}

    def layer(x, conv, norm, stride):
        weights = p[f"{conv}.weight"]
        x = functional.conv2d(x, weights, None, stride, weights.shape[-1] // 2)
        return functional.batch_norm(
            x, *(p[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        )

    x = functional.max_pool2d(layer(torch.tensor(example.image).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            skip = x if stride == 1 else layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            x = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
            x = (layer(x, f"{name}.conv2", f"{name}.bn2", 1) + skip).relu()
    return functional.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])[0]


@pytest.mark.without("cpu:winograd", "cpu:rows", "cuda:filter", "cuda:depthwise")  # which take none of its layers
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
