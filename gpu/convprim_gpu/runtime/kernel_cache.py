"""Compiled kernels on disk. The cache is disposable: whatever goes wrong with it costs only a compile."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

from convprim_conf.problem import BackendError
from convprim_conf.runtime import file_text
from convprim_gpu.runtime import nvrtc

CHECKSUM_BYTES = 32
OLDEST_CARD = (7, 0)


def headers(source: str) -> dict[str, str]:
    """The files that `source` includes, directly or not, by the names that it gives them."""
    found: dict[str, str] = {}
    unread = [source]
    while unread:
        for name in _includes(unread.pop()):
            if name not in found:
                found[name] = file_text(name)
                unread.append(found[name])
    return found


@functools.lru_cache(maxsize=256)
def _includes(text: str) -> list[str]:
    return re.findall(r'^#include "(.+)"', text, re.MULTILINE)


def target(capability: tuple[int, int]) -> str:
    """The card itself, or PTX for the nearest older one that NVRTC knows, which the driver then compiles."""
    known = [one for one in nvrtc.capabilities() if one >= OLDEST_CARD]
    if capability in known:
        # Hopper's wgmma and setmaxnreg exist only on the "a" target.
        return "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)
    card, compiler = f"compute capability {nvrtc.dotted(capability)}", f"NVRTC {nvrtc.dotted(nvrtc.version())}"
    if capability < OLDEST_CARD:
        raise BackendError(f"this GPU has {card}, and the kernels need {nvrtc.dotted(OLDEST_CARD)}; use backend='cpu'")
    if capability < min(known):
        raise BackendError(f"{compiler} no longer compiles for this GPU's {card}; install an older NVRTC in its place")
    driver = nvrtc.driver_version()
    if driver and driver < nvrtc.version():
        raise BackendError(
            f"{compiler} doesn't know this GPU's {card}, and the driver can't read its PTX; "
            f"update the driver to CUDA {nvrtc.dotted(nvrtc.version())}"
        )
    return "compute_{}{}".format(*max(one for one in known if one < capability))


def options(capability: tuple[int, int]) -> list[str]:
    return [f"-arch={target(capability)}", "-std=c++17", "-default-device"]


def cubin(source: str, capability: tuple[int, int], folder: Path | None) -> bytes:
    included = headers(source)
    key = hashlib.sha256(repr((source, included, options(capability), nvrtc.version())).encode()).hexdigest()
    path = None if folder is None else folder / f"{key}.cubin"
    image = None if path is None else _read(path)
    if image is None:
        image, _ = nvrtc.compile_cubin(source, included, options(capability))
        if path is not None:
            _write(path, image)
    return image


def _checksum(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    image = stored[:-CHECKSUM_BYTES]
    return image if stored[-CHECKSUM_BYTES:] == _checksum(path, image) else None


def _write(path: Path, image: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(image + _checksum(path, image))
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
