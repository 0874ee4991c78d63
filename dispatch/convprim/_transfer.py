"""Copies between any two devices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convprim._streams import Streams
from convprim_conf.runtime import Device, View
from convprim_cpu.runtime.device import HOST
from convprim_gpu.runtime.device import open_device


def device_named(name: str) -> Device:
    return HOST if name == "cpu" else open_device(name)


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
