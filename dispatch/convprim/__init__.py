"""Fast convolution for NumPy, CuPy and PyTorch arrays: describe it, create a primitive, execute."""

from importlib.metadata import version as _version

from convprim import post, testing
from convprim._descriptor import ConvDesc, ConvTransposeDesc, tune
from convprim._environment import cache_folder
from convprim._one_call import clear_cache, conv, conv_backward_data, conv_backward_weights, conv_transpose
from convprim._primitive import Primitive
from convprim._registry import implementations
from convprim._stencil import Stencil, StencilFilter
from convprim._threads import get_num_threads, set_num_threads
from convprim_conf.problem import ArgumentError, BackendError, Error, OutOfMemoryError, Quant, Spec, UnsupportedError

__version__ = _version("convprim")

__all__ = [
    "ArgumentError",
    "BackendError",
    "ConvDesc",
    "ConvTransposeDesc",
    "Error",
    "OutOfMemoryError",
    "Primitive",
    "Quant",
    "Spec",
    "Stencil",
    "StencilFilter",
    "UnsupportedError",
    "cache_folder",
    "clear_cache",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "get_num_threads",
    "implementations",
    "post",
    "set_num_threads",
    "testing",
    "tune",
]
