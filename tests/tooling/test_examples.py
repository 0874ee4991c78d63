"""The scripts in examples/, except ResNet-18, which has its own file."""

import runpy

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, ROOT, random, run_example
from torch.nn import functional

import convprim
from convprim import testing

DIGITS, GRAPH, ZARR = (
    ROOT / "examples" / name for name in ("train_digits.py", "filter_in_cuda_graph.py", "filter_zarr_volume.py")
)


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_digits_are_learnt(backend):
    pytest.importorskip("sklearn")
    done = run_example(DIGITS, "--backend", backend)
    assert done.returncode == 0, done.stderr
    ran_on, accuracy = done.stdout.splitlines()
    assert ran_on.startswith(f"Ran on {backend}:")
    assert float(accuracy.split()[-1].removesuffix("%")) >= 95


def test_an_untrained_network_fails():
    pytest.importorskip("sklearn")
    done = run_example(DIGITS, "--epochs", "0")
    assert done.returncode == 1 and "below 95%" in done.stderr


def test_the_digit_gradients_match_autograd():
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(DIGITS))
    network = example["Network"](np, "cpu", np.random.default_rng(0))
    images, labels = random(example["BATCH"], 8, 8, 1), np.arange(example["BATCH"]) % 10
    gradients = dict(network.gradients(images, labels))
    twins = {one: torch.tensor(one.value, dtype=torch.float64, requires_grad=True) for one in gradients}

    x = torch.tensor(images, dtype=torch.float64).permute(0, 3, 1, 2)
    for layer, stride, padding in zip(network.layers, (1, 2, 1), (1, 1, 0), strict=True):
        logits = functional.conv2d(x, twins[layer.weights], twins[layer.bias], stride, padding)
        x = logits.relu()
    functional.cross_entropy(logits.flatten(1), torch.tensor(labels)).backward()
    for parameter, gradient in gradients.items():
        testing.assert_close(gradient, twins[parameter].grad)


@pytest.mark.gpu
def test_the_graph_replays():
    done = run_example(GRAPH)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Captured cuda:") and done.stdout.count("matches the reference") == 3


def test_the_deconvolution_agrees_and_is_drawn(tmp_path):
    image = pytest.importorskip("skimage.io")
    options = ("--shape", "24", "64", "64", "--iterations", "5", "--picture", str(tmp_path / "stack.png"))
    done = run_example(ROOT / "examples/deconvolve_stack.py", *options)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) < 1e-4
    truth, blurred, restored = (panel.astype(float) for panel in np.hsplit(image.imread(tmp_path / "stack.png"), 3))
    assert np.linalg.norm(restored - truth) < np.linalg.norm(blurred - truth)


def test_the_captured_filter_is_an_unsharp_mask():
    example = runpy.run_path(str(GRAPH))
    volume, blur = random(*example["SHAPE"]), example["BLUR"]
    result = convprim.Primitive(example["describe"]("cpu")).execute(volume, blur, operands={"volume": volume})
    padded = functional.pad(torch.tensor(volume).double(), (1,) * 6, mode="replicate")
    testing.assert_close(result, 2 * volume - functional.conv3d(padded, torch.tensor(blur).double()).numpy())


@pytest.mark.parametrize("command", [(GRAPH,), (DIGITS, "--backend", "cuda")], ids=["graph", "digits"])
def test_a_missing_gpu_is_explained(command, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run_example(*command)
    assert done.returncode == 1 and "convprim info" in done.stderr and "Traceback" not in done.stderr


def test_the_zarr_example(tmp_path):
    for library in ("dask.array", "distributed", "zarr"):
        pytest.importorskip(library)
    done = run_example(ZARR, "--shape", "40", "33", "20", "--chunk", "16", TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert "in 18 chunks" in done.stdout and "match the reference" in done.stdout
    assert not list(tmp_path.rglob("*.zarr"))
