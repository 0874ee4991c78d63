import dataclasses

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, check_against_reference, lacking, random

import convprim
from convprim import ConvDesc, Primitive, Spec, testing
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases
from convprim.cli.repertoires import REPERTOIRES, describe_on
from convprim_conf.problem import PASSES
from convprim_conf.problem.padding import MODES

pytestmark = pytest.mark.without(*(name for name, takes in REPERTOIRES.items() if not takes.padding_mode_passes))

CASES = [
    *(case for case in random_cases(seed=31, count=20) if not case.transposed),
    Case("wider-than-the-image", False, (2, 3, 3, 1), (4, 3, 2, 3), {"padding": ((9, 7), (4, 5)), "stride": (2, 1)}),
    Case("many-boxes", False, (1, 16, 150, 140), (8, 16, 5, 3), {"padding": (2, 1)}),
    Case("split-depth", False, (1, 4, 3, 3), (600, 4, 3, 3), {"padding": 1}),
]


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_reference_crops_and_then_pads_as_numpy_does(mode):
    src, weights = random(2, 3, 6, 4, dtype="float64"), random(5, 3, 3, 2, dtype="float64")
    padded = np.pad(src[:, :, 2:], ((0, 0), (0, 0), (0, 3), (9, 1)), mode)
    result = convprim.conv(
        src, weights, padding=((-2, 3), (9, 1)), padding_mode=mode, stride=(1, 2), impl="cpu:reference"
    )
    testing.assert_close(result, torch.conv2d(torch.tensor(padded), torch.tensor(weights), stride=(1, 2)))


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_references_backward_passes_are_the_adjoints(mode):
    for case in CASES[:8] + CASES[-3:-2]:
        desc = case.describe("forward", "float64", "NCX", padding_mode=mode)
        x, w, g = (testing.fill(spec, seed=seed) for seed, spec in enumerate((desc.src, desc.weights, desc.dst)))
        forward = np.vdot(testing.reference(desc, x, w), g)
        assert np.vdot(testing.reference(desc.backward_data(), g, weights=w), x) == pytest.approx(forward, 1e-10)
        assert np.vdot(testing.reference(desc.backward_weights(), g, src=x)[0], w) == pytest.approx(forward, 1e-10)


@pytest.mark.parametrize("mode", MODES[1:])
def test_every_pass(impl, takes, mode, eager_threads):
    convprim.set_num_threads(3)
    for index, case in enumerate(CASES):
        dtype, layout = "bfloat16" if impl == "cuda:sm80" and index % 3 else "float32", ("NCX", "NXC")[index % 2]
        for pass_ in takes.padding_mode_passes:
            check_against_reference(describe_on(impl, case, pass_, dtype, layout, padding_mode=mode))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES[1:])
def test_a_gpu_finds_a_kernel_for_every_pass_of_16_bit_layers(mode):
    for index, case in enumerate(CASES):
        for pass_ in PASSES:
            layout = ("NCX", "NXC")[index % 2]
            check_against_reference(case.describe(pass_, "bfloat16", layout, padding_mode=mode, backend="cuda"))


@pytest.mark.without(*lacking("uint8"))
def test_with_a_zero_point(impl):
    src, weights = testing.fill(Spec((2, 8, 5), "uint8")), testing.fill(Spec((3, 8, 3), "int8"))
    quant = convprim.Quant(src_zero_point=100)
    desc = ConvDesc(src, weights, padding=2, padding_mode="reflect", quant=quant, dst_dtype="int32", impl=impl)
    assert (Primitive(desc).execute(src, weights) == testing.reference(desc, src, weights)).all()


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
def test_there_is_no_padded_copy(backend):
    case = dataclasses.replace(CASES[-2], src=(8, 16, 2000, 2000))
    for pass_ in PASSES:
        assert (
            case.describe(pass_, "float32", "NXC", padding_mode="reflect", backend=backend).scratchpad_bytes < 64 << 20
        )


def test_a_transposed_convolution_has_none():
    with pytest.raises(convprim.ArgumentError, match="no argument 'padding_mode'"):
        convprim.conv_transpose(random(1, 1, 3), random(1, 1, 3), padding_mode="edge")
