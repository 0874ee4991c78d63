"""The outcomes of trials, kept in the cache folder. Whatever goes wrong with them costs only another trial."""

import contextlib
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

import convprim
from convprim.interop.torch._calls import Call


class Outcome(NamedTuple):
    is_ours: bool
    our_seconds: float
    their_seconds: float


def path_for(call: Call, desc: Any) -> Path | None:
    versions = (convprim.__version__, torch.__version__)
    key = repr((versions, _hardware(call.weight.device), tuple(call), desc.impl, desc.conf))
    folder = convprim.cache_folder()
    return folder and folder / "timings" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


@functools.cache
def _hardware(device: str) -> object:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo").read_text()
    return sorted(set(re.findall(r"^(?:cpu family|model|model name|CPU part)\s*:.*", facts, re.MULTILINE)))


def load(path: Path | None) -> Outcome | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if path:
            return Outcome(*map(float, json.loads(path.read_text())))  # type: ignore[arg-type]
    return None


def store(path: Path | None, outcome: Outcome) -> None:
    with contextlib.suppress(OSError):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(outcome))
