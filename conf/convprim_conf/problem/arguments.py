"""Turns what users pass into plain Python values, or says what is wrong with it."""

import difflib
import math
import numbers
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from convprim_conf.problem.errors import ArgumentError

LAYOUT_SPELLINGS = {
    "NCX": "ncw ncl nchw ncdhw abx abc abcd abcde channels_first",
    "NXC": "nwc nlc nhwc ndhwc axb acb acdb acdeb channels_last channels_last_3d",
}


def is_sequence(value: object) -> bool:
    if type(value) in (tuple, int):
        return type(value) is tuple
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ArgumentError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number


def real(name: str, value: Any) -> float:
    """Any real number but NaN."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    try:
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value):
            return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None
    raise ArgumentError(f"{name} must be a real number, not {value!r}")


def boolean(name: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise ArgumentError(f"{name} must be True or False, not {value!r}")


def choice(name: str, value: object, options: Sequence[str]) -> str:
    """The option that `value` spells, in any letter case."""
    advice = ""
    if isinstance(value, str):
        for option in options:
            if option.lower() == value.strip().lower():
                return option
            if option.lower() == _as_layout(value):
                advice = f'. Write {name}="{option}", where X stands for all the spatial axes'
    raise ArgumentError(f"{name} is {value!r} but must be one of {', '.join(map(repr, options))}{advice}")


def _as_layout(text: str) -> str:
    """Another library's name for a layout, such as NHWC, HWIO or nChw16c, in our letters."""
    text = text.strip().lower()
    known = [name.lower() for name, others in LAYOUT_SPELLINGS.items() if text in others.split()]
    return known[0] if known else re.sub("d?h?w|l", "x", text)


def integers(name: str, value: Any, minimum: int) -> int | tuple[int, ...]:
    """One integer for every axis, or one per axis."""
    if type(value) is tuple and all(type(item) is int and item >= minimum for item in value):
        return value
    if is_sequence(value):
        return tuple(integer(name, item, minimum) for item in value)
    return integer(name, value, minimum)


def reject_unknown(given: Iterable[str], known: Collection[str], taker: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1, 0.75)
            advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}"
            raise ArgumentError(f"{taker} has no argument {name!r}. {advice}")


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ArgumentError(f"{name} {value} has {len(value)} entries but src has {rank} spatial axes; give one each")
    return value
