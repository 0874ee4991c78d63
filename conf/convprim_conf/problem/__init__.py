"""A problem, its checks and its geometry."""

from .dtypes import BFLOAT16, BYTES, COMPLEX, FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, INT8, INT32, UINT8, DType
from .errors import ArgumentError, BackendError, Error, OutOfMemoryError, UnsupportedError
from .geometry import Box, Geometry, ceil_div, even_block, phase_period, round_up
from .problem import BIAS, DST, PASSES, SRC, WEIGHTS, Pass, Problem, Slot
from .quant import PER_CHANNEL_TYPES, Quant
from .spec import Spec, dense_strides, nbytes
