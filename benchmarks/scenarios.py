"""What the benchmark scripts share: choosing scenarios by name, and refusing a wrong result."""

import argparse
from collections.abc import Collection

MOST_TF32_ERROR = 1e-3


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help="default: all")
    parser.add_argument("--by-layer", action="store_true")
    return parser


def chosen(names: list[str], known: Collection[str], parser: argparse.ArgumentParser) -> Collection[str]:
    if unknown := set(names) - set(known):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")
    return names or known


def require_right(name: str, error: float, most: float) -> None:
    if not error <= most:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")
