"""What the public layer needs from a device, and from a kernel that is ready to run on it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from convprim.conf.quant import Quant
from convprim.conf.scratchpad import Allocator, Block, Lease
from convprim.conf.view import View

# One slot's argument: an array, packed weights, or a scalar operand.
Argument = View | Block | float


class Device(ABC):
    """The host, or one GPU. A stream is a CUDA handle, which the host ignores."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.allocator = Allocator(self.allocate)

    @abstractmethod
    def allocate(self, nbytes: int) -> Block: ...

    @abstractmethod
    def lease(self, stream: int, purpose: str = "kernel") -> Lease:
        """Scratch for work that is issued now. A call that needs two blocks at once gives them two purposes."""

    @abstractmethod
    def copy(self, source: View, target: View, stream: int) -> None:
        """Copies between views of one shape and type, of which one at least is on this device."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    def prepare_copies(self) -> None:  # noqa: B027
        """Compiles now whatever `copy` needs."""

    def is_capturing(self, stream: int) -> bool:
        return False


class Kernel(ABC):
    """One implementation, compiled and planned for one problem."""

    @abstractmethod
    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        """Takes one checked, addressable argument per slot, on the kernel's device. `quant` replaces the problem's."""

    def run_dense(self, pointers: list[Any], packed: bool, scratch: Any, scratch_bytes: int, stream: int) -> bool:
        """The quick form for C-contiguous arrays. Returns False, with nothing written, to ask for `run`."""
        return False

    def pack(self, weights: View, target: Block, stream: int) -> None:
        """Writes the weights in the conf's `packed_format`; called only if there is one."""
        raise NotImplementedError
