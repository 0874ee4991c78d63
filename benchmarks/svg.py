"""What the summaries' pictures share."""

import functools

from convprim.cli import plot

text = functools.partial(plot.text, size=11)


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="4" fill="{colour}" opacity="0.75"/>'
