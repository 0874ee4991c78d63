"""Runs chains of stencils on arrays."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim import _environment
from convprim._arrays import view_of
from convprim._stencil.stencil import Stencil, check_array
from convprim_conf.problem import ArgumentError, UnsupportedError, arguments
from convprim_conf.problem.lazy import lazy
from convprim_conf.runtime import overlap
from convprim_cpu import stencil as host
from convprim_cpu.runtime.processor import facts
from convprim_gpu.runtime.device import open_device
from convprim_gpu.stencil import CudaFilter, Launcher

MOST_KEPT_SHAPES = 32  # by a filter on a GPU
_SUM_TYPES = {"double": "float64", "single": "float32"}


class StencilFilter:
    """Applies chains of stencils to an array, and adds their results.

    Parameters
    ----------
    *chains : sequence of Stencil
        Each starts from src, and stores each stencil's result in the output's type. Only its first has several axes.
    magnitude : bool
        Gives the root of the sum of the results' squares, in place of their sum.
    precision : {"double", "single"}
        Whether weighted sums run in float64, with every product rounded, or in float32.

    Examples
    --------
    >>> blur = [convprim.Stencil([axis], [[0], [1]], [0.5, 0.25], mirror=1, padding_mode="edge") for axis in (0, 1)]
    >>> convprim.StencilFilter(blur)(np.array([[0, 160], [0, 0]], np.uint8)).tolist()
    [[30, 90], [10, 30]]
    """

    def __init__(self, *chains: Sequence[Stencil], magnitude: bool = False, precision: str = "double") -> None:
        self._fill([_chain(one) for one in chains or [[]]], arguments.boolean("magnitude", magnitude), precision)

    def _fill(self, *fields: Any) -> None:
        chains, magnitude, precision = self._fields = fields
        self._sum_type = _SUM_TYPES[arguments.choice("precision", precision, [*_SUM_TYPES])]
        self._chains, self._is_magnitude = [[one._terms for one in chain] for chain in chains], magnitude
        self._least_rank = max(max(one.axes, default=-1) for chain in self._chains for one in chain) + 1
        self._launchers: dict[object, Launcher] = {}
        self._runs_in_place = len(chains) == 1 and len(self._chains[0][0].axes) <= 1

    def __call__(self, src: Any, out: Any = None) -> Any:
        """Filters src. On a GPU, the work goes on CuPy's current stream.

        Parameters
        ----------
        src : NumPy or CuPy array
            Of bool, an integer type, float16, float32 or float64.
        out : array, optional
            Of src's shape and device, and any of those types; by default a new array like src. It may be src itself.
        """
        check_array("src", src)
        if self._least_rank > src.ndim:
            raise ArgumentError(f"a stencil filters axis {self._least_rank - 1}, but src has shape {src.shape}")
        if out is not None:
            _check_out(out, src)
        if not isinstance(src, np.ndarray):
            cupy = sys.modules["cupy"]
            if src.data.device_id == cupy.cuda.runtime.getDevice():
                return self._run_on_gpu(cupy, src, out)
            with src.device:
                return self._run_on_gpu(cupy, src, out)
        kernel, filter_ = _kernel(self._sum_type, _environment.fingerprint()), self._host_filter
        if not _is_plain(src):
            src = src.astype(src.dtype.newbyteorder("="), order="C")
        if out is None:
            result = out = np.empty(src.shape, src.dtype)
        else:
            result = out if _is_plain(out) else np.empty(out.shape, out.dtype.newbyteorder("="))
            if np.may_share_memory(src, result) and _is_entangled(src, result, self._runs_in_place):
                src = src.copy()
        if src.size:
            filter_.apply(kernel, src, result)
        if result is not out:
            out[...] = result
        return out

    def _run_on_gpu(self, cupy: Any, src: Any, out: Any) -> Any:
        filter_, shape = self._cuda_filter, src.shape
        weights = [one if one.flags.c_contiguous else one.copy() for one in filter_.weights]
        if out is None:
            out = cupy.ndarray(shape, src.dtype)
        else:
            src, *weights = (one.copy() if cupy.may_share_memory(one, out) else one for one in (src, *weights))
        images = [src, out, *[cupy.ndarray(shape, out.dtype) for _ in range(filter_.spares)]]
        key = src.data.device_id, shape, src.strides, out.strides, src.dtype, out.dtype
        launch = self._launchers.get(key) or self._add_launcher(key, images)
        launch([one.data.ptr for one in images + weights], cupy.cuda.get_current_stream().ptr)
        return out

    def _add_launcher(self, key: object, images: list[Any]) -> Launcher:
        for weights in self._cuda_filter.weights:
            _check_device("weights", weights, images[0])
        if not images[0].size:
            return lambda arrays, stream: None
        device = open_device(f"cuda:{images[0].data.device_id}")
        device.cache_folder = _environment.read().cache_folder
        if len(self._launchers) >= MOST_KEPT_SHAPES:
            self._launchers.clear()
        return self._launchers.setdefault(key, self._cuda_filter.launcher(device, images))

    @lazy
    def _host_filter(self) -> host.HostFilter:
        if any(one.has_weights_on_gpu for chain in self._chains for one in chain):
            raise ArgumentError("a stencil's weights are on a GPU but src is on cpu; move one of them")
        return host.HostFilter(self._chains, self._is_magnitude)

    @lazy
    def _cuda_filter(self) -> CudaFilter:
        return CudaFilter(self._chains, self._is_magnitude, self._sum_type)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._fields

    def __setstate__(self, fields: tuple[Any, ...]) -> None:
        self._fill(*fields)


def _chain(stencils: Sequence[Stencil]) -> tuple[Stencil, ...]:
    if not isinstance(stencils, (list, tuple)) or not stencils:
        raise ArgumentError(f"a chain must be a list of one Stencil or more, not {stencils!r}")
    for place, one in enumerate(stencils):
        if not isinstance(one, Stencil):
            raise ArgumentError(f"a chain must hold only Stencils, not {one!r}")
        if place and len(one._terms.axes) > 1:
            raise UnsupportedError("only a chain's first stencil may have several axes, since the others run in place")
    return tuple(stencils)


def _check_device(name: str, array: Any, src: Any) -> None:
    own, wanted = ("cpu" if isinstance(one, np.ndarray) else f"cuda:{one.data.device_id}" for one in (array, src))
    if own != wanted:
        raise ArgumentError(f"{name} is on {own} but src is on {wanted}; move one of them")


def _check_out(out: Any, src: Any) -> None:
    check_array("out", out)
    _check_device("out", out, src)
    if out.shape != src.shape:
        raise ArgumentError(f"out has shape {out.shape} but src has {src.shape}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ArgumentError("out is read-only; pass a writable array")
    if not out.flags.c_contiguous and overlap.overlaps_itself(view_of("out", out)):
        raise ArgumentError(f"out overlaps itself (strides {out.strides}); pass a copy")


def _is_plain(array: NDArray[Any]) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _is_entangled(src: NDArray[Any], out: NDArray[Any], runs_in_place: bool) -> bool:
    views = view_of("src", src), view_of("out", out)
    return not runs_in_place if overlap.same_elements(*views) else overlap.overlap(*views)


@functools.lru_cache(maxsize=4)
def _kernel(sum_type: str, _variables: object) -> Any:
    return host.kernel_for(sum_type, facts(_environment.read().max_cpu_isa).isa)
