"""Arrays of libraries that convprim knows only through DLPack."""

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, random

import convprim
from convprim import testing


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
