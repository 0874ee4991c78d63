from collections import namedtuple

import pytest
import torch
from helpers import CPU_AND_CUDA

from convprim.interop.torch import _layers, _report
from convprim.interop.torch.native import lib
from convprim_conf.runtime import ffi

Call = namedtuple("Call", "desc copies is_packed")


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


class Calls:
    """The calls that have run a primitive, as the native kernels count them."""

    def clear(self):
        lib.cpt_drop(0)
        self._captured = {layer.id: layer.call_count for layer in _report.layers()}

    def __iter__(self):
        for layer in _report.layers():
            if layer.state == lib.CPT_OURS:
                copies = [one.slot for one in layer.plan.arrays[0 : layer.plan.array_count] if one.use == lib.CPT_COPY]
                is_packed = bool(ffi.cast("cp_entry_point*", layer.plan.entry_point).packed_weights)
                call = Call(_layers.notes[layer.id].desc, copies, is_packed)
                yield from [call] * (layer.call_count - self._captured.get(layer.id, 0))

    def __len__(self):
        return sum(1 for _ in self)


@pytest.fixture
def calls():
    seen = Calls()
    seen.clear()
    return seen
