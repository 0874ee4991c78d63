"""`cpu:depthwise` gives each lane of a vector its own group."""

from convprim_conf.planning import BYTE_TYPES, FLOAT_TYPES, NOT_BACKWARD_DATA, Layer, Repertoire
from convprim_conf.problem import Problem
from convprim_cpu.depthwise.planner import MAX_INPUTS, method
from convprim_cpu.tasks.implementation import over_boxes


def _reshape(layer: Layer, problem: Problem) -> Layer:
    return layer.thinned(MAX_INPUTS)


_TAKES = Repertoire(_reshape, (*FLOAT_TYPES, *BYTE_TYPES), padding_mode_passes=NOT_BACKWARD_DATA)
DEPTHWISE = over_boxes("cpu:depthwise", method, _TAKES)
