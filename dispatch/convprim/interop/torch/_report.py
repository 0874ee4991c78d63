"""What runs each layer, and why."""

from typing import Any, NamedTuple

from convprim.interop.torch._calls import Call
from convprim.interop.torch._layers import Notes, notes
from convprim.interop.torch.native import ffi, lib

_UNDECIDED = {
    lib.CPT_RARE: "seen too seldom so far",
    lib.CPT_PREPARING: "compiling",
    lib.CPT_ON_TRIAL: "being timed",
}


class Row(NamedTuple):
    layer: str
    pass_: str
    calls: int
    runs: str  # "PyTorch", or one of our implementations
    convprim_seconds: float | None
    pytorch_seconds: float | None
    why: str
    is_settled: bool


class Report(list[Row]):
    def __repr__(self) -> str:
        table = [("Layer", "Pass", "Calls", "Runs on", "convprim", "PyTorch", "Why")]
        for row in self:
            times = (
                "" if one is None else f"{one * 1e6:.0f} us" for one in (row.convprim_seconds, row.pytorch_seconds)
            )
            table.append((row.layer, row.pass_, str(row.calls), row.runs, *times, row.why))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        cells = (map("{:{}{}}".format, line, "<<><>><", widths) for line in table)
        return "\n".join("  ".join(line).rstrip() for line in cells)


def report() -> Report:
    """A row for each pass of each layer that has been seen: what runs it, both times, and why. It prints as a table.

    Examples
    --------
    >>> import torch, convprim.interop.torch
    >>> with convprim.interop.torch.enable():
    ...     _ = torch.nn.Conv1d(3, 8, 3)(torch.ones(1, 3, 77))
    >>> row = convprim.interop.torch.report()[-1]
    >>> row.layer, row.runs, row.why
    ('1x3x77 * 8x3x3, float32, cpu', 'PyTorch', 'seen too seldom so far')
    """
    return Report(map(_row, layers()))


def layers() -> list[Any]:
    """Copies of the `cpt_layer`s, oldest first."""
    room = ffi.new("cpt_layer[]", lib.cpt_list(ffi.NULL, 0))
    count = min(len(room), lib.cpt_list(room, len(room)))
    return sorted((ffi.new("cpt_layer*", layer) for layer in room[0:count]), key=lambda layer: layer.id)


def _row(layer: Any) -> Row:
    call, known = Call.of(layer.call), notes.get(layer.id) or Notes()
    runs = known.desc.impl if layer.state == lib.CPT_OURS and known.desc else "PyTorch"
    times = (layer.our_seconds or None, layer.their_seconds or None)
    return Row(str(call), call.pass_, layer.call_count, runs, *times, _why(layer, known), layer.state not in _UNDECIDED)


def _why(layer: Any, known: Notes) -> str:
    if layer.state in _UNDECIDED:
        return _UNDECIDED[layer.state]
    if layer.state == lib.CPT_SHORT_OF_MEMORY:
        return "memory ran out for convprim's"
    if layer.call.is_deterministic:
        return "deterministic mode; fallback=False would run convprim's"
    if known.refusal:
        return " ".join(known.refusal.split())
    if layer.call.route != lib.CPT_QUICKER:
        return "fallback=False" if layer.call.route == lib.CPT_FORCED else "converted or compiled"
    verdict = "convprim's is quicker" if layer.state == lib.CPT_OURS else "convprim's is no quicker"
    return verdict + ", as an earlier run found" * known.is_remembered
