import os

import numpy as np
import pytest
from helpers import SPECIALISTS, TENSOR_CORES

import convprim
from convprim.conf.machine import ISAS
from convprim.cpu import blas
from convprim.cpu.library import BEST_ISA

VARIANTS = [
    *(pytest.param((impl, isa), id=f"{impl}-{isa}") for impl in ("cpu:gemm", "cpu:direct") for isa in ISAS),
    *(pytest.param((impl, BEST_ISA), id=impl) for impl in ("cpu:depthwise", "cpu:rows")),
    *(
        pytest.param((impl, None), id=impl, marks=pytest.mark.gpu(impl))
        for impl in ("cuda:simt", *TENSOR_CORES, "cuda:direct", "cuda:filter", "cuda:depthwise", "cuda:narrow")
    ),
]


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        marker = item.get_closest_marker("without")
        return marker and "impl" in item.fixturenames and item.callspec.params["impl"][0] in marker.args

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        available = convprim.implementations("cuda")
        if not available:
            pytest.skip("needs a CUDA device and NVRTC")
        for name in marker.args:
            if name not in available:
                pytest.skip(f"this GPU can't run {name}")


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CONVPRIM_") and name != "CONVPRIM_CACHE_DIR"]:
        monkeypatch.delenv(name)
    before = convprim.get_num_threads()
    convprim.set_num_threads(2)
    yield
    convprim.set_num_threads(before)


def cap_isa(isa, monkeypatch):
    if ISAS.index(isa) > ISAS.index(BEST_ISA):
        pytest.skip(f"this CPU lacks {isa}")
    monkeypatch.setenv("CONVPRIM_MAX_CPU_ISA", isa)


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    cap_isa(request.param, monkeypatch)


@pytest.fixture(params=VARIANTS)
def impl(request, monkeypatch):
    """Each of VARIANTS, which leaves out Winograd and the reference. A specialist comes with a fallback."""
    name, isa = request.param
    if isa is not None:
        cap_isa(isa, monkeypatch)
    return f"{name},{'cpu:gemm' if isa else 'cuda:simt'}" if name in SPECIALISTS else name


@pytest.fixture
def impl_or_simt(impl):
    """For tests with a layer that `cuda:sm90` declines."""
    return "cuda:sm90,cuda:simt" if impl == "cuda:sm90" else impl


@pytest.fixture
def dtype(impl):
    """A type that `impl` takes."""
    return "bfloat16" if impl.startswith((*TENSOR_CORES, "cuda:narrow")) else "float32"


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def xp(impl, request):
    """The array library of `impl`'s device."""
    return request.getfixturevalue("cupy") if impl.startswith("cuda") else np


@pytest.fixture
def eager_threads(monkeypatch):
    """Plans use every thread, however small the problem."""
    monkeypatch.setattr("convprim.conf.machine.Cpu.useful_threads", lambda self, seconds: self.threads)


@pytest.fixture
def no_blas():
    """`cpu:gemm` runs the library's own microkernel."""
    found = blas.connect()
    blas.use(None)
    yield
    blas.use(found)
