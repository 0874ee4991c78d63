"""Keeps arrays alive until the work that is queued on them is done."""

import contextlib
import functools
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from convprim_conf.runtime import ffi
from convprim_gpu.runtime.library import call, lib, written

POLL_SECONDS = 0.02
MOST_BYTES = 1 << 30  # for one stream


@dataclass(eq=False, slots=True)
class _Held:
    event: Any
    owners: object
    stream: int
    nbytes: int
    bytes_before: int  # of all earlier calls


class InFlight:
    """An array's library would hand its memory out again at once, not knowing of our stream.

    Any thread may release any call's arrays, so each step allows for another having been quicker.
    """

    def __init__(self, context: Any) -> None:
        self._context, self._destroy = context, functools.partial(lib.cp_cuda_release, context, b"cuEventDestroy_v2")
        self._held: deque[_Held] = deque()
        self._all_bytes = 0
        self._watching = threading.Lock()

    def hold(self, owners: object, nbytes: int, stream: int) -> None:
        """Until what is on the stream now is done. A graph's arrays are the caller's to keep."""
        event = written("void*", lib.cp_cuda_record_event, self._context, stream)
        if not event:
            return
        self._held.append(_Held(ffi.gc(event, self._destroy), owners, stream, nbytes, self._all_bytes))
        self._all_bytes += nbytes
        with contextlib.suppress(IndexError):
            while self._release(self._held[0]):
                pass
        if self._watching.acquire(blocking=False):
            try:
                threading.Thread(target=self._watch, name="convprim-in-flight", daemon=True).start()
            except RuntimeError:  # the interpreter is exiting, or has too many threads
                self._watching.release()

    def holds_much(self) -> bool:
        """A quick bound, over all streams."""
        try:
            return bool(self._held) and self._all_bytes - self._held[0].bytes_before > MOST_BYTES
        except IndexError:
            return False

    def make_room(self, stream: int) -> None:
        """Holds back a host that runs ahead. The latest call stays queued, so that the GPU does not idle."""
        own = [held for held in list(self._held) if held.stream == stream]
        excess = sum(held.nbytes for held in own) - MOST_BYTES
        for held in own[:-1]:
            if excess <= 0:
                return
            call(self._context, "cuEventSynchronize", held.event)
            self._release(held)
            excess -= held.nbytes

    def release_finished(self) -> None:
        busy = set()
        for held in list(self._held):
            if held.stream not in busy and not self._release(held):
                busy.add(held.stream)

    def _release(self, held: _Held) -> bool:
        if lib.cp_cuda_is_pending(self._context, held.event):
            return False
        with contextlib.suppress(ValueError):
            self._held.remove(held)
        return True

    def _watch(self) -> None:
        """For the last calls, whose arrays no later call would release."""
        while True:
            time.sleep(POLL_SECONDS)
            self.release_finished()
            self._watching.release()
            if not (self._held and self._watching.acquire(blocking=False)):
                return
