"""Each implementation's params.h, which Python and the compilers both read."""

import re

import pytest
from gpu_helpers import BY_NAME, KERNEL_FILES

from convprim_conf.runtime import abi, ffi
from convprim_gpu.runtime import headers, kernel_cache, nvrtc
from convprim_gpu.runtime.library import find

FOLDERS = [name.removeprefix("cuda:") for name in BY_NAME]


@pytest.mark.parametrize("folder", FOLDERS)
def test_python_and_nvrtc_agree_on_the_structs(folder):
    headers.declare(f"{folder}/params.h")
    source = f'#include "convprim_gpu/{folder}/params.h"\n'
    included = kernel_cache.headers(source)
    texts = (re.split("// Python reads no further|#ifndef", text)[0] for text in included.values())
    for name in re.findall(r"struct (\w+) \{", "".join(texts)):
        source += f"static_assert(sizeof(convprim::{name}) == {ffi.sizeof(name)});\n"
    nvrtc.compile_cubin(source, included, kernel_cache.options((8, 0)))


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_implementation_exports_its_launcher_and_keeps_its_params(folder):
    assert find(f"cp_cuda_{folder}") != ffi.NULL
    for file in KERNEL_FILES:
        if f"convprim_gpu/{folder}/params.h" in kernel_cache.headers(f'#include "{file}"'):
            assert file.startswith(f"convprim_gpu/{folder}/")


@pytest.mark.parametrize("value", [1, 2, 3, 7, 64, 1000, 2**31 + 1, 2**62 + 5])
def test_a_divisor_divides_exactly(value):
    headers.declare("filter/params.h")
    params = abi.new("FilterParams", None, tiles=(), channels=value)
    by = params.channels
    for count in (0, value - 1, value, value + 1, 2**63 - 1):
        assert 2 * count * by.multiplier >> 64 + by.shift == count // value
