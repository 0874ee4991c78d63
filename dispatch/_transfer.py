"""Copies between any two devices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim._arrays import device_ordinal, library_of, view_of
from convprim.conf.backend import Device
from convprim.conf.scratchpad import Block
from convprim.conf.view import View
from convprim.cpu.device import HOST
from convprim.gpu.device import open_device


def device_named(name: str) -> Device:
    return HOST if name == "cpu" else open_device(name)


class Streams:
    """The stream for each GPU of a call: the caller's on its own GPU, else the array library's current one."""

    def __init__(self, views: Sequence[View], home: str, given: int | None) -> None:
        self._handles: dict[str, int] = {}
        for view in views:
            if view.device != "cpu" and view.device not in self._handles and not isinstance(view.owner, Block):
                library = library_of("an array", view.owner)
                self._handles[view.device] = library.current_stream(device_ordinal(view.device))
        if given is not None:
            self._handles[home if home != "cpu" else next(iter(self._handles), home)] = given

    def on(self, device: str) -> int:
        return self._handles.get(device, 0)


def copy(source: View, target: View, streams: Streams) -> None:
    if "cpu" not in (source.device, target.device) and source.device != target.device:
        source = View.of_numpy(download(source, streams))
    worker = target.device if source.device == "cpu" else source.device
    device_named(worker).copy(source, target, streams.on(worker))


def download(view: View, streams: Streams) -> NDArray[Any]:
    array = np.empty(view.shape, view.dtype)
    copy(view, View.of_numpy(array), streams)
    return array


def to_numpy(name: str, array: object) -> NDArray[Any]:
    """Without a copy if it is on the host already."""
    view = view_of(name, array)
    return view.as_numpy() if view.device == "cpu" else download(view, Streams([view], view.device, None))
