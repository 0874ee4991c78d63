"""Which views of an image the kernels would read or write so slowly that a dense copy is quicker."""

from convprim_conf.problem import Problem, Slot
from convprim_conf.runtime import WORKING_BYTES, View
from convprim_cpu.isa import LINE_BYTES

LEAST_BYTES = 256 << 10  # a smaller view stays in L2, in whatever order it is read
LEAST_WIDTH = 32  # since shorter rows are copied slowly too


def repays_reordering(problem: Problem, slot: Slot, view: View) -> bool:
    """Whether cache lines run along some other axis than those that the kernels follow, as in Fortran order."""
    _, channels, _, _, width = slot.axes
    if width is None or problem.channel_block or view.shape[width] < LEAST_WIDTH:
        return False
    if view.strides[width] == 0 or not LEAST_BYTES <= view.nbytes <= WORKING_BYTES:
        return False
    near = {axis for axis, stride in enumerate(view.strides) if view.shape[axis] > 1 and 0 < abs(stride) < LINE_BYTES}
    goes_by_planes = problem.geometry.is_depthwise and not problem.channels_last
    is_followed = width in near or (channels in near and not goes_by_planes)
    return bool(near) and not is_followed
