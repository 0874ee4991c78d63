"""`cpu:rows` runs its vectors along the rows of single channels."""

from convprim_conf.planning import FLOAT_TYPES, NOT_BACKWARD_DATA, Layer, Repertoire
from convprim_conf.problem import Problem
from convprim_cpu.rows.planner import MAX_CHANNELS, method
from convprim_cpu.tasks.implementation import over_boxes


def _reshape(layer: Layer, problem: Problem) -> Layer:
    return layer.thinned(MAX_CHANNELS)._replace(axes=[axis.at_most(axis.taps, 1, axis.dilation) for axis in layer.axes])


ROWS = over_boxes("cpu:rows", method, Repertoire(_reshape, FLOAT_TYPES, padding_mode_passes=NOT_BACKWARD_DATA))
