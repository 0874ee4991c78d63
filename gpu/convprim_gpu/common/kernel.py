"""The CUDA implementations: their confs as C structs, and the calls into the library."""

from typing import Any

from numpy.typing import NDArray

from convprim_conf.planning.plan import Conf
from convprim_conf.problem.dtypes import FLOAT32
from convprim_conf.problem.errors import BackendError
from convprim_conf.problem.geometry import round_up
from convprim_conf.problem.problem import Problem
from convprim_conf.runtime import abi
from convprim_conf.runtime.allocator import Block
from convprim_conf.runtime.backend import Kernel
from convprim_conf.runtime.native import NativeKernel
from convprim_conf.runtime.scratchpad import ALIGNMENT
from convprim_conf.runtime.view import View
from convprim_gpu.common import source as sources
from convprim_gpu.depthwise.planner import ConvDepthwiseConf
from convprim_gpu.direct.planner import ConvCudaDirectConf
from convprim_gpu.filter.planner import ConvFilterConf
from convprim_gpu.hopper.boxes import ConvBoxesConf
from convprim_gpu.narrow.planner import ConvNarrowConf
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.runtime.library import check, lib
from convprim_gpu.simt.planner import ConvSimtConf
from convprim_gpu.sm80.planner import ConvSm80Conf
from convprim_gpu.sm90.planner import ConvSm90Conf


class CudaKernel(NativeKernel):
    def __init__(
        self,
        problem: Problem,
        impl: str,
        conf: ConvSimtConf | ConvSm80Conf | ConvSm90Conf | ConvCudaDirectConf | ConvFilterConf | ConvBoxesConf,
        device: CudaDevice,
        own: dict[str, Any],
        derived: dict[str, Any] | None = None,
    ) -> None:
        plan = {
            "impl": abi.constant("cp_cuda_impl", impl),
            "context": device.context,
            "reorder": device.reorder_kernels[0],
            "packed_group_stride": conf.packed_strides[0],
            "packed_stride": conf.packed_strides[1:],
            **abi.regions(conf.scratch, ["weights", "derived"]),
            **(derived or {}),
            "boxes" if isinstance(conf, ConvBoxesConf) else impl: own,
        }
        if conf.bias_parts is not None:
            kernels = {
                name: device.function(sources.bias_gradient(problem), f"bias_{name}") for name in ("partials", "total")
            }
            plan["bias"] = {"parts": conf.bias_parts, **kernels, **abi.regions(conf.scratch, ["bias_sums"])}
        super().__init__(problem, device, "cp_cuda_plan", plan, lib.cp_cuda_execute)
        self._gpu, self._regions = device, {region.name: region.offset for region in conf.scratch.regions}

    def _call_table(self, name: str, values: NDArray[Any], scratch: Any, stream: int) -> Block:
        if name not in self._regions:
            if self._gpu.is_capturing(stream):
                raise BackendError(
                    f"scratchpad_limit leaves a captured graph no room for a new per-channel {name}; raise it"
                )
            return self._gpu.upload(values)
        target = round_up(abi.address(scratch), ALIGNMENT) + self._regions[name]
        self._gpu.write(values, target, stream)
        return Block(abi.ffi.cast("void*", target), values.nbytes)

    def check(self, status: int) -> None:
        check(status)

    def pack(self, weights: View, target: Block, stream: int) -> None:
        check(lib.cp_cuda_pack(self._plan, *self._weights_arguments(weights), target.pointer, stream))


def simt(problem: Problem, conf: ConvSimtConf, device: CudaDevice) -> Kernel:
    source = sources.simt(problem, conf)
    own = {
        "gemm": device.function(source, "simt_gemm"),
        "reduce": device.function(source, "simt_reduce"),
        "tile_rows": conf.tile.rows,
        "tile_columns": conf.tile.columns,
        **_given(conf, "splits depth_per_split"),
        **abi.regions(conf.scratch, ["partials"]),
    }
    return CudaKernel(problem, "simt", conf, device, own)


def direct(problem: Problem, conf: ConvCudaDirectConf, device: CudaDevice) -> Kernel:
    source = sources.direct(problem, conf)
    own = {
        "sums": device.function(source, "direct_sums"),
        "reduce": device.function(source, "direct_reduce") if conf.parts else abi.ffi.NULL,
        "in_vector": conf.block.in_vector,
        "out_vector": conf.block.out_vector,
        **_given(conf, "parts run_shift runs near_blocks threads"),
        **abi.regions(conf.scratch, ["partials"]),
    }
    return CudaKernel(problem, "cuda_direct", conf, device, own)


def filter_planes(problem: Problem, conf: ConvFilterConf, device: CudaDevice) -> Kernel:
    own = {"sums": device.function(sources.filter_planes(problem, conf), "filter_sums"), "tiles": conf.tiles}
    return CudaKernel(problem, "filter", conf, device, own)


def sm80(problem: Problem, conf: ConvSm80Conf, device: CudaDevice) -> Kernel:
    source = sources.sm80(problem, conf)
    own = {
        # Plans that differ in shared memory share the kernel, so it is allowed the most.
        "gemm": device.function(source, "sm80_gemm", device.facts.shared_bytes - conf.static_bytes),
        "warp_columns": 8 * conf.warps.column_tiles,
        "column_warps": conf.warps.columns,
        "depth_warps": conf.warps.depths,
        "threads": 32 * conf.warps.total,
        **_given(
            conf,
            "bands patch y_patch box bundle_groups block_bundles out_vector stage_bytes tables shared_bytes splits",
        ),
        **_given(conf, "bundle_columns column_tiles row_tiles chunks chunk_steps blocks"),
        **abi.regions(conf.scratch, ["partials"]),
    }
    if problem.pass_ == "backward_weights":
        own["reduce"] = device.function(source, "weights_reduce")
    return CudaKernel(problem, "sm80", conf, device, own, _derived(source, conf.derived_offset, device))


def sm90(problem: Problem, conf: ConvSm90Conf, device: CudaDevice) -> Kernel:
    source = sources.sm90(problem, conf)
    own = {
        "gemm": device.function(source, "sm90_gemm", conf.shared_bytes),
        "reduce": device.function(source, "weights_reduce") if conf.reduces else abi.ffi.NULL,
        "split_ahead": device.function(source, "split_ahead") if conf.splits_ahead else abi.ffi.NULL,
        "axes": conf.windows,
        "store": abi.constant("cp_sm90_store", conf.store),
        "rounds_to_tf32": problem.src.dtype == FLOAT32 and not conf.limbs,
        "spatial_axes": problem.rank,
        "tile_rows": conf.tile.rows,
        "tile_columns": conf.tile.columns,
        **_given(conf, "limbs stage_depth tiles tiles_per_turn threads blocks shared_bytes splits slide"),
        **_given(conf, "tail_row_tiles tail_splits padded_plane"),
        **abi.regions(conf.scratch, ("x", "y", "y_limbs", "partials")),
    }
    return CudaKernel(problem, "sm90", conf, device, own, _derived(source, conf.derived_offset, device))


def depthwise(problem: Problem, conf: ConvDepthwiseConf, device: CudaDevice) -> Kernel:
    own = _over_boxes(sources.depthwise(problem, conf), conf, device)
    return CudaKernel(problem, "cuda_depthwise", conf, device, own)


def narrow(problem: Problem, conf: ConvNarrowConf, device: CudaDevice) -> Kernel:
    source = sources.narrow(problem, conf)
    own = _over_boxes(source, conf, device) | {
        "bundle_outputs": conf.bundles.outputs,
        "bundle_columns": conf.bundles.columns,
    }
    return CudaKernel(problem, "narrow", conf, device, own, _derived(source, conf.derived_offset, device))


def _over_boxes(source: str, conf: ConvBoxesConf, device: CudaDevice) -> dict[str, Any]:
    return {
        # Plans that differ in shared memory share the kernel, so it is allowed the most.
        "sums": device.function(source, "box_sums", device.facts.shared_bytes),
        "reduce": device.function(source, "weights_reduce") if conf.y_load else abi.ffi.NULL,
        "windows": [(window.rows, window.step, window.first) for window in conf.windows],
        **_given(conf, "image_load y_load box job slices depth_taps splits teams stages stage_bytes"),
        **_given(conf, "threads shared_bytes out_vector"),
        **abi.regions(conf.scratch, ("x", "y", "partials")),
    }


def _given(conf: Conf, names: str) -> dict[str, Any]:
    """The fields that keep their names in the C struct, less those that this pass lacks."""
    return {name: value for name in names.split() if (value := getattr(conf, name)) is not None}


def _derived(source: str, offset: int | None, device: CudaDevice) -> dict[str, Any]:
    return {} if offset is None else {"derive": device.function(source, "derive_weights"), "derived_offset": offset}
