"""A CUDA plan as a C struct, and the calls into the library."""

from typing import Any

from numpy.typing import NDArray

from convprim_conf.problem import BackendError, Problem, round_up
from convprim_conf.runtime import ALIGNMENT, Block, NativeKernel, View, abi
from convprim_gpu.common.conf import CudaConf
from convprim_gpu.reductions import bias_gradient
from convprim_gpu.runtime import nvrtc
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.runtime.library import check, find, lib

EARLY_GRAPHS = (12, 3)  # the first driver whose graphs hold programmatic dependent launches


def load_kernels(
    device: CudaDevice, source: str, conf: CudaConf, sums: str, reduce: str | None, most_shared_bytes: int = 0
) -> dict[str, Any]:
    """By the names of their entries."""
    return {
        "sums": device.function(source, sums, most_shared_bytes),
        "reduce": reduce and device.function(source, reduce),
        "derive": None if conf.derived_offset is None else device.function(source, "derive_weights"),
    }


class CudaKernel(NativeKernel):
    def __init__(
        self,
        problem: Problem,
        conf: CudaConf,
        device: CudaDevice,
        folder: str,
        own: Any,
        kernels: dict[str, Any],
        *held: object,
    ) -> None:
        """`own` is the C struct that the folder's launcher reads, and may point to `held`. See `load_kernels`."""
        self._own = own, held
        bias = None if conf.bias_parts is None else bias_gradient.struct(problem, conf, device)
        fields = kernels | {"launcher": find(f"cp_cuda_{folder}"), "own": own, "bias": bias}
        fields |= {"context": device.context, "reorder": device.reorder_kernels[0]}
        fields["may_start_early"] = device.facts.capability >= (9, 0) and (nvrtc.driver_version() or ()) >= EARLY_GRAPHS
        super().__init__(problem, device, lib, "cuda", conf, **fields)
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
