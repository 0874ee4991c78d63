"""What the public layer needs from a device, and from a kernel that is ready to run on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from convprim_conf.problem import Quant, Spec
from convprim_conf.runtime.abi import address
from convprim_conf.runtime.allocator import Allocator, Block, Pool
from convprim_conf.runtime.view import View

# One slot's argument: an array, packed weights, or a scalar operand.
Argument = View | Block | float


class Device(ABC):
    """The host, or one GPU. A stream is a CUDA handle, which the host ignores."""

    own_stream = 0  # which nobody else uses, or captures

    def __init__(self, name: str) -> None:
        self.name = name
        self.allocator = Allocator(self.allocate)

    @property
    @abstractmethod
    def model(self) -> str:
        """The maker's name for it."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Block: ...

    @abstractmethod
    def pool(self, stream: int) -> Pool:
        """Scratch for work that is issued now."""

    @abstractmethod
    def copy(self, source: View, target: View, stream: int) -> None:
        """Copies between views of one shape and type, of which one at least is on this device."""

    @abstractmethod
    def synchronize(self, stream: int) -> None: ...

    def upload(self, values: NDArray[Any]) -> Block:
        """A copy that is ready for work on any stream."""
        block = self.allocate(values.nbytes)
        target = View.dense(address(block.pointer), Spec(values.shape, values.dtype), self.name)
        self.copy(View.of_numpy(values), target, self.own_stream)
        return block

    @abstractmethod
    def timer(self) -> Callable[[Callable[[], object]], float]:
        """A function that gives the seconds of some work on `own_stream`."""

    def prepare_copies(self) -> None:  # noqa: B027
        """Compiles now whatever `copy` needs."""

    def is_capturing(self, stream: int) -> bool:
        return False


class Kernel(ABC):
    """One implementation, compiled and planned for one problem."""

    # The quick form for C-contiguous arrays: (pointers, packed, scratch, scratch bytes, stream) -> cp_status.
    run_dense: Callable[[list[Any], bool, Any, int, int], int] | None = None
    # The same on the host for NumPy arrays, which it checks itself; it makes the results that are None.
    # (arrays, packed weights' address or 0, scratch's address, scratch bytes) -> cp_status, while this kernel lives.
    # It takes most slices too, but is out of memory if they come with less scratch than `view_bytes`.
    run_numpy: Callable[[list[Any], int, int, int], int] | None = None

    @abstractmethod
    def run(self, arguments: Sequence[Argument], scratch: Any, stream: int, quant: Quant | None) -> None:
        """Takes one checked, addressable argument per slot, on the kernel's device. `quant` replaces the problem's."""

    def check(self, status: int) -> None:  # noqa: B027
        """Raises if a status from a quick form is a failure."""

    def pack(self, weights: View, target: Block, stream: int) -> None:
        """Writes the weights in the conf's `packed_format`; called only if there is one."""
        raise NotImplementedError
