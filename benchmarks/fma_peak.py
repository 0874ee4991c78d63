"""The CPU's peak in float32, on convprim's threads and instruction set."""

import compiled
from cffi import FFI

import convprim
from convprim.cli import info

TRIES = 20


def peak_gflops() -> float:
    ffi = FFI()
    ffi.cdef("double peak_flops(int vector_bytes, int threads);")
    library = compiled.load(ffi, __file__)
    vector_bytes = 64 if info.describe_cpu()["isa"] == "avx512" else 32
    return float(max(library.peak_flops(vector_bytes, convprim.get_num_threads()) for _ in range(TRIES))) / 1e9
