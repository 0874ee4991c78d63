"""`cpu:depthwise` gives each lane of a vector its own group."""

from convprim_cpu.depthwise.planner import MAX_INPUTS, method
from convprim_cpu.recast.implementation import over_boxes, thin_groups

DEPTHWISE = over_boxes("cpu:depthwise", method, thin_groups(MAX_INPUTS))
