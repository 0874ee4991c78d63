"""Swaps the class of a model's convolutions, which leaves their parameters, hooks and names as they are."""

import copyreg
import types
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from convprim import ArgumentError, UnsupportedError
from convprim.interop.torch._arguments import convolve

_Model = TypeVar("_Model", bound=nn.Module)
_PICKLED_AS = "convprim.interop._torch_modules"

torch.fx.wrap("convolve")  # it branches on shapes, so symbolic tracing must record it whole


class _Converted:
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
        axes = len(self.kernel_size)
        return convolve(axes, input, weight, bias, self.stride, padding, self.dilation, self.groups, border=border)


class _ConvTranspose(_Converted):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ArgumentError(f'padding_mode is {self.padding_mode!r}, but a transposed convolution needs "zeros"')
        axes, stride, padding, dilation = len(self.kernel_size), self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, axes, dilation)
        return convolve(axes, input, self.weight, self.bias, stride, padding, dilation, self.groups, True, extra)


class Conv1d(_Conv, nn.Conv1d):  # type: ignore[misc]
    pass


class Conv2d(_Conv, nn.Conv2d):  # type: ignore[misc]
    pass


class Conv3d(_Conv, nn.Conv3d):  # type: ignore[misc]
    pass


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):  # type: ignore[misc]
    pass


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):  # type: ignore[misc]
    pass


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):  # type: ignore[misc]
    pass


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
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("a TorchScript module's convolutions can't be swapped; convert the model it was made from")
    swaps = [(module, _class_for(module)) for module in model.modules() if _is_convertible(type(module))]
    for module, kind in swaps:
        module.__class__ = kind
    return model


def _class_for(module: nn.Module) -> type:
    kind = type(module)
    try:
        if parametrize.is_parametrized(module):
            # This class holds one module's properties, and remove_parametrizations goes back to its first base.
            return type(kind.__name__, (_converted_class(kind.__bases__[0]),), dict(vars(kind)))
        return _converted_class(kind)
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
