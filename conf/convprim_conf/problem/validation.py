"""Checks that arrays and options fit together, and works out dst."""

import math
from dataclasses import replace
from typing import Any

from convprim_conf.problem import arguments, dtypes, padding
from convprim_conf.problem.errors import ArgumentError, UnsupportedError
from convprim_conf.problem.geometry import ceil_div
from convprim_conf.problem.options import Options, Purpose
from convprim_conf.problem.padding import Pair
from convprim_conf.problem.problem import CHANNEL_BLOCKS, Problem, kernel_axes, kernel_shape, without_blocks
from convprim_conf.problem.quant import check_quant
from convprim_conf.problem.spec import Spec

# These keep every offset and coordinate that a kernel forms inside 64 bits.
MAX_ELEMENTS = 2**44
MAX_STEP = 2**31 - 1
MAX_CHANNELS = 2**31 - 1
MAX_COPIES = 2**20


def build_problem(
    purpose: Purpose, transposed: bool, given_src: Spec, weights: Spec, bias: Spec | None, given: Options
) -> Problem:
    _check_backward(purpose, given_src, given)
    block = CHANNEL_BLOCKS.get(given.layout)
    src = _unblocked(given_src, block, weights, given) if block else given_src
    opts = replace(given, layout="NXC") if block else given
    rank = _spatial_rank(src, weights, opts)
    dst_dtype = _dst_dtype(src, weights, bias, opts)
    blocked_as = f'{given_src.shape}, layout="{given.layout}"' if block else None
    dst_channels = _dst_channels(src, weights, bias, opts, transposed, blocked_as)
    if opts.quant is not None:
        check_quant(opts.quant, src.dtype, weights.dtype, dst_dtype, dst_channels)
    if purpose.gradient_dtype is not None:
        weights = Spec(weights.shape, purpose.gradient_dtype, device=weights.device)
        bias = bias and Spec(bias.shape, purpose.gradient_dtype, device=bias.device)

    stride = arguments.per_axis("stride", opts.stride, rank)
    dilation = arguments.per_axis("dilation", opts.dilation, rank)
    sizes = kernel_shape(src.shape, kernel_axes(opts.layout, rank))[-rank:]
    taps = kernel_shape(weights.shape, kernel_axes(opts.weights_layout, rank))[-rank:]
    extents = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    if transposed:
        pads, dst_sizes = _transposed_sizes(sizes, extents, stride, dilation, opts)
    else:
        pads, dst_sizes = _convolved_sizes(sizes, extents, stride, opts)

    inner = (dst_channels, *dst_sizes) if opts.layout == "NCX" else (*dst_sizes, dst_channels)
    if block:
        if dst_channels % block:
            raise ArgumentError(
                f'layout="{given.layout}" needs a multiple of {block} output channels, not {dst_channels}'
            )
        inner = (dst_channels // block, *dst_sizes, block)
    dst = Spec((src.shape[0], *inner), dst_dtype, device=src.device)
    settled: dict[str, Any] = vars(given) | {"stride": stride, "padding": pads, "dilation": dilation}
    del settled["output_padding"], settled["dst_dtype"]  # dst holds both
    settled["accumulate"] = purpose.accumulate
    problem = Problem(purpose.pass_, transposed, given_src, weights, bias, dst, **settled)
    _check_operands(problem)
    _check_limits(problem)
    return problem


def _check_backward(purpose: Purpose, src: Spec, opts: Options) -> None:
    if purpose.pass_ == "forward":
        return
    if opts.post_ops:
        raise ArgumentError(f"{purpose.pass_} has no post-ops; call it on desc.replace(post_ops=())")
    if opts.scatter_rows is not None:
        raise ArgumentError(
            f"only the forward pass scatters; gather grad_dst from the rows, and call {purpose.pass_} on "
            "desc.replace(scatter_rows=None)"
        )
    if opts.quant is not None or src.dtype in dtypes.BYTES:
        raise ArgumentError(f"quantised convolutions run forward only; {purpose.pass_} needs floats and no quant")
    allowed = (src.dtype, dtypes.wide(src.dtype))
    if purpose.gradient_dtype not in (None, *(dtype.name for dtype in allowed)):
        raise ArgumentError(
            f"dtype is {purpose.gradient_dtype} but {src.dtype} inputs allow only {dtypes.names(allowed)}"
        )


def _unblocked(src: Spec, block: int, weights: Spec, opts: Options) -> Spec:
    if not 4 <= len(src.shape) <= 6 or src.shape[-1] != block or len(src.shape) != len(weights.shape) + 1:
        raise ArgumentError(
            f'src has shape {src.shape} but layout="{opts.layout}" needs (N, C / {block}, *X, {block}), '
            f"with the 1 to 3 spatial axes X of weights {weights.shape}"
        )
    return without_blocks(src)


def _spatial_rank(src: Spec, weights: Spec, opts: Options) -> int:
    if not 3 <= len(src.shape) <= 5:
        raise ArgumentError(
            f'src has shape {src.shape} but layout="{opts.layout}" needs a batch axis, a channel axis '
            "and 1 to 3 spatial axes. Add missing axes with size 1"
        )
    if len(weights.shape) != len(src.shape):
        raise ArgumentError(
            f"weights {weights.shape} have {len(weights.shape)} axes but src {src.shape} has {len(src.shape)}; "
            f'weights_layout="{opts.weights_layout}" needs two channel axes and one per spatial axis'
        )
    if 0 in src.shape[1:] or 0 in weights.shape:
        raise ArgumentError(f"src is {src.shape} and weights are {weights.shape}, but only the batch may be empty")
    return len(src.shape) - 2


def _dst_dtype(src: Spec, weights: Spec, bias: Spec | None, opts: Options) -> dtypes.DType:
    if src.dtype not in dtypes.INPUTS:
        targets = dtypes.names(dtypes.holding((src.dtype, weights.dtype), dtypes.INPUTS))
        raise ArgumentError(f"src is {dtypes.described(src.dtype)}; cast it and the weights to one of {targets}")
    quantised = src.dtype in dtypes.BYTES
    if weights.dtype not in (dtypes.BYTES if quantised else (src.dtype,)):
        cast = f"weights to {src.dtype}"
        if not dtypes.holding((weights.dtype,), (src.dtype,)):
            common = dtypes.common(src.dtype, weights.dtype)
            cast = f"{'src' if common == weights.dtype else 'both'} to {common}"
        raise ArgumentError(f"src is {src.dtype} but weights are {dtypes.described(weights.dtype)}; cast {cast}")

    allowed: tuple[dtypes.DType, ...] = (src.dtype, dtypes.wide(src.dtype))
    if quantised:
        allowed = (dtypes.FLOAT32, *dtypes.BYTES, *dtypes.HALVES, dtypes.INT32) if opts.quant else (dtypes.INT32,)
    dst = allowed[0] if opts.dst_dtype is None else dtypes.as_dtype("dst_dtype", opts.dst_dtype)
    if dst not in allowed:
        unless = ", unless you pass quant" if quantised and not opts.quant else ""
        raise ArgumentError(
            f"dst_dtype is {dtypes.described(dst)} but {src.dtype} inputs allow only {dtypes.names(allowed)}{unless}"
        )

    if quantised:
        allowed = (dtypes.INT32,) if dst == dtypes.INT32 else (dtypes.INT32, dtypes.FLOAT32)
    if bias is not None and bias.dtype not in allowed:
        if targets := " or ".join(dict.fromkeys(map(str, dtypes.holding((bias.dtype,), allowed)))):
            advice = f"cast bias to {targets}"
        elif bias.dtype.kind == "c":
            advice = f"cast src, weights and bias to {dtypes.common(src.dtype, bias.dtype)}"
        else:
            advice = 'pass quant and dst_dtype="float32", which take a float32 bias'
        raise ArgumentError(f"src is {src.dtype} and dst {dst}, but bias is {bias.dtype}; {advice}")
    if opts.post_ops and (dst == dtypes.INT32 or dst in dtypes.COMPLEX):
        advice = "pass quant and a float or 8-bit dst_dtype" if quantised else "apply them afterwards"
        raise ArgumentError(f"a dst of {dst} takes no post_ops; {advice}")
    return dst


def _dst_channels(
    src: Spec, weights: Spec, bias: Spec | None, opts: Options, transposed: bool, blocked_as: str | None
) -> int:
    rank = len(src.shape) - 2
    whole, per_group, *_ = kernel_shape(weights.shape, kernel_axes(opts.weights_layout, rank))
    described = f"weights {weights.shape}"
    if opts.weights_layout not in ("OIX", "IOX"):
        described += f' in weights_layout="{opts.weights_layout}"'
    if whole % opts.groups:
        side = "input" if transposed else "output"
        raise ArgumentError(f"{described} have {whole} {side} channels, which groups={opts.groups} does not divide")
    needed, made = (whole, per_group * opts.groups) if transposed else (per_group * opts.groups, whole)

    axis, other_axis, other_layout = (1, rank + 1, "NXC") if opts.layout == "NCX" else (rank + 1, 1, "NCX")
    channels = src.shape[axis]
    if channels != needed:
        hint = ""
        if not blocked_as and src.shape[other_axis] == needed:
            hint = f' Did you mean layout="{other_layout}"?'
        elif not transposed and channels % per_group == 0 and whole % (channels // per_group) == 0:
            hint = f" Did you mean groups={channels // per_group}?"
        grouped = f" with groups={opts.groups}" if opts.groups > 1 else ""
        where = blocked_as or f'axis {axis} of {src.shape}, layout="{opts.layout}"'
        raise ArgumentError(f"src has {channels} channels ({where}) but {described}{grouped} need {needed}.{hint}")
    if bias is not None and bias.shape != (made,):
        raise ArgumentError(f"bias has shape {bias.shape} but must be ({made},): one value per output channel")
    return made


def _convolved_sizes(
    sizes: tuple[int, ...], extents: list[int], strides: tuple[int, ...], opts: Options
) -> tuple[tuple[Pair, ...], list[int]]:
    axes = list(zip(sizes, extents, strides, strict=True))
    same_totals = [max(0, (ceil_div(size, stride) - 1) * stride + extent - size) for size, extent, stride in axes]
    pads = padding.resolve(opts.padding, same_totals, extents, transposed=False)
    dst_sizes = []
    for axis, ((size, extent, stride), (before, after)) in enumerate(zip(axes, pads, strict=True)):
        if size + min(before, 0) + min(after, 0) < 1:
            raise ArgumentError(f"padding {(before, after)} crops all {size} values of spatial axis {axis} of src")
        if size + before + after < extent:
            raise ArgumentError(
                f"the filter spans {extent} on spatial axis {axis} but src has only {size + before + after} there "
                f"({size} with padding {(before, after)}); pad more, or use a smaller filter or dilation"
            )
        dst_sizes.append((size + before + after - extent) // stride + 1)
    return pads, dst_sizes


def _transposed_sizes(
    sizes: tuple[int, ...], extents: list[int], strides: tuple[int, ...], dilations: tuple[int, ...], opts: Options
) -> tuple[tuple[Pair, ...], list[int]]:
    extras = arguments.per_axis("output_padding", opts.output_padding, len(sizes))
    uncropped = []
    for size, extent, stride, dilation, extra in zip(sizes, extents, strides, dilations, extras, strict=True):
        if extra >= max(stride, dilation):
            raise ArgumentError(f"output_padding {extra} must be below stride {stride} or dilation {dilation}")
        uncropped.append((size - 1) * stride + extent + extra)
    same_totals = [full - size * stride for full, size, stride in zip(uncropped, sizes, strides, strict=True)]
    pads = padding.resolve(opts.padding, same_totals, extents, transposed=True)
    for axis, (full, pad) in enumerate(zip(uncropped, pads, strict=True)):
        if full <= sum(pad):
            raise ArgumentError(f"padding {pad} crops all {full} outputs of spatial axis {axis}; use less")
    return pads, [full - sum(pad) for full, pad in zip(uncropped, pads, strict=True)]


def _check_operands(problem: Problem) -> None:
    specs: dict[str, Spec] = {}
    for op in problem.post_ops:
        if op.operand is not None:
            spec = problem.operand_slot(op).spec
            if specs.setdefault(op.operand, spec) != spec:
                raise ArgumentError(
                    f"post_ops use operand {op.operand!r} both as {specs[op.operand]} and as {spec}; rename one"
                )


def _check_limits(problem: Problem) -> None:
    specs = {"src": problem.src, "weights": problem.weights, "dst": problem.dst, "out": problem.result}
    for name, spec in specs.items():
        if math.prod(max(size, 1) for size in spec.shape) > MAX_ELEMENTS:
            raise UnsupportedError(f"{name} {spec.shape} has more than the limit of 2**44 elements")
    sides = [abs(side) for pad in problem.padding for side in pad]
    for name, steps in (("stride", problem.stride), ("dilation", problem.dilation), ("padding", sides)):
        if max(steps) > MAX_STEP:
            raise UnsupportedError(f"{name} of {max(steps)} is above the limit of 2**31 - 1")
    geometry = problem.geometry
    if geometry.padding_mode != "zeros" and problem.pass_ == "backward_data":
        # A pixel's gradient visits each of its copies, even those that a large stride steps over.
        periods = (1, 1, 1) if geometry.padding_mode == "edge" else geometry.kept_size
        axes = zip(problem.padding, periods[-problem.rank :], strict=True)
        copies = math.prod(1 + sum(ceil_div(max(side, 0), period) for side in pad) for pad, period in axes)
        if copies > MAX_COPIES:
            raise UnsupportedError(
                f"padding {problem.padding} makes {copies} copies of a pixel, above the limit of 2**20"
            )
    widest = max(geometry.groups * max(geometry.x_channels, geometry.y_channels), geometry.columns)
    if widest > MAX_CHANNELS:
        raise UnsupportedError(f"{widest} channels, or values in one filter, are above the limit of 2**31 - 1")
