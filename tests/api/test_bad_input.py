"""Seeded junk for the whole public interface. Each call gives the right answer, or a convprim.Error and no change."""

import contextlib
import random

import numpy as np
import pytest
from helpers import CPU_AND_CUDA, assert_results_close, dirty_out

import convprim
from convprim import ConvDesc, ConvTransposeDesc, Primitive, Quant, Spec, post, testing
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_cases, random_inputs, results
from convprim_conf.problem import PASSES

JUNK = [
    *(None, True, 0, 1, 2, 3, -1, -7, 2**31 - 1, 2**31, 2**63, -(2**70), 10**400, 1.0, 0.5, np.nan, np.inf, 1j),
    *("", " ", "1", "same", "NXC", "oxi", "wrap", "float16", "int8", "cpu", "cpu:*", "[", "\0", "é", b"same", "f4,f4"),
    *((), [], {}, set(), (1,), (1, 2), [2, 1, 1], (0, 0), (1.0, 2), [[1, 2]], [(1, 1), (2**40, 0)], [None], [[[1]]]),
    *(np.int64(2), np.uint8(200), np.float32(2), np.array(2), np.array([1, 2]), np.ones((2, 2)), np.array(["a"])),
    *(object(), float, np.dtype("O"), range(1, 3), post.relu(), [post.relu()], [post.relu, 1], Quant(), slice(1)),
]
TYPES = [
    "float32",
    "float64",
    "float16",
    "int8",
    "uint8",
    "int32",
    "int64",
    "bool",
    "complex64",
    "O",
    "U2",
    "M8[s]",
    "g",
]


def spoiled(rng, array):
    """An array that is wrong in rank, shape, type or kind."""
    axis = rng.randrange(array.ndim)
    return rng.choice(
        [
            lambda: array[None],
            lambda: array.reshape(-1)[:1].reshape(()),
            lambda: np.delete(array, 0, axis),
            lambda: np.repeat(array, 2, axis),
            lambda: np.take(array, [], axis),
            lambda: np.zeros(array.shape, rng.choice(TYPES)),
            lambda: np.broadcast_to(array.flat[0], array.shape),
            lambda: np.broadcast_to(array.flat[0], (2**14,) * min(array.ndim, 4)),
            lambda: array.T,
            array.tolist,
            lambda: rng.choice(JUNK),
        ]
    )()


def is_small(desc):
    specs = (desc.src, desc.weights, desc.dst, desc._problem.result)
    return max(np.prod(spec.shape, dtype=float) for spec in specs) < 1e5


def expect_a_cause(error):
    assert len(str(error)) > 20, error


@pytest.mark.parametrize("seed", range(4))
def test_descriptors(seed):
    rng, outcomes = random.Random(seed), {"ran": 0, "refused": 0}
    for case in random_cases(seed, 40):
        good = case.describe(rng.choice(PASSES), "float32", "NCX", bias=True)
        for _ in range(25):
            name = rng.choice([*good._arguments, "strides", "Padding"])
            value = rng.choice(JUNK)
            if name in ("src", "weights", "bias") and rng.random() < 0.8:
                value = spoiled(rng, np.zeros(getattr(good, name).shape, np.float32))
            try:
                desc = good.replace(**{name: value})
            except convprim.Error as error:
                expect_a_cause(error)
                outcomes["refused"] += 1
                continue
            if is_small(desc) and max(max(map(abs, pad)) for pad in desc.padding) < 1000:
                arrays, keywords = random_inputs(desc)
                result = Primitive(desc).execute(*arrays, **keywords)
                assert_results_close(result, testing.reference(desc, *arrays, **keywords), desc.explain())
                outcomes["ran"] += 1
    assert min(outcomes.values()) > 20


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
@pytest.mark.parametrize("pass_", PASSES)
def test_execute(backend, pass_):
    rng, refused = random.Random(pass_), 0
    stale = Primitive(ConvDesc(Spec((1, 1, 9), "float32"), Spec((9, 1, 9), "float32"))).pack_weights(
        np.ones((9, 1, 9), np.float32)
    )
    for case in random_cases(seed=61, count=12):
        ops = [post.add("skip")] if pass_ == "forward" else []
        desc = case.describe(pass_, "float32", "NXC", bias=True, post_ops=ops, backend=backend)
        primitive, (arrays, keywords) = Primitive(desc), random_inputs(desc)
        good = dict(zip(("src", "weights", "bias") if ops else ("grad_dst",), arrays, strict=True)) | keywords
        for _ in range(60):
            out = dirty_out(desc)
            call = good | {"out": out}
            name = rng.choice([*call, "scratchpad", "quant", "output", *(["stream"] * (backend == "cpu"))])
            old = call.get(name)
            if isinstance(old, np.ndarray):
                call[name] = stale if rng.random() < 0.1 else spoiled(rng, old)
            elif isinstance(old, dict | tuple) and rng.random() < 0.7:
                call[name] = {"skip": spoiled(rng, old["skip"])} if ops else (old[0], spoiled(rng, old[1]))
            else:
                call[name] = rng.choice([*JUNK, bytearray(max(0, desc.scratchpad_bytes - 1))])
            try:
                result = primitive.execute(**call)
            except convprim.Error as error:
                expect_a_cause(error)
                assert all(np.isnan(part).all() for part in results(out)), error
                refused += 1
            else:
                assert_results_close(result, testing.reference(desc, **call), name)
    assert refused > 400


def test_everything_else_that_takes_arguments():
    ones, spec = np.ones((1, 1, 3), np.float32), Spec((1, 1, 3), "float32")
    calls = [
        lambda junk: Spec(junk, "float32"),
        lambda junk: Spec((1,), junk),
        lambda junk: Spec((1,), "float32", device=junk),
        lambda junk: Quant(src_scale=junk),
        lambda junk: Quant(weights_zero_point=junk),
        lambda junk: post.clip(junk, 5),
        lambda junk: post.pow(junk),
        lambda junk: post.gelu(junk),
        lambda junk: post.mul("x", per=junk),
        lambda junk: post.mul("x", dtype=junk, scale=junk),
        lambda junk: ConvDesc(spec, spec).backward_weights(accumulate=junk),
        lambda junk: ConvDesc(spec, spec).backward_weights(dtype=junk),
        lambda junk: ConvTransposeDesc(spec, spec, output_padding=junk),
        lambda junk: Primitive(ConvDesc(spec, spec)).pack_weights(junk),
        lambda junk: convprim.conv(ones, ones, stride=junk),
        lambda junk: convprim.conv(junk, ones),
        lambda junk: convprim.conv(ones, ones, post_ops=[post.add("x", per="tensor")], operands={"x": junk}),
        lambda junk: convprim.conv_backward_data(ones[..., :1], weights=ones, src_shape=junk),
        lambda junk: convprim.conv_backward_weights(ones[..., :1], src=ones, weights_shape=junk, bias=True),
        lambda junk: convprim.conv_backward_weights(ones[..., :1], src=ones, weights_shape=(1, 1, 3), bias=junk),
        lambda junk: testing.fill(spec, junk),
        Primitive,
        convprim.implementations,
        convprim.set_num_threads,
    ]
    for call in calls:
        refused = 0
        for junk in JUNK:
            try:
                call(junk)
            except convprim.Error as error:
                expect_a_cause(error)
                refused += 1
        assert refused > len(JUNK) // 3


def test_problem_strings():
    rng, parsed = random.Random(0), 0
    pieces = ["ic", "oc", "ih", "kh", "sh", "ph", "oh", "dh", "iw", "id", "g", "mb", "n", "_", "-", ".", " ", "x", "²"]
    for _ in range(3000):
        text = list("mb2ic4ih9oc6kh3")
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([rng.randrange(len(text) + 1), len(text)])
            text[at : at + rng.randint(0, 2)] = rng.choice(pieces) + rng.choice(
                ["", "0", "1", "2", "9" * rng.randint(1, 30)]
            )
        with contextlib.suppress(convprim.Error):
            benchdnn.parse("".join(text), rng.random() < 0.3).describe("forward", "float32", "NXC")
            parsed += 1
    assert 50 < parsed < 1500
