import re

import pytest
from helpers import ROOT


@pytest.mark.parametrize("folder", ["conf", "cpu", "gpu"])
def test_a_layer_uses_only_itself_and_conf(folder):
    used = set()
    for path in (ROOT / folder).rglob("*"):
        if path.suffix == ".py":
            used.update(re.findall(r"^\s*(?:from|import) convprim\.?(\w*)", path.read_text(), re.MULTILINE))
        elif path.suffix in (".h", ".cpp"):
            used.update(re.findall(r'#include "(\w+)/', path.read_text()))
    assert used == {"conf", folder}
