"""What the summaries' pictures share."""

import functools

from convprim.cli import plot

text = functools.partial(plot.text, size=11)


def picture(width: int, height: int, shapes: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="4" fill="{colour}" opacity="0.75"/>'
