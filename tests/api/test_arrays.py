"""What `execute` takes: views, other libraries' arrays, `out` and packed weights."""

import itertools
import pickle
import warnings

import numpy as np
import pytest
import torch
from helpers import CPU_AND_CUDA, HARD, assert_results_close, between_guard_pages, make_out, peak_bytes, random

import convprim
from convprim import ConvDesc, Primitive, post, testing
from convprim._transfer import to_numpy
from convprim.cli.cases import Case
from convprim.cli.random_problems import random_cases, random_inputs, results
from convprim.cli.repertoires import REPERTOIRES, describe_on

CASES = [
    Case("window", False, (2, 16, 7, 9), (24, 16, 3, 2), {"padding": 1, "stride": (2, 1)}),
    Case("pointwise", False, (3, 16, 5, 4), (8, 16, 1, 1)),
]
VIEWS = ["padded", "channel-slice", "every-other", "reversed", "fortran", "shifted", "misaligned"]


def as_view(kind, array, xp):
    """The same values in memory that is laid out as `kind` says, and that memory."""
    item, shape = array.dtype.itemsize, array.shape
    outer = {
        "padded": [size + 2 for size in shape],
        "channel-slice": [*shape[:-1], shape[-1] + 8],
        "every-other": [2 * size for size in shape],
    }.get(kind, shape)
    strides = np.empty(outer, array.dtype, order="F" if kind == "fortran" else "C").strides
    start = {"padded": sum(strides), "channel-slice": 8 * item, "shifted": item, "misaligned": 1}.get(kind, 0)
    if kind == "every-other":
        strides = tuple(2 * stride for stride in strides)
    if kind == "reversed":
        start, strides = array.nbytes - item, tuple(-stride for stride in strides)
    memory = np.full(int(np.prod(outer)) * item + 16, 0xFF, np.uint8)
    np.ndarray(shape, array.dtype, memory, start, strides)[...] = array
    if xp is np:
        return np.ndarray(shape, array.dtype, memory, start, strides), memory
    memory = xp.asarray(memory)
    return xp.ndarray(shape, array.dtype, memory.data + start, strides), memory


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_views_give_the_dense_result(impl, takes, dtype, xp, layout, kind):
    def convert(value):
        if isinstance(value, dict):
            return {name: convert(item) for name, item in value.items()}
        return as_view(kind, value, xp)[0]

    def new_out(spec):
        outs.append(as_view(kind, np.full(spec.shape, np.nan, spec.dtype), xp))
        return outs[-1][0]

    outs = []
    for case in CASES:
        for pass_ in takes.passes:
            ops = [post.add("skip")] if pass_ == "forward" else []
            desc = describe_on(impl, case, pass_, dtype, layout, bias=True, post_ops=ops)
            arrays, keywords = random_inputs(desc)
            expected = testing.reference(desc, *arrays, **keywords)
            outs.clear()
            result = Primitive(desc).execute(*map(convert, arrays), **convert(keywords), out=make_out(desc, new_out))
            assert_results_close(result, expected, desc.explain())
            for view, memory in outs:
                untouched = as_view(kind, to_numpy("out", view), np)[1]
                assert (to_numpy("memory", memory) == untouched).all(), "wrote outside out"


def test_host_only_views(impl, takes):
    case, dtype = Case("row", False, (2, 8, 6), (8, 8, 3)), takes.dtype_for("float16")
    desc, swapped = describe_on(impl, case, "forward", dtype, takes.layout_for("NCX")), np.dtype(dtype).newbyteorder()
    options = {name: value for name, value in desc._arguments.items() if name not in ("src", "weights", "bias")}
    (src, weights, _), _ = random_inputs(desc)
    expected = convprim.conv(src, weights, **options)
    src.flags.writeable = False
    out = np.empty(expected.shape, swapped)
    convprim.conv(src, weights.astype(swapped), out=out, **options)
    assert (out == expected).all()
    assert convprim.conv(src.astype(swapped), weights, **options).dtype == dtype


def test_broadcast_inputs(impl, dtype, xp):
    case = Case("layer", False, (3, 16, 5, 6), (8, 16, 3, 3))
    desc = describe_on(impl, case, "forward", dtype, "NXC", weights_layout="OIX", device=impl.partition(":")[0])
    src, weights = (
        xp.broadcast_to(xp.asarray(random(1, 1, *spec.shape[2:], dtype=dtype)), spec.shape)
        for spec in (desc.src, desc.weights)
    )
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights))


@pytest.mark.parametrize("device", CPU_AND_CUDA)
@pytest.mark.parametrize("torch_dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_pytorch_in_pytorch_out(device, torch_dtype):
    torch.manual_seed(0)
    src, weights = torch.randn(2, 16, 8, 8, device=device).to(torch_dtype), torch.randn(8, 16, 3, 3, device=device)
    weights = weights.to(torch_dtype)
    expected = torch.conv2d(src.double(), weights.double())
    for given in (src, src.contiguous(memory_format=torch.channels_last), (-src)._neg_view()):
        result = convprim.conv(given, weights)
        assert (result.dtype, result.device, result.is_contiguous()) == (torch_dtype, src.device, True)
        testing.assert_close(result, expected)


def test_the_result_follows_src():
    src, weights = random(1, 2, 5), random(3, 2, 3)
    assert type(convprim.conv(src, torch.tensor(weights))) is np.ndarray
    assert type(convprim.conv(torch.tensor(src), weights)) is torch.Tensor


def test_autograd_is_never_silently_skipped():
    src, weights = torch.ones(1, 2, 5), torch.nn.Parameter(torch.ones(3, 2, 3))
    with pytest.raises(convprim.ArgumentError, match=r"weights requires grad.*interop\.torch"):
        convprim.conv(src, weights)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(convprim.ArgumentError, match="has a tangent"):
        convprim.conv(torch.autograd.forward_ad.make_dual(src, src), weights.detach())
    with warnings.catch_warnings(action="ignore"), pytest.raises(convprim.ArgumentError, match="trace"):
        torch.jit.trace(lambda traced: convprim.conv(traced, torch.ones(3, 2, 3)), src)
    out = torch.ones(1, 3, 3)
    loss = (out * weights[:, 0, 0]).sum()
    with torch.no_grad():
        assert (convprim.conv(src, weights, out=out) == 6).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert (convprim.conv(src, weights) == 6).all()


@pytest.mark.parametrize("tensor", [torch.ones(1, 2, 5, device="meta"), torch.ones(1, 2, 5).to_sparse()])
def test_tensors_without_plain_memory_are_refused(tensor):
    primitive = Primitive(ConvDesc(torch.ones(1, 2, 5), torch.ones(3, 2, 3)))
    with pytest.raises(convprim.ArgumentError, match="dense CPU or CUDA tensor"):
        primitive.execute(tensor, torch.ones(3, 2, 3))


def test_bad_calls_leave_out_untouched():
    src, weights, bias = random(2, 4, 6), random(4, 4, 1), random(4)
    primitive = Primitive(ConvDesc(src, weights, bias))
    out = np.full((2, 4, 6), 7, np.float32)
    frozen = out.view()
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(out, out.shape, (16, 16, 4))
    calls = {
        r"src has shape \(1, 4, 6\) but the descriptor's is \(2, 4, 6\)": {"src": src[:1]},
        "weights is float64 but must be float32": {"weights": weights.astype(np.float64)},
        "made with a bias": {"bias": None},
        "not a Spec": {"src": primitive.desc.src},
        "out is read-only": {"out": frozen},
        "out overlaps itself": {"out": repeating},
        "out overlaps src": {"src": out},
        "out overlaps weights": {"weights": out.reshape(-1)[4:20].reshape(4, 4, 1)},
        "out overlaps bias": {"bias": out[1, 1, :4]},
        "stream, unless": {"stream": "fast"},
    }
    for message, changes in calls.items():
        with pytest.raises(convprim.ArgumentError, match=message):
            primitive.execute(**{"src": src, "weights": weights, "bias": bias, "out": out} | changes)
        assert (out == 7).all()


def test_out_may_interleave_with_src_but_not_shift_against_an_operand():
    both, weights = random(2, 6, 8), random(4, 4, 1)
    expected = convprim.conv(both[..., :4], weights, layout="NXC")
    convprim.conv(both[..., :4], weights, layout="NXC", out=both[..., 4:])
    assert (both[..., 4:] == expected).all()
    keywords = {"layout": "NXC", "post_ops": [post.add("s")], "operands": {"s": both[..., 3:7]}}
    with pytest.raises(convprim.ArgumentError, match=r"out overlaps operands\['s'\]"):
        convprim.conv(expected, weights, out=both[..., 4:], **keywords)


def test_backward_weights_takes_a_pair():
    desc = ConvDesc(random(1, 2, 5), random(3, 2, 3)).backward_weights()
    primitive, grad, src = Primitive(desc), random(1, 3, 3), random(1, 2, 5)
    for out, message in ((random(3, 2, 3), "the pair"), ((random(3, 2, 3), random(3)), "without a bias")):
        with pytest.raises(convprim.ArgumentError, match=message):
            primitive.execute(grad, src=src, out=out)
    with pytest.raises(convprim.ArgumentError, match="reads no weights"):
        primitive.pack_weights(random(3, 2, 3))


def test_packed_weights_are_a_snapshot_that_serves_other_primitives(impl, takes, dtype):
    case, layout = Case("layer", False, (2, 16, 9, 9), (24, 16, 3, 3)), takes.layout_for("NCX")
    desc = describe_on(impl, case, "forward", dtype, layout)
    (src, weights, _), _ = random_inputs(desc)
    changing = weights.copy()
    packed = Primitive(desc).pack_weights(changing)
    changing[...] = 0
    smaller = src[:1, :, :5]
    for other in (desc.replace(src=smaller), desc.replace(src=smaller, impl="cpu:gemm")):
        testing.assert_close(Primitive(other).execute(smaller, packed), testing.reference(other, smaller, weights))
    backward = desc.replace(impl=None, backend=desc.backend).backward_data()
    grad = testing.fill(desc.dst)
    expected = testing.reference(backward, grad, weights=weights)
    testing.assert_close(Primitive(backward).execute(grad, weights=packed), expected)


def test_packed_weights_refuse_another_meaning_and_pickling():
    src, weights = random(1, 4, 9), random(4, 4, 4)
    desc = ConvDesc(src, weights)
    packed = Primitive(desc).pack_weights(weights)
    for changes in ({"flip": True}, {"weights_layout": "OXI"}, {"weights": random(4, 4, 3)}):
        with pytest.raises(convprim.ArgumentError, match="call its own pack_weights"):
            Primitive(desc.replace(**changes)).execute(src, packed)
    with pytest.raises(convprim.ArgumentError, match="don't pickle"):
        pickle.dumps(packed)


def test_columns_of_wider_arrays_and_one_filter_for_all_groups(impl, takes):
    form = "forward", takes.dtype_for("float32"), takes.layout_for("NCX")
    desc = describe_on(impl, HARD["width1-column"], *form)
    src, weights = (
        random(*spec.shape[:-1], spec.shape[-1] + before + after, dtype=spec.dtype)[..., before:-after]
        for spec, before, after in ((desc.src, 3, 3), (desc.weights, 2, 1))
    )
    bounds = {"rtol": 0, "atol": 1e-5} if src.dtype == np.float32 else {}
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights), **bounds)
    desc = describe_on(impl, HARD["broadcast-weights"], *form, weights_layout="OIX")
    src, weights = testing.fill(desc.src), np.broadcast_to(random(1, 1, 3, 3, dtype=src.dtype), desc.weights.shape)
    testing.assert_close(Primitive(desc).execute(src, weights), testing.reference(desc, src, weights))


@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_an_array_is_touched(impl, takes, at_end):
    def guard(value):
        if isinstance(value, dict):
            return {name: guard(item) for name, item in value.items()}
        return between_guard_pages(value, at_end)

    for index, case in enumerate(random_cases(seed=51, count=4 if impl.startswith("cuda") else 24)):
        for pass_ in takes.passes:
            ops = [post.add("skip"), post.prelu("slope")] if pass_ == "forward" else []
            dtype, layout = ("float32", "float16", "float64")[index % 3], ("NCX", "NXC")[index % 2]
            desc = describe_on(
                impl, case, pass_, takes.dtype_for(dtype), takes.layout_for(layout), bias=True, post_ops=ops
            )
            arrays, keywords = random_inputs(desc)
            expected = testing.reference(desc, *arrays, **keywords)
            keywords = guard(keywords) | {"out": make_out(desc, lambda spec: guard(np.empty(spec.shape, spec.dtype)))}
            if desc.backend == "cpu":
                keywords["scratchpad"] = guard(np.empty(desc.scratchpad_bytes, np.uint8))
            assert_results_close(Primitive(desc).execute(*map(guard, arrays), **keywords), expected)


def check_layers_cropped_to_nothing_but_padding(name, dtype, xp):
    """No window reaches dst, so both gradients are zero, whatever lies around grad_dst."""
    takes, layers = REPERTOIRES[name], [((1, 8, 3, 3), (8, 1, 1, 1), 8), ((1, 2, 3, 3, 3), (2, 2, 1, 1, 1), 1)]
    for src, weights, groups in layers[:1] if name == "cuda:depthwise" else layers:
        axes, crops = range(len(src) - 2), [(-4, 5), (5, -4)]
        for axis, crop, layout, pass_ in itertools.product(axes, crops, takes.layouts, takes.passes[1:]):
            padding = [crop if own == axis else (0, 0) for own in axes]
            case = Case("cropped", True, src, weights, {"padding": padding, "groups": groups})
            desc = describe_on(name, case, pass_, dtype, layout, device=name.partition(":")[0])
            _, keywords = random_inputs(desc)
            grad_dst = xp.asarray(np.ones((21, *desc.dst.shape[1:]), dtype))[10:11]
            result = Primitive(desc).execute(grad_dst, **keywords, out=make_out(desc, testing.fill))
            assert not to_numpy("result", results(result)[0]).any(), desc.explain()


def test_a_transposed_layer_cropped_to_nothing_but_padding(impl, dtype, xp, eager_threads):
    check_layers_cropped_to_nothing_but_padding(impl, dtype, xp)


@pytest.mark.parametrize("name", ["cpu:depthwise", "cpu:rows"])
def test_the_cpus_specialists_crop_to_nothing_on_every_instruction_set(name, isa, eager_threads):
    check_layers_cropped_to_nothing_but_padding(name, "float32", np)


@pytest.mark.without("cpu:fft")  # whose Python objects outweigh a tenth of so small an image
def test_arrays_go_in_without_a_copy(impl, takes, dtype, xp):
    case, device = Case("pointwise", False, (4, 64, 40, 40), (8, 64, 1, 1)), impl.partition(":")[0]
    desc = describe_on(impl, case, "forward", dtype, takes.layouts[0], weights_layout="OIX", device=device)
    *outer, inner = desc.src.shape
    src, weights = xp.asarray(random(*outer, inner + 16, dtype=dtype))[..., :inner], testing.fill(desc.weights)
    primitive = Primitive(desc)
    out = results(primitive.execute(src, weights))[0]
    assert peak_bytes(lambda: primitive.execute(src, weights, out=out)) < src.nbytes / 10
    assert out.flags.c_contiguous
    convprim.clear_cache()
    primitive.execute(src, weights, out=out)
    pools = primitive.desc._choice.winner.device.allocator.pools.values()
    assert sum(len(pool.idle) for pool in pools) <= 1  # the kernel's scratch, and none for staging
