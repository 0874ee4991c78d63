"""A primitive as a C function."""

import threading
from dataclasses import dataclass, field
from typing import Any

from convprim._executor import Executor
from convprim._packed import PackedWeights
from convprim_conf.problem import WEIGHTS
from convprim_conf.runtime import NativeKernel, address, ffi

_last_failure = threading.local()


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """From `Primitive.entry_point`. `address` is that of a `cp_entry_point`, which lives as long as this object."""

    address: int
    scratch_bytes: int
    _owners: tuple[object, ...] = field(repr=False)


def entry_point(executor: Executor, weights: PackedWeights | None) -> EntryPoint:
    kernel, problem, scratch = executor._kernel, executor._problem, executor._scratch
    is_at_home = all(slot.spec.device == executor._device.name for slot in problem.slots)
    fields: dict[str, Any] = {"scratch_bytes": scratch.unpacked_bytes if is_at_home else 0}
    kept: object = weights
    if executor._run_dense and is_at_home and isinstance(kernel, NativeKernel):
        fields |= kernel.entry_point
        if weights and weights.block:
            kept = weights.block  # and not the snapshot
            fields |= {"packed_weights": weights.block.pointer, "scratch_bytes": scratch.packed_bytes}
    else:

        def run(_: Any, arrays: Any, memory: Any, where: int) -> Any:
            addresses: list[Any] = [address(arrays[index]) for index in range(len(problem.slots))]
            if weights:
                addresses[WEIGHTS] = weights
            try:
                executor.checked.run_at(addresses, address(memory), struct.scratch_bytes, where)
            except BaseException as error:  # none can cross C
                _last_failure.message = ffi.new("char[]", f"{type(error).__name__}: {error}".encode())
                return _last_failure.message
            return ffi.NULL

        fields["run"] = ffi.callback(dict(ffi.typeof("cp_entry_point").fields)["run"].type, run)
    struct = ffi.new("cp_entry_point*", fields)
    return EntryPoint(address(struct), struct.scratch_bytes, (struct, fields["run"], executor, kept))
