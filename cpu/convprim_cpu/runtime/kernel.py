"""A CPU plan as a C struct, and the calls into the library."""

from typing import Any

import numpy as np

from convprim_conf.problem import Problem, Slot
from convprim_conf.runtime import Block, NativeKernel, View, address
from convprim_cpu.runtime.device import HOST
from convprim_cpu.runtime.library import bind_numpy, check, find, lib


class CpuKernel(NativeKernel):
    def __init__(self, problem: Problem, name: str, conf: Any, own: Any, *held: object) -> None:
        """`name` is the one in CP_KERNEL, and `own` the C struct that its function takes, which may point to `held`."""
        self._own, variant = (own, held), f"{'Integer' if problem.wide.kind == 'i' else problem.wide}_{conf.isa}"
        bias_kernel = find(f"cp_bias_gradient_{variant}") if conf.bias_parts else None
        kernels = {"kernel": find(f"cp_{name}_{variant}"), "bias_kernel": bias_kernel}
        super().__init__(problem, HOST, lib, "cpu", conf, kernel_conf=own, **kernels)
        self._view_bytes = conf.scratch.view_bytes
        self.take_arrays(problem.slots)

    def take_arrays(self, slots: tuple[Slot, ...]) -> None:
        """From now on, as these describe them. They may have more unit axes than the problem's."""
        self._slots = slots
        specs, axes = tuple((slot.spec.shape, slot.spec.dtype) for slot in slots), tuple(slot.axes for slot in slots)
        self.run_numpy = bind_numpy((address(self._plan), specs, axes, self._view_bytes, np.ndarray, "dtype"))

    def check(self, status: int) -> None:
        check(status)

    def pack(self, weights: View, target: Block, stream: int) -> None:
        lib.cp_cpu_pack(self._plan, *self._weights_arguments(weights), target.pointer)
