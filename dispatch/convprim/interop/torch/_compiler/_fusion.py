"""Folds batch norms into frozen weights, and makes post-ops of the activation and the residual add that follow."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._inductor.constant_folding import replace_node_with_constant
from torch._inductor.freezing_utils import enter_freezing
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from convprim.interop.torch import _layers
from convprim.interop.torch._compiler import _activations
from convprim.interop.torch._compiler._nodes import (
    CAST,
    are_equal,
    aten,
    channels_last,
    evaluate,
    fake,
    insert,
    reordered,
)
from convprim.interop.torch._ops import CONVOLUTION
from convprim.interop.torch._post_ops import PostOps
from convprim.interop.torch._settings import PACKED, Settings

_ROUNDED_TO = "convprim_rounded_to"
_AFFINE = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
}


class _Fused(NamedTuple):
    """The arguments of the fused operator, up to its settings."""

    input: Node
    weight: Node
    bias: Node | None
    residual: Node | None = None
    post_ops: PostOps = PostOps()
    is_frozen: bool = False

    @classmethod
    def of(cls, node: Node) -> "_Fused":
        return cls._make((*node.args[:4], PostOps(*node.args[4:8]), node.args[8]))

    def arguments(self, convolution: Node) -> tuple[Any, ...]:
        settings = convolution.args[-len(PACKED) :]
        return *self[:4], *self.post_ops, self.is_frozen, *settings


def note_roundings(graph: Graph) -> None:
    """Inductor drops casts to 16 bits and back. Where the program had one, a fused kernel may still round."""
    for cast in graph.find_nodes(op="call_function", target=CAST):
        if len(cast.args[0].users) == 1:
            cast.args[0].meta[_ROUNDED_TO] = cast.args[1]


def fuse(module: GraphModule) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=CONVOLUTION.plain):
        is_frozen = _constant(node.args[1]) is not None
        fused = _Fused(*node.args[:3])._replace(is_frozen=is_frozen)
        node.target, node.args = CONVOLUTION.fused, fused.arguments(node)
        evaluate(node)
        if is_frozen and (node.args[2] is None or _constant(node.args[2]) is not None):
            _fold_affine_steps(node)
    for node in list(graph.nodes):
        if node.users and not _fuse_activation(node) and node.target is aten.add.Tensor:
            _fuse_residual(node)
    for node in graph.find_nodes(op="call_function", target=CONVOLUTION.fused):
        if _Fused.of(node).is_frozen:
            with _disable_current_modes():  # packed weights go by their address, where a parameter's values may change
                own = _constant(node.args[1]).detach().clone()
            _layers.freeze(own)
            node.update_arg(1, _new_constant(node, own))
    for node in graph.find_nodes(op="get_attr"):
        if not node.users and node.target.startswith("_frozen_param"):
            delattr(module, node.target)
            graph.erase_node(node)
    module.recompile()


def _constant(node: Any) -> Any:
    is_frozen = isinstance(node, Node) and node.op == "get_attr" and node.target.startswith("_frozen_param")
    return getattr(node.graph.owning_module, node.target) if is_frozen else None


def _may_end_at(convolution: Node, end: Node, nodes: set[Node]) -> bool:
    """Whether nothing else reads the steps on the way, and the result fits the convolution's type."""
    is_closed = all(nodes.issuperset(node.users) for node in {convolution, *nodes} - {end})
    return is_closed and fake(convolution).dtype in (fake(end).dtype, end.meta.get(_ROUNDED_TO))


def _replace(convolution: Node, nodes: set[Node], end: Node, fused: _Fused) -> None:
    result = insert(end, CONVOLUTION.fused, *fused.arguments(convolution))
    dtype, graph = fake(result).dtype, end.graph
    if not are_equal(fake(result).stride(), fake(end).stride()):  # an add takes the format of its first term
        result = reordered(end, result, fake(end).dim_order())
    casts = [user for user in end.users if user.target is CAST and user.args[1] == dtype]
    for cast in casts:
        cast.replace_all_uses_with(result)
        graph.erase_node(cast)
    if end.users:
        end.replace_all_uses_with(result if fake(end).dtype == dtype else insert(end, CAST, result, fake(end).dtype))
    for node in sorted({convolution, *nodes}, reverse=True):
        graph.erase_node(node)


def _fuse_activation(end: Node) -> bool:
    match = _activations.ending_at(end)
    if not match or match.source.target is not CONVOLUTION.fused:
        return False
    fused = _Fused.of(match.source)
    if fused.post_ops.activation or not _may_end_at(match.source, end, match.nodes):
        return False
    post_ops = PostOps(fused.residual is not None, match.activation, *match.constants)
    _replace(match.source, match.nodes, end, fused._replace(post_ops=post_ops))
    return True


def _fuse_residual(add: Node) -> None:
    if add.kwargs or not all(isinstance(term, Node) and isinstance(fake(term), Tensor) for term in add.args):
        return
    for own, other in (add.args, add.args[::-1]):
        nodes = {add}
        convolution, residual = _activations.before_casts(own, nodes), _activations.before_casts(other, set())
        if convolution.target is not CONVOLUTION.fused or convolution is residual:
            continue
        fused, made, added = _Fused.of(convolution), fake(convolution), fake(residual)
        fits = (added.dtype, added.device) == (made.dtype, made.device) and are_equal(added.shape, made.shape)
        if fits and fused.residual is None and _may_end_at(convolution, add, nodes):
            return _replace(convolution, nodes, add, fused._replace(residual=channels_last(add, residual)))


def _fold_affine_steps(convolution: Node) -> None:
    steps, node = [], convolution
    while len(node.users) == 1 and _is_affine(user := next(iter(node.users)), node, fake(convolution)):
        steps.append(node := user)
    while steps and not _may_end_at(convolution, steps[-1], set(steps)):
        steps.pop()
    if not any(step.target in _AFFINE for step in steps):
        return
    fused, settings = _Fused.of(convolution), Settings.from_packed(convolution.args, fake(convolution).dim() - 2)
    with _disable_current_modes(), torch.no_grad():
        weight, bias = _folded(_constant(fused.weight), _constant(fused.bias), steps, settings)
        if not (weight.isfinite().all() and bias.isfinite().all()):
            return
    constants = {name: _new_constant(convolution, value) for name, value in (("weight", weight), ("bias", bias))}
    _replace(convolution, set(steps), steps[-1], fused._replace(**constants))


def _is_affine(step: Node, previous: Node, image: Tensor) -> bool:
    """Whether it is a harmless cast, or arithmetic with one constant for each channel."""
    if step.target is CAST:
        return _activations.is_harmless(step, image.dtype)
    commutes = step.target in (aten.add.Tensor, aten.mul.Tensor)
    if step.target not in _AFFINE or step.kwargs or not (commutes or step.args[0] is previous):
        return False
    operand = _operand(step)
    if operand is None or operand.dim() > image.dim() or operand.is_complex() or operand.device != image.device:
        return False
    first, channels, *others = (1,) * (image.dim() - operand.dim()) + tuple(operand.shape)
    return {first, *others} == {1} and channels in (1, image.shape[1])


def _operand(step: Node) -> Any:
    return next((constant for constant in map(_constant, step.args) if constant is not None), None)


def _folded(weight: Tensor, bias: Tensor | None, steps: list[Node], settings: Settings) -> tuple[Tensor, Tensor]:
    channels = weight.shape[1] * settings.groups if settings.transposed else weight.shape[0]
    scale = weight.new_ones(channels, dtype=torch.float64)
    shift = torch.zeros_like(scale) if bias is None else bias.double()
    for step in steps:
        if apply := _AFFINE.get(step.target):
            operand = _operand(step).flatten().double()
            shift, scale = (
                apply(shift, operand),
                scale if apply in (operator.add, operator.sub) else apply(scale, operand),
            )
    by_group = weight.unflatten(0, (settings.groups, -1))
    factors = scale.view(settings.groups, *((1, -1) if settings.transposed else (-1, 1)), *[1] * (weight.dim() - 2))
    return (by_group * factors).flatten(0, 1).to(weight.dtype), shift.to(weight.dtype)


def _new_constant(before: Node, value: Tensor) -> Node:
    with before.graph.inserting_before(before):
        placeholder = before.graph.call_function(operator.pos)
    placeholder.meta["val"] = detect_fake_mode([fake(before)]).from_tensor(value, static_shapes=True)
    with enter_freezing():  # or Inductor's cache stores the value, and a later run gets a copy that is never packed
        replace_node_with_constant(before.graph.owning_module, placeholder, value)
    return before.prev
