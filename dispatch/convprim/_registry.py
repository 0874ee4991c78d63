"""The list of implementations."""

import convprim_cpu.implementations
import convprim_gpu.implementations
from convprim_conf.problem import BackendError, arguments
from convprim_gpu.runtime import device as gpus

IMPLEMENTATIONS = (*convprim_cpu.implementations.ALL, *convprim_gpu.implementations.ALL)


def implementations(backend: str | None = None) -> list[str]:
    """The names of the implementations that this machine can run, for a descriptor's `impl`.

    Parameters
    ----------
    backend : {"cpu", "cuda"}, optional
        Lists only that backend's.

    Examples
    --------
    >>> "cpu:direct" in convprim.implementations("cpu")
    True
    """
    wanted = ("cpu", "cuda") if backend is None else (arguments.choice("backend", backend, ("cpu", "cuda")),)
    names = [one.name for one in IMPLEMENTATIONS if one.backend == "cpu" and "cpu" in wanted]
    try:
        if "cuda" in wanted:
            gpu = gpus.open_device(gpus.current_name()).facts
            names += [one.name for one in IMPLEMENTATIONS if one.backend == "cuda" and one.cards.include(gpu)]
    except BackendError:
        pass
    return names
