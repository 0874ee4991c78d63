"""What planners know about a machine, as plain data."""

from dataclasses import dataclass

ISAS = ("generic", "avx2", "avx512")
CPU_CLOCK_HZ = 2.8e9  # a typical one
LAUNCH_SECONDS = 3e-6  # of a CUDA kernel


@dataclass(frozen=True)
class Cpu:
    isa: str
    threads: int
    l2_bytes: int
    has_vnni: bool = False

    @property
    def vector_bytes(self) -> int:
        return {"generic": 16, "avx2": 32, "avx512": 64}[self.isa]

    def core_flops(self, itemsize: int) -> float:
        """A typical core's peak: two vector units, fused except on the generic path."""
        return CPU_CLOCK_HZ * self.vector_bytes / itemsize * (2 if self.isa == "generic" else 4)

    def useful_threads(self, seconds: float) -> int:
        """How many threads `seconds` of one core's work can repay for waking."""
        return max(1, min(self.threads, int(seconds / 15e-6)))


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    clock_hz: float
    bytes_per_second: float
