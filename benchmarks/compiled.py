"""Compiles and loads the C++ half of a benchmark."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any


def load(ffi: Any, script: str, *flags: str) -> Any:
    """The library made of the .cpp file beside `script`."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp"]
        subprocess.run([*command, str(Path(script).with_suffix(".cpp")), *flags, "-o", str(library)], check=True)
        return ffi.dlopen(str(library))
