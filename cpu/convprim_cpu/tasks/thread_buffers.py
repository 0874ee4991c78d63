"""Keeps the buffers of different threads apart in the scratchpad; see thread_pool.h."""

from convprim_conf.problem import Problem
from convprim_conf.runtime import ALIGNMENT, WORKING_BYTES, Copies, sizes_in

GAP_BYTES = sizes_in("convprim_cpu/runtime/thread_pool.h")["kThreadGapBytes"]


def for_threads(problem: Problem, threads: int, limit: int | None) -> Copies:
    """The gaps stay small beside the images, and beside the bound on scratch."""
    room = min(problem.image_bytes // 2, (WORKING_BYTES if limit is None else max(limit, 0)) // 8) // threads
    return Copies(threads, (threads > 1) * min(GAP_BYTES, room // ALIGNMENT * ALIGNMENT))
