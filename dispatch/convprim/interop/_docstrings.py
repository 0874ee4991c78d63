"""Completes the docstrings of a family of functions from the text that they share."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def documented(meanings: dict[str, str], setup: str, call: str, result: str) -> Callable[[_Function], _Function]:
    """Adds the meanings of the function's own parameters, and an example. In `setup`, {} is the function's name."""

    def complete(function: _Function) -> _Function:
        if function.__doc__:  # python -OO drops it
            entries = "".join(f"{name}\n    {meanings[name]}\n" for name in inspect.signature(function).parameters)
            example = f"Examples\n--------\n>>> {setup.format(function.__name__)}\n>>> {call}\n{result}"
            function.__doc__ += f"\n\nParameters\n----------\n{entries}\n{example}"
        return function

    return complete
