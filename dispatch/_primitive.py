"""Primitives: a descriptor's plan, compiled and ready to execute."""

from collections.abc import Mapping
from typing import Any

from convprim import _binding
from convprim._arrays import DenseReader, Library, device_ordinal, library_of, stream_handle
from convprim._checked_call import CheckedCalls
from convprim._descriptor import Descriptor
from convprim._packed import PackedWeights
from convprim.conf.abi import ffi
from convprim.conf.errors import ArgumentError
from convprim.conf.problem import BIAS, DST, SRC, WEIGHTS


class Primitive:
    """Compiles and plans once, to execute many times. It is immutable, so threads may share it.

    The arguments of `execute` depend on the descriptor's pass:

        forward:          execute(src, weights, bias=None, *, operands=None, out=None, stream=None, scratchpad=None)
        backward-data:    execute(grad_dst, *, weights, out=None, stream=None, scratchpad=None)
        backward-weights: execute(grad_dst, *, src, out=None, stream=None, scratchpad=None)
    """

    __module__ = "convprim"

    def __init__(self, desc: Descriptor) -> None:
        if not isinstance(desc, Descriptor):
            raise ArgumentError(f"Primitive takes a ConvDesc or a ConvTransposeDesc, not a {type(desc).__name__}")
        self._desc = desc
        executor = {"forward": _Forward, "backward_data": _BackwardData, "backward_weights": _BackwardWeights}
        self._executor: Any = executor[desc._problem.pass_](desc)

    @property
    def desc(self) -> Descriptor:
        return self._desc

    @property
    def execute(self) -> Any:
        """Runs the pass, and returns its result; see the class for the arguments."""
        return self._executor.execute

    def pack_weights(self, weights: Any, *, stream: Any = None) -> PackedWeights:
        """A snapshot of the weights in the kernel's own format, to pass to `execute` in their place."""
        packed: PackedWeights = self._executor.checked.pack(weights, None if stream is None else stream_handle(stream))
        return packed

    def __repr__(self) -> str:
        return f"<Primitive of {self._desc!r}>"

    def __reduce__(self) -> tuple[type, tuple[Descriptor]]:
        return Primitive, (self._desc,)


class _Executor:
    """Sends plain, dense arrays straight to the kernel, and everything else through CheckedCalls."""

    def __init__(self, desc: Descriptor) -> None:
        winner = desc._choice.winner
        self._problem = desc._problem
        self._device = winner.device
        self._ordinal = device_ordinal(winner.device.name)
        self._scratch = winner.conf.scratch
        self._kernel = winner.implementation.build(self._problem, winner.conf, winner.device)
        self.checked = CheckedCalls(desc, self._kernel)
        self._is_timed = desc._verbose >= 2
        self._written = [index for index, slot in enumerate(self._problem.slots) if slot.written]
        self._readers: dict[tuple[Library, bool], DenseReader | None] = {}

    def _run(self, arrays: list[Any], lead: int, stream: Any, scratchpad: Any) -> None:
        """Fills in the results that are None with new arrays like the one in slot `lead`."""
        slots = self._problem.slots
        library = library_of(slots[lead].name, arrays[lead])
        handle = None if stream is None else stream_handle(stream)
        for index in self._written:
            if arrays[index] is None:
                arrays[index] = library.empty(slots[index].spec, arrays[lead], handle)
        if not self._run_dense(library, arrays, handle, scratchpad):
            self.checked.run(arrays, handle, scratchpad)

    def _run_dense(self, library: Library, arrays: list[Any], stream: int | None, scratchpad: Any) -> bool:
        packed = type(arrays[WEIGHTS]) is PackedWeights
        read = self._readers.get((library, packed)) or self._make_reader(library, packed)
        pointers = read and read([arrays[SRC], *arrays[DST:]] if packed else arrays)
        if not pointers:
            return False
        nbytes = self._scratch.nbytes
        if packed:
            block = self.checked.block_of(arrays[WEIGHTS])
            if block is None or WEIGHTS in self._written:
                return False
            pointers.insert(WEIGHTS, block.pointer)
            nbytes = self._scratch.packed_bytes
        if stream is None:
            stream = 0 if self._ordinal < 0 else library.current_stream(self._ordinal)

        if scratchpad is not None:
            buffer = ffi.cast("void*", self.checked.scratchpad_view(scratchpad).address)
            done = self._kernel.run_dense(pointers, packed, buffer, nbytes, stream)
        elif nbytes:
            lease = self._device.lease(nbytes, stream)
            try:
                done = self._kernel.run_dense(pointers, packed, lease.block.pointer, nbytes, stream)
            finally:
                lease.release()
        else:
            done = self._kernel.run_dense(pointers, packed, ffi.NULL, 0, stream)
        if done:
            for index in self._written:
                library.mark_written(arrays[index])
        return done

    def _make_reader(self, library: Library, packed: bool) -> DenseReader | None:
        slots = [slot for index, slot in enumerate(self._problem.slots) if not (packed and index == WEIGHTS)]
        reader = None if self._is_timed else library.dense_reader(slots, self._device.name)
        return self._readers.setdefault((library, packed), reader)


class _Forward(_Executor):
    def execute(
        self,
        src: Any,
        weights: Any,
        bias: Any = None,
        *,
        operands: Mapping[str, Any] | None = None,
        out: Any = None,
        stream: Any = None,
        scratchpad: Any = None,
    ) -> Any:
        """Returns dst."""
        arrays = _binding.forward(self._problem, src, weights, bias, operands, out)
        self._run(arrays, SRC, stream, scratchpad)
        return arrays[DST]


class _BackwardData(_Executor):
    def execute(
        self, grad_dst: Any, *, weights: Any, out: Any = None, stream: Any = None, scratchpad: Any = None
    ) -> Any:
        """Returns grad_src."""
        arrays = [out, weights, grad_dst]
        self._run(arrays, DST, stream, scratchpad)
        return arrays[SRC]


class _BackwardWeights(_Executor):
    def execute(
        self, grad_dst: Any, *, src: Any, out: Any = None, stream: Any = None, scratchpad: Any = None
    ) -> tuple[Any, Any]:
        """Returns (grad_weights, grad_bias or None)."""
        arrays = _binding.backward_weights(self._problem, grad_dst, src, out)
        self._run(arrays, SRC, stream, scratchpad)
        return arrays[WEIGHTS], None if self._problem.bias is None else arrays[BIAS]
