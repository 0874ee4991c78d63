import contextlib
import ctypes
import json
import mmap
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import convprim
from convprim import post, testing
from convprim.cli import benchdnn
from convprim.cli.cases import Case, from_row
from convprim.cli.random_problems import random_cases, random_inputs, results
from convprim.cli.repertoires import REPERTOIRES
from convprim_conf.planning import Gpu
from convprim_cpu import rates as cpu_rates

ROOT = Path(__file__).parent.parent
KEPT_REFERENCES, KEPT_REFERENCE_BYTES = 1000, 400 << 20
_references = {}
CPU_AND_CUDA = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FLOATS = ("float32", "float64", "float16", "bfloat16")
BINARY_POST_OPS = ("add", "sub", "mul", "div", "maximum", "minimum")
UNARY_POST_OPS = [
    *(
        getattr(post, name)()
        for name in ["relu", "sigmoid", "tanh", "gelu", "silu", "softplus", "mish", "hardswish", "hardsigmoid"]
    ),
    *(getattr(post, name)() for name in ["abs", "exp", "log", "sqrt", "square", "round"]),
    *(post.leaky_relu(0.125), post.clip(-1, 2), post.linear(0.5, 3), post.gelu("tanh"), post.elu(1.5), post.pow(2.5)),
]
TENSOR_CORES = ("cuda:sm80", "cuda:sm90")
TMA_BOXES = ("cuda:depthwise", "cuda:narrow")
# These take few channels in a group.
SPECIALISTS = ("cpu:depthwise", "cpu:rows", "cuda:direct", "cuda:filter", *TMA_BOXES)
# These take every layer and type.
GENERAL = ["cpu:im2col", "cpu:gemm", "cpu:reference", pytest.param("cuda:simt", marks=pytest.mark.gpu)]
POINTWISE = Case("pointwise", False, (2, 16, 5, 4), (8, 16, 1, 1))
RAGGED = Case("ragged", False, (5, 136, 19, 23), (264, 136, 3, 2), {"padding": ((1, 2), (0, 1)), "stride": (1, 2)})
H100 = Gpu("H100", (9, 0), 132, 232448, 1.98e9, 3.35e12)
CARDS = [
    Gpu("A100", (8, 0), 108, 166912, 1.41e9, 2e12),
    Gpu("GeForce RTX 3090", (8, 6), 82, 101376, 1.7e9, 0.94e12),
    Gpu("GeForce RTX 4090", (8, 9), 128, 101376, 2.52e9, 1e12),
    Gpu("B200", (10, 0), 148, 232448, 1.9e9, 8e12),
    Gpu("GeForce RTX 5090", (12, 0), 170, 101376, 2.4e9, 1.8e12),
]


def hard_cases(large=False):
    rows = map(json.loads, (ROOT / "tests/data/hard_cases.jsonl").read_text().splitlines())
    return [
        (from_row(row, tuple(row["src"])), row["dtype"], row["layout"])
        for row in rows
        if row.get("large", False) == large
    ]


HARD = {case.name: case for case, _, _ in hard_cases()}


def named(value):
    """For `ids`: a case goes by its name."""
    return getattr(value, "name", None)


def random_cases_for(impl, seed, count):
    """Fewer for the kernels that nearly every reshaped layer would compile anew."""
    return random_cases(seed, count // 3 if impl in ("cuda:filter", *TMA_BOXES) else count)


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def lacking(dtype):
    """For `without`."""
    return [name for name, takes in REPERTOIRES.items() if dtype not in takes.dtypes]


def full(spec, value):
    return np.full(spec.shape, value, spec.dtype)


def along_the_row(values, spec):
    """The same values in every channel of a 1D image with the channels last."""
    return np.broadcast_to(np.reshape(values, (1, -1, 1)), spec.shape).astype(spec.dtype, order="C")


def fan_in(desc):
    """The products in each sum of a layer that is not transposed."""
    return desc._problem.geometry.columns


def problem(layer, pass_="forward", dtype="float32", layout="NXC", **keywords):
    """What a planner takes, for a case or a benchdnn string."""
    case = benchdnn.parse(layer) if isinstance(layer, str) else layer
    return case.describe(pass_, dtype, layout, bias=dtype != "int8", impl="cpu:reference", **keywords)._problem


def poisoned(spec):
    """NaN, or -1 for integers."""
    return np.full((*spec.shape, spec.dtype.itemsize), 0xFF, np.uint8).view(spec.dtype)[..., 0]


def between_guard_pages(array, at_end):
    """A copy that touches memory which faults."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        start = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(start, mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def make_out(desc, make):
    """`execute`'s out, with make(spec) for each array."""
    arrays = [make(slot.spec) for slot in desc._problem.slots if slot.written]
    return (*arrays, None)[:2] if desc._problem.pass_ == "backward_weights" else arrays[0]


def dirty_out(desc):
    return make_out(desc, poisoned)


def assert_results_close(actual, expected, context="", **tolerances):
    for got, wanted in zip(results(actual), results(expected), strict=True):
        try:
            testing.assert_close(got, wanted, **tolerances)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{context}") from None


def reference_for(desc, seed):
    """On `random_inputs`. It takes most of a test's time, so the variants that meet one problem share it."""
    key = desc._problem, seed
    if key not in _references:
        kept_bytes = 2 * sum(problem.image_bytes for problem, _ in _references)  # the reference's types are wider
        if len(_references) > KEPT_REFERENCES or kept_bytes > KEPT_REFERENCE_BYTES:
            _references.clear()
        arrays, keywords = random_inputs(desc, seed)
        _references[key] = testing.reference(desc, *arrays, **keywords)
    return _references[key]


def check_against_reference(desc, seed=0, packed=False):
    expected = reference_for(desc, seed)
    arrays, keywords = random_inputs(desc, seed)
    primitive = convprim.Primitive(desc)
    if packed and "weights" in keywords:
        keywords["weights"] = primitive.pack_weights(keywords["weights"])
    elif packed and len(arrays) > 1:
        arrays[1] = primitive.pack_weights(arrays[1])
    if desc.src.device == "cpu":
        keywords.setdefault("out", dirty_out(desc))
    assert_results_close(primitive.execute(*arrays, **keywords), expected, desc.explain())


@contextlib.contextmanager
def check_after_poisoning(desc, keyword="src"):
    """Yields a random input to change, and then checks the results against the reference's.

    That input is `execute`'s argument `keyword`, or its first argument if the pass has no such keyword.
    """
    arrays, keywords = random_inputs(desc)
    yield keywords.get(keyword, arrays[0])
    expected = testing.reference(desc, *arrays, **keywords)
    assert_results_close(convprim.Primitive(desc).execute(*arrays, **keywords), expected, desc.explain())


def errors(desc):
    """The relative error of each result, on random inputs."""
    expected = reference_for(desc, 0)
    arrays, keywords = random_inputs(desc)
    actual = convprim.Primitive(desc).execute(*arrays, **keywords)
    return [testing.relative_error(*pair) for pair in zip(results(actual), results(expected), strict=True)]


def random(*shape, dtype="float32", seed=0):
    return testing.fill(convprim.Spec(shape, dtype), seed=seed)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def peak_bytes(work):
    """Of what Python's allocators see."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_python(script, **variables):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )


def run_example(script, *flags, **variables):
    return subprocess.run([sys.executable, script, *flags], env=os.environ | variables, capture_output=True, text=True)


def set_cpu_rates(monkeypatch, **changes):
    """For every instruction set and processor."""
    for table in (cpu_rates.BY_ISA, cpu_rates.XEON_BY_ISA):
        for name in table:
            monkeypatch.setitem(table, name, table[name]._replace(**changes))
