"""What both backends share at run time: scratch, views of arrays, devices, kernels and the C structs."""

from .abi import address, by_name, ffi, shared_size
from .allocator import Block, Pool
from .backend import Argument, Device, Kernel
from .headers import file_text, sizes_in
from .native import NativeKernel
from .scratchpad import ALIGNMENT, WORKING_BYTES, Copies, Scratch, Size, book, working_room
from .view import View
