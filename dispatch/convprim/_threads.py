"""The limit on CPU threads."""

import os

from convprim import _environment
from convprim_conf.problem import arguments
from convprim_cpu.runtime import cores, library


def get_num_threads() -> int:
    """The most threads that a CPU convolution keeps busy.

    Examples
    --------
    >>> convprim.get_num_threads() >= 1
    True
    """
    return library.get_threads()


def set_num_threads(n: int) -> None:
    """Limits the threads of CPU convolutions, for the whole process.

    Parameters
    ----------
    n : int
        New descriptors plan for `n` threads. Older ones keep their plan, and use at most `n`.

    Examples
    --------
    >>> convprim.set_num_threads(1)
    >>> convprim.get_num_threads()
    1
    """
    library.set_threads(arguments.integer("the number of threads", n, 1))


def _initial_count() -> int:
    # OpenMP's variable may list a count for each level of nesting. It isn't ours, so a bad one is passed over.
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    fallback = int(openmp) if openmp.isdecimal() else 0
    return _environment.count("CONVPRIM_NUM_THREADS", 1) or fallback or cores.usable_cores()


set_num_threads(_initial_count())
