"""Keeps the buffers of different threads apart in the scratchpad; see thread_pool.h."""

from convprim_conf.runtime import ALIGNMENT, WORKING_BYTES, Copies, sizes_in

GAP_BYTES = sizes_in("convprim_cpu/runtime/thread_pool.h")["kThreadGapBytes"]
GAPS_SHARE = 1 / 8  # of the bound on scratch, at most


def for_threads(threads: int, limit: int | None) -> Copies:
    room = int((WORKING_BYTES if limit is None else max(limit, 0)) * GAPS_SHARE) // threads
    return Copies(threads, (threads > 1) * min(GAP_BYTES, room // ALIGNMENT * ALIGNMENT))
