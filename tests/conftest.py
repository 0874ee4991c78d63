import collections
import os

import numpy as np
import pytest

import convprim
from convprim.cli.repertoires import REPERTOIRES
from convprim_conf.planning import isa_family
from convprim_cpu.runtime.processor import BEST_ISA, USABLE_ISAS
from convprim_gpu.fft import cufft
from convprim_gpu.runtime import nvrtc

SWEEP_PARTS = 3
ISAS = isa_family(BEST_ISA)
ON_EVERY_ISA = ("cpu:im2col", "cpu:direct")  # the other CPU implementations meet each one in their own files
VARIANTS = [
    *(pytest.param((impl, isa), id=f"{impl}-{isa}") for impl in ON_EVERY_ISA for isa in ISAS),
    *(
        pytest.param((impl, BEST_ISA), id=impl)
        if impl.startswith("cpu")
        else pytest.param((impl, None), id=impl, marks=pytest.mark.gpu(impl))
        for impl in REPERTOIRES
        if impl not in ON_EVERY_ISA
    ),
]


def pytest_addoption(parser):
    parser.addoption("--sweep", default="0", help=f"'all', or a number that picks one of a sweep's {SWEEP_PARTS} parts")


def pytest_collection_modifyitems(config, items):
    parts = sweep_parts(items)
    chosen = config.getoption("sweep")
    names_cases = config.getoption("lf", False) or any("::" in argument for argument in config.args)
    wanted = range(SWEEP_PARTS) if chosen == "all" or names_cases else [int(chosen) % SWEEP_PARTS]
    left_out = {item for item in items if cannot_take(item) or parts.get(item, wanted[0]) not in wanted}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def sweep_parts(items):
    """Deals each sweep's cases out diagonally, so that a part meets every value of each parameter if it can."""
    seen, parts = collections.defaultdict(list), {}
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("gpu"):
            diagonal = 0
            for marker in item.iter_markers("parametrize"):
                names = marker.args[0].split(",") if isinstance(marker.args[0], str) else marker.args[0]
                values, value = seen[item.function, names[0]], [item.callspec.params[name] for name in names]
                values += [value] * (value not in values)
                diagonal += values.index(value)
            parts[item] = diagonal % SWEEP_PARTS
    return parts


def cannot_take(item):
    """Whether `without` names the test's variant, or the variant lacks the test's `type_name` or `layout`."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if not isinstance(given.get("impl"), tuple):
        return False
    name, _ = given["impl"]
    takes = REPERTOIRES[name]
    return (
        any(name in marker.args for marker in item.iter_markers("without"))
        or given.get("type_name") not in (None, *takes.dtypes)
        or given.get("layout") not in (None, *takes.layouts)
    )


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        available = convprim.implementations("cuda")
        if not available:
            pytest.skip("needs a CUDA device and NVRTC")
        for name in marker.args:
            if name not in available:
                pytest.skip(f"this GPU can't run {name}")


@pytest.fixture(autouse=True, scope="session")
def cufft_for_plans():
    """Without a GPU nothing calls it, so plans need only believe that it is there."""
    with pytest.MonkeyPatch.context() as patch:
        if nvrtc.driver_version() is None:
            patch.setattr(cufft, "library", object)
        yield


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CONVPRIM_") and name != "CONVPRIM_CACHE_DIR"]:
        monkeypatch.delenv(name)
    before = convprim.get_num_threads()
    convprim.set_num_threads(2)
    yield
    convprim.set_num_threads(before)


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVPRIM_CACHE_DIR", str(tmp_path))


def cap_isa(isa, monkeypatch):
    if isa not in USABLE_ISAS:
        pytest.skip(f"this CPU lacks {isa}")
    monkeypatch.setenv("CONVPRIM_MAX_CPU_ISA", isa)


@pytest.fixture(params=[*ISAS, *["xeon"] * ("avx512" in ISAS)])
def isa(request, monkeypatch):
    """Each instruction set with its usual rates, and AVX-512 with a Xeon's, whoever made this processor."""
    monkeypatch.setattr("convprim_cpu.runtime.processor.IS_XEON", request.param == "xeon")
    cap_isa("avx512" if request.param == "xeon" else request.param, monkeypatch)
    convprim.clear_cache()  # whose key can't tell the rates apart
    yield request.param
    convprim.clear_cache()


@pytest.fixture(params=VARIANTS)
def impl(request, monkeypatch):
    """Each implementation but the reference, named alone, so that it raises if it declines."""
    name, isa = request.param
    if isa is not None:
        cap_isa(isa, monkeypatch)
    return name


@pytest.fixture
def takes(impl):
    return REPERTOIRES[impl]


@pytest.fixture
def dtype(takes):
    return takes.dtypes[0]


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def xp(impl, request):
    """The array library of `impl`'s device."""
    return request.getfixturevalue("cupy") if impl.startswith("cuda") else np


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture(params=[*ISAS, pytest.param("cupy", marks=pytest.mark.gpu)])
def library_on_each_isa(request, monkeypatch):
    if request.param not in ISAS:
        return pytest.importorskip(request.param)
    cap_isa(request.param, monkeypatch)
    return np


@pytest.fixture
def eager_threads(monkeypatch):
    """Plans use every thread, however small the problem."""
    monkeypatch.setattr("convprim_cpu.rates.Rates.useful_threads", lambda self, cpu, seconds: cpu.threads)
