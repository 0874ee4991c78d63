"""Compiled kernels on disk. The cache is disposable: whatever goes wrong with it costs only a compile."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from convprim.gpu import nvrtc

CHECKSUM_BYTES = 32


@functools.cache
def headers() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted((Path(__file__).parent / "kernels").iterdir())}


def options(capability: tuple[int, int]) -> list[str]:
    # Hopper's wgmma and setmaxnreg exist only on the "a" target.
    return [
        f"-arch=sm_{capability[0]}{capability[1]}{'a' if capability == (9, 0) else ''}",
        "-std=c++17",
        "-default-device",
    ]


def cubin(source: str, capability: tuple[int, int], folder: Path | None) -> bytes:
    key = hashlib.sha256(repr((source, headers(), options(capability), nvrtc.version())).encode()).hexdigest()
    path = None if folder is None else folder / f"{key}.cubin"
    image = None if path is None else _read(path)
    if image is None:
        image, _ = nvrtc.compile_cubin(source, headers(), options(capability))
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
