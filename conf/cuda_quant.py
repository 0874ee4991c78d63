"""Room in the scratchpad for the per-channel values that `execute(quant=)` may bring to a GPU."""

from dataclasses import replace

from convprim.conf.dtypes import BYTES
from convprim.conf.plan import Conf
from convprim.conf.problem import Problem
from convprim.conf.quant import PER_CHANNEL_TYPES


def with_quant_tables(problem: Problem, conf: Conf, limit: int | None) -> Conf:
    """Books a region for each field, unless the limit leaves no room."""
    if problem.src.dtype not in BYTES:
        return conf
    scratch = conf.scratch
    for name in PER_CHANNEL_TYPES:
        scratch = scratch.with_unpacked(name, 4 * problem.dst_channels)
    return replace(conf, scratch=scratch) if limit is None or scratch.nbytes <= limit else conf
