"""The exceptions that convprim raises."""


class Error(Exception):
    """Base of every convprim exception.

    Examples
    --------
    >>> issubclass(convprim.ArgumentError, convprim.Error)
    True
    """


class ArgumentError(Error, ValueError):
    """An argument or environment variable is wrong.

    Examples
    --------
    >>> convprim.set_num_threads(0)
    Traceback (most recent call last):
    convprim.ArgumentError: the number of threads must be at least 1, not 0
    """


class UnsupportedError(Error, NotImplementedError):
    """The problem is valid, but passes a size limit, or none of the permitted implementations can run it.

    Examples
    --------
    >>> convprim.conv(np.ones((1, 1, 4)), np.ones((1, 1, 2)), stride=2**31)
    Traceback (most recent call last):
    convprim.UnsupportedError: stride of 2147483648 is above the limit of 2**31 - 1
    """


class BackendError(Error, RuntimeError):
    """A device, driver or compiler is missing or has failed.

    Examples
    --------
    >>> issubclass(convprim.BackendError, RuntimeError)
    True
    """


class OutOfMemoryError(Error, MemoryError):
    """Host or device memory ran out.

    Examples
    --------
    >>> issubclass(convprim.OutOfMemoryError, MemoryError)
    True
    """


for _public in (Error, *Error.__subclasses__()):
    _public.__module__ = "convprim"  # as tracebacks and pickles name them
