"""What Python reads from the C++ headers, so that planners and kernels can't disagree."""

import functools
import re
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


@functools.cache
def constant(header: str, name: str) -> int:
    """A `constexpr` whose value is a plain number."""
    (value,) = re.findall(rf"^constexpr .*\b{name} = (\d+)[,;]", (PACKAGE / header).read_text(), re.MULTILINE)
    return int(value)
