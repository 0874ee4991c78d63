"""convprim.interop.patch_scipy."""

import pickle
import sys
import types

import numpy as np
import pytest

from convprim.interop import ndimage, patch_scipy
from convprim_cpu import stencil

scipy_ndimage = pytest.importorskip("scipy.ndimage")


def test_names_that_were_imported_before_or_meanwhile_follow_the_patch(monkeypatch):
    theirs, library = scipy_ndimage.sobel, types.ModuleType("library")
    library.before = theirs
    monkeypatch.setitem(sys.modules, "library", library)
    with patch_scipy():
        library.meanwhile, library.chosen = scipy_ndimage.sobel, ndimage.sobel
        assert library.before is library.meanwhile is pickle.loads(pickle.dumps(library.before))
        assert library.before.__wrapped__ is ndimage.sobel
    assert library.before is library.meanwhile is scipy_ndimage.sobel is theirs
    assert library.chosen is ndimage.sobel is not theirs


def test_it_lasts_until_every_call_is_undone():
    theirs = scipy_ndimage.sobel
    with patch_scipy():
        later = patch_scipy()
    with later:
        assert scipy_ndimage.sobel is not theirs
    assert scipy_ndimage.sobel is theirs


def test_a_dask_array_is_computed_as_in_scipy():
    lazy = pytest.importorskip("dask.array").ones((9, 9), chunks=3)
    with patch_scipy():
        assert type(scipy_ndimage.sobel(lazy)) is type(scipy_ndimage.sobel(input=lazy)) is np.ndarray


def test_scikit_image_gains_unchanged(monkeypatch):
    filters, data = pytest.importorskip("skimage.filters"), pytest.importorskip("skimage.data")
    photo, applied, apply = data.astronaut()[:90, :70], [], stencil.HostFilter.apply
    monkeypatch.setattr(stencil.HostFilter, "apply", lambda *given: applied.append(apply(*given)))
    for call in (lambda: filters.gaussian(photo, 2, channel_axis=-1), lambda: filters.scharr(photo[..., 0])):
        expected = call()
        assert not applied
        with patch_scipy():
            np.testing.assert_array_equal(call(), expected)
        assert applied
        applied.clear()
