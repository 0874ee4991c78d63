"""Primitives: a descriptor's plan, compiled and ready to execute."""

import operator
from typing import Any

from convprim import _executor
from convprim._arrays import stream_handle
from convprim._descriptor import Descriptor
from convprim._packed import PackedWeights
from convprim_conf.problem import ArgumentError


class Primitive:
    """Compiles and plans once, to execute many times. It is immutable, so threads may share it.

    The arguments of `execute` depend on the descriptor's pass:

        forward:          execute(src, weights, bias=None, *, operands=None, quant=None, out=None, scatter=None,
                                  stream=None, scratchpad=None)
        backward-data:    execute(grad_dst, *, weights, out=None, stream=None, scratchpad=None)
        backward-weights: execute(grad_dst, *, src, out=None, stream=None, scratchpad=None)
    """

    __module__ = "convprim"

    def __init__(self, desc: Descriptor) -> None:
        if not isinstance(desc, Descriptor):
            raise ArgumentError(f"Primitive takes a ConvDesc or a ConvTransposeDesc, not a {type(desc).__name__}")
        self._desc = desc
        self._executor = _executor.BY_PASS[desc._problem.pass_](desc)
        self._execute = self._executor.execute

    @property
    def desc(self) -> Descriptor:
        return self._desc

    # A property in C, which adds no Python call.
    execute: Any = property(operator.attrgetter("_execute"), doc="Runs the pass and returns its result; see the class.")

    def pack_weights(self, weights: Any, *, stream: Any = None) -> PackedWeights:
        """A snapshot of the weights in the kernel's own format, to pass to `execute` in their place."""
        packed: PackedWeights = self._executor.checked.pack(weights, None if stream is None else stream_handle(stream))
        return packed

    def __repr__(self) -> str:
        return f"<Primitive of {self._desc!r}>"

    def __reduce__(self) -> tuple[type, tuple[Descriptor]]:
        return Primitive, (self._desc,)
