"""Keeps the buffers of different threads apart in the scratchpad; see thread_pool.h."""

from convprim_conf.problem import Problem, nbytes
from convprim_conf.runtime import ALIGNMENT, WORKING_BYTES, Copies, sizes_in

GAP_BYTES = sizes_in("convprim_cpu/runtime/thread_pool.h")["kThreadGapBytes"]


def for_threads(problem: Problem, threads: int, limit: int | None) -> Copies:
    """The gaps stay small beside the bound on scratch and beside y. Groups gain most by them, and get more."""
    share = problem.image_bytes // 2 if problem.groups > 1 else nbytes(problem.y) // 12
    room = min(share, (WORKING_BYTES if limit is None else max(limit, 0)) // 8) // threads
    return Copies(threads, (threads > 1) * min(GAP_BYTES, room // ALIGNMENT * ALIGNMENT))
