"""Complex numbers, blocked layouts, accumulation, wide gradients, fpmath and DLPack."""

import re

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, check_against_reference, describe, errors, random

import convprim
from convprim import ConvDesc, Primitive, Spec, post, testing
from convprim.cli.cases import Case, random_cases
from convprim.cli.check import random_inputs
from convprim.conf.problem import PASSES

GENERAL = ["cpu:gemm", "cpu:reference", pytest.param("cuda:simt", marks=pytest.mark.gpu)]
POINTWISE = Case("pointwise", False, (2, 16, 5, 4), (8, 16, 1, 1))


@pytest.mark.parametrize("type_name", ["complex64", "complex128"])
@pytest.mark.parametrize("name", [*GENERAL, "without a BLAS"])
def test_complex(name, type_name, request):
    if name == "without a BLAS":
        request.getfixturevalue("no_blas")
        name = "cpu:gemm"
    for index, case in enumerate([POINTWISE, POINTWISE, *random_cases(seed=42, count=10)]):
        mode = {"padding_mode": "wrap"} if index == 3 and not case.transposed else {}
        for pass_ in PASSES:
            desc = case.describe(pass_, type_name, ("NCX", "NXC")[index % 2], bias=True, impl=name, **mode)
            check_against_reference(desc, packed=index % 3 == 0)


@pytest.mark.parametrize("device", CPU_AND_CUDA)
def test_lazy_conjugates_and_weights_packed_for_another_pass(device):
    src, weights = (torch.tensor(random(*shape, dtype="complex64"), device=device) for shape in ((2, 3, 9), (3, 3, 1)))
    testing.assert_close(convprim.conv(src.conj(), weights), torch.conv1d(src.conj().cpu(), weights.cpu()))
    imaginary = convprim.conv(src.conj().imag, weights.real)
    testing.assert_close(imaginary, torch.conv1d(-src.imag.cpu(), weights.real.cpu()))
    with pytest.raises(convprim.ArgumentError, match="conjugated view"):
        convprim.conv(src, weights, out=torch.empty_like(src).conj())
    desc = ConvDesc(src, weights)
    result = Primitive(desc.backward_data()).execute(src, weights=Primitive(desc).pack_weights(weights))
    testing.assert_close(result, testing.reference(desc.backward_data(), src, weights=weights))


def test_complex_takes_no_post_ops():
    with pytest.raises(convprim.ArgumentError, match="complex64 takes no post_ops"):
        ConvDesc(Spec((1, 1, 3), "complex64"), Spec((1, 1, 3), "complex64"), post_ops=[post.relu()])


def in_blocks(array, block):
    return np.moveaxis(array.reshape(len(array), array.shape[1] // block, block, *array.shape[2:]), 2, -1)


@pytest.mark.parametrize("block", [4, 8, 16, 32, 64])
def test_blocked_layouts(impl, dtype, block):
    rank = {4: 3, 8: 1}.get(block, 2)
    for transposed in (False, True):
        channels = (2 * block, 3 * block) if transposed else (3 * block, 2 * block)
        case = Case("blocked", transposed, (2, 2 * block, *(5, 4, 6)[:rank]), (*channels, *(2,) * rank), {"stride": 2})
        for pass_ in PASSES:
            ops = [post.add("skip"), post.mul("gain", per="channel")] if pass_ == "forward" else []
            plain = case.describe(pass_, dtype, "NCX", bias=True, post_ops=ops, impl=impl)
            desc = plain.replace(src=in_blocks(np.empty(case.src, dtype), block), layout=f"ncx{block}C")
            assert desc.dst.shape == in_blocks(np.empty(plain.dst.shape), block).shape
            check_against_reference(desc, packed=block == 8)


def test_the_reference_reads_blocks_as_documented():
    src, weights = random(2, 8, 5, dtype="float64"), random(12, 8, 3, dtype="float64")
    result = convprim.conv(in_blocks(src, 4), weights, layout="NCX4c", impl="cpu:reference")
    testing.assert_close(result, in_blocks(convprim.conv(src, weights), 4))


@pytest.mark.parametrize("name", GENERAL)
def test_blocked_scratch_accumulation_and_empty_batches(name):
    desc = ConvDesc(Spec((3, 2, 9, 4), "float32"), Spec((8, 8, 3), "float32"), layout="NCX4c", impl=name)
    check_against_reference(desc.backward_data(accumulate=True))
    check_against_reference(desc.replace(src=Spec((0, 2, 9, 4), "float32")).backward_weights())
    assert desc.replace(scratchpad_limit=3000).scratchpad_bytes <= 3000
    with pytest.raises(convprim.UnsupportedError, match="scratchpad_limit=500") as caught:
        desc.replace(scratchpad_limit=500)
    least = int(re.search(r"needs at least (\d+)", str(caught.value))[1])
    check_against_reference(desc.replace(scratchpad_limit=least))


def test_a_blocked_image_is_copied_only_once():
    desc = ConvDesc(Spec((15, 4, 512, 512, 16), "float16"), Spec((64, 64, 3, 3), "float16"), layout="NCX16c", padding=1)
    assert desc.scratchpad_bytes <= (2 * 480 + 256) << 20


@pytest.mark.parametrize(
    ("src", "weights", "message"),
    [
        ((1, 2, 9, 8), (8, 8, 3), r"needs \(N, C / 4, \*X, 4\)"),
        ((1, 2, 9, 4), (6, 8, 3), "multiple of 4 output channels"),
    ],
)
def test_bad_blocks_are_named(src, weights, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        ConvDesc(Spec(src, "float32"), Spec(weights, "float32"), layout="NCX4c")


def test_accumulate(impl, dtype):
    for index, case in enumerate([POINTWISE, *random_cases(seed=43, count=12)]):
        for pass_ in PASSES[1:]:
            if desc := describe(case, pass_, dtype, ("NCX", "NXC")[index % 2], impl, bias=True):
                check_against_reference(getattr(desc, pass_)(accumulate=True))


def test_accumulate_adds_and_needs_out():
    one = np.ones((1, 1, 1), np.float32)
    desc = ConvDesc(one, one, one[0, 0], impl="cpu:reference")
    data, weights = Primitive(desc.backward_data(accumulate=True)), Primitive(desc.backward_weights(accumulate=True))
    assert data.execute(2 * one, weights=3 * one, out=10 * one).item() == 16
    assert [part.item() for part in weights.execute(2 * one, src=3 * one, out=(10 * one, 20 * one[0, 0]))] == [16, 22]
    with pytest.raises(convprim.ArgumentError, match="adds into out, so pass it"):
        data.execute(one, weights=one)
    with pytest.raises(convprim.ArgumentError, match=r"adds into out\[1\]"):
        weights.execute(one, src=one, out=(10 * one, None))


@pytest.mark.parametrize("name", GENERAL)
@pytest.mark.parametrize("type_name", ["float16", "bfloat16"])
def test_float32_gradients_from_16_bit_inputs(name, type_name):
    forward = Case("layer", False, (4, 8, 30, 30), (8, 8, 3, 3)).describe(
        "forward", type_name, "NXC", bias=True, impl=name
    )
    for accumulate in (False, True):
        desc = forward.backward_weights(dtype="float32", accumulate=accumulate)
        arrays, keywords = random_inputs(desc)
        assert [part.dtype for part in Primitive(desc).execute(*arrays, **keywords)] == [np.float32] * 2
        check_against_reference(desc)
    with pytest.raises(convprim.ArgumentError, match="dtype is float64"):
        forward.backward_weights(dtype="float64")


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
@pytest.mark.parametrize(("fpmath", "bound"), [("strict", 3e-7), ("tf32", 1e-3), ("bf16", 8e-3)])
def test_fpmath_bounds_the_rounding(backend, fpmath, bound):
    desc = POINTWISE.describe("forward", "float32", "NXC", fpmath=fpmath, backend=backend)
    assert errors(desc)[0] <= bound


class Foreign:
    """An array of a library that convprim knows only through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


@pytest.mark.parametrize("device", CPU_AND_CUDA)
@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
@pytest.mark.parametrize("torch_dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int8])
def test_dlpack(device, wrap, torch_dtype):
    src, weights = (
        torch.tensor(9 * random(*shape), device=device).to(torch_dtype) for shape in ((2, 9, 20), (4, 8, 3))
    )
    src = src[:, 1:, 1::2]
    result = convprim.conv(wrap(src), wrap(weights))
    assert type(result).__module__ == {"cpu": "numpy", "cuda": "cupy"}[device]
    expected = convprim.conv(src, weights)
    testing.assert_close(result, expected, ulps=0)
    out = torch.zeros_like(expected)
    if wrap is OldForeign:
        with pytest.raises(convprim.ArgumentError, match="read-only"):
            convprim.conv(src, weights, out=wrap(out))
    else:
        convprim.conv(src, weights, out=wrap(out))
        assert torch.equal(out, expected)


def test_dlpack_refusals():
    frozen = np.ones((1, 1, 1), np.float32)
    frozen.flags.writeable = False
    assert convprim.conv(Foreign(frozen), frozen).item() == 1
    with pytest.raises(convprim.ArgumentError, match="read-only"):
        convprim.conv(frozen.copy(), frozen.copy(), out=Foreign(frozen))
    with pytest.raises(convprim.ArgumentError, match="could not be exported"):
        convprim.conv(Foreign(frozen.astype(">f4")), frozen)
