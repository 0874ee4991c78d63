"""The host's copy between views, and the views that a call reorders with it."""

import numpy as np
import pytest
from helpers import assert_results_close, between_guard_pages, pick, random, run_python

import convprim
from convprim import post
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs
from convprim_conf.runtime import View
from convprim_cpu.runtime import processor
from convprim_cpu.runtime.device import HOST, Host


def random_view(rng, shape, dtype):
    """And the memory that it lies in."""
    order, steps = rng.permutation(len(shape)), [pick(rng, (1, 1, 1, 1, -1, 2)) for _ in shape]
    size = [shape[axis] * abs(steps[axis]) for axis in order]
    values = rng.integers(0, 256, (*size, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    memory = between_guard_pages(values, at_end=rng.random() < 0.5)
    return memory.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)], memory


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64", "complex128"])
def test_a_copy_between_any_two_views(dtype, isa):
    rng, host = np.random.default_rng(0), HOST.within(processor.facts(isa))
    for _ in range(150):
        shape = [pick(rng, (1, 2, 3, 4, 8, 16, 21, 67, 300, 5000)) for _ in range(rng.integers(0, 7))]
        while np.prod(shape, dtype=float) > 150_000:
            shape.pop()
        (source, _), (target, memory) = (random_view(rng, shape, dtype) for _ in range(2))
        if shape and rng.random() < 0.2:
            source = np.broadcast_to(source.take([0], rng.integers(len(shape))), shape)
        before = memory.copy()
        target[...] = source
        expected, memory[...] = memory.tobytes(), before
        host.copy(View.of_numpy(source), View.of_numpy(target), 0)
        assert memory.tobytes() == expected, (shape, source.strides, target.strides)


@pytest.fixture
def copies(monkeypatch):
    made, copy = [], Host.copy
    monkeypatch.setattr(Host, "copy", lambda *arguments: made.append(copy(*arguments)))
    return made


@pytest.mark.parametrize("layer", ["mb1ic1ih300oc1kh3ph1", "mb1ic1id42oc1kd3pd1", "g3mb1ic3ih160oc3kh5ph2"])
def test_images_in_fortran_order_are_reordered_and_give_the_same_bits(layer, copies):
    desc = benchdnn.parse(layer).describe("forward", "float32", "NXC", post_ops=[post.relu(), post.add("skip")])
    (src, weights, _), keywords = random_inputs(desc)
    primitive, out = convprim.Primitive(desc), np.asfortranarray(keywords["operands"]["skip"])
    expected = primitive.execute(src, weights, **keywords)
    assert not copies
    assert primitive.execute(np.asfortranarray(src), weights, operands={"skip": out}, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert len(copies) == 3


@pytest.mark.parametrize(("threads", "helpers"), [(1, 0), (3, 2)])
def test_the_copy_keeps_to_the_descriptors_threads(threads, helpers):
    script = f"""
        import os, numpy as np, convprim
        before = len(os.listdir("/proc/self/task"))
        convprim.conv(np.ones((1, 1, 900, 900), order="F"), np.ones((1, 1, 3, 3)), threads={threads})
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(script, CONVPRIM_NUM_THREADS="8").stdout == f"{helpers}\n"


def test_a_scratchpad_limit_forbids_the_copy(copies):
    src, weights = random(1, 1, 300, 300), random(1, 1, 3, 3)
    actual = convprim.conv(np.asfortranarray(src), weights, scratchpad_limit=1 << 20)
    assert not copies
    assert_results_close(actual, convprim.conv(src, weights))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_a_stencil_reads_fortran_order(dtype, isa):
    image = np.random.default_rng(0).integers(0, 100, (133, 150)).astype(dtype)
    ndimage = pytest.importorskip("convprim.interop.ndimage")
    for mode in ("reflect", "constant"):
        expected, actual = (ndimage.correlate(one, random(4, 5), mode=mode) for one in (image, image.T.copy().T))
        np.testing.assert_array_equal(actual, expected)
