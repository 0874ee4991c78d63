"""`convprim bench --plot`: speed-up by set, as an SVG picture."""

import argparse
import math
import os
from html import escape
from pathlib import Path

from convprim.cli.report import Report

COLOURS = {"forward": "#0072b2", "backward_data": "#e69f00", "backward_weights": "#009e73"}
WIDTH, TOP, BOTTOM, RIGHT = 760, 64, 48, 56
BAR, GAP, CHARACTER = 12, 10, 7  # pixels


def target(name: str) -> Path:
    """Checked ahead, since the timing before it may take minutes."""
    path = Path(name)
    if path.suffix.lower() != ".svg":
        raise argparse.ArgumentTypeError(f"{name!r} must end in .svg; name the sets before --plot")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write {name!r}")
    return path


def draw(report: Report) -> str:
    """Bars grow from 1 on a logarithmic axis, so a loss points left."""
    groups = _speedups(report)
    octaves = [math.log2(value) for bars in groups.values() for value in bars.values()]
    lowest, highest = min(-1, math.floor(min(octaves))), max(1, math.ceil(max(octaves)))
    left = 24 + CHARACTER * max(map(len, groups))
    width = max(WIDTH, 2 * left)
    floor = TOP + sum(BAR * len(bars) + GAP for bars in groups.values())

    def x_of(octave: float) -> float:
        return round(left + (width - left - RIGHT) * (octave - lowest) / (highest - lowest), 1)

    shapes = [text(12, 22, f"{report['machine']['name']}, {report['dtype']}, against {report['peer']}", size=14)]
    for index, pass_ in enumerate(dict.fromkeys(name for bars in groups.values() for name in bars)):
        shapes += [_box(12 + 140 * index, 36, BAR, BAR, COLOURS[pass_]), text(30 + 140 * index, 46, pass_)]
    for octave in range(lowest, highest + 1):
        shapes.append(_box(x_of(octave), TOP - GAP / 2, 1, floor - TOP, "#ddd" if octave else "#222"))
        shapes.append(text(x_of(octave), floor + 12, f"{2.0**octave:g}", "middle"))
    shapes.append(text((left + width - RIGHT) / 2, floor + 32, "the peer's time over convprim's", "middle"))
    y = TOP
    for name, bars in groups.items():
        shapes.append(text(left - 12, y + BAR * len(bars) / 2 + 4, name, "end"))
        for pass_, value in bars.items():
            start, end = sorted((x_of(0), x_of(math.log2(value))))
            shapes.append(_box(start, y, round(end - start, 1), BAR - 1, COLOURS[pass_]))
            shapes.append(text(end + 4, y + BAR - 2, f"{value:.2f}", size=10))
            y += BAR
        y += GAP
    return picture(width, floor + BOTTOM, shapes)


def picture(width: int, height: int, shapes: list[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([opening, _box(0, 0, width, height, "#fff"), *shapes, "</svg>\n"])


def _speedups(report: Report) -> dict[str, dict[str, float]]:
    """By set and pass. A problem that is in no set stands for itself."""
    groups: dict[str, dict[str, float]] = {}
    for row in report["summary"] + [row for row in report["rows"] if not row["set"]]:
        if row["pass"] != "all":
            groups.setdefault(row["set"] or row["problem"], {})[row["pass"]] = row["speedup"]
    return groups


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 12) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'
