"""Scattered output: each pixel's channels go to the row that an index picks."""

import pickle

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, GENERAL, peak_bytes, random

import convprim
from convprim import ConvDesc, ConvTransposeDesc, Primitive, Quant, Spec, post, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases

TUNED = ["cpu:direct", pytest.param("cuda:simt", marks=pytest.mark.gpu)]


def to_device(name, array):
    return pytest.importorskip("cupy").asarray(array) if name.startswith("cuda") else array


def channels_last(dst, layout):
    if layout.endswith("c"):
        dst = np.moveaxis(dst, 1, -2)
        return dst.reshape(*dst.shape[:-2], -1)
    return dst if layout == "NXC" else np.moveaxis(dst, 1, -1)


def check_against_dense(dense, exactly=False):
    """The dense reference, put into place pixel by pixel. A third of the pixels are dropped."""
    slots = [slot for slot in dense._problem.slots if slot.is_read]
    given = {slot.name: testing.fill(Spec(slot.spec.shape, slot.spec.dtype), seed=i) for i, slot in enumerate(slots)}
    arrays = [given["src"], given["weights"], given.get("bias")]
    operands = {slot.operand: given[slot.name] for slot in slots if slot.operand}
    pixels = channels_last(testing.reference(dense, *arrays, operands=operands), dense._problem.layout)
    count = pixels[..., 0].size
    indices = np.random.default_rng(0).permutation(count + 5)[:count].reshape(pixels.shape[:-1]) - count // 3
    desc = dense.replace(scatter_rows=count + 5)
    before = testing.fill(Spec((count + 5, pixels.shape[-1]), desc.dst.dtype))
    expected, is_named = before.astype(pixels.dtype), np.isin(np.arange(count + 5), indices)
    for pixel in np.ndindex(indices.shape):
        if indices[pixel] >= 0:
            expected[indices[pixel]] = pixels[pixel]
    assert (testing.reference(desc, *arrays, operands=operands, out=before, scatter=indices) == expected).all()

    rows = before.copy()
    assert Primitive(desc).execute(*arrays, operands=operands, out=rows, scatter=indices) is rows
    assert (rows[~is_named] == before[~is_named]).all()
    testing.assert_close(rows[is_named], expected[is_named], **({"ulps": 0} if exactly else {}))
    return desc


@pytest.mark.parametrize("name", ["cpu:direct", *GENERAL])
def test_random_problems(name, eager_threads):
    chains = ([], [post.relu()], [post.add("skip"), post.mul("gate", per="sample_channel"), post.silu()])
    for index, case in enumerate(random_cases(seed=13, count=12)):
        dtype, layout = ("float32", "bfloat16", "float64")[index % 3], ("NCX", "NXC")[index % 2]
        dense = case.describe("forward", dtype, layout, bias=index % 4 > 0, post_ops=chains[index // 4], impl=name)
        assert check_against_dense(dense).impl == name


@pytest.mark.parametrize(
    ("name", "weights", "groups"),
    [
        ("cpu:direct", (80, 24, 3, 3), 1),
        ("cpu:depthwise", (24, 1, 3, 3), 24),
        ("cpu:depthwise", (24, 1, 5, 5), 24),
        ("cpu:rows", (3, 24, 3, 3), 1),
        ("cpu:rows", (1, 24, 3, 3), 1),
        ("cpu:winograd", (32, 24, 3, 3), 1),
    ],
)
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_every_tuned_cpu_kernel(name, weights, groups, layout, isa):
    case = Case("layer", False, (2, 24, 19, 37), weights, {"groups": groups, "padding": 1})
    check_against_dense(case.describe("forward", "float32", layout, bias=True, impl=name, algorithm="auto"))


@pytest.mark.gpu
def test_a_sum_that_is_split_over_blocks():
    case = Case("deep", False, (1, 2048, 4, 4), (24, 2048, 3, 3))
    assert check_against_dense(case.describe("forward", "float32", "NXC", bias=True, impl="cuda:simt")).conf.splits > 1


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_other_types_and_a_blocked_layout(backend):
    def describe(src, dtype, weights_dtype=None, **keywords):
        return ConvDesc(Spec(src, dtype), Spec((16, 8, 3), weights_dtype or dtype), backend=backend, **keywords)

    check_against_dense(describe((2, 8, 21), "complex64"))
    check_against_dense(describe((2, 8, 21), "uint8", "int8"), exactly=True)
    quant = Quant(src_zero_point=3, weights_scale=[2**-9] * 16, dst_zero_point=-4)
    check_against_dense(
        describe((2, 21, 8), "uint8", "int8", layout="NXC", quant=quant, dst_dtype="int8"), exactly=True
    )
    check_against_dense(describe((2, 2, 21, 4), "float32", layout="NCX4c", post_ops=[post.add("skip")]))


def identity_layer(name, rows):
    """Pixel p of sample n gives 10 n + p + 1 in channel 0, and its negative in channel 1."""
    src = np.float32([[[1, 2, 3]], [[11, 12, 13]]])
    src, weights = to_device(name, src), to_device(name, np.float32([[[1]], [[-1]]]))
    return lambda out, indices: convprim.conv(src, weights, scatter_rows=rows, out=out, scatter=indices, impl=name)


@pytest.mark.parametrize("name", TUNED)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_any_integer_type_and_any_strides(name, dtype):
    last = 200 if dtype != "int8" else 100  # as an int8, 200 would be negative
    indices = np.array([[last, 0, 5], [3, 1, 2]], dtype)
    expected = np.zeros(300)
    expected[indices] = [[1, 2, 3], [11, 12, 13]]
    if indices.dtype.kind == "i":
        indices[1, 1:], expected[1:3] = (-1, np.iinfo(dtype).min), 0
    memory = to_device(name, np.zeros((4, 300), np.float32))
    identity_layer(name, 300)(memory[::2].T, to_device(name, np.ascontiguousarray(indices.T)).T)
    testing.assert_close(memory, [expected, 0 * expected, -expected, 0 * expected], ulps=0)


def test_indices_that_are_byte_swapped_or_a_tensor():
    for indices in (np.array([[5, 4, 3], [2, 1, -1]], ">i4"), torch.tensor([[5, 4, 3], [2, 1, -1]])):
        rows = identity_layer("cpu:direct", 6)(np.zeros((6, 2), np.float32), indices)
        assert rows[:, 0].tolist() == [0, 12, 11, 3, 2, 1]


@pytest.mark.parametrize("name", ["cpu:reference", *TUNED])
def test_each_element_of_a_repeated_row_comes_from_one_of_its_pixels(name):
    out, indices = to_device(name, np.zeros((3, 2), np.float32)), to_device(name, np.array([[0, 0, 2], [0, -1, -1]]))
    first, second, third = identity_layer(name, 3)(out, indices).tolist()
    assert {first[0], -first[1]} <= {1, 2, 11} and (second, third) == ([0, 0], [3, -3])


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_an_index_past_the_rows_raises_on_the_host_before_any_write(backend):
    src, rows = random(2, 1, 3), np.zeros((6, 1), np.float32)
    indices = np.array([[0, 1, 2], [3, 6, 4]])
    with pytest.raises(convprim.ArgumentError, match=r"scatter has 6 at \(1, 1\), but out has only 6 rows"):
        convprim.conv(src, src[:1, :, :1], scatter_rows=6, out=rows, scatter=indices, backend=backend)
    assert not rows.any()


@pytest.mark.gpu
def test_an_index_past_the_rows_is_dropped_on_a_gpu_and_a_graph_captures_it(cupy):
    run, memory = identity_layer("cuda:simt", 3), cupy.zeros((9, 2), np.float32)
    indices = cupy.array([[3, 2**32, 1], [2**62, 0, -(2**63)]])
    run(memory[3:6], indices)
    assert memory[:, 0].tolist() == [0, 0, 0, 12, 3, 0, 0, 0, 0]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        run(memory[3:6], indices)
        graph = stream.end_capture()
        indices[0, 0] = 2
        graph.launch(stream)
        assert memory[:, 0].tolist() == [0, 0, 0, 12, 3, 1, 0, 0, 0]


@pytest.mark.parametrize("name", TUNED)
def test_an_empty_batch_and_no_rows(name):
    weights, rows = random(2, 1, 1), np.ones((4, 2), np.float32)
    convprim.conv(random(0, 1, 3), weights, scatter_rows=4, out=rows, scatter=np.zeros((0, 3), int), impl=name)
    convprim.conv(random(1, 1, 3), weights, scatter_rows=0, out=rows[:0], scatter=np.full((1, 3), -1), impl=name)
    assert (rows == 1).all()


@pytest.mark.parametrize("name", TUNED)
def test_there_is_no_full_size_temporary(name):
    src, weights = to_device(name, random(8, 128, 128, 4)), to_device(name, random(64, 4, 1, 1))
    indices = to_device(name, np.arange(8 * 128 * 128, dtype=np.int32).reshape(8, 128, 128))
    rows = to_device(name, np.zeros((indices.size, 64), np.float32))
    primitive = Primitive(ConvDesc(src, weights, layout="NXC", scatter_rows=len(rows), impl=name))
    convprim.clear_cache()
    peak = peak_bytes(lambda: primitive.execute(src, weights, out=rows, scatter=indices))
    assert max(peak, primitive.desc.scratchpad_bytes) < rows.nbytes / 10
    testing.assert_close(rows, convprim.conv(src, weights, layout="NXC", impl=name).reshape(rows.shape), ulps=0)


def test_a_pickle_keeps_the_rows():
    desc = ConvTransposeDesc(Spec((1, 2, 5), "float32"), Spec((2, 3, 2), "float32"), stride=2, scatter_rows=11)
    assert "scatter to 11 rows" in repr(pickle.loads(pickle.dumps(desc)))
    assert b"scatter" not in pickle.dumps(desc.replace(scatter_rows=None))


def test_bad_arguments_are_named():
    src, weights, rows, indices = random(2, 1, 3), random(2, 1, 1), np.zeros((6, 2), np.float32), np.zeros((2, 3), int)
    for keywords, message in (
        ({"out": None}, r"needs out= of shape \(6, 2\)"),
        ({"scatter": None}, r"scatter= of \(2, 3\)"),
        ({"scatter_rows": None}, "without scatter_rows"),
        ({"scatter_rows": -1}, "at least 0"),
        ({"scatter_rows": 7}, r"out has shape \(6, 2\)"),
        ({"scatter": indices.ravel()}, r"scatter has shape \(6,\)"),
        ({"scatter": indices.astype(float)}, "must hold integers"),
        ({"scatter": indices.astype(bool)}, "must hold integers"),
        ({"scatter": rows.view(np.int64).reshape(2, 3)}, "out overlaps scatter"),
        ({"post_ops": [post.add("skip")], "operands": {"skip": rows.reshape(2, 2, 3)}}, "out overlaps operands"),
    ):
        with pytest.raises(convprim.ArgumentError, match=message):
            convprim.conv(src, weights, **{"scatter_rows": 6, "out": rows, "scatter": indices} | keywords)
    assert not rows.any()
    with pytest.raises(convprim.ArgumentError, match="only the forward pass scatters"):
        ConvDesc(src, weights, scatter_rows=6).backward_data()
    with pytest.raises(convprim.UnsupportedError, match=r"2\*\*44"):
        ConvDesc(src, weights, scatter_rows=2**63)
