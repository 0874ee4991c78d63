"""A table and a picture of the whole distribution, from the lines that real_layers.py prints.

python benchmarks/real_layers_summary.py passes.jsonl... [--plot docs/layers.svg]
"""

import argparse
import itertools
import json
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from svg import dot, text

from convprim.cli.bench_report import CLEAR_LOSS
from convprim.cli.plot import picture

LOSING_AFTER_TUNING, CLEARLY_QUICKER = 0.95, 1.15
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
LEFT, TOP, WIDTH, HEIGHT, LINE = 44, 30, 640, 300, 16  # pixels
TICKS = (0.5, 0.7, 1, 1.4, 2, 4, 8, 16)
Series = dict[str, list[dict[str, Any]]]


def share(flags: Iterable[bool]) -> str:
    return f"{statistics.fmean(values):.1%}" if (values := list(flags)) else ""


def print_table(series: Series) -> None:
    print(f"| | Passes | Median | Mean | Below {CLEAR_LOSS} | Worst | Tuned, below {LOSING_AFTER_TUNING} | Mispicked |")
    print("|---" * 8 + "|")
    for name, rows in series.items():
        values = [row["speedup"] for row in rows]
        cells = (
            f"{len(rows)} | {statistics.median(values):.2f} | {statistics.geometric_mean(values):.2f}",
            f"{share(value < CLEAR_LOSS for value in values)} | {min(values):.2f}",
            share(row["tuned_speedup"] < LOSING_AFTER_TUNING for row in rows if "tuned_speedup" in row),
            share(any(own * CLEARLY_QUICKER < row["seconds"] for own in row["others"].values()) for row in rows),
        )
        print(f"| {name} | {' | '.join(cells)} |")


def draw(series: Series, title: str) -> str:
    """Each series' passes from the worst to the best, so that the losses lie below the rule."""
    lowest, floor = min(TICKS[0], *(row["speedup"] for rows in series.values() for row in rows)), TOP + HEIGHT

    def y_of(speedup: float) -> float:
        return round(floor - HEIGHT * math.log(min(speedup, TICKS[-1]) / lowest) / math.log(TICKS[-1] / lowest), 1)

    shapes = [text(8, 18, title)]
    for tick in TICKS:
        rule = f'<path d="M{LEFT} {y_of(tick)}h{WIDTH}" stroke="{"#222" if tick == 1 else "#ddd"}"/>'
        shapes += [rule, text(LEFT - 6, y_of(tick) + 4, f"{tick:g}", "end")]
    shapes += [text(LEFT + WIDTH * part / 4, floor + 16, f"{part / 4:.0%}", "middle") for part in range(5)]
    for index, ((name, rows), colour) in enumerate(zip(series.items(), itertools.cycle(COLOURS))):
        values = sorted(row["speedup"] for row in rows)
        steps = "".join(f"V{y_of(value)}H{LEFT + WIDTH * (i + 1) / len(values):.1f}" for i, value in enumerate(values))
        shapes.append(f'<path d="M{LEFT} {y_of(values[0])}{steps}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [
            dot(LEFT + 12, TOP + LINE * (index + 1), colour),
            text(LEFT + 22, TOP + LINE * (index + 1) + 4, name),
        ]
    shapes.append(text(8, floor + 36, f"The peer's time over convprim's, up to {TICKS[-1]}, by the share of passes."))
    return picture(LEFT + WIDTH + 24, floor + 44, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    parser.add_argument("--title", default="Layers of real models", help="of the picture")
    options = parser.parse_args()
    series: Series = {}
    for row in (json.loads(line) for path in options.files for line in path.read_text().splitlines()):
        series.setdefault(row["series"], []).append(row)
    print_table(series)
    if options.plot:
        options.plot.write_text(draw(series, options.title))


if __name__ == "__main__":
    main()
