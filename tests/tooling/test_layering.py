"""The rules of the tree: who may import or include whom, and what a folder may hold."""

import ast
import collections
import re

import pytest
from helpers import ROOT, run_python

import convprim
from convprim._registry import IMPLEMENTATIONS

PACKAGES = {path.name: path for root in ("dispatch", "conf", "cpu", "gpu") for path in (ROOT / root).glob("convprim*")}
MOST_FILES = 22  # in a folder
CODE = (".py", ".h", ".cpp", ".cu", ".cuh")
# `cpu:im2col` is `cpu:gemm`'s code.
IMPLEMENTATION_FOLDERS = {
    ({"cpu": "convprim_cpu", "cuda": "convprim_gpu"}[backend], name)
    for backend, name in (one.name.split(":") for one in IMPLEMENTATIONS if one.name != "cpu:im2col")
}


def code_in(folder):
    return [path for path in folder.rglob("*") if path.suffix in CODE]


def place(path):
    """A file's package, and its folder or file there."""
    return path.relative_to(ROOT).parts[1:3]


def used_by(path):
    """Our modules and headers, as tuples of names."""
    if path.suffix != ".py":
        return {tuple(name.split("/")) for name in re.findall(r'#include "(.+)"', path.read_text())}
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1, f"{path} reaches out of its folder by a relative import"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return {tuple(name.split(".")) for name in names if name.startswith("convprim")}


@pytest.mark.parametrize("package", ["convprim_conf", "convprim_cpu", "convprim_gpu"])
def test_a_layer_uses_only_itself_and_conf(package):
    assert {name[0] for path in code_in(PACKAGES[package]) for name in used_by(path)} == {"convprim_conf", package}


@pytest.mark.parametrize(
    ("package", "order"),
    [
        ("convprim_conf", "problem runtime planning"),
        ("convprim_cpu", "rates runtime isa tasks reordering weights epilogue micro macro recast"),
    ],
)
def test_a_shared_folder_uses_only_those_below_it(package, order):
    folders = order.split()
    for rank, folder in enumerate(folders):
        used = {name[1] for path in code_in(PACKAGES[package] / folder) for name in used_by(path) if name[0] == package}
        assert used <= set(folders[: rank + 1])


def test_only_the_list_uses_an_implementation():
    strangers = {
        (str(path.relative_to(ROOT)), "/".join(name))
        for package in PACKAGES.values()
        for path in code_in(package)
        for name in used_by(path)
        if name[:2] in IMPLEMENTATION_FOLDERS - {place(path)} and path.name != "implementations.py"
    }
    # The public layer checks results by the reference.
    assert {pair for pair in strangers if not (pair[0].startswith("dispatch") and "/reference/" in pair[1])} == set()


def test_each_implementation_has_its_folder():
    assert all((PACKAGES[package] / name / "__init__.py").exists() for package, name in IMPLEMENTATION_FOLDERS)


def test_adapters_use_only_the_public_interface():
    used = {name for path in code_in(PACKAGES["convprim"] / "interop") for name in used_by(path)}
    used.remove(("convprim_conf", "runtime", "entry_point.h"))  # the public struct of Primitive.entry_point
    assert {name[0] for name in used} == {"convprim"}
    assert {name[1] for name in used if name[1:]} <= {"interop", *convprim.__all__}


def test_folders_are_small_and_hold_no_links():
    folders = [*PACKAGES.values(), ROOT / "tests"]
    assert not [path for folder in folders for path in folder.rglob("*") if path.is_symlink()]
    counts = collections.Counter(path.parent for folder in folders for path in code_in(folder))
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_each_package_offers_its_types():
    assert all((folder / "py.typed").exists() for folder in PACKAGES.values())


def test_an_adapter_loads_on_first_use():
    script = """
        import sys
        from convprim import interop
        print("convprim.interop.ndimage" in sys.modules, interop.ndimage.__name__, hasattr(interop, "jax"))
    """
    assert run_python(script).stdout == "False convprim.interop.ndimage False\n"
