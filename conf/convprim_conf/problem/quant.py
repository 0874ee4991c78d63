"""Scales and zero points of an 8-bit convolution."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from convprim_conf.problem import arguments, dtypes
from convprim_conf.problem.errors import ArgumentError

Number = TypeVar("Number", int, float)
PER_CHANNEL_TYPES = {"weights_scale": np.float32, "weights_zero_point": np.int32}


@dataclass(frozen=True, init=False)
class Quant:
    """The quantisation of an 8-bit convolution, in which a stored value q stands for scale * (q - zero_point).

    Parameters
    ----------
    src_scale, weights_scale, dst_scale : float
        The weights may have one per output channel. dst's is for an 8-bit dst, and must be above 0.
    src_zero_point, weights_zero_point, dst_zero_point : int
        Each within its array's type. The weights may have one per output channel, and dst's is for an 8-bit dst.

    Examples
    --------
    >>> quant = convprim.Quant(src_scale=0.5, src_zero_point=128)
    >>> convprim.conv(np.uint8([[[128, 130, 133]]]), np.int8([[[1, 1]]]), quant=quant)
    array([[[1. , 3.5]]], dtype=float32)
    """

    __module__ = "convprim"

    src_scale: float
    src_zero_point: int
    weights_scale: float | tuple[float, ...]
    weights_zero_point: int | tuple[int, ...]
    dst_scale: float
    dst_zero_point: int

    def __init__(
        self,
        *,
        src_scale: Any = 1,
        src_zero_point: Any = 0,
        weights_scale: Any = 1,
        weights_zero_point: Any = 0,
        dst_scale: Any = 1,
        dst_zero_point: Any = 0,
        **unknown: Any,
    ) -> None:
        arguments.reject_unknown(unknown, self.__dataclass_fields__, "Quant")
        vars(self).update(
            src_scale=_one("src_scale", src_scale, _scale),
            src_zero_point=_one("src_zero_point", src_zero_point, arguments.integer),
            weights_scale=_one_or_more("weights_scale", weights_scale, _scale),
            weights_zero_point=_one_or_more("weights_zero_point", weights_zero_point, arguments.integer),
            dst_scale=_one("dst_scale", dst_scale, _scale),
            dst_zero_point=_one("dst_zero_point", dst_zero_point, arguments.integer),
        )
        if self.dst_scale <= 0:
            raise ArgumentError(f"dst_scale must be above 0, not {self.dst_scale}")


def _scale(name: str, value: Any) -> float:
    scale = arguments.real(name, value)
    if scale and not 2.0**-149 <= abs(scale) <= math.ldexp(1 - 2**-24, 128):
        raise ArgumentError(f"{name} is {scale}, which float32 can't hold")
    return scale or 0.0  # not -0.0, so that equal Quants give equal bits


def _one_or_more(name: str, value: Any, parse: Callable[[str, Any], Number]) -> Number | tuple[Number, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value  # an array or scalar of any library
    if not arguments.is_sequence(value):
        return parse(name, value)
    values = tuple(parse(name, item) for item in value)
    return values[0] if len(values) == 1 else values


def _one(name: str, value: Any, parse: Callable[[str, Any], Number]) -> Number:
    parsed = _one_or_more(name, value, parse)
    if isinstance(parsed, tuple):
        raise ArgumentError(f"{name} must be one number, not {len(parsed)}; only the weights' fields go by channel")
    return parsed


def parse_quant(value: object) -> Quant | None:
    if not isinstance(value, Quant | None):
        raise ArgumentError(f"quant must be a convprim.Quant, not a {type(value).__name__}")
    return value


def check_quant(quant: Quant, src: dtypes.DType, weights: dtypes.DType, dst: dtypes.DType, channels: int) -> None:
    if src not in dtypes.BYTES:
        raise ArgumentError(f"quant is for uint8 and int8 inputs, but src is {src}; drop it")
    unused = [] if dst in dtypes.BYTES else ["dst_scale", "dst_zero_point"]
    unused += ["src_scale", "weights_scale"] if dst == dtypes.INT32 else []
    for name, value in vars(quant).items():
        values = value if isinstance(value, tuple) else (value,)
        if isinstance(value, tuple) and len(value) != channels:
            raise ArgumentError(
                f"{name} has {len(value)} values but dst has {channels} channels; give one, or one each"
            )
        if name in unused and set(values) != {1 if name.endswith("scale") else 0}:
            advice = "float32" if name[0] != "d" else "int8 or uint8"
            raise ArgumentError(f"a dst of {dst} takes no {name}; drop it, or set dst_dtype to {advice}")
        if name.endswith("zero_point") and name not in unused:
            limits = np.iinfo({"s": src, "w": weights, "d": dst}[name[0]])
            if not limits.min <= min(values) <= max(values) <= limits.max:
                raise ArgumentError(f"{name} is {value}, outside the {limits.min} to {limits.max} of {limits.dtype}")
