import re

import pytest
from helpers import ROOT, run_python


@pytest.mark.parametrize("folder", ["conf", "cpu", "gpu"])
def test_a_layer_uses_only_itself_and_conf(folder):
    used = set()
    for path in (ROOT / folder).rglob("*"):
        if path.suffix == ".py":
            used.update(re.findall(r"^\s*(?:from|import) convprim\.?(\w*)", path.read_text(), re.MULTILINE))
        elif path.suffix in (".h", ".cpp"):
            used.update(re.findall(r'#include "(\w+)/', path.read_text()))
    assert used == {"conf", folder}


def test_an_adapter_loads_on_first_use():
    script = """
        import sys
        from convprim import interop
        print("convprim.interop.ndimage" in sys.modules, interop.ndimage.__name__, hasattr(interop, "jax"))
    """
    assert run_python(script).stdout == "False convprim.interop.ndimage False\n"
