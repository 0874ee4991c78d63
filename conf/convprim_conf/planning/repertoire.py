"""The problems that reach an implementation's kernels, for its tests and for `convprim check`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from convprim_conf.problem import PASSES, Pass, Problem, ceil_div, round_up
from convprim_conf.problem.padding import Pair

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")
BYTE_TYPES = ("int8", "uint8")
ALL_TYPES = (*FLOAT_TYPES, *BYTE_TYPES, "complex64", "complex128")

FORWARD, NOT_BACKWARD_DATA = PASSES[:1], PASSES[::2]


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


class Sample:
    """A small layer, in benchdnn's syntax, that reaches one variant of the kernels. `shows` knows that one's conf."""

    def __init__(
        self, subject: str, layer: str, dtype: str, shows: Callable[[Any], object] = bool, **options: Any
    ) -> None:
        self.subject, self.layer, self.dtype, self.shows = subject, layer, dtype, shows
        self.passes: tuple[Pass, ...] = options.pop("passes", PASSES)
        self.options = {"layout": "NXC"} | options  # of the descriptor


class Repertoire(NamedTuple):
    """The first type and the first layout are the ones that the implementation is made for."""

    shape: Callable[[Layer, Problem], Layer] | None = None  # None if it takes any layer
    dtypes: tuple[str, ...] = ALL_TYPES
    layouts: tuple[str, ...] = ("NXC", "NCX")
    passes: tuple[Pass, ...] = PASSES
    padding_mode_passes: tuple[Pass, ...] = PASSES
    algorithm: str = "direct"
    samples: tuple[Sample, ...] = ()  # together they must reach every CUDA kernel in the folder

    def dtype_for(self, wanted: str) -> str:
        return wanted if wanted in self.dtypes else self.dtypes[0]

    def layout_for(self, wanted: str) -> str:
        return wanted if wanted in self.layouts else self.layouts[0]
