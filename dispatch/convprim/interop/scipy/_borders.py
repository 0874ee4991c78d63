"""Extends an image past its edges, by slices that NumPy and CuPy treat alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from convprim.interop.scipy._arrays import library_of

Padding: TypeAlias = tuple[tuple[int, int], ...]


class Border(NamedTuple):
    mode: str  # np.pad's name
    value: complex  # for "constant"


def extended(image: Any, padding: Padding, border: Border, dtype: Any) -> Any:
    """np.pad and a cast in one copy."""
    axes = list(zip(image.shape, padding, strict=True))
    padded = library_of(image).empty(tuple(before + size + after for size, (before, after) in axes), dtype)
    filled = [slice(before, before + size) for size, (before, _) in axes]
    padded[tuple(filled)] = image
    for axis, (size, (before, after)) in enumerate(axes):
        inside = padded[tuple(filled)].swapaxes(0, axis)
        filled[axis] = slice(None)
        whole = padded[tuple(filled)].swapaxes(0, axis)
        if before:
            _continue(whole[:before][::-1], inside[::-1], border)
        if after:
            _continue(whole[before + size :], inside, border)
    return padded


def _continue(margin: Any, inside: Any, border: Border) -> None:
    """Fills `margin` with what follows the end of `inside`, along the first axis."""
    if border.mode == "constant":
        margin[...] = border.value
    elif border.mode == "edge" or len(inside) == 1:
        margin[...] = inside[-1:]
    else:
        for run in _repeats(inside, border.mode):
            margin[: len(run)] = run[: len(margin)]
            if len(margin) <= len(run):
                return
            margin = margin[len(run) :]


def _repeats(inside: Any, mode: str) -> Iterator[Any]:
    while True:
        if mode != "wrap":
            inside = inside[::-1]
        yield inside[1:] if mode == "reflect" else inside
