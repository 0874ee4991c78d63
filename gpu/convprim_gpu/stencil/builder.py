"""From a stencil to its kernels, and its terms as they read them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim_conf.problem.stencil import NEGLIGIBLE, SUMMATIONS, TINY_FILTER, Terms
from convprim_gpu.common.source import kernel_source

RUN, RESIDENT_BLOCKS = 5, 2
_MIRRORS = {summation: mirror for mirror, summation in SUMMATIONS.items()}
# By NumPy's letter.
_C_TYPES = {"?": "Truth", "b": "int8", "B": "uint8", "h": "short", "H": "unsigned short", "i": "int", "I": "unsigned"}
_C_TYPES |= {"l": "long", "L": "unsigned long", "q": "long", "Q": "unsigned long"}
_C_TYPES |= {"e": "float16", "f": "float", "d": "double"}


def sums_source(src: str, dst: str, sums: str, columns: int, padding_mode: str, has_wide_coordinates: bool) -> str:
    """The types are NumPy's letters. No filter's length or weights are in it, so all filters share a few kernels."""
    types = {"Src": _read_as(src), "Dst": _C_TYPES[dst], "Sum": _C_TYPES[sums]}
    types["Coordinate"] = "i64" if has_wide_coordinates else "int"
    constants: dict[str, object] = {"kColumns": max(columns, 1), "kRun": RUN, "kResidentBlocks": RESIDENT_BLOCKS}
    constants["kPaddingMode"] = f"PaddingMode::{padding_mode}"
    header = '#include "convprim_conf/runtime/stencil_results.h"\n'
    return header + kernel_source("stencil/stencil.cu", types, constants)


def order_source(weights: str, sums: str) -> str:
    constants = {"kNegligible": NEGLIGIBLE, "kTinyFilter": TINY_FILTER}
    return kernel_source("stencil/order.cu", {"Weight": _read_as(weights), "Sum": _C_TYPES[sums]}, constants)


def _read_as(letter: str) -> str:
    return _C_TYPES["B" if letter == "?" else letter]


def columns_of(terms: Terms) -> list[int]:
    """Those of its offsets that are not all zero."""
    return [column for column, reach in enumerate(terms.reaches) if any(reach)]


def term_list(terms: Terms) -> NDArray[np.int32]:
    """See TermList in params.h. For a line on the GPU it only holds the place."""
    columns, mirror = columns_of(terms), _MIRRORS.get(terms.summation, 0)
    if terms.summation == "line":
        return np.zeros(6, np.int32)
    segments: Any
    if terms.summation in SUMMATIONS.values():
        offsets = terms.offsets[:, columns] if columns else np.zeros((len(terms.offsets), 1), int)
        starts = np.ones(len(offsets), bool)
        starts[1:] = (np.diff(offsets, axis=0) != np.eye(offsets.shape[1], dtype=int)[-1]).any(axis=1)
        starts[1:2] |= bool(mirror)
        segments = np.column_stack([np.diff(np.flatnonzero(starts), append=len(offsets)), offsets[starts]])
    else:
        reaches = [terms.reaches[column] for column in columns] or [(0, 0)]
        *others, count = (before + 1 + after for before, after in reaches)
        firsts = np.indices((*others, 1)).reshape(-1, math.prod(others)).T - [before for before, _ in reaches]
        segments = np.column_stack([np.full(len(firsts), count), firsts])
    return np.concatenate([[mirror, len(segments)], segments.ravel()]).astype(np.int32)
