"""`cpu:rows` runs its vectors along the rows of single channels."""

from convprim_cpu.recast.implementation import over_boxes, thin_groups
from convprim_cpu.rows.planner import MAX_CHANNELS, method

ROWS = over_boxes("cpu:rows", method, thin_groups(MAX_CHANNELS))
