"""What the plans of all CUDA implementations have."""

from dataclasses import dataclass, field

from convprim_conf.planning import Conf


@dataclass(frozen=True, kw_only=True)
class CudaConf(Conf):
    blocks: int  # of the kernel that makes the sums
    threads: int
    shared_bytes: int = 0  # beyond what it declares
    packed_strides: tuple[int, ...] = field(repr=False)  # for (group, k, c, d, h, w)
    packed_zeros: int = field(default=0, repr=False)  # that follow the summed channels
    derived_offset: int | None = None  # in packed weights, of what the kernel `derive_weights` makes of them
    bias_parts: int | None = None
