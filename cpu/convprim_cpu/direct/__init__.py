"""`cpu:direct` runs the microkernel straight over the pixels."""

from convprim_conf.planning import BYTE_TYPES, FLOAT_TYPES, NOT_BACKWARD_DATA, Repertoire
from convprim_cpu.direct.planner import method
from convprim_cpu.tasks.implementation import over_boxes

_TAKES = Repertoire(None, (*FLOAT_TYPES, *BYTE_TYPES), padding_mode_passes=NOT_BACKWARD_DATA)
DIRECT = over_boxes("cpu:direct", method, _TAKES)
