"""The adapter's exceptions, and their way out of a native kernel, which can throw only a message."""

import threading
from collections.abc import Callable
from typing import Any

import torch

import convprim

_MESSAGE_BYTES = 500
_left_behind = threading.local()


class ArgumentError(convprim.ArgumentError, RuntimeError):
    """A RuntimeError too, as PyTorch's errors are."""


def leave_behind(error: Exception) -> bytes:
    """The message for the kernel to throw. `run` raises the error itself in its place."""
    message = str(error).encode("ascii", "replace")[:_MESSAGE_BYTES]
    _left_behind.pair = message.decode(), ArgumentError(error) if type(error) is convprim.ArgumentError else error
    return message


def run(op: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return op(*arguments)
    except RuntimeError as thrown:
        message, error = vars(_left_behind).pop("pair", ("", None))
        if error and message in str(thrown):
            raise error from None
        if type(thrown) is RuntimeError and str(thrown).startswith("CUDA out of memory"):
            raise torch.OutOfMemoryError(*thrown.args) from None
        raise
