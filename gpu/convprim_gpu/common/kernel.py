"""A CUDA plan as a C struct, and the calls into the library."""

from typing import Any

from numpy.typing import NDArray

from convprim_conf.problem import BackendError, Problem, round_up
from convprim_conf.runtime import ALIGNMENT, Block, NativeKernel, View, abi
from convprim_gpu.reductions import bias_gradient
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.runtime.library import check, lib


class CudaKernel(NativeKernel):
    def __init__(
        self, problem: Problem, impl: str, conf: Any, device: CudaDevice, source: str, **own: dict[str, Any]
    ) -> None:
        offset = getattr(conf, "derived_offset", None)
        super().__init__(
            problem,
            device,
            "cp_cuda_plan",
            conf,
            lib.cp_cuda_execute,
            impl=impl,
            context=device.context,
            reorder=device.reorder_kernels[0],
            packed_group_stride=conf.packed_strides[0],
            packed_stride=conf.packed_strides[1:],
            derive=None if offset is None else device.function(source, "derive_weights"),
            derived_offset=offset,
            bias=None if conf.bias_parts is None else bias_gradient.struct(problem, conf, device),
            **dict.fromkeys(("simt", "sm80", "sm90", "cuda_direct", "filter", "boxes")) | own,
        )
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
