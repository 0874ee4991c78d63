"""Chains of post-ops that a kernel's registers begin and the epilogue ends, in place and in tiles."""

import numpy as np
import pytest
from helpers import assert_results_close, pick

import convprim
from convprim import post, testing
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs

LAYERS = [
    ("cpu:direct", "mb3ic5ih7oc72kh3ph1"),
    ("cpu:direct", "mb2ic4ih3oc2100kh1"),  # more lanes than a tile has
    ("cpu:direct", "mb2ic40ih19oc3kh1"),
    ("cpu:direct", "g3mb5ic6ih1oc63kh1"),
    ("cpu:direct", "mb2ic3id5oc32kd2sd2ntransposed"),
    ("cpu:depthwise", "g37mb2ic37ih23oc37kh3ph1"),
    ("cpu:depthwise", "g32mb3ic32ih7oc32kh5ph2"),
    ("cpu:depthwise", "g5mb2ic5ih9oc5kh3sh2ntransposed"),
    ("cpu:rows", "mb2ic1iw5003oc1kw5"),
    ("cpu:rows", "mb2ic2ih21oc3kh4sh2ntransposed"),
    ("cpu:im2col", "mb2ic9ih31oc41kh1"),
]
STEPS = [
    *(post.relu(), post.clip(-1, 2), post.leaky_relu(0.25), post.tanh(), post.prelu("slopes")),
    *(post.add("skip"), post.add("skip"), post.sub("skip", scale=0.5)),
    *(post.mul(per, per=per) for per in ("channel", "sample_channel", "tensor")),
]


@pytest.mark.parametrize(("impl_name", "layer"), LAYERS)
@pytest.mark.parametrize("layout", ["NXC", "NCX"])
@pytest.mark.usefixtures("isa", "eager_threads")
def test_random_chains(impl_name, layer, layout):
    rng = np.random.default_rng(list((layer + layout).encode()))
    for dtype in ("float32", "float32", "float32", "float32", "float64", "bfloat16"):
        steps = [pick(rng, STEPS) for _ in range(rng.integers(1, 4))]
        options = {"bias": bool(rng.integers(2)), "post_ops": steps, "impl": impl_name}
        desc = benchdnn.parse(layer).describe("forward", dtype, layout, **options)
        arrays, keywords = random_inputs(desc)
        expected, primitive = testing.reference(desc, *arrays, **keywords), convprim.Primitive(desc)
        assert_results_close(primitive.execute(*arrays, **keywords), expected, desc.explain())

        if "skip" in (operands := keywords["operands"]):
            skip = operands["skip"]
            operands["skip"] = np.concatenate([skip, skip], -2)[..., : skip.shape[-2], :]  # with gaps
            assert_results_close(primitive.execute(*arrays, **keywords), expected, desc.explain())
            operands["skip"] = skip
            assert_results_close(primitive.execute(*arrays, **keywords, out=skip), expected, desc.explain())


@pytest.mark.usefixtures("isa")
def test_an_addend_joins_after_the_last_section(monkeypatch):
    monkeypatch.setattr("convprim_cpu.runtime.processor.L2_BYTES", 32 << 10)
    plain = benchdnn.parse("mb1ic64iw50oc64kw31").describe("forward", "float32", "NXC", impl="cpu:direct")
    desc = plain.replace(post_ops=[post.add("skip")])
    assert desc.conf.method.sections > 1
    arrays, keywords = random_inputs(desc)
    expected = convprim.Primitive(plain).execute(*arrays) + keywords["operands"]["skip"]
    np.testing.assert_array_equal(convprim.Primitive(desc).execute(*arrays, **keywords), expected)
