import numpy as np
import pytest
from helpers import (
    BINARY_POST_OPS,
    UNARY_POST_OPS,
    along_the_row,
    assert_results_close,
    check_against_reference,
    fan_in,
    full,
    lacking,
    random,
)

import convprim
from convprim import post, testing
from convprim.cli.cases import Case
from convprim.cli.repertoires import describe_on

CHAINS = {
    "relu": [post.relu()],
    "clip-linear": [post.clip(-1, 2.5), post.linear(0.5, -3)],
    "residual": [post.add("skip"), post.relu()],
    "every-per": [
        post.add("a", per="channel", scale=2),
        post.add("b", per="sample_channel", zero_point=1),
        post.add("c", per="tensor", scale=-1),
        post.add("d", dtype="float16", scale=0.5, zero_point=-2),
        post.add("a", per="channel"),
    ],
}
CONV = Case("conv", False, (3, 16, 9, 10), (72, 16, 3, 3), {"padding": 1})
ODD = Case("odd", False, (2, 5, 23), (7, 5, 2), {"stride": 2})
GROUPED = Case("grouped", False, (2, 128, 5, 6), (48, 64, 1, 1), {"groups": 2})
DEEP = Case("deep", False, (1, 512, 3, 3), (24, 512, 3, 3), {"padding": 1})
TRANSPOSED = Case("transposed", True, (2, 128, 5, 6), (128, 8, 3, 2), {"stride": (2, 3), "groups": 2})
POINTWISE = Case("pointwise", False, (1, 8, 4), (8, 8, 1))


def passing_through(impl, count, dtype, outputs=1, **keywords):
    """A layer whose weights of one give each of `count` values to the post-ops, in every channel."""
    return describe_on(
        impl, Case("identity", False, (1, 1, count), (outputs, 1, 1)), "forward", dtype, "NXC", **keywords
    )


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_chains_match_the_reference(impl, dtype, layout, chain):
    for case in (CONV, ODD, GROUPED, DEEP, TRANSPOSED):
        check_against_reference(describe_on(impl, case, "forward", dtype, layout, bias=True, post_ops=CHAINS[chain]))


def test_the_reference_runs_them_in_order_after_the_bias():
    src, weights, bias = np.float64([[[-4, 1, 9]]]), np.float64([[[1]]]), np.float64([1])
    ops = [post.relu(), post.linear(2, 1), post.add("s", scale=3, zero_point=1), post.clip(None, 20)]
    operands = {"s": np.float64([[[0, 1, 2]]])}
    result = convprim.conv(src, weights, bias, post_ops=ops, operands=operands, impl="cpu:reference")
    assert result.tolist() == [[[-2, 5, 20]]]


@pytest.mark.without(*lacking("float16"))
def test_they_run_before_the_rounding(impl, takes):
    desc = describe_on(impl, POINTWISE, "forward", "float16", takes.layout_for("NCX"), post_ops=[post.linear(2**-10)])
    result = convprim.Primitive(desc).execute(full(desc.src, 256), full(desc.weights, 256))
    assert (result == 64 * fan_in(desc)).all()


def test_nan_survives(impl, takes, dtype):
    ops = [post.relu(), post.clip(0, 1)]
    desc = describe_on(impl, POINTWISE, "forward", dtype, takes.layout_for("NCX"), post_ops=ops)
    result = convprim.Primitive(desc).execute(full(desc.src, np.nan), full(desc.weights, 1))
    assert np.isnan(result.astype(np.float32)).all()


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
def test_out_may_be_the_operand(impl, dtype, xp, layout):
    ops = [post.linear(2), post.add("old", scale=0.5)]
    device = impl.partition(":")[0]
    desc = describe_on(impl, DEEP, "forward", dtype, layout, device=device, post_ops=ops)
    src, weights, out = (testing.fill(spec, seed=seed) for seed, spec in enumerate((desc.src, desc.weights, desc.dst)))
    expected = testing.reference(desc, src, weights, operands={"old": out})
    assert convprim.Primitive(desc).execute(src, weights, operands={"old": out}, out=out) is out
    testing.assert_close(out, expected)


@pytest.mark.parametrize("scalar", [3, 3.0, np.float64(3), np.float16(3), np.array(3, np.float32)])
def test_a_tensor_operand_may_be_any_scalar(impl, takes, dtype, scalar):
    desc = describe_on(
        impl, POINTWISE, "forward", dtype, takes.layout_for("NCX"), post_ops=[post.add("c", per="tensor")]
    )
    result = convprim.Primitive(desc).execute(full(desc.src, 0), full(desc.weights, 0), operands={"c": scalar})
    assert (result == 3).all()


def test_the_longest_chain(impl, dtype):
    ops = [post.add(f"x{index}", per="channel") for index in range(32)]
    check_against_reference(describe_on(impl, ODD, "forward", dtype, "NXC", bias=True, post_ops=ops))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: post.clip(2, 1), "min 2.0 is above its max 1.0"),
        (lambda: post.linear("2"), "linear's scale must be a real number"),
        (lambda: post.linear(float("nan")), "must be a real number"),
        (lambda: post.add(np.ones(3)), "takes the operand's name"),
        (lambda: post.add("x", pre="channel"), "post.add has no argument 'pre'"),
        (
            lambda: convprim.conv(
                random(1, 1, 3),
                random(1, 1, 1),
                post_ops=[post.add("x", per="tensor", dtype="int8")],
                operands={"x": 300},
            ),
            "int8 can't hold",
        ),
        (lambda: post.add("x", per="row"), "'element', 'channel'"),
        (lambda: post.add("x", dtype="U3"), "add's dtype"),
        (lambda: convprim.conv(random(1, 1, 3), random(1, 1, 1), post_ops=[post.relu]), "must be a list like"),
        (lambda: convprim.conv(random(1, 1, 3), random(1, 1, 1), post_ops=[post.relu()] * 33), "at most 32"),
        (lambda: convprim.conv(random(1, 1, 3), random(1, 1, 1), post_ops=[post.add("x")]), r"need \['x'\]"),
        (lambda: convprim.conv(random(1, 1, 3), random(1, 1, 1), operands={"x": 1}), r"has \['x'\] but"),
        (
            lambda: convprim.conv(
                random(1, 1, 3), random(1, 1, 1), post_ops=[post.add("x"), post.add("x", per="channel")]
            ),
            "use operand 'x' both as",
        ),
    ],
)
def test_bad_post_ops_are_named(make, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        make()


def in_pytorch(op, src):
    import torch  # here, since the emulated Arm machine runs other tests of this file without it

    x = torch.tensor(src)
    function, keywords = op.recipe
    if function in ("clip", "pow"):
        return getattr(torch, function)(x, *keywords.values())
    if function == "linear":
        return keywords["scale"] * x + keywords["shift"]
    if function == "leaky_relu":
        return torch.nn.functional.leaky_relu(x, keywords["slope"])
    return (getattr(torch, function, None) or getattr(torch.nn.functional, function))(x, **keywords)


def awkward_values(type_name):
    limits = np.finfo(type_name)
    sizes = np.concatenate(
        [
            np.arange(0, 30, 1 / 32),
            np.geomspace(1e-8, 800, 700),
            np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, 300),
            [2.0**limits.nmant - 0.5, 2.0**limits.nmant + 1, np.inf, np.nan],
        ]
    )
    return np.concatenate([sizes, -sizes[1:]]).astype(type_name).reshape(1, 1, -1)


POWERS = [post.pow(exponent) for exponent in (0, 1, 3, -2, 0.5, -0.5, 17, 18)]


@pytest.mark.parametrize("op", UNARY_POST_OPS + POWERS, ids=repr)
def test_the_references_formulas_are_pytorchs(op):
    src = awkward_values("float32").astype(np.float64)
    src = src[..., (np.abs(src[0, 0]) < 1e30) | np.isnan(src[0, 0])]
    result = convprim.conv(src, np.ones((1, 1, 1)), post_ops=[op], impl="cpu:reference")
    testing.assert_close(result, in_pytorch(op, src), rtol=1e-13, atol=1e-14)


@pytest.mark.without("cpu:winograd", "cpu:fft", "cuda:fft")  # which mix neighbouring values
@pytest.mark.parametrize("wanted", ["float32", "float64"])
def test_every_unary_post_op_over_the_whole_range(impl, takes, wanted):
    dtype = takes.dtype_for(wanted)
    dst_dtype = "float64" if dtype == "float64" else "float32"
    values, limits, outputs = awkward_values(dst_dtype), np.finfo(dst_dtype), 1 if wanted == "float32" else 2
    for op in UNARY_POST_OPS + POWERS:
        desc = passing_through(impl, values.size, dtype, outputs, post_ops=[op], dst_dtype=dst_dtype)
        src, weights = along_the_row(values, desc.src), full(desc.weights, 1)
        # Some take a difference near zero, which leaves only an absolute bound.
        floor = (
            limits.eps if op.kind in ("gelu", "gelu_tanh", "linear", "hardswish", "hardsigmoid") else 1e3 * limits.tiny
        )
        result, expected = convprim.Primitive(desc).execute(src, weights), testing.reference(desc, src, weights)
        assert_results_close(result, expected, repr(op), rtol=4 * float(limits.eps), atol=float(floor))


@pytest.mark.parametrize("per", ["element", "channel", "sample_channel", "tensor"])
def test_every_binary_post_op(impl, takes, dtype, per):
    ops = [getattr(post, name)(name, per=per, scale=0.5, zero_point=-8 * (name == "div")) for name in BINARY_POST_OPS]
    ops = [*ops, post.prelu("slope"), post.sub("bytes", per=per, dtype="int8", scale=0.01, zero_point=3)]
    for case, layout in (
        (CONV, "NXC"),
        (ODD, "NCX"),
        (TRANSPOSED, "NXC"),
    ):
        check_against_reference(describe_on(impl, case, "forward", dtype, takes.layout_for(layout), post_ops=ops))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sub", [-5, 5]), ("mul", [-6, -6]), ("div", [-2 / 3, -2 / 3]), ("maximum", [3, 2]), ("minimum", [-2, -3])],
)
def test_binary_post_ops_take_the_sum_first(name, expected):
    src, operands = np.float64([[[-2, 2]]]), {"x": np.float64([[[3, -3]]])}
    result = convprim.conv(
        src, np.ones((1, 1, 1)), post_ops=[getattr(post, name)("x")], operands=operands, impl="cpu:reference"
    )
    assert result.tolist() == [[expected]]


@pytest.mark.without("cpu:winograd", "cpu:fft", "cuda:fft")
@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_nan_on_either_side_survives(impl, dtype, name):
    desc = passing_through(impl, 3, dtype, post_ops=[getattr(post, name)("x")])
    src, other = along_the_row([np.nan, 1, 2], desc.src), along_the_row([1, np.nan, 2], desc.dst)
    result = convprim.Primitive(desc).execute(src, full(desc.weights, 1), operands={"x": other})
    testing.assert_close(result, along_the_row([np.nan, np.nan, 2], desc.dst), ulps=0)
