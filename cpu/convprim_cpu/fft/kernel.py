"""Overlap-save: transforms each block of the padded image, multiplies by the filter's spectrum, and goes back."""

import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convprim_conf.problem import WEIGHTS, Problem, Quant, Slot, ceil_div
from convprim_conf.runtime import ALIGNMENT, Argument, View, abi, address, ffi
from convprim_cpu.fft.planner import ConvFftConf, spectra_of_block
from convprim_cpu.fft.team import run_tasks
from convprim_cpu.runtime.kernel import CpuKernel

abi.declare(Path(__file__).with_name("blocks.h"))
Array: TypeAlias = NDArray[Any]
# Under its default norm, NumPy transforms float32 by way of float64.
_NORM: Any = "ortho"


class FftKernel(CpuKernel):
    """Python transforms the blocks, which native code fills and stores."""

    def __init__(self, problem: Problem, conf: ConvFftConf, device: object) -> None:
        super().__init__(problem, "fft_blocks", conf, None)
        self._conf, self.run_dense = conf, None

    def take_arrays(self, slots: tuple[Slot, ...]) -> None:
        self._slots = slots  # and no quick form

    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        access, data = self._arrays(arguments)
        arrays = ffi.new("cp_access[]", access), ffi.new("void*[]", data)

        def move(blocks: Array, are_results: bool, channel: int, first: int) -> None:
            plan, sides = ffi.new(ffi.typeof(self._plan), self._plan[0]), (self._conf.block, self._conf.kept)
            own = ffi.new("cp_fft_blocks*", (ffi.from_buffer(blocks), are_results, channel, first, len(blocks), *sides))
            plan.kernel_conf = own
            self.check(self._execute(plan, *arrays, False, ffi.NULL, 0, stream))

        slot, view = self._slots[WEIGHTS], arguments[WEIGHTS]
        assert isinstance(view, View)
        weights = view.as_numpy().transpose([axis for axis in slot.axes if axis is not None])
        weights = weights[tuple(None if axis is None else slice(None) for axis in slot.axes)]
        _Call(self._problem, self._conf, np.flip(weights, (2, 3, 4) if slot.flipped else ()), move, scratch).run()


class _Call:
    def __init__(
        self, problem: Problem, conf: ConvFftConf, weights: Array, move: Callable[..., None], scratch: Any
    ) -> None:
        self.g, self.conf, self.weights, self.move = problem.geometry, conf, weights, move
        self.wide, self.complex = problem.wide, np.promote_types(problem.wide, np.complex64)
        memory = np.frombuffer(ffi.buffer(ffi.cast("char*", scratch), conf.scratch.nbytes), np.uint8)
        self.memory = memory[-address(scratch) % ALIGNMENT :]
        self.regions = {one.name: one for one in conf.scratch.regions}
        sides = (length if axis in conf.axes else 1 for axis, length in enumerate(conf.spectrum))
        self.filters = self.buffer(
            "filter_spectra", (self.g.groups, self.g.y_channels, self.g.x_channels, *sides), self.complex
        )
        self.filters_lock, self.has_filters = threading.Lock(), False
        self.blocks = self.g.batch * math.prod(map(ceil_div, self.g.y_size, conf.kept))

    def run(self) -> None:
        each = ceil_div(self.blocks, self.conf.blocks_per_task)

        @np.errstate(all="ignore")
        def run_task(task: int, worker: int) -> None:
            self.convolve(*divmod(task - 1, each), worker) if task else self.await_filters()

        run_tasks(run_task, 1 + self.g.groups * each, self.conf.threads)

    def buffer(self, name: str, shape: tuple[int, ...], dtype: Any, worker: int = 0) -> Array:
        region = self.regions[name]
        return np.ndarray(shape, dtype, self.memory[region.offset + worker * region.pitch :][: region.nbytes])

    def await_filters(self) -> None:
        with self.filters_lock:
            if not self.has_filters:
                self.transform_filters()
                self.has_filters = True

    def transform_filters(self) -> None:
        """Conjugated on both sides, since the sums are correlations."""
        g, last = self.g, self.conf.axes[-1]
        shape = [self.conf.block[axis] if axis == last else taps for axis, taps in enumerate(g.taps)]
        block = self.buffer("filter", (1, *shape), self.wide)
        taps = block[0][tuple(map(slice, g.taps))]
        weights = self.weights.reshape(*self.filters.shape[:3], *g.taps)
        block[...] = 0
        for index in np.ndindex(weights.shape[:3]):
            taps[...] = weights[index].conj()
            taps *= math.sqrt(math.prod(self.conf.block[axis] for axis in self.conf.axes))  # for the norm
            self.transform(block, self.filters[index][None])
        np.conjugate(self.filters, out=self.filters)

    def transform(self, blocks: Array, spectra: Array) -> None:
        """Where `blocks` is shorter, zeros follow, and lines of nothing else are spared."""
        *others, last = (axis + 1 for axis in self.conf.axes)
        filled = [slice(blocks.shape[axis] if axis in others else None) for axis in range(4)]
        if any(blocks.shape[axis] < spectra.shape[axis] for axis in others):
            spectra[...] = 0
        first: Any = np.fft.fft if self.wide == self.complex else np.fft.rfft
        first(blocks, axis=last, norm=_NORM, out=spectra[tuple(filled)])
        for axis in reversed(others):
            filled[axis] = slice(None)
            np.fft.fft(part := spectra[tuple(filled)], axis=axis, norm=_NORM, out=part)

    def transform_back(self, spectra: Array, blocks: Array) -> None:
        """Spares the lines that are not kept."""
        *others, last = (axis + 1 for axis in self.conf.axes)
        for axis in others:
            np.fft.ifft(spectra, axis=axis, norm=_NORM, out=spectra)
            kept = (*[slice(None)] * axis, slice(self.conf.kept[axis - 1]))
            spectra, blocks = spectra[kept], blocks[kept]
        final: Any = np.fft.ifft if self.wide == self.complex else np.fft.irfft
        final(spectra, blocks.shape[last], last, _NORM, blocks)

    def convolve(self, group: int, share: int, worker: int) -> None:
        g, conf = self.g, self.conf
        first = share * conf.blocks_per_task
        count = min(conf.blocks_per_task, self.blocks - first)
        blocks = self.buffer("blocks", (count, *conf.block), self.wide, worker)
        spectra = self.buffer("spectra", (spectra_of_block(g), count, *conf.spectrum), self.complex, worker)
        for channel in range(g.x_channels):
            self.move(blocks, False, group * g.x_channels + channel, first)
            self.transform(blocks, spectra[channel])
        self.await_filters()
        for channel, filters in enumerate(self.filters[group], group * g.y_channels):
            total = np.multiply(spectra[0], filters[0], out=spectra[-1])
            for spectrum, weights in zip(spectra[1:], filters[1:], strict=False):
                total += np.multiply(spectrum, weights, out=spectra[-2])
            self.transform_back(total, blocks)
            self.move(blocks, True, channel, first)
