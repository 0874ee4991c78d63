"""Copies between any two devices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim._arrays import device_ordinal, find_library, library_of
from convprim.conf.backend import Device
from convprim.conf.view import View
from convprim.cpu.device import HOST
from convprim.gpu.device import open_device


def device_named(name: str) -> Device:
    return HOST if name == "cpu" else open_device(name)


class Streams:
    """The stream for each GPU of a call: the caller's on its own GPU, else the array library's current one."""

    def __init__(self, arrays: Sequence[object], home: str = "cpu", given: int | None = None) -> None:
        self._handles: dict[str, int] = {}
        for array in arrays:
            library = find_library(array)
            if library and (device := library.device(array)).startswith("cuda") and device not in self._handles:
                self._handles[device] = library.current_stream(device_ordinal(device))
        if given is not None:
            self._handles[home if home != "cpu" else next(iter(self._handles), home)] = given

    def on(self, device: str) -> int:
        return self._handles.get(device, 0)

    def view(self, name: str, array: object) -> View:
        """Its data is ready on its device's stream."""
        library = library_of(name, array)
        return library.view(name, array, self.on(library.device(array)))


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
    streams = Streams([array])
    view = streams.view(name, array)
    return view.as_numpy() if view.device == "cpu" else download(view, streams)
