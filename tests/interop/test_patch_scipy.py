"""convprim.interop.patch_scipy."""

import sys
import types

import numpy as np
import pytest

from convprim.interop import ndimage, patch_scipy

scipy_ndimage = pytest.importorskip("scipy.ndimage")


def test_names_that_were_imported_before_or_meanwhile_follow_the_patch(monkeypatch):
    theirs, library = scipy_ndimage.sobel, types.ModuleType("library")
    library.before, library.chosen = theirs, ndimage.sobel
    monkeypatch.setitem(sys.modules, "library", library)
    with patch_scipy():
        with patch_scipy():
            library.meanwhile = scipy_ndimage.sobel
        assert library.before is library.meanwhile is scipy_ndimage.sobel is ndimage.sobel
    assert library.before is library.meanwhile is scipy_ndimage.sobel is theirs
    assert library.chosen is ndimage.sobel is not theirs


def test_scikit_image_gains_unchanged(monkeypatch):
    filters, data = pytest.importorskip("skimage.filters"), pytest.importorskip("skimage.data")
    photo, applied, apply = data.astronaut()[:90, :70], [], ndimage.filtering.apply
    monkeypatch.setattr(ndimage.filtering, "apply", lambda *given: applied.append(apply(*given)))
    for call in (lambda: filters.gaussian(photo, 2, channel_axis=-1), lambda: filters.scharr(photo[..., 0])):
        expected = call()
        assert not applied
        with patch_scipy():
            np.testing.assert_array_equal(call(), expected)
        assert applied
        applied.clear()
