"""The CUDA implementations: their confs as C structs, and the calls into the library."""

from typing import Any

from convprim.conf import abi
from convprim.conf.backend import Kernel
from convprim.conf.cuda_direct import ConvCudaDirectConf
from convprim.conf.cuda_simt import ConvSimtConf
from convprim.conf.cuda_sm90 import ConvSm90Conf
from convprim.conf.native import NativeKernel
from convprim.conf.problem import Problem
from convprim.conf.scratchpad import Block
from convprim.conf.view import View
from convprim.gpu import sources
from convprim.gpu.device import CudaDevice
from convprim.gpu.library import check, lib


class CudaKernel(NativeKernel):
    def __init__(
        self,
        problem: Problem,
        impl: str,
        conf: ConvSimtConf | ConvSm90Conf | ConvCudaDirectConf,
        device: CudaDevice,
        own: dict[str, Any],
    ) -> None:
        plan = {
            "impl": abi.constant("cp_cuda_impl", impl),
            "context": device.context,
            "reorder": device.reorder_kernels[0],
            "packed_group_stride": conf.packed_strides[0],
            "packed_stride": conf.packed_strides[1:],
            **abi.regions(conf.scratch, ["weights"]),
            impl: own,
        }
        if conf.bias_parts is not None:
            kernels = {
                name: device.function(sources.bias_gradient(problem), f"bias_{name}") for name in ("partials", "total")
            }
            plan["bias"] = {"parts": conf.bias_parts, **kernels, **abi.regions(conf.scratch, ["bias_sums"])}
        super().__init__(problem, device, "cp_cuda_plan", plan, lib.cp_cuda_execute)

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
        "splits": conf.splits,
        "depth_per_split": conf.depth_per_split,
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
        "parts": conf.parts or 0,
        **{name: getattr(conf, name) for name in ("run_shift", "runs", "near_blocks", "threads")},
        **abi.regions(conf.scratch, ["partials"]),
    }
    return CudaKernel(problem, "cuda_direct", conf, device, own)


def sm90(problem: Problem, conf: ConvSm90Conf, device: CudaDevice) -> Kernel:
    source = sources.sm90(problem, conf)
    own = {
        "gemm": device.function(source, "sm90_gemm", conf.shared_bytes),
        "reduce": device.function(source, "sm90_reduce") if conf.splits > 1 else abi.ffi.NULL,
        "axes": conf.windows,
        "store": abi.constant("cp_sm90_store", conf.store),
        "spatial_axes": problem.rank,
        "tile_rows": conf.tile.rows,
        "tile_columns": conf.tile.columns,
        "threads": conf.tile.threads,
        **{name: getattr(conf, name) for name in ("tiles", "blocks", "shared_bytes", "splits", "steps_per_split")},
        **abi.regions(conf.scratch, ("x", "y", "partials")),
    }
    return CudaKernel(problem, "sm90", conf, device, own)
