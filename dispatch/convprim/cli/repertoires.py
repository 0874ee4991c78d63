"""Reshapes a case for an implementation that declines it, so that checks and tests reach every kernel."""

from typing import Any

import numpy as np

from convprim._descriptor import Descriptor
from convprim._registry import IMPLEMENTATIONS
from convprim.cli.cases import Case, from_layer
from convprim_conf.planning.repertoire import Axis, Layer
from convprim_conf.problem import Pass, UnsupportedError

REPERTOIRES = {one.name: one.takes for one in IMPLEMENTATIONS if not one.only_by_name}


def reshaped(impl: str, case: Case, pass_: Pass, dtype: str, layout: str) -> Case:
    shape = REPERTOIRES[impl].shape
    if shape is None:
        return case
    problem = case.describe(pass_, dtype, layout, impl="cpu:reference")._problem
    (batch, channels, *sizes), groups = case.src, case.groups
    extras = np.broadcast_to(case.options.get("output_padding", 0), len(sizes)).tolist()
    axes = list(map(Axis, sizes, case.weights[2:], problem.stride, problem.dilation, problem.padding, extras))
    layer = Layer(case.transposed, batch, groups, channels // groups, problem.dst_channels // groups, axes)
    layer = shape(layer, problem)
    grown = layer._replace(axes=[axis.grown(layer.transposed) for axis in layer.axes])
    return from_layer(f"{case.name}, reshaped", grown, **case.options)


def describe_on(impl: str, case: Case, pass_: Pass, dtype: str, layout: str, **keywords: Any) -> Descriptor:
    """Runs on `impl` and no other: the case as it is if `impl` takes it, else reshaped."""
    keywords = {"impl": impl, "algorithm": REPERTOIRES[impl].algorithm} | keywords
    try:
        return case.describe(pass_, dtype, layout, **keywords)
    except UnsupportedError:
        return reshaped(impl, case, pass_, dtype, layout).describe(pass_, dtype, layout, **keywords)
