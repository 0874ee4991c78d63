"""Threads for tasks that run Python, which the library's own workers can't."""

import contextlib
import threading
from collections.abc import Callable

from convprim_cpu.runtime.library import get_threads


def run_tasks(run: Callable[[int, int], None], count: int, threads: int) -> None:
    """Calls run(task, worker) for each task, starting them in order. The caller is worker 0.

    When it returns or raises, no task is running and none will. Ctrl-C can spoil `Thread.start` and `Thread.join`, so a
    helper shows that it is at work by holding a lock.
    """
    tasks = iter(range(count))
    failures: list[BaseException] = []
    at_work = [threading.Lock() for _ in range(1, min(threads, get_threads(), count))]

    def work(worker: int) -> None:
        while not failures and (task := next(tasks, None)) is not None:
            run(task, worker)

    def help_out(worker: int) -> None:
        with at_work[worker - 1]:
            try:
                work(worker)
            except BaseException as error:
                failures.append(error)

    try:
        with contextlib.suppress(RuntimeError):  # no thread is to be had, or Python is exiting
            for worker in range(1, len(at_work) + 1):
                threading.Thread(target=help_out, args=[worker]).start()
        work(0)
    except BaseException as error:
        failures.append(error)
    while True:
        try:
            for lock in at_work:
                with lock:
                    pass
            break
        except BaseException as error:
            failures.append(error)
    if failures:
        raise failures[0]
