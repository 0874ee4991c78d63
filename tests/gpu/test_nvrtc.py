"""Which NVRTC is loaded, and what it compiles for."""

import importlib.metadata
import os
import sys

import pytest
from helpers import run_python

import convprim
from convprim_gpu.runtime import device as gpus
from convprim_gpu.runtime import kernel_cache, nvrtc

NOTHING = 'extern "C" __global__ void nothing() {}'
WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


def library_in_wheel(major):
    try:
        files = importlib.metadata.files(WHEELS[major])
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {WHEELS[major]}")
    return next(str(file.locate()) for file in files if file.name == f"libnvrtc.so.{major}")


def pretend(monkeypatch, *, driver, version, knows=()):
    monkeypatch.setattr(nvrtc, "driver_version", lambda: driver)
    monkeypatch.setattr(nvrtc, "_version_of", lambda library: version)
    monkeypatch.setattr(nvrtc, "capabilities", lambda: knows)


@pytest.fixture(autouse=True)
def loaded_nvrtc():
    """So that what a test pretends doesn't decide the library for the others."""
    nvrtc.version()


@pytest.mark.parametrize(
    ("driver", "loaded_before", "expected"),
    [((12, 0), None, 12), ((12, 8), 13, 12), ((13, 0), None, 13), ((13, 0), 12, 13), (None, None, 13)],
    ids=str,
)
def test_the_driver_chooses_between_two(driver, loaded_before, expected):
    libraries = {major: library_in_wheel(major) for major in WHEELS}
    result = run_python(f"""
        import ctypes
        from convprim_gpu.runtime import kernel_cache
        from convprim_gpu.runtime import nvrtc
        if {loaded_before}:
            ctypes.CDLL({libraries}[{loaded_before}], ctypes.RTLD_GLOBAL)  # as PyTorch and CuPy do
        nvrtc.driver_version = lambda: {driver}
        print(nvrtc.version()[0], b"nothing" in kernel_cache.cubin({NOTHING!r}, (8, 0), None))
    """)
    assert result.stdout.split() == [str(expected), "True"], result.stderr


@pytest.mark.parametrize(
    ("driver", "version", "advice"),
    [
        ((12, 8), (13, 0), "NVRTC 13.0 is too new .* CUDA 12.8; install convprim with its cuda12 extra"),
        ((12, 8), (12, 3), "NVRTC 12.3 is older than 12.4.*; install convprim with"),
        ((11, 8), (12, 4), "CUDA 11.8; update it to CUDA 12"),
    ],
)
def test_an_unusable_nvrtc_names_the_fix(driver, version, advice, monkeypatch):
    pretend(monkeypatch, driver=driver, version=version)
    with pytest.raises(convprim.BackendError, match=advice):
        nvrtc._library.__wrapped__()


@pytest.mark.parametrize(
    ("card", "driver", "expected"),
    [
        ((8, 6), (12, 0), "sm_86"),  # machine code suits an older driver too
        ((9, 0), (12, 4), "sm_90a"),
        ((8, 9), (12, 4), "compute_86"),
        ((12, 0), (13, 0), "compute_90"),  # PTX for 90a would run on nothing later
    ],
)
def test_the_target_is_the_card_or_the_nearest_older_one(card, driver, expected, monkeypatch):
    pretend(monkeypatch, driver=driver, version=(12, 4), knows=[(7, 5), (8, 6), (9, 0)])
    assert kernel_cache.target(card) == expected


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        ((6, 1), "capability 6.1, and the kernels need 7.0; use backend='cpu'"),
        ((7, 5), "NVRTC 13.2 no longer compiles .* 7.5; install an older NVRTC"),
        ((9, 0), "can't read its PTX; update the driver to CUDA 13.2"),
    ],
)
def test_a_card_without_a_target_names_the_fix(card, advice, monkeypatch):
    pretend(monkeypatch, driver=(13, 0), version=(13, 2), knows=[(6, 1), (8, 0)])
    with pytest.raises(convprim.BackendError, match=advice):
        kernel_cache.target(card)


def test_ptx_keeps_its_nul_through_the_cache(tmp_path, monkeypatch):
    pretend(monkeypatch, driver=None, version=nvrtc.version(), knows=[(8, 0)])
    compiled, read = (kernel_cache.cubin(NOTHING, (8, 6), tmp_path) for _ in range(2))
    assert b".target sm_80\n" in compiled and compiled.endswith(b"\0") and read == compiled


@pytest.mark.gpu
def test_the_driver_reports_one_version(cupy):
    major, minor = nvrtc.driver_version()
    assert 1000 * major + 10 * minor == cupy.cuda.runtime.driverGetVersion()


@pytest.mark.gpu
def test_a_card_that_is_too_old_offers_nothing():
    result = run_python("""
        import convprim
        from convprim_gpu.runtime import kernel_cache
        kernel_cache.OLDEST_CARD = (99, 0)
        print(convprim.implementations("cuda"))
    """)
    assert result.stdout == "[]\n", result.stderr


@pytest.mark.gpu("cuda:sm80")
def test_an_unknown_card_runs_on_ptx(tmp_path):
    card = gpus.open_device(gpus.current_name()).facts.capability
    if card == (8, 0) or nvrtc.version() > nvrtc.driver_version():
        pytest.skip("needs a card after the first Ampere, and a driver that reads this NVRTC's PTX")
    older = [one for one in nvrtc.capabilities() if one < card]
    # In a process of its own, since loaded kernels stay loaded.
    result = run_python(
        f"""
        from helpers import check_against_reference
        from convprim.cli import benchdnn
        from convprim_conf.problem.problem import PASSES
        from convprim_gpu.runtime import nvrtc
        nvrtc.capabilities = lambda: {older}
        for impl, dtype, layer in [
            ("cuda:simt", "float32", "mb2ic24ih14oc40kh3ph1"),
            ("cuda:sm80", "bfloat16", "mb2ic24ih14oc40kh3ph1"),
            ("cuda:direct", "float16", "g4ic4ih30oc4kh3"),
        ]:
            for pass_ in PASSES:
                check_against_reference(benchdnn.parse(layer).describe(pass_, dtype, "NXC", bias=True, impl=impl))
        """,
        CONVPRIM_CACHE_DIR=str(tmp_path),
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    assert result.returncode == 0, result.stderr
    kernels = [path.read_bytes() for path in tmp_path.rglob("*.cubin")]
    assert len(kernels) >= 9 and all(b".target sm_%d%d\n" % max(older) in kernel for kernel in kernels)
