"""A pytest plugin that runs another library's tests under patch_scipy(). See docs/architecture.md."""

from scipy._lib._array_api import xp_capabilities_table

from convprim.interop import patch_scipy
from convprim.interop.scipy import _patching, _polyphase, _products

# Or else SciPy itself would take most of these small calls.
_products.LEAST_LINE_PRODUCTS = _products.LEAST_PRODUCTS = _polyphase.LEAST_PRODUCTS = 0
_products.LEAST_LINE_FFT_POINTS = _products.LEAST_FFT_POINTS = _products.LEAST_LINE_FILTERS = 0
patch_scipy()
for theirs, ours in _patching.substitutes():  # SciPy's tests look each function up here
    xp_capabilities_table[ours] = xp_capabilities_table[theirs]
