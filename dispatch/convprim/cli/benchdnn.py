"""Reads a problem in the syntax of oneDNN's benchdnn, such as mb8ic64ih56oc64kh3ph1."""

import re

from convprim.cli.cases import Case, from_layer
from convprim_conf.planning.repertoire import Axis, Layer
from convprim_conf.problem import ArgumentError

EXAMPLE = "mb8ic64ih56oc64kh3ph1"
_ENTRY = re.compile(r"(g|mb|ic|oc|[iokspd][dhw])([0-9]{1,15})")


def parse(text: str, transposed: bool = False) -> Case:
    entries = _entries(text)
    try:
        return _case(text.strip(), entries, transposed)
    except KeyError as missing:
        raise ArgumentError(f"problem {text!r} lacks {missing.args[0]}; a whole one looks like {EXAMPLE}") from None


def _entries(text: str) -> dict[str, int]:
    rest = text.strip().lower().replace("_", "")
    entries: dict[str, int] = {}
    while rest and not (entries and rest[0] == "n"):  # n starts a name
        match = _ENTRY.match(rest)
        if match is None:
            raise ArgumentError(
                f"can't read {rest!r} in problem {text!r}. Entries are g, mb, ic, oc, or one of i, o, k, s, p, d "
                f"with one of d, h, w, each followed by a number, as in {EXAMPLE}"
            )
        key, value = match[1], int(match[2])
        if key in entries:
            raise ArgumentError(f"problem {text!r} gives {key} twice")
        if value == 0 and key != "mb" and key[0] not in "pd":
            raise ArgumentError(f"problem {text!r} has {key}0, but {key} must be at least 1")
        entries[key] = value
        rest = rest[match.end() :]
    return entries


def _case(text: str, entries: dict[str, int], transposed: bool) -> Case:
    given = "".join(axis for axis in "dhw" if any(kind + axis in entries for kind in "iokspd"))
    if given in ("dh", "dw"):
        raise ArgumentError(f"problem {text!r} must give d alone, for a cube, or all of d, h and w")
    # Depth alone makes a cube, and height alone a square.
    axes = [_axis(entries, axis, transposed) for axis in {"d": "ddd", "h": "hh", "": "hh"}.get(given, given)]
    groups, inputs, outputs = entries.get("g", 1), entries["ic"], entries["oc"]
    if inputs % groups or outputs % groups:
        raise ArgumentError(f"in problem {text!r}, g{groups} must divide both ic{inputs} and oc{outputs}")
    layer = Layer(transposed, entries.get("mb", 2), groups, inputs // groups, outputs // groups, axes)
    return from_layer(text, layer)


def _axis(entries: dict[str, int], axis: str, transposed: bool) -> Axis:
    size, taps = entries[f"i{axis}"], entries[f"k{axis}"]
    stride, dilation = entries.get(f"s{axis}", 1), entries.get(f"d{axis}", 0) + 1
    before, out = entries.get(f"p{axis}"), entries.get(f"o{axis}")
    if out is None:
        return Axis(size, taps, stride, dilation, (before or 0, before or 0))
    fine, coarse = (out, size) if transposed else (size, out)
    total = (coarse - 1) * stride + (taps - 1) * dilation + 1 - fine
    before = int(total / 2) if before is None else before
    spare = 2 * before - total
    if 0 <= spare < stride:  # the same problem with even padding, which peers prefer
        return Axis(size, taps, stride, dilation, (before, before), spare)
    return Axis(size, taps, stride, dilation, (before, total - before))
