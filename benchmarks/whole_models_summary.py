"""Tables and a picture from the lines that whole_models.py prints. It fails if a cell's output or gradient was wrong.

python benchmarks/whole_models_summary.py cells.jsonl... [--plot docs/models.svg]
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from models import MODELS
from svg import dot, text

from convprim.cli.plot import picture

# The route, its peer, and how they are called.
CONTESTS = (
    ("enable", "eager", "enable(), against eager"),
    ("convert", "eager", "convert, against eager"),
    ("compile", "inductor", "The backend, against Inductor"),
    ("compile", "onnxruntime", "The backend, against ONNX Runtime"),
)
COLOURS = {"training": "#e69f00", "inference": "#0072b2", "batch_1": "#009e73"}
LEFT, PANEL, TOP, LINE = 130, 235, 80, 20  # pixels
LEAST, MOST = 0.45, 2.8  # the speed-ups at a panel's edges
Cell = dict[str, Any]


def speedups(cells: list[Cell], route: str, peer: str) -> Iterator[tuple[Cell, float]]:
    for cell in cells:
        if {route, peer} <= cell["seconds"].keys():
            # Both are measured against float64, and a wrong layer would be off by far more than rounding is.
            for result, peers_error in cell["errors"][peer].items():
                if not cell["errors"][route][result] <= max(3 * peers_error, 1e-4):
                    sys.exit(f"{route} gave a wrong {result} in {cell}")
            yield cell, cell["seconds"][peer] / cell["seconds"][route]


def print_table(cells: list[Cell]) -> None:
    print("| Device | Route | Models | Cells | Mean | Worst | In |\n|---|---|---|---|---|---|---|")
    for device in sorted({cell["device"] for cell in cells}):
        for route, peer, title in CONTESTS:
            for is_held_out, models in ((False, "Tuned on"), (True, "Held out")):
                found = [
                    (value, f"{cell['model']}, {cell['mode']}, {cell['format']}, {cell['precision']}")
                    for cell, value in speedups(cells, route, peer)
                    if (cell["device"], MODELS[cell["model"]].is_held_out) == (device, is_held_out)
                ]
                if found:
                    mean, (worst, where) = statistics.geometric_mean(value for value, _ in found), min(found)
                    print(f"| {device} | {title} | {models} | {len(found)} | {mean:.2f} | {worst:.2f} | {where} |")


def print_memory(cells: list[Cell]) -> None:
    peaks = [cell["peak_bytes"] for cell in cells if cell["peak_bytes"].get("enable")]
    if peaks:
        most_bytes = max(peak["enable"] - peak["eager"] for peak in peaks)
        most_share = max(
            [0, *(one["enable"] / one["eager"] - 1 for one in peaks if one["enable"] - one["eager"] > 2**26)]
        )
        print(f"enable() adds up to {most_bytes >> 20} MiB to a step's peak; beyond 64 MiB, up to {most_share:.1%}")


def draw(cells: list[Cell], title: str) -> str:
    """A panel for each contest, a line for each model and a dot for each cell, so that a loss lies left of the rule."""
    panels = [
        (name, found)
        for route, peer, name in CONTESTS
        if route != "convert" and (found := [*speedups(cells, route, peer)])
    ]
    lines = {name: TOP + LINE * index for index, name in enumerate(MODELS)}
    width, floor = LEFT + PANEL * len(panels), TOP + LINE * len(MODELS)
    shapes = [text(8, 20, title)]
    shapes += [text(LEFT - 8, y + 4, name + " *" * MODELS[name].is_held_out, "end") for name, y in lines.items()]
    for index, (mode, colour) in enumerate(COLOURS.items()):
        shapes += [dot(14 + 90 * index, 36, colour), text(24 + 90 * index, 40, mode.replace("_", " "))]
    for index, (name, found) in enumerate(panels):

        def x_of(speedup: float, left: float = LEFT + PANEL * index) -> float:
            return left + (PANEL - 20) * math.log(min(max(speedup, LEAST), MOST) / LEAST) / math.log(MOST / LEAST)

        mean = statistics.geometric_mean(value for _, value in found)
        shapes.append(text(x_of(LEAST), TOP - 18, f"{name.removeprefix('The ')}: {mean:.2f}"))
        for tick in (0.5, 0.7, 1, 1.4, 2):
            rule = f'<path d="M{x_of(tick):.1f} {TOP - 10}V{floor - 10}" stroke="{"#222" if tick == 1 else "#ddd"}"/>'
            shapes += [rule, text(x_of(tick), floor + 4, f"{tick:g}", "middle")]
        shapes += [dot(x_of(value), lines[cell["model"]], COLOURS[cell["mode"]]) for cell, value in found]
    shapes.append(text(8, floor + 28, "The peer's time over convprim's, and its geometric mean. * Held out."))
    return picture(width, floor + 40, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    parser.add_argument("--title", default="Whole models", help="of the picture")
    options = parser.parse_args()
    cells = [json.loads(line) for path in options.files for line in path.read_text().splitlines()]
    print_table(cells)
    print_memory(cells)
    if options.plot:
        options.plot.write_text(draw(cells, options.title))


if __name__ == "__main__":
    main()
