"""Threads for tasks that run Python, which the library's own workers can't."""

import contextlib
import threading
from collections.abc import Callable

from convprim_cpu.runtime.library import get_threads


def run_tasks(run: Callable[[int, int], None], count: int, threads: int) -> None:
    """Calls run(task, worker) for each task, starting them in order. The caller is worker 0."""
    tasks = iter(range(count))
    failures: list[BaseException] = []

    def work(worker: int) -> None:
        try:
            for task in tasks:
                run(task, worker)
                if failures:
                    return
        except BaseException as error:
            failures.append(error)

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread is to be had, or Python is exiting
            for worker in range(1, min(threads, get_threads(), count)):
                (helper := threading.Thread(target=work, args=[worker])).start()
                helpers.append(helper)
        work(0)
    finally:
        for helper in helpers:
            while helper.is_alive():  # it is still writing to the scratch
                try:
                    helper.join()
                except BaseException as error:
                    failures.append(error)
    if failures:
        raise failures[0]
