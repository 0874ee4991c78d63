"""The box of pixels that a block of `cuda:sm80` takes, and how the patch under its windows lies in shared memory.

Each axis of a patch is cut into strips, so that neighbouring windows start at neighbouring entries whatever the stride.
Entry j of strip s is the pixel (origin + j) * step + first + s * gap, and tap t of a window is in strip t % strips.
Where a pixel has few channels, the taps along w are merged: their values stand side by side, as if they were channels.
"""

import functools
import math
from typing import Literal, NamedTuple, TypeAlias

from convprim.conf.bands import Band
from convprim.conf.geometry import ceil_div, even_block

PIECE_BYTES = 16
BANK_PIECES = 8  # that shared memory reads at once

Box: TypeAlias = tuple[int, int, int, int]  # samples, d, h, w


# How the loader expects to fetch a piece: adjacent channels in one aligned load; adjacent values of merged taps; or one
# value at a time, of channels or of merged taps.
Gather: TypeAlias = Literal["vectors", "runs", "channels", "taps"]


class Patch(NamedTuple):
    """Pitches count pieces."""

    strips: tuple[int, ...]
    strip_lengths: tuple[int, ...]
    merged_taps: int
    bundle_pieces: int
    pitches: tuple[int, ...]  # like a box
    piece_pitch: int
    plane_pitch: int  # with one piece to spare

    def extent(self, axis: int) -> int:
        return self.strips[axis] * self.strip_lengths[axis]

    def lines(self, box: Box) -> int:
        return box[0] * self.extent(0) * self.extent(1)


class Tiling(NamedTuple):
    box: Box
    boxes: int
    strips: tuple[int, ...]
    strip_lengths: tuple[int, ...]
    patch_pixels: int


def _strips(band: Band, windows: int) -> tuple[int, int]:
    """How many, and how long. Taps that are far apart get one each."""
    common = math.gcd(band.step, band.gap)
    shared = band.step // common
    length = windows + (band.taps - 1) // shared * (band.gap // common)
    return (shared, length) if shared * length < band.taps * windows else (band.taps, windows)


@functools.lru_cache(maxsize=256)
def tiling(bands: tuple[Band, ...], batch: int, most_pixels: int, row_cost: int) -> Tiling:
    """The box that covers the problem at the least cost, where a pixel of the patch costs 1."""

    @functools.cache
    def choices(axis: int, room: int) -> list[tuple[int, int, int]]:
        band = bands[axis]
        sizes = {even_block(band.pixels, most) for most in (room, 32, 16, 8, 4, 2, 1) if most <= room}
        return [(size, ceil_div(band.pixels, size), math.prod(_strips(band, size))) for size in sizes]

    best: tuple[float, Box, int, int] = (math.inf, (1, 1, 1, 1), 0, 0)
    for w, across, width in choices(2, most_pixels):
        for h, down, height in choices(1, most_pixels // w):
            for d, deep, depth in choices(0, most_pixels // (w * h)):
                samples = min(max(batch, 1), most_pixels // (w * h * d))
                boxes, pixels = across * down * deep * -(-batch // samples), samples * depth * height * width
                # Each line has a cost of its own, so long ones are better.
                cost = max(boxes, 1) * (most_pixels * row_cost + pixels + pixels / width)
                if cost < best[0]:
                    best = cost, (samples, d, h, w), boxes, pixels
    _, box, boxes, pixels = best
    strips, lengths = zip(*map(_strips, bands, box[1:]), strict=True)
    return Tiling(box, boxes, strips, lengths, pixels)


def lay_out(tiling: Tiling, merged_taps: int, bundle_pieces: int, bundles: int) -> Patch:
    """Pads the pitches so that any eight consecutive pixels of the box fall in different banks."""
    pieces = bundle_pieces * bundles
    by_piece = pieces == 2  # a pixel padded to three would waste too much
    pixel_pitch = 1 if by_piece else pieces | 1
    pitches, pixels = [pixel_pitch], 1
    for axis in (2, 1, 0):
        pitch = pitches[0] * tiling.strips[axis] * tiling.strip_lengths[axis]
        pixels *= tiling.box[axis + 1]
        if pixels % BANK_PIECES and tiling.box[axis] > 1:
            pitch += (pixels * pixel_pitch - pitch) % BANK_PIECES
        pitches.insert(0, pitch)
    size = pitches[0] * tiling.box[0]
    piece_pitch = size + (BANK_PIECES // 2 - size) % BANK_PIECES if by_piece else 1
    plane_pitch = size + by_piece * piece_pitch + 1
    return Patch(
        tiling.strips, tiling.strip_lengths, merged_taps, bundle_pieces, tuple(pitches), piece_pitch, plane_pitch
    )


def of_the_box(tiling: Tiling) -> Tiling:
    """The patch that is just the box's own pixels."""
    return Tiling(tiling.box, tiling.boxes, (1, 1, 1), tiling.box[1:], math.prod(tiling.box))
