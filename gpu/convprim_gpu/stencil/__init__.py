"""Runs stencils over arrays of any real type and rank on a GPU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convprim_conf.problem import round_up
from convprim_conf.problem.stencil import Terms
from convprim_conf.runtime import abi, address, ffi
from convprim_gpu.common.limits import MAX_NARROW_COORDINATE
from convprim_gpu.runtime import headers
from convprim_gpu.runtime.device import CudaDevice
from convprim_gpu.runtime.library import check, lib
from convprim_gpu.stencil import builder

SRC, DST, FIRST_SPARE = 0, 1, 2  # in a call's list of arrays, which ends with the weights


class _Pass(NamedTuple):
    terms: Terms
    sum_type: str
    ends_chain: bool
    fields: dict[str, Any]  # of its StencilPass, whatever the arrays' types


class CudaFilter:
    """Each call writes the terms into a table in scratch, by launches, so that it never waits for the stream."""

    def __init__(self, chains: Sequence[Sequence[Terms]], is_magnitude: bool, sum_type: str) -> None:
        headers.declare("stencil/params.h")
        stencils = [terms for chain in chains for terms in chain]
        self.weights = [terms.weights for terms in stencils if terms.has_weights_on_gpu]
        # A pass can't run in place. The first chain's take turns between dst and a spare, and later ones' between two.
        self.spares = max(min(len(chain) - 1, 2 if number else 1) for number, chain in enumerate(chains))
        self._passes: list[_Pass] = []
        self._table, self._lists = bytearray(), dict[object, Any]()
        for number, chain in enumerate(chains):
            source, takes_root = SRC, is_magnitude and number == len(chains) - 1
            for left, terms in zip(range(len(chain) - 1, -1, -1), chain, strict=True):
                target = DST if not left or (left % 2 == 0 and not number) else FIRST_SPARE + (left + 1) % 2
                join = (False,) * 3 if left else (is_magnitude, number > 0, takes_root)
                self._add_pass(terms, np.dtype(sum_type).char, not left, source, target, join)
                source = target
        self._words, self._table_bytes = np.frombuffer(self._table, np.uint32), len(self._table)
        for place, one in enumerate(one for one in self._passes if one.terms.has_weights_on_gpu):
            one.fields.update(given_weights=FIRST_SPARE + self.spares + place, weights_offset=self._table_bytes)
            self._table_bytes += 8 * one.terms.weights.size
        self._farthest = max((max(reach) for terms in stencils for reach in terms.reaches), default=0)

    def _add_pass(
        self, terms: Terms, sum_type: str, ends_chain: bool, source: int, target: int, join: tuple[bool, ...]
    ) -> None:
        is_mean, taps = terms.summation == "running_mean", math.prod(sum(reach) + 1 for reach in terms.reaches)
        axes = [terms.axes[column] for column in builder.columns_of(terms)]
        fields: dict[str, Any] = {"from": source, "to": target, "column_count": len(axes), "column_axes": axes}
        fields["terms_offset"] = self._append(builder.term_list(terms))
        if terms.has_weights_on_gpu:
            is_line = terms.summation == "line"
            fields["order_params"] = taps, terms.reaches[0][0] if is_line else 0, is_line, terms.flip
        else:
            with np.errstate(over="ignore", under="ignore"):
                fields["weights_offset"] = self._append(terms.weights.astype(sum_type))
        skips_zeros = terms.summation == "window" or not (is_mean or terms.weights.size)
        fields["params"] = terms.padding_value, taps * is_mean, skips_zeros, *join
        self._passes.append(_Pass(terms, "d" if is_mean else sum_type, ends_chain, fields))

    def _append(self, values: Any) -> int:
        offset = len(self._table)
        self._table += values.tobytes().ljust(round_up(values.nbytes, 8), b"\0")
        return offset

    def apply(self, device: CudaDevice, arrays: Sequence[Any], stream: int) -> None:
        """Takes CuPy arrays: src and dst, which are apart, `spares` like dst, and each of `weights`, C-contiguous."""
        src, dst = arrays[:2]
        strides = [array.strides for array in arrays]
        is_wide = max((self._farthest, *src.shape)) >= MAX_NARROW_COORDINATE or any(
            abs(stride) >= 2**31 for own in strides for stride in own
        )
        key = device, src.dtype.char, dst.dtype.char, is_wide
        if (passes := self._lists.get(key)) is None:
            passes = self._lists[key] = self._list_passes(*key)
        steps = [ffi.new("int64_t[]", own) for own in strides]
        views = [(array.data.ptr, own) for array, own in zip(arrays, steps, strict=True)]
        pool = device.pool(stream, for_views=True)
        table = pool.take(self._table_bytes)
        try:
            device.write(self._words, address(table.pointer), stream)
            check(
                lib.cp_cuda_stencils(
                    device.context, passes, len(passes), src.ndim, src.shape, views, table.pointer, stream
                )
            )
        finally:
            pool.give_back(table)

    def _list_passes(self, device: CudaDevice, src: str, dst: str, is_wide: bool) -> Any:
        between = "B" if dst == "?" else dst  # it keeps its whole byte until the end
        structs = []
        for terms, sum_type, ends_chain, fields in self._passes:
            types = src if fields["from"] == SRC else between, dst if ends_chain else between, sum_type
            source = builder.sums_source(*types, fields["column_count"], terms.padding_mode, is_wide)
            kernels = {"sums": device.function(source, "stencil_sums"), "run": builder.RUN}
            if terms.has_weights_on_gpu:
                kernels["order"] = device.function(
                    builder.order_source(terms.weights.dtype.char, sum_type), "order_terms"
                )
            structs.append(fields | kernels)
        return abi.ffi.new("StencilPass[]", structs)
