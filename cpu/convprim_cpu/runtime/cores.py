"""What Linux says of the cores: their model, how many this process may keep busy, and the size of their L2."""

import functools
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def _cpuinfo() -> dict[str, str]:
    return dict(re.findall(r"^(.*?)\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE))


def processor_name() -> str:
    return _cpuinfo().get("model name", platform.machine())


def processor_model() -> str:
    """With its family and number, since a virtual machine may give all generations one name."""
    numbers = "/".join(_cpuinfo()[name] for name in ("cpu family", "model", "CPU part") if name in _cpuinfo())
    return f"{processor_name()} ({numbers})"


def usable_cores() -> int:
    """The lesser of the affinity mask and the cgroup quota."""
    return min(len(os.sched_getaffinity(0)), *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")), 1 << 30)


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The quota, in whole cores, of the process's cgroup and of each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / controllers / level for level in (own, *own.parents)):
            # Version 1 names its controllers and keeps the two numbers in two files.
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / name) for name in files).split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                yield math.ceil(int(numbers[0]) / int(numbers[1]))


def listed_l2_bytes(caches: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> int | None:
    for cache in sorted(caches.glob("index*")):
        level, kib = _read(cache / "level").strip(), _read(cache / "size").strip().removesuffix("K")
        if level == "2" and kib.isdigit():
            return int(kib) << 10
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
