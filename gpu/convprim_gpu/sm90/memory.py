"""What `cuda:sm90` keeps in memory: its weights, and copies of the images that TMA can't reach."""

from typing import NamedTuple

from convprim_conf.planning import PackedFormat
from convprim_conf.problem import Problem, nbytes, round_up
from convprim_conf.runtime import WORKING_BYTES, Scratch, book
from convprim_gpu.common.weights import plain_format, plain_strides, with_derived
from convprim_gpu.hopper.tma import LINE_ALIGNMENT, padded_image_bytes, pixel_bytes
from convprim_gpu.sm90.patches import Patches
from convprim_gpu.sm90.tiles import LINE_BYTES, Operands, Store


class Weights(NamedTuple):
    packed_format: PackedFormat | None = None
    strides: tuple[int, ...] = (0,) * 6  # of the packed copy, for (group, k, c, d, h, w)
    copy_bytes: int = 0  # if the kernel reads or writes the copy
    derived_bytes: int = 0
    derived_offset: int | None = None
    zeros: int = 0  # in the copy, after the channels of each line
    reads_unpadded: bool = False  # dense weights with their inputs last are read in place, though the copy is padded


def has_adjacent_channels(problem: Problem) -> bool:
    """Images of one pixel are the same in either layout."""
    return problem.channels_last or problem.geometry.x_size == problem.geometry.y_size == (1, 1, 1)


def _padded_line(problem: Problem) -> int:
    channels, whole = problem.gemm_channels[0], LINE_BYTES // problem.weights.dtype.itemsize
    return whole // 2 if channels <= whole // 2 else round_up(channels, whole)


def can_pad_weights(problem: Problem, operands: Operands, limit: int | None) -> bool:
    """Groups and limbs have whole lines anyway."""
    if operands.sums_pixels or operands.limbs or problem.groups > 1 or limit is not None:
        return False
    return 0 < nbytes(problem.weights) * (_padded_line(problem) / problem.gemm_channels[0] - 1) <= WORKING_BYTES // 8


def weights_format(problem: Problem, operands: Operands, patches: Patches | None, stages_gradient: bool) -> Weights:
    """With `patches`, the problem is their product. Its weights are found in place only in a patch's order."""
    if operands.sums_pixels:
        is_copied = stages_gradient or patches is not None
        weights = Weights(None, plain_strides(problem), nbytes(problem.weights) * is_copied)
    else:
        weights = _weights_to_read(problem, operands)
    if patches is None:
        return weights
    (group, filter_, column, *_), packed = weights.strides, weights.packed_format
    return weights._replace(
        packed_format=packed and packed._replace(name=f"{packed.name} of patches {patches.steps}"),
        strides=(group, filter_, *(column * step for step in patches.steps)),
        copy_bytes=weights.copy_bytes or nbytes(problem.weights),
    )


def _weights_to_read(problem: Problem, operands: Operands) -> Weights:
    """TMA reads a line of the summed channels for each column and tap."""
    g = problem.geometry
    channels, columns = problem.gemm_channels
    if operands.limbs:
        size = g.groups * columns * g.tap_count * round_up(channels, operands.depth) * 2 * operands.limbs
        plain = plain_format(problem)
        name = f"{problem.kernel_pass} {operands.limbs} limbs{' for planes' * operands.planar}"
        packed_format, offset = with_derived(problem, plain, name, size)
        return Weights(packed_format, plain_strides(problem), 0, size, offset)

    pitch = _padded_line(problem) if operands.pads_weights else round_up(channels, LINE_ALIGNMENT // operands.itemsize)
    spatial = (g.taps[1] * g.taps[2] * pitch, g.taps[2] * pitch, pitch)
    group = columns * g.tap_count * pitch
    size, zeros = g.groups * group * operands.itemsize, (pitch - channels) * operands.pads_weights
    padding = f" with {zeros} zeros" * (zeros > 0)
    if problem.kernel_pass == "backward_data":
        strides = (group, 1, g.tap_count * pitch, *spatial)
        return Weights(PackedFormat(f"cuda:IXO{padding}", size), strides, size, zeros=zeros)
    copy, strides = PackedFormat(f"cuda:OXI{padding}", size), (group, g.tap_count * pitch, 1, *spatial)
    if operands.itemsize > 1:
        return Weights(copy, strides, size, zeros=zeros)
    sum_bytes = (g.tap_count + 1) * g.groups * columns * 4
    packed_format, offset = with_derived(problem, copy, "sums", sum_bytes)
    return Weights(packed_format, strides, size, sum_bytes, offset, zeros)


def book_scratch(
    problem: Problem,
    operands: Operands,
    patches: Patches | None,
    store: Store,
    weights: Weights,
    always: dict[str, int],
) -> tuple[Scratch, dict[str, int]]:
    """The scratch, and the size of each copy of an image that every call must make."""
    written = {"forward": "y", "backward_data": "x"}.get(problem.kernel_pass)
    copied: dict[str, int] = {}
    unpacked = {"derived": weights.derived_bytes}
    strided: dict[str, int] = {}
    for name, size in padded_image_bytes(problem).items():
        is_aligned = pixel_bytes(problem)[name] % LINE_ALIGNMENT == 0 or (name == written and store == "by_runs")
        if patches and name == "x":
            (strided if patches.is_reshape and is_aligned else copied)[name] = size
        elif name == written and store in ("by_planes", "by_element"):
            continue
        elif operands.planar or (operands.copy_bytes and name != written):
            strided[name] = nbytes(getattr(problem, name))
        else:
            (strided if has_adjacent_channels(problem) and is_aligned else copied)[name] = size
    as_packed = problem.kernel_pass == "forward" and problem.weights_layout in ("OXI", "IXO") and not problem.flip
    needs_no_padding = weights.reads_unpadded or weights.copy_bytes == nbytes(problem.weights)
    is_in_place = as_packed and needs_no_padding and not patches
    (strided if is_in_place else unpacked)["weights"] = weights.copy_bytes
    scratch = book(always | copied, unpacked=unpacked, strided=strided)
    # Graphs may capture channels-first views on the other tensor-core plans, so they must on this one.
    return scratch.covering_views() if operands.planar else scratch, copied
