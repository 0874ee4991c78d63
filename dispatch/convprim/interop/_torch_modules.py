"""Pickled models name their classes by this module, so it may not move."""

from convprim.interop.torch._modules import Conv1d, Conv2d, Conv3d, _new_converted, convert  # noqa: F401, I001
from convprim.interop.torch._modules import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d  # noqa: F401
