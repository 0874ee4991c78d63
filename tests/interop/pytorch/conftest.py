from collections import namedtuple

import pytest
import torch
from helpers import CPU_AND_CUDA

import convprim

Call = namedtuple("Call", "desc arrays keywords")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=CPU_AND_CUDA)
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def cuda():
    """With TF32 off."""
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    yield "cuda"
    torch.backends.cudnn.allow_tf32 = before


@pytest.fixture
def calls(monkeypatch):
    """Every execution of a primitive."""
    seen = []
    unwatched = convprim.Primitive.execute.fget

    def watched(primitive):
        def execute(*arrays, **keywords):
            seen.append(Call(primitive.desc, arrays, keywords))
            return unwatched(primitive)(*arrays, **keywords)

        return execute

    monkeypatch.setattr(convprim.Primitive, "execute", property(watched))
    return seen
