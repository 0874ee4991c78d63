"""Keeps arrays alive until the work that is queued on them is done."""

import contextlib
import threading
import time
from collections import deque
from typing import Any

from convprim.gpu.library import lib

POLL_SECONDS = 0.02


class InFlight:
    """An array's library would hand its memory out again at once, not knowing of our stream."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._held: deque[tuple[Any, object]] = deque()
        self._watching = threading.Lock()

    def add(self, event: Any, owners: object) -> None:
        self.release_finished()
        self._held.append((event, owners))
        if self._watching.acquire(blocking=False):
            with contextlib.suppress(RuntimeError):  # an interpreter that is exiting starts no thread
                threading.Thread(target=self._watch, name="convprim-in-flight", daemon=True).start()

    def release_finished(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                oldest = self._held.popleft()
                if not lib.cp_cuda_retire_event(self._context, oldest[0]):
                    return self._held.appendleft(oldest)

    def _watch(self) -> None:
        """For the last calls, whose arrays no later call would release."""
        while True:
            time.sleep(POLL_SECONDS)
            self.release_finished()
            self._watching.release()
            if not (self._held and self._watching.acquire(blocking=False)):
                return
