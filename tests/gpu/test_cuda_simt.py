"""`cuda:simt` by name: every tile, with and without a split sum."""

import pytest
from helpers import RAGGED, check_against_reference

from convprim_conf.problem import PASSES
from convprim_gpu.simt import planner as cuda_simt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tile", [*cuda_simt.FLOAT32_TILES, *cuda_simt.SMALL_TILES], ids=str)
def test_every_simt_tile(tile, splits, monkeypatch):
    monkeypatch.setattr(cuda_simt, "FLOAT32_TILES", [tile])
    monkeypatch.setattr(cuda_simt, "_useful_splits", lambda *arguments: {splits})
    for pass_ in PASSES:
        for layout in ("NCX", "NXC"):
            desc = RAGGED.describe(pass_, "float32", layout, bias=True, impl="cuda:simt")
            assert (desc.conf.tile, desc.conf.splits) == (tile, splits)
            check_against_reference(desc)
