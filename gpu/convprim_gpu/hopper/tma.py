"""What Hopper's tensor memory accelerator asks of an image."""

from convprim_conf.planning import require
from convprim_conf.problem import Geometry, Problem, round_up
from convprim_conf.runtime import sizes_in

_HEADER = sizes_in("convprim_gpu/hopper/params.h")
WARPGROUP, LINE_ALIGNMENT, MAX_STRIDE = _HEADER["kWarpgroup"], _HEADER["kMapAlignment"], _HEADER["kMostMapStride"]


def require_tma_strides(g: Geometry) -> None:
    require(max(g.stride) <= MAX_STRIDE, f"TMA takes strides up to {MAX_STRIDE}, not {max(g.stride)}")


def pixel_bytes(problem: Problem) -> dict[str, int]:
    g, x, y = problem.geometry, problem.x, problem.y
    return {"x": g.groups * g.x_channels * x.dtype.itemsize, "y": g.groups * g.y_channels * y.dtype.itemsize}


def padded_image_bytes(problem: Problem) -> dict[str, int]:
    """Of x and y, channels last with aligned lines."""
    pixels = {"x": problem.geometry.x_pixels, "y": problem.geometry.y_pixels}
    return {name: pixels[name] * round_up(size, LINE_ALIGNMENT) for name, size in pixel_bytes(problem).items()}
