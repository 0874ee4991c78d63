"""What the kernels of both native libraries share: a plan struct, and the arguments that go with it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from convprim.conf import abi
from convprim.conf.abi import ffi
from convprim.conf.backend import Argument, Device, Kernel
from convprim.conf.errors import BackendError
from convprim.conf.problem import WEIGHTS, Problem, Slot
from convprim.conf.quant import Quant
from convprim.conf.scratchpad import Block
from convprim.conf.spec import Spec
from convprim.conf.view import View

Tables = dict[tuple[str, tuple[float, ...]], Block]  # per-channel values on the device, by field and values
_TABLE_TYPES = {"weights_scale": np.float32, "weights_zero_point": np.int32}


class NativeKernel(Kernel):
    def __init__(self, problem: Problem, device: Device, struct: str, fields: dict[str, Any], execute: Any) -> None:
        self._problem, self._device = problem, device
        self._plan = ffi.new(f"{struct}*", fields | {"problem": abi.problem_struct(problem)})
        self._execute = execute
        self.run_dense = functools.partial(execute, self._plan, ffi.NULL)
        self._tables: Tables = {}
        self._tables = self._set_quant(self._plan, problem.quant or Quant(), 0)

    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        plan, _tables = self._plan_for(quant, stream)
        data: list[Any] = []
        access: list[Any] = []
        for slot, argument in zip(self._problem.slots, arguments, strict=True):
            if isinstance(argument, View):
                data.append(ffi.cast("void*", argument.address))
                access.append(_access(slot, argument))
            else:
                is_packed = isinstance(argument, Block)
                data.append(argument.pointer if isinstance(argument, Block) else ffi.NULL)
                access.append((0, [0] * 5, 0.0 if is_packed else argument))
        self.check(self._execute(plan, access, data, isinstance(arguments[WEIGHTS], Block), scratch, 0, stream))

    def _weights_arguments(self, weights: View) -> tuple[Any, list[Any]]:
        return ffi.cast("void*", weights.address), [_access(self._problem.slots[WEIGHTS], weights)]

    def _plan_for(self, quant: Quant | None, stream: int) -> tuple[Any, Tables]:
        """The plan with a call's own quantisation, and the memory that must live as long as the call."""
        if quant is None:
            return self._plan, self._tables
        plan = ffi.new(ffi.typeof(self._plan), self._plan[0])
        return plan, self._set_quant(plan, quant, stream)

    def _set_quant(self, plan: Any, quant: Quant, stream: int) -> Tables:
        tables: Tables = {}
        fields: dict[str, Any] = {"has_integer_bias": self._problem.has_integer_bias}
        for name, value in vars(quant).items():
            if isinstance(value, tuple):
                tables[name, value] = self._tables.get((name, value)) or self._upload(name, value, stream)
            else:
                fields[name] = value
            if name in _TABLE_TYPES:
                fields[f"{name}s"] = tables[name, value].pointer if isinstance(value, tuple) else ffi.NULL
        plan.problem.quant = fields
        return tables

    def _upload(self, name: str, values: tuple[float, ...], stream: int) -> Block:
        if self._device.is_capturing(stream):
            raise BackendError(f"a captured CUDA graph can't take a new per-channel {name}; give it to the descriptor")
        source = View.of_numpy(np.array(values, _TABLE_TYPES[name]))
        block = self._device.allocate(source.nbytes)
        target = View.dense(abi.address(block.pointer), Spec(source.shape, source.dtype), self._device.name)
        self._device.copy(source, target, stream)
        return block


def _access(slot: Slot, view: View) -> tuple[int, list[int], float]:
    return *abi.access(slot, [stride // view.dtype.itemsize for stride in view.strides]), 0.0
