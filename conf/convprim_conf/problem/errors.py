"""The exceptions that convprim raises."""


class Error(Exception):
    """Base of every convprim exception."""

    __module__ = "convprim"


class ArgumentError(Error, ValueError):
    """An argument or environment variable is wrong."""

    __module__ = "convprim"


class UnsupportedError(Error, NotImplementedError):
    """The problem is valid, but none of the permitted implementations can run it."""

    __module__ = "convprim"


class BackendError(Error, RuntimeError):
    """A device, driver or compiler is missing or has failed."""

    __module__ = "convprim"


class OutOfMemoryError(Error, MemoryError):
    """Host or device memory ran out."""

    __module__ = "convprim"
