"""What the commands share: their common flags, and the progress bar."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from convprim.conf.dtypes import FLOATS

Report = dict[str, Any]
Render = Callable[[Report], None]
Item = TypeVar("Item")


def pass_name(text: str) -> str:
    return text.lower().replace("-", "_")


def add_problem_flags(parser: argparse.ArgumentParser, layout: str, backends: Sequence[str]) -> None:
    parser.add_argument("--dtype", type=str.lower, choices=[dtype.name for dtype in FLOATS], default="float32")
    parser.add_argument("--layout", type=str.upper, choices=("NCX", "NXC"), default=layout, help=f"default: {layout}")
    parser.add_argument("--backend", type=str.lower, choices=backends)
    parser.add_argument("--impl", help="names or patterns in order of preference, such as cpu:gemm")
    parser.add_argument("--transposed", action="store_true", help="read each PROBLEM as a transposed convolution")


def with_progress(items: Sequence[Item], label: Callable[[Item], str]) -> Iterable[Item]:
    """Redraws only between items, since a thread that kept drawing would disturb the timings."""
    console = Console(stderr=True)
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(items))
        for item in items:
            progress.update(task, description=f"{label(item):<44.44}".replace("[", "("), refresh=True)
            yield item
            progress.advance(task)
