"""What each implementation takes, and how to reshape a case for it, so that checks and tests reach every kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convprim._descriptor import Descriptor
from convprim.cli.cases import Case
from convprim_conf.problem.dtypes import BYTES
from convprim_conf.problem.errors import UnsupportedError
from convprim_conf.problem.geometry import ceil_div, round_up
from convprim_conf.problem.padding import Pair
from convprim_conf.problem.problem import PASSES, Pass, Problem

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
BYTE_TYPES = ("int8", "uint8")
ALL_TYPES = (*FLOAT_TYPES, *BYTE_TYPES, "complex64", "complex128")
TENSOR_CORE_TYPES = ("bfloat16", "float16", "float32", *BYTE_TYPES)


class Axis(NamedTuple):
    size: int
    taps: int
    stride: int
    dilation: int
    padding: Pair
    output_padding: int = 0

    def at_most(self, taps: int, stride: int, dilation: int) -> "Axis":
        stride, dilation = min(self.stride, stride), min(self.dilation, dilation)
        extra = min(self.output_padding, max(stride, dilation) - 1)
        return Axis(self.size, min(self.taps, taps), stride, dilation, self.padding, extra)

    def grown(self, transposed: bool) -> "Axis":
        """Long enough to have a result, and to hold what a padding mode repeats."""
        (before, after), extent = self.padding, (self.taps - 1) * self.dilation + 1
        if transposed:
            least = ceil_div(before + after + 1 - extent, self.stride) + 1
        else:
            least = max(extent - before - after, max(before, after, 0) + 1 - min(before, 0) - min(after, 0))
        return self._replace(size=max(self.size, least))


class Layer(NamedTuple):
    """A case in the terms that implementations limit. The channels are those of one group."""

    transposed: bool
    batch: int
    groups: int
    inputs: int
    outputs: int
    axes: list[Axis]

    @classmethod
    def of(cls, case: Case, problem: Problem) -> "Layer":
        batch, channels, *sizes = case.src
        extras = np.broadcast_to(case.options.get("output_padding", 0), len(sizes)).tolist()
        axes = list(map(Axis, sizes, case.weights[2:], problem.stride, problem.dilation, problem.padding, extras))
        groups = case.groups
        return cls(case.transposed, batch, groups, channels // groups, problem.dst_channels // groups, axes)

    def in_place_of(self, case: Case) -> Case:
        axes = [axis.grown(self.transposed) for axis in self.axes]
        sizes, taps, stride, dilation, padding, extras = zip(*axes, strict=True)
        whole, each = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        options = case.options | {"stride": stride, "dilation": dilation, "padding": padding, "groups": self.groups}
        options["output_padding"] = extras
        if not self.transposed:
            del options["output_padding"]
        src, weights = (self.batch, self.groups * self.inputs, *sizes), (self.groups * whole, each, *taps)
        return Case(f"{case.name}, reshaped", self.transposed, src, weights, options)

    def thinned(self, most: int) -> "Layer":
        """In more groups, of up to `most` channels. The totals stay if some number of groups allows it."""
        least, common = ceil_div(max(self.inputs, self.outputs), most), math.gcd(self.inputs, self.outputs)
        parts = next((count for count in range(least, common + 1) if common % count == 0), least)
        inputs, outputs = ceil_div(self.inputs, parts), ceil_div(self.outputs, parts)
        return self._replace(groups=self.groups * parts, inputs=inputs, outputs=outputs)

    def padded(self, step: int) -> "Layer":
        return self._replace(inputs=round_up(self.inputs, step), outputs=round_up(self.outputs, step))

    def at_most(self, *, taps: int, stride: int, dilation: int) -> "Layer":
        return self._replace(axes=[axis.at_most(taps, stride, dilation) for axis in self.axes])


@dataclass(frozen=True)
class Repertoire:
    """The first type and the first layout are the ones that the implementation is made for."""

    shape: Callable[[Layer, Problem], Layer] | None = None  # None if it takes any layer
    dtypes: tuple[str, ...] = ALL_TYPES
    layouts: tuple[str, ...] = ("NXC", "NCX")
    passes: tuple[Pass, ...] = PASSES
    padding_mode_passes: tuple[Pass, ...] = PASSES
    algorithm: str = "direct"

    def dtype_for(self, wanted: str) -> str:
        return wanted if wanted in self.dtypes else self.dtypes[0]

    def layout_for(self, wanted: str) -> str:
        return wanted if wanted in self.layouts else self.layouts[0]

    def reshape(self, case: Case, pass_: Pass, dtype: str, layout: str) -> Case:
        if self.shape is None:
            return case
        problem = case.describe(pass_, dtype, layout, impl="cpu:reference")._problem
        return self.shape(Layer.of(case, problem), problem).in_place_of(case)


def _cpu_depthwise(layer: Layer, problem: Problem) -> Layer:
    return layer.thinned(8)


def _cpu_rows(layer: Layer, problem: Problem) -> Layer:
    return layer.thinned(8)._replace(axes=[axis.at_most(axis.taps, 1, axis.dilation) for axis in layer.axes])


def _cpu_winograd(layer: Layer, problem: Problem) -> Layer:
    """A volume gets fewer channels, so that the worst element's error stays within a direct sum's tolerance."""
    layer = layer.thinned(24) if len(layer.axes) == 3 else layer
    axes = layer.axes if len(layer.axes) > 1 else [Axis(3, 3, 1, 1, (0, 0)), *layer.axes]
    *depth, down, across = (axis.at_most(3, 1, 1) for axis in axes)
    return layer._replace(groups=min(layer.groups, 1024), axes=[*depth, down._replace(taps=3), across._replace(taps=3)])


def _cuda_sm90(layer: Layer, problem: Problem) -> Layer:
    has_bytes = problem.src.dtype in BYTES
    layer = layer.padded(64 if has_bytes else 32) if layer.groups > 1 else layer
    layer = layer._replace(batch=max(layer.batch, 1), groups=min(layer.groups, 8))
    return layer._replace(transposed=layer.transposed and not has_bytes).at_most(taps=7, stride=8, dilation=3)


def _cuda_sm80(layer: Layer, problem: Problem) -> Layer:
    return layer.at_most(taps=4, stride=3, dilation=2)


def _cuda_depthwise(layer: Layer, problem: Problem) -> Layer:
    groups = round_up(layer.groups * layer.inputs, 8)
    layer = Layer(layer.transposed, max(layer.batch, 1), groups, 1, 1, layer.axes[-2:])
    return layer.at_most(taps=7, stride=4, dilation=3)


def _cuda_narrow(layer: Layer, problem: Problem) -> Layer:
    layer = layer.thinned(32)._replace(batch=max(layer.batch, 1))
    joins_groups = max(layer.inputs, layer.outputs) <= 4
    layer = layer._replace(groups=round_up(layer.groups, 8)) if joins_groups else layer.padded(8)
    if len(layer.axes) == 3:
        return layer.at_most(taps=3, stride=2, dilation=1)
    return layer.at_most(taps=5, stride=3, dilation=3)


def _cuda_filter(layer: Layer, problem: Problem) -> Layer:
    """Its one pass is also the backward-data of a transposed layer."""
    groups = 1 if problem.channels_last else layer.groups * layer.inputs
    layer = Layer(problem.pass_ == "backward_data", layer.batch, groups, 1, 1, layer.axes)
    return layer.at_most(taps=15, stride=1, dilation=3)


def _cuda_direct(layer: Layer, problem: Problem) -> Layer:
    return layer.thinned(32).at_most(taps=15, stride=4, dilation=3)


_NOT_BACKWARD_DATA = PASSES[::2]

REPERTOIRES = {
    "cpu:direct": Repertoire(None, (*FLOAT_TYPES, *BYTE_TYPES), padding_mode_passes=_NOT_BACKWARD_DATA),
    "cpu:depthwise": Repertoire(_cpu_depthwise, (*FLOAT_TYPES, *BYTE_TYPES), padding_mode_passes=_NOT_BACKWARD_DATA),
    "cpu:winograd": Repertoire(_cpu_winograd, FLOAT_TYPES, padding_mode_passes=_NOT_BACKWARD_DATA, algorithm="auto"),
    "cpu:rows": Repertoire(_cpu_rows, FLOAT_TYPES, padding_mode_passes=_NOT_BACKWARD_DATA),
    "cpu:im2col": Repertoire(),
    "cpu:gemm": Repertoire(),
    "cuda:sm90": Repertoire(_cuda_sm90, TENSOR_CORE_TYPES, padding_mode_passes=()),
    "cuda:depthwise": Repertoire(_cuda_depthwise, ("float32", "float16", "bfloat16"), ("NXC",), padding_mode_passes=()),
    "cuda:narrow": Repertoire(_cuda_narrow, ("bfloat16", "float16"), ("NXC",), padding_mode_passes=()),
    "cuda:sm80": Repertoire(_cuda_sm80, TENSOR_CORE_TYPES),
    "cuda:filter": Repertoire(_cuda_filter, ("float32", "float64"), ("NCX", "NXC"), PASSES[:2], PASSES[:1]),
    "cuda:direct": Repertoire(_cuda_direct, FLOAT_TYPES, padding_mode_passes=_NOT_BACKWARD_DATA),
    "cuda:simt": Repertoire(),
}


def describe_on(impl: str, case: Case, pass_: Pass, dtype: str, layout: str, **keywords: Any) -> Descriptor:
    """Runs on `impl` and no other: the case as it is if `impl` takes it, else reshaped."""
    takes = REPERTOIRES[impl]
    keywords = {"impl": impl, "algorithm": takes.algorithm} | keywords
    try:
        return case.describe(pass_, dtype, layout, **keywords)
    except UnsupportedError:
        return takes.reshape(case, pass_, dtype, layout).describe(pass_, dtype, layout, **keywords)
