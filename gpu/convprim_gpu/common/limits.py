"""What the hardware and the kernels' index types allow, for all CUDA planners."""

from typing import NamedTuple

from convprim_conf.planning.machine import Gpu
from convprim_conf.planning.plan import require
from convprim_conf.problem.dtypes import BYTES, FLOAT32, HALVES
from convprim_conf.problem.geometry import Geometry
from convprim_conf.problem.problem import Problem

MAX_BLOCKS = 2**31 - 1
MAX_NARROW_COORDINATE = 2**29
MAX_TMA_STRIDE = 8
CACHE_LINE_BYTES = 128
RESERVED_SHARED_BYTES = 1024  # that the system takes for each block


class Cards(NamedTuple):
    """Those that an implementation runs on."""

    name: str
    least_capability: tuple[int, int]
    and_later: bool = True

    def include(self, gpu: Gpu) -> bool:
        return gpu.capability >= self.least_capability if self.and_later else gpu.capability == self.least_capability

    def require(self, gpu: Gpu) -> None:
        require(self.include(gpu), f"needs {self.name}, which {gpu.name} is not")


ALL_CARDS = Cards("a GPU", (0, 0))
AMPERE_AND_LATER = Cards("a GPU of compute capability 8.0 or more", (8, 0))
HOPPER = Cards("a Hopper GPU", (9, 0), and_later=False)


def require_one_operand_type(problem: Problem) -> None:
    require(
        problem.pass_ == "forward" or problem.dst.dtype == problem.src.dtype,
        f"needs grad_dst in {problem.src.dtype} like the other operand, not in {problem.dst.dtype}",
    )


def require_tensor_core_types(problem: Problem) -> None:
    require(problem.src.dtype in (FLOAT32, *HALVES, *BYTES), f"has no tensor-core form of {problem.src.dtype}")
    require_one_operand_type(problem)


def require_tma_strides(g: Geometry) -> None:
    require(max(g.stride) <= MAX_TMA_STRIDE, f"TMA takes strides up to {MAX_TMA_STRIDE}, not {max(g.stride)}")


def resident_by_memory(gpu: Gpu, shared_bytes: int) -> int:
    """How many such blocks a multiprocessor holds."""
    return (gpu.shared_bytes + RESERVED_SHARED_BYTES) // (shared_bytes + RESERVED_SHARED_BYTES)


def coordinate_bound(g: Geometry) -> int:
    """A bound on every coordinate that a kernel forms."""
    axes = zip(g.x_size, g.y_size, g.taps, g.stride, g.dilation, g.pad, strict=True)
    return int(max(x + y * stride + taps * dilation + abs(pad) for x, y, taps, stride, dilation, pad in axes))
