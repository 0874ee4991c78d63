"""Room in the scratchpad for the per-channel values that `execute(quant=)` may bring to a GPU."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from convprim_conf.planning import Conf, OverLimit, require_within
from convprim_conf.problem import PER_CHANNEL_TYPES, Problem, Quant, round_up
from convprim_conf.runtime import ALIGNMENT


def plan_with_quant_tables(plan: Callable[[int | None], Conf], problem: Problem, limit: int | None) -> Conf:
    """Books a region for each field, unless even the leanest plan leaves no room."""
    table_bytes = round_up(4 * problem.dst_channels, ALIGNMENT)
    with contextlib.suppress(OverLimit):
        conf = plan(None if limit is None else max(0, limit - len(PER_CHANNEL_TYPES) * table_bytes))
        scratch = conf.scratch
        for name in PER_CHANNEL_TYPES:
            scratch = scratch.with_quant_table(name, table_bytes)
        require_within(scratch, limit)
        return replace(conf, scratch=scratch)
    return plan(limit)


def brings_tables(quant: Quant, problem: Problem) -> bool:
    """Whether a call has per-channel values other than the descriptor's."""
    own = vars(problem.quant or Quant())
    return any(isinstance(value, tuple) and value != own[name] for name, value in vars(quant).items())
