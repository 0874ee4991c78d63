"""Swaps the class of a model's convolutions, which leaves their parameters, hooks and names as they are."""

import copyreg
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from convprim import UnsupportedError
from convprim.interop.torch._arguments import convolve
from convprim.interop.torch._errors import ArgumentError

_Model = TypeVar("_Model", bound=nn.Module)
_PICKLED_AS = "convprim.interop._torch_modules"

torch.fx.wrap("convolve")  # it branches on shapes, so symbolic tracing must record it whole


class _Converted:
    _axes: int

    def _get_name(self) -> str:
        return f"convprim.{type(self).__name__}"

    def __prepare_scriptable__(self) -> None:
        raise UnsupportedError("torch.jit.script can't compile a converted model; script the original, or use export")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds a class by its name, and those that are made at run time have none of their own."""
        recipe: Any = super().__reduce_ex__(max(protocol, 2))
        rebuild, arguments, *rest = recipe
        if rebuild is vars(copyreg)["__newobj__"] and "_unconverted" in vars(type(self)):
            return _new_converted, (vars(type(self))["_unconverted"], *arguments[1:]), *rest
        return recipe


class _Conv(_Converted):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding, border = self.padding, None
        if self.padding_mode != "zeros":
            # The quickest CUDA kernels take only zero padding, so the other modes are applied beforehand.
            padding, border = 0, (self._reversed_padding_repeated_twice, self.padding_mode)
        options = self.stride, padding, self.dilation, self.groups
        return convolve(self._axes, input, weight, bias, *options, border=border)


class _ConvTranspose(_Converted):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ArgumentError(f'padding_mode is {self.padding_mode!r}, but a transposed convolution needs "zeros"')
        axes, stride, padding, dilation = self._axes, self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, axes, dilation)
        return convolve(axes, input, self.weight, self.bias, stride, padding, dilation, self.groups, True, extra)


class Conv1d(_Conv, nn.Conv1d):  # type: ignore[misc]
    _axes = 1


class Conv2d(_Conv, nn.Conv2d):  # type: ignore[misc]
    _axes = 2


class Conv3d(_Conv, nn.Conv3d):  # type: ignore[misc]
    _axes = 3


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):  # type: ignore[misc]
    _axes = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):  # type: ignore[misc]
    _axes = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):  # type: ignore[misc]
    _axes = 3


_REPLACEMENTS: dict[type, type] = {
    ours.__bases__[1]: ours for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
_converted_classes = dict(_REPLACEMENTS)


def convert(model: _Model) -> _Model:
    """Makes a PyTorch model's convolutions run on convprim, in place, and returns the model.

    Parameters
    ----------
    model : torch.nn.Module
        Its parameters, buffers, hooks and state_dict keys stay as they are. To keep the original, pass a copy.deepcopy.

    Examples
    --------
    >>> import torch, convprim.interop.torch
    >>> convprim.interop.torch.convert(torch.nn.Conv2d(3, 8, 3))
    convprim.Conv2d(3, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    _require_module("convert", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a TorchScript module's convolutions can't be swapped; convert the model it was made from")
    _swap([module for module in model.modules() if _is_convertible(type(module))], _converted_class)
    return model


def unconvert(model: _Model) -> _Model:
    """Undoes `convert`, in place, and returns the model.

    Parameters
    ----------
    model : torch.nn.Module
        Layers that were never converted stay as they are.

    Examples
    --------
    >>> import torch
    >>> from convprim.interop.torch import convert, unconvert
    >>> unconvert(convert(torch.nn.Conv2d(3, 8, 3)))
    Conv2d(3, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    _require_module("unconvert", model)
    originals = {ours: theirs for theirs, ours in _converted_classes.items()}
    _swap([module for module in model.modules() if _own_class(module) in originals], originals.__getitem__)
    return model


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


def _swap(modules: list[nn.Module], replacement_of: Callable[[type], type]) -> None:
    for module, kind in [(module, _class_for(module, replacement_of)) for module in modules]:
        module.__class__ = kind


def _own_class(module: nn.Module) -> type:
    """Parametrizations make a class that holds one module's properties, and go back to its first base when removed."""
    return type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)


def _class_for(module: nn.Module, replacement_of: Callable[[type], type]) -> type:
    kind, own = type(module), _own_class(module)
    try:
        return replacement_of(own) if own is kind else type(kind.__name__, (replacement_of(own),), dict(vars(kind)))
    except TypeError as error:
        raise UnsupportedError(f"{kind.__name__} can't be subclassed, so nothing was converted: {error}") from error


def _is_convertible(kind: type) -> bool:
    return issubclass(kind, tuple(_REPLACEMENTS)) and not issubclass(kind, _Converted)


def _converted_class(kind: type) -> type:
    """A subclass keeps its own methods: the replacement comes between it and PyTorch's class."""
    if kind not in _converted_classes:
        replacement = next(ours for theirs, ours in _REPLACEMENTS.items() if issubclass(kind, theirs))
        members = {"_unconverted": kind, "__module__": _PICKLED_AS}
        once_initialised = getattr(kind, "cls_to_become", None)  # of a lazy module
        if once_initialised is not None and _is_convertible(once_initialised):
            members["cls_to_become"] = _converted_class(once_initialised)
        made = types.new_class(kind.__name__, (kind, replacement), exec_body=lambda body: body.update(members))
        _converted_classes.setdefault(kind, made)
    return _converted_classes[kind]


def _new_converted(kind: type, *arguments: Any) -> Any:
    converted: Any = _converted_class(kind)
    return converted.__new__(converted, *arguments)


for _pickled in (*_REPLACEMENTS.values(), _new_converted):
    _pickled.__module__ = _PICKLED_AS
