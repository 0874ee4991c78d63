"""Books the channels-last copies of blocked arrays, so that planners and kernels need not know of blocks."""

from convprim_conf.problem.problem import Problem
from convprim_conf.problem.spec import nbytes
from convprim_conf.runtime.scratchpad import WORKING_BYTES, Scratch, book


def book_copies(problem: Problem) -> Scratch:
    """A region, named by its index, for each slot that is blocked."""
    slots = enumerate(zip(problem.slots, problem.unblocked.slots, strict=True))
    return book({str(index): nbytes(own.spec) for index, (own, plain) in slots if own.spec != plain.spec})


def limit_behind_copies(problem: Problem, limit: int | None) -> int | None:
    """What is left for the kernel. By default, it may copy the weights, but no image a second time."""
    if problem.channel_block is None:
        return limit
    if limit is None:
        return WORKING_BYTES + problem.wide_weight_bytes
    return limit - book_copies(problem).nbytes


def with_copies(problem: Problem, scratch: Scratch) -> Scratch:
    """The totals of a call, with the copies in front."""
    if problem.channel_block is None:
        return scratch
    copies = book_copies(problem)
    totals = (scratch.packed_bytes, scratch.unpacked_bytes, scratch.quant_bytes, scratch.strided_bytes, scratch.nbytes)
    return Scratch(copies.regions, *(copies.nbytes + total for total in totals))
