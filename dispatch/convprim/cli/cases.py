"""Problems as the command line knows them: shapes channels first, weights in PyTorch's order."""

from dataclasses import dataclass, field
from typing import Any

from convprim import ConvDesc, ConvTransposeDesc, Spec
from convprim._descriptor import Descriptor
from convprim_conf.planning import Layer
from convprim_conf.problem import Pass
from convprim_conf.problem.options import Purpose


@dataclass(frozen=True)
class Case:
    name: str
    transposed: bool
    src: tuple[int, ...]
    weights: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)  # stride, padding, dilation, groups, output_padding, flip
    set_name: str | None = None
    count: int = 1  # how often the layer occurs in its network

    @property
    def groups(self) -> int:
        return int(self.options.get("groups", 1))

    def describe(
        self, pass_: Pass, dtype: Any, layout: str, *, device: str = "cpu", bias: bool = False, **keywords: Any
    ) -> Descriptor:
        """With channels last, the weights have theirs last too, unless `weights_layout` says otherwise."""
        order = "IOX" if self.transposed else "OIX"
        weights_layout = keywords.setdefault("weights_layout", order if layout == "NCX" else f"{order[0]}X{order[1]}")
        channels = self.weights[1] * self.groups if self.transposed else self.weights[0]
        arrays = {
            "src": Spec(arranged(self.src, "NCX", layout), dtype, device=device),
            "weights": Spec(arranged(self.weights, order, weights_layout), dtype, device=device),
            "bias": Spec(channels, dtype, device=device) if bias else None,
        }
        kind = ConvTransposeDesc if self.transposed else ConvDesc
        return kind._create(Purpose(pass_), arrays | self.options | keywords | {"layout": layout})


def arranged(values: tuple[int, ...], order: str, layout: str) -> tuple[int, ...]:
    """One value per axis, given in `order` with X last, put in the order of `layout`."""
    parts = {order[0]: values[:1], order[1]: values[1:2], "X": values[2:]}
    return tuple(value for letter in layout for value in parts[letter])


def from_layer(name: str, layer: Layer, **others: Any) -> Case:
    """`others` are further options. Where the layer has its own, those hold."""
    sizes, taps, stride, dilation, padding, extras = zip(*layer.axes, strict=True)
    options = others | {"stride": stride, "dilation": dilation, "padding": padding, "groups": layer.groups}
    options["output_padding"] = extras
    if not layer.transposed:
        del options["output_padding"]
    whole, each = (layer.inputs, layer.outputs) if layer.transposed else (layer.outputs, layer.inputs)
    src, weights = (layer.batch, layer.groups * layer.inputs, *sizes), (layer.groups * whole, each, *taps)
    return Case(name, layer.transposed, src, weights, options)


def from_row(row: dict[str, Any], src: tuple[int, ...]) -> Case:
    options = {key: row[key] for key in row if key in ("stride", "padding", "dilation", "groups", "output_padding")}
    transposed = row["op"] == "conv_transpose"
    return Case(row["id"], transposed, src, tuple(row["weights"]), options, row.get("set"), row.get("count", 1))
