"""The quick way to execute: plain, dense arrays go straight to the kernel. Each Python call here costs."""

import inspect
from collections.abc import Mapping
from typing import Any

from numpy import ndarray

from convprim import _binding
from convprim._arrays import DenseReader, Library, device_ordinal, library_of, scratchpad_array, view_of
from convprim._checked_call import CheckedCalls
from convprim._descriptor import Descriptor
from convprim._packed import PackedWeights
from convprim._streams import stream_handle
from convprim_conf.problem import BIAS, DST, SRC, WEIGHTS, ArgumentError, Quant, nbytes
from convprim_conf.problem.arguments import reject_unknown
from convprim_conf.runtime import ffi
from convprim_conf.runtime.abi import NEEDS_CHECKS, OUT_OF_MEMORY


class Executor:
    """Whatever is not plainly right goes to CheckedCalls, which runs it or says what is wrong."""

    lead = SRC  # new results are like the array in this slot

    def __init__(self, desc: Descriptor) -> None:
        winner = desc._choice.winner
        self._problem = desc._problem
        self._device: Any = winner.device
        self._ordinal = device_ordinal(winner.device.name)
        self._scratch = winner.scratch
        self._kernel = winner.build(self._problem)
        self.checked = CheckedCalls(desc, self._kernel)
        needs_checks = desc._verbose >= 2 or (self._problem.scatters and self._ordinal < 0)
        self._run_dense: Any = None if needs_checks else self._kernel.run_dense
        self._numpy_kernel: Any = None if needs_checks else self._kernel.run_numpy
        self._pool = winner.device.pool
        self._call_bytes = sum(nbytes(slot.spec) for slot in self._problem.slots)
        self._has_no_extras = len(self._problem.slots) == BIAS
        self._written = [index for index, slot in enumerate(self._problem.slots) if slot.written]
        # By the type of the leading array: its library, and a reader for calls without and with packed weights.
        self._routes: dict[type, tuple[Library, DenseReader | None, DenseReader | None]] = {}

    def _run(self, arrays: list[Any], stream: Any, scratchpad: Any, quant: Any = None) -> None:
        """Replaces the results that are None with new arrays."""
        lead = arrays[self.lead]
        if stream is not None:
            stream = stream_handle(stream)
        if type(lead) is ndarray and self._numpy_kernel and quant is None and self._run_numpy(arrays, scratchpad):
            return
        library, read, read_packed = self._routes.get(type(lead)) or self._add_route(lead)
        for index in self._written:
            if arrays[index] is None:
                if self._problem.accumulate:
                    raise ArgumentError(f"accumulate=True adds into {self._problem.slots[index].name}, so pass it")
                if self._ordinal >= 0 and (in_flight := self._device.in_flight).holds_much():
                    in_flight.make_room(library.current_stream(self._ordinal) if stream is None else stream)
                arrays[index] = library.empty(self._problem.slots[index].spec, lead, stream)

        weights = arrays[WEIGHTS]
        packed = type(weights) is PackedWeights
        if not packed:
            pointers, needed = read and read(arrays), self._scratch.unpacked_bytes
        elif read_packed and weights.key == self.checked.packed_key and (pointers := read_packed(arrays)):
            pointers[WEIGHTS], needed = weights.block.pointer, self._scratch.packed_bytes
        else:
            pointers = None
        if scratchpad is not None:
            scratchpad = scratchpad_array(scratchpad)
            if type(library_of("scratchpad", scratchpad)) is not type(library):
                pointers = None
        if not pointers or quant is not None:
            return self.checked.run(arrays, stream, scratchpad, quant)

        handle = 0 if self._ordinal < 0 else library.current_stream(self._ordinal)
        leaves_current = stream is not None and stream != handle and self._ordinal >= 0  # see Streams
        if leaves_current:
            self._device.order(handle, stream)
            handle = stream
        if scratchpad is not None:
            buffer = self.checked.as_scratchpad(library.view("scratchpad", scratchpad))
            status = self._run_dense(pointers, packed, ffi.cast("void*", buffer.address), needed, handle)
        elif needed:
            pool = self._pool(handle)
            block = pool.take(needed)
            status = self._run_dense(pointers, packed, block.pointer, needed, handle)
            pool.give_back(block)
        else:
            status = self._run_dense(pointers, packed, ffi.NULL, 0, handle)
        if leaves_current:
            self._device.in_flight.hold((arrays, scratchpad), self._call_bytes, handle)
        if status == NEEDS_CHECKS:
            return self.checked.run(arrays, stream, scratchpad, quant)
        if status:
            self._kernel.check(status)
        if library.mark_written:
            for index in self._written:
                library.mark_written(arrays[index])

    def _run_numpy(self, arrays: list[Any], scratchpad: Any, least_bytes: int = 0) -> bool:
        """Whether it ran."""
        weights, packed, needed = arrays[WEIGHTS], 0, self._scratch.unpacked_bytes
        if type(weights) is PackedWeights and weights.block and weights.key == self.checked.packed_key:
            packed, needed = weights.block.address, self._scratch.packed_bytes
        if scratchpad is not None:
            scratchpad = scratchpad_array(scratchpad)
            if not isinstance(scratchpad, ndarray):
                return False
            buffer = self.checked.as_scratchpad(view_of("scratchpad", scratchpad))
            status = self._numpy_kernel(arrays, packed, buffer.address, needed)
        elif needed := least_bytes or needed:
            pool = self._pool(0)
            block = pool.take(needed)
            status = self._numpy_kernel(arrays, packed, block.address, needed)
            pool.give_back(block)
        else:
            status = self._numpy_kernel(arrays, packed, 0, 0)
        if status == OUT_OF_MEMORY:
            return scratchpad is None and not least_bytes and self._run_numpy(arrays, None, self._scratch.view_bytes)
        if status and status != NEEDS_CHECKS:
            self._kernel.check(status)
        return not status

    def _reject(self, unknown: dict[str, Any]) -> None:
        known = inspect.signature(self.execute).parameters.keys() - {"unknown"}  # type: ignore[attr-defined]
        reject_unknown(unknown, sorted(known), f"{self._problem.pass_}'s execute")

    def _add_route(self, lead: Any) -> tuple[Library, DenseReader | None, DenseReader | None]:
        slots = dict(enumerate(self._problem.slots))
        library = library_of(slots[self.lead].name, lead)
        read = read_packed = None
        if self._run_dense:
            read = library.dense_reader(slots, self._device.name)
            if self.checked.packed_key is not None:
                del slots[WEIGHTS]
                read_packed = library.dense_reader(slots, self._device.name)
        return self._routes.setdefault(type(lead), (library, read, read_packed))


class Forward(Executor):
    def execute(
        self,
        src: Any,
        weights: Any,
        bias: Any = None,
        *,
        operands: Mapping[str, Any] | None = None,
        quant: Quant | None = None,
        out: Any = None,
        scatter: Any = None,
        stream: Any = None,
        scratchpad: Any = None,
        **unknown: Any,
    ) -> Any:
        """Runs the descriptor's pass. The arguments and the result depend on that pass::

            execute(src, weights, bias=None, *, operands, quant, out, scatter, stream, scratchpad) -> dst
            execute(grad_dst, *, weights, out, stream, scratchpad) -> grad_src
            execute(grad_dst, *, src, out, stream, scratchpad) -> (grad_weights, grad_bias or None)

        Parameters
        ----------
        src, weights, bias, grad_dst : NumPy, CuPy, PyTorch or DLPack array
            As the descriptor says; grad_dst is like its dst. The weights may come from `pack_weights`.
        operands : dict, optional
            The array for each name that the post-ops use.
        quant : Quant, optional
            Replaces the descriptor's for this call.
        out : array, or a pair for backward-weights, optional
            Receives the result. By default that is a new array of src's kind, or grad_dst's for backward-data.
        scatter : integer array, optional
            With `scatter_rows`, the row of `out` for each output pixel, as (N, *output size). Negative drops the pixel.
        stream : CuPy or PyTorch stream, or a handle, optional
            The CUDA stream to work on; by default the current one.
        scratchpad : byte buffer, optional
            Temporary memory of `desc.scratchpad_bytes`; by default it is borrowed from a pool.

        Examples
        --------
        >>> x, w = np.array([[[1.0, 2, 3, 4]]]), np.ones((1, 1, 2))
        >>> convprim.Primitive(convprim.ConvDesc(x, w)).execute(x, w)
        array([[[3., 5., 7.]]])
        """
        if unknown:
            self._reject(unknown)
        if self._has_no_extras and bias is None and operands is None and scatter is None:
            arrays = [src, weights, out]
        else:
            arrays = _binding.forward(self._problem, src, weights, bias, operands, out, scatter)
        self._run(arrays, stream, scratchpad, quant)
        return arrays[DST]


class BackwardData(Executor):
    lead = DST

    def execute(
        self,
        grad_dst: Any,
        *,
        weights: Any,
        out: Any = None,
        stream: Any = None,
        scratchpad: Any = None,
        **unknown: Any,
    ) -> Any:
        if unknown:
            self._reject(unknown)
        arrays = [out, weights, grad_dst]
        self._run(arrays, stream, scratchpad)
        return arrays[SRC]


class BackwardWeights(Executor):
    def execute(
        self, grad_dst: Any, *, src: Any, out: Any = None, stream: Any = None, scratchpad: Any = None, **unknown: Any
    ) -> tuple[Any, Any]:
        if unknown:
            self._reject(unknown)
        arrays = _binding.backward_weights(self._problem, grad_dst, src, out)
        self._run(arrays, stream, scratchpad)
        return arrays[WEIGHTS], None if self._problem.bias is None else arrays[BIAS]


BackwardData.execute.__doc__ = BackwardWeights.execute.__doc__ = Forward.execute.__doc__
BY_PASS: dict[str, Any] = {"forward": Forward, "backward_data": BackwardData, "backward_weights": BackwardWeights}
