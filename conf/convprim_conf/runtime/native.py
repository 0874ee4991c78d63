"""What the kernels of both native libraries share: a plan struct, and the arguments that go with it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim_conf.problem import PER_CHANNEL_TYPES, WEIGHTS, Problem, Quant, Slot
from convprim_conf.runtime import abi
from convprim_conf.runtime.abi import ffi
from convprim_conf.runtime.allocator import Block
from convprim_conf.runtime.backend import Argument, Device, Kernel
from convprim_conf.runtime.view import View

Tables = dict[tuple[str, tuple[float, ...]], Block]  # per-channel values on the device, by field and values


class NativeKernel(Kernel):
    def __init__(self, problem: Problem, device: Device, lib: Any, backend: str, conf: Any, **given: Any) -> None:
        self._problem, self._device, self._slots = problem, device, problem.slots
        self._plan = abi.new(f"cp_{backend}_plan", conf, problem=abi.problem_struct(problem), **given)
        self._execute = getattr(lib, f"cp_{backend}_execute")
        self.run_dense = functools.partial(self._execute, self._plan, ffi.NULL)
        self.entry_point = {"run": getattr(lib, f"cp_{backend}_enter"), "plan": self._plan}
        self._tables: Tables = {}
        self._tables = self._set_quant(self._plan, problem.quant or Quant(), lambda _, values: device.upload(values))

    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        plan, _tables = self._plan_for(quant, scratch, stream)
        packed = isinstance(arguments[WEIGHTS], Block)
        self.check(self._execute(plan, *self._arrays(arguments), packed, scratch, 0, stream))

    def _arrays(self, arguments: Sequence[Argument]) -> tuple[list[Any], list[Any]]:
        """Each slot's `cp_access`, and its address."""
        data: list[Any] = []
        access: list[Any] = []
        for slot, argument in zip(self._slots, arguments, strict=True):
            if isinstance(argument, View):
                data.append(ffi.cast("void*", argument.address))
                access.append(_access(slot, argument))
            else:
                is_packed = isinstance(argument, Block)
                data.append(argument.pointer if isinstance(argument, Block) else ffi.NULL)
                access.append({} if is_packed else {"value": argument})
        return access, data

    def _weights_arguments(self, weights: View) -> tuple[Any, list[Any]]:
        return ffi.cast("void*", weights.address), [_access(self._slots[WEIGHTS], weights)]

    def _plan_for(self, quant: Quant | None, scratch: Any, stream: int) -> tuple[Any, Tables]:
        """The plan with a call's own quantisation, and the memory that must live as long as the call."""
        if quant is None:
            return self._plan, self._tables
        plan = ffi.new(ffi.typeof(self._plan), self._plan[0])
        return plan, self._set_quant(plan, quant, lambda name, values: self._call_table(name, values, scratch, stream))

    def _set_quant(self, plan: Any, quant: Quant, place: Callable[[str, NDArray[Any]], Block]) -> Tables:
        tables: Tables = {}
        fields: dict[str, Any] = {"has_integer_bias": self._problem.has_integer_bias}
        for name, value in vars(quant).items():
            if isinstance(value, tuple):
                known = self._tables.get((name, value))
                tables[name, value] = known or place(name, np.array(value, PER_CHANNEL_TYPES[name]))
            else:
                fields[name] = value
            if name in PER_CHANNEL_TYPES:
                fields[f"{name}s"] = tables[name, value].pointer if isinstance(value, tuple) else ffi.NULL
        plan.problem.quant = fields
        return tables

    def _call_table(self, name: str, values: NDArray[Any], scratch: Any, stream: int) -> Block:
        """Where the kernel can read a call's own per-channel values."""
        return self._device.upload(values)


def _access(slot: Slot, view: View) -> dict[str, Any]:
    return abi.access(slot, [stride // view.dtype.itemsize for stride in view.strides], view.dtype)
