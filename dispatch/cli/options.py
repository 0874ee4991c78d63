"""The flags that the commands share."""

import argparse
from collections.abc import Sequence

from convprim.conf.dtypes import FLOATS


def pass_name(text: str) -> str:
    return text.lower().replace("-", "_")


def add_problem_flags(parser: argparse.ArgumentParser, backends: Sequence[str]) -> None:
    parser.add_argument("--dtype", type=str.lower, choices=[dtype.name for dtype in FLOATS], default="float32")
    parser.add_argument("--layout", type=str.upper, choices=("NCX", "NXC"), default="NXC", help="default: NXC")
    parser.add_argument("--backend", type=str.lower, choices=backends)
    parser.add_argument("--impl", help="names or patterns in order of preference, such as cpu:gemm")
    parser.add_argument(
        "--algorithm", type=str.lower, choices=("direct", "auto"), default="direct", help="auto permits Winograd"
    )
    parser.add_argument("--transposed", action="store_true", help="read each PROBLEM as a transposed convolution")
