"""What Python reads from the native code's own files, so that planners and kernels can't disagree."""

import functools
import re
import sys
from pathlib import Path


@functools.cache
def file_text(name: str) -> str:
    """By the name that `#include` gives it, which starts with its package's."""
    return (Path(sys.modules[name.partition("/")[0]].__file__ or "").parents[1] / name).read_text()


@functools.cache
def sizes_in(header: str) -> dict[str, int]:
    """Its `constexpr` values that are plain numbers."""
    declarations = "".join(re.findall(r"^constexpr [^;(]*;", file_text(header), re.MULTILINE))
    return {name: int(value) for name, value in re.findall(r"\b(k[A-Z]\w*) = (\d+)[,;]", declarations)}
