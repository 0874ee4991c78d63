import dataclasses
import gc
import pickle
import weakref
from itertools import product

import numpy as np
import pytest
import torch
from helpers import ROOT, check_against_reference, random, run_python

import convprim
from convprim import ConvDesc, ConvTransposeDesc, Primitive, Spec, post
from convprim_conf.problem import PASSES

SRC, WEIGHTS, BIAS = Spec((2, 4, 9, 10), "float32"), Spec((6, 4, 3, 4), "float32"), Spec((6,), "float32")
TRANSPOSED_WEIGHTS = Spec((4, 6, 3, 4), "float32")


@pytest.mark.parametrize(
    ("keywords", "padding", "size"),
    [
        ({}, ((0, 0), (0, 0)), (7, 7)),
        ({"padding": 2}, ((2, 2), (2, 2)), (11, 11)),
        ({"padding": (1, 2)}, ((1, 1), (2, 2)), (9, 11)),
        ({"padding": [[0, 1], 2]}, ((0, 1), (2, 2)), (8, 11)),
        ({"padding": np.array([[-1, 0], [0, -2]])}, ((-1, 0), (0, -2)), (6, 5)),
        ({"padding": "VALID "}, ((0, 0), (0, 0)), (7, 7)),
        ({"padding": "same"}, ((1, 1), (1, 2)), (9, 10)),
        ({"padding": "same_lower"}, ((1, 1), (2, 1)), (9, 10)),
        ({"padding": "same", "stride": (2, 3)}, ((1, 1), (1, 2)), (5, 4)),
        ({"padding": "same", "stride": 5}, ((0, 0), (0, 0)), (2, 2)),
        ({"padding": "full", "dilation": (2, 1)}, ((4, 4), (3, 3)), (13, 13)),
        ({"padding": "causal", "dilation": np.int64(2)}, ((4, 0), (6, 0)), (9, 10)),
    ],
)
def test_padding(keywords, padding, size):
    desc = ConvDesc(SRC, WEIGHTS, **keywords)
    assert (desc.padding, desc.dst) == (padding, Spec((2, 6, *size), "float32"))


@pytest.mark.parametrize(
    ("keywords", "padding", "size"),
    [
        ({"stride": 2, "padding": 1, "output_padding": (1, 0)}, ((1, 1), (1, 1)), (18, 20)),
        ({"stride": 2, "padding": "same"}, ((0, 1), (1, 1)), (18, 20)),
        ({"stride": 2, "padding": "same_lower"}, ((1, 0), (1, 1)), (18, 20)),
        ({"stride": 2, "padding": "same", "output_padding": 1}, ((1, 1), (1, 2)), (18, 20)),
        ({"stride": 5, "padding": "same"}, ((-1, -1), (-1, 0)), (45, 50)),
    ],
)
def test_transposed_padding(keywords, padding, size):
    desc = ConvTransposeDesc(SRC, TRANSPOSED_WEIGHTS, **keywords)
    assert (desc.padding, desc.dst.shape) == (padding, (2, 6, *size))


def test_spec_takes_what_users_have():
    wanted = Spec((2, 3), np.float32)
    assert Spec([np.int64(2), 3], "Float32") == Spec(torch.Size((2, 3)), torch.float32) == Spec((2, 3), ">f4") == wanted
    assert Spec((1,), torch.bfloat16, device=torch.device("cuda", 1)) == Spec((1,), "bfloat16", device="CUDA:1")
    assert eval(repr(wanted)) == wanted


def test_the_channel_error_suggests_the_layout():
    with pytest.raises(convprim.ArgumentError) as caught:
        ConvDesc(Spec((8, 56, 56, 64), "float32"), Spec((64, 64, 3, 3), "float32"))
    assert str(caught.value) == (
        'src has 56 channels (axis 1 of (8, 56, 56, 64), layout="NCX") but weights (64, 64, 3, 3) need 64. '
        'Did you mean layout="NXC"?'
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"src": Spec((4, 9), "float32")}, "needs a batch axis"),
        ({"src": [[[1.0]]]}, "not a list"),
        ({"src": np.ma.zeros((2, 4, 9, 10), np.float32)}, "masked"),
        ({"src": Spec((2, 4, 0, 10), "float32")}, "only the batch may be empty"),
        ({"src": Spec((2, 8, 9, 10), "float32")}, "Did you mean groups=2"),
        ({"weights": Spec((6, 4, 3), "float32")}, "have 3 axes but src"),
        ({"weights": Spec((6, 4, 3, 4), "float64")}, "cast weights to float32"),
        ({"weights": Spec((6, 4, 3, 4), "complex64")}, "cast src to complex64"),
        ({"src": Spec(SRC.shape, "float64"), "weights": Spec((6, 4, 3, 4), "complex64")}, "cast both to complex128"),
        ({"src": Spec(SRC.shape, "clongdouble")}, "to one of complex64, complex128$"),
        ({"src": Spec(SRC.shape, "int64")}, "to one of float32, .*complex128$"),
        ({"src": Spec(SRC.shape, "f16")}, 'for float16 write "float16"'),
        ({"dst_dtype": "u8"}, 'for uint8 write "uint8"'),
        ({"bias": Spec((6,), "complex64")}, "cast src, weights and bias to complex64"),
        ({"bias": Spec((5,), "float32")}, r"must be \(6,\)"),
        ({"bias": Spec((6,), "float64")}, "cast bias to float32"),
        ({"dst_dtype": "float16"}, "allow only float32"),
        ({"dst_dtype": "flaot32"}, "no dtype"),
        ({"groups": 4}, "groups=4 does not divide"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 1.0}, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, "3 entries but src has 2"),
        ({"dilation": 4}, "the filter spans 13 on spatial axis 1"),
        ({"padding": (1, 1, 1, 1)}, "4 entries"),
        ({"padding": [(1, 2, 3), 1]}, r"\(before, after\)"),
        ({"padding": [(-9, 20), 1]}, "crops all 9"),
        ({"padding": "samee"}, "'same_lower'"),
        ({"flip": "no"}, "True or False"),
        ({"layout": "NHWC"}, "'NCX', 'NXC'"),
        ({"layout": "NHWC"}, 'Write layout="NXC"'),
        ({"layout": "ncdhw"}, 'Write layout="NCX"'),
        ({"layout": "nChw16c"}, 'Write layout="NCX16c"'),
        ({"layout": "channels_last"}, 'Write layout="NXC"'),
        ({"weights_layout": "OIHW"}, 'Write weights_layout="OIX"'),
        ({"weights_layout": "HWIO"}, 'Write weights_layout="XIO"'),
        ({"weights_layout": "IOX"}, "'OIX', 'OXI', 'XIO'"),
        ({"algorithm": "fft"}, "'direct', 'auto'"),
        ({"scratchpad_limit": -1}, "at least 0"),
        ({"strides": 2}, "Did you mean 'stride'"),
        ({"output_padding": 1}, "no argument 'output_padding'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        ConvDesc(**{"src": SRC, "weights": WEIGHTS} | changes)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"padding": "full"}, "no meaning when transposed"),
        ({"stride": 2, "output_padding": 2}, "must be below stride 2"),
        ({"padding": 6}, "crops all 11 outputs"),
    ],
)
def test_bad_transposed_arguments_are_named(keywords, message):
    with pytest.raises(convprim.ArgumentError, match=message):
        ConvTransposeDesc(SRC, TRANSPOSED_WEIGHTS, **keywords)


@pytest.mark.parametrize(
    "changes", [{"src": Spec((2**40, 4, 9, 10), "float32")}, {"stride": 2**31}, {"padding": 2**62}, {"padding": 2**30}]
)
def test_absurd_sizes_are_refused_at_once(changes):
    with pytest.raises(convprim.UnsupportedError, match="limit"):
        ConvDesc(SRC, WEIGHTS).replace(**changes)


def test_errors_are_also_the_builtin_ones():
    kinds = (convprim.ArgumentError, convprim.UnsupportedError, convprim.BackendError, convprim.OutOfMemoryError)
    builtins = (ValueError, NotImplementedError, RuntimeError, MemoryError)
    assert [kind.__bases__ for kind in kinds] == [(convprim.Error, builtin) for builtin in builtins]


def test_a_result_too_large_for_memory():
    # Without a limit, a system that overcommits would grant the memory.
    script = """
        import resource, numpy as np, convprim
        resource.setrlimit(resource.RLIMIT_AS, (2**43, 2**43))
        convprim.conv(np.broadcast_to(np.float32(1), (2**20, 1, 2**22)), np.ones((1, 1, 1), np.float32))
    """
    assert "convprim.OutOfMemoryError: no host memory for the result" in run_python(script).stderr


def test_a_descriptor_holds_no_array_and_is_frozen():
    src = random(*SRC.shape)
    alive = weakref.ref(src)
    desc = ConvDesc(src, WEIGHTS)
    del src
    gc.collect()
    assert alive() is None
    with pytest.raises(AttributeError):
        desc.dst = SRC
    with pytest.raises(dataclasses.FrozenInstanceError):
        desc.conf.threads = 99


def test_replace_starts_from_the_arguments():
    padding = [1, 1]
    desc = ConvDesc(SRC, WEIGHTS, BIAS, padding=padding)
    padding[0] = 5
    assert desc.replace(bias=None).padding == ((1, 1), (1, 1))
    assert desc.replace(padding="same").replace(dilation=2).padding == ((2, 2), (3, 3))
    assert "backward_data" in repr(desc.backward_data().replace(stride=2))


def test_backward_passes_have_no_post_ops():
    desc = ConvDesc(SRC, WEIGHTS, post_ops=[post.relu()])
    for backward in (desc.backward_data, desc.backward_weights):
        with pytest.raises(convprim.ArgumentError, match=r"replace\(post_ops=\(\)\)"):
            backward()


def stored_descriptors():
    ops = [post.add("skip", scale=2, dtype="float16"), post.clip(None, 6), post.linear(3, 1), post.relu()]
    halves = Spec((1, 9, 4), "bfloat16"), Spec((3, 4, 6), "bfloat16")
    return [
        ConvDesc(SRC, WEIGHTS, BIAS, stride=(2, 1), padding="same", post_ops=ops, scratchpad_limit="1MiB"),
        ConvDesc(*halves, layout="NXC", weights_layout="XIO", dst_dtype="float32", flip=True).backward_data(),
        ConvTransposeDesc(SRC, TRANSPOSED_WEIGHTS, stride=2, output_padding=1, impl="cpu:gemm").backward_weights(),
        ConvDesc(*halves, layout="NXC", weights_layout="XIO").backward_weights(accumulate=True, dtype="float32"),
        ConvDesc(
            Spec((1, 1, 9, 4), "uint8"),
            Spec((4, 4, 3), "int8"),
            layout="NCX4c",
            padding=1,
            padding_mode="wrap",
            dst_dtype="int8",
            quant=convprim.Quant(src_scale=0.5, weights_zero_point=[1, 2, 3, 4], dst_zero_point=-3),
            post_ops=[post.gelu("tanh"), post.prelu("slope"), post.maximum("floor", per="tensor"), post.pow(2)],
        ),
    ]


def test_pickles_round_trip():
    for desc in stored_descriptors():
        assert pickle.loads(pickle.dumps(desc)).explain() == desc.explain()
        assert pickle.loads(pickle.dumps(Primitive(desc))).desc.explain() == desc.explain()


def test_pickles_of_format_1_still_open():
    stored = (ROOT / "tests/data/descriptors_v1.pickle").read_bytes()
    for written in (stored, pickle.dumps(stored_descriptors())):
        assert not any(private in written for private in (b"convprim._", b"convprim.conf", b"convprim_"))
    assert [desc._problem for desc in pickle.loads(stored)] == [desc._problem for desc in stored_descriptors()]


def test_stored_primitives_and_descriptors_of_each_kind_run():
    primitives = pickle.loads((ROOT / "tests/data/primitives_v1.pickle").read_bytes())
    descs = [primitive.desc for primitive in primitives]
    assert {(type(desc), desc._problem.pass_) for desc in descs} == set(product((ConvDesc, ConvTransposeDesc), PASSES))
    assert (descs[0].dst.shape, descs[3].dst.shape, descs[6]._problem.scatter_rows) == (
        (2, 6, 4, 6),
        (2, 6, 16, 13),
        40,
    )
    for desc in (*descs, *pickle.loads((ROOT / "tests/data/descriptors_v1.pickle").read_bytes())):
        check_against_reference(desc)


def test_loading_plans_afresh(monkeypatch):
    stored = pickle.dumps(ConvDesc(SRC, WEIGHTS))
    monkeypatch.setenv("CONVPRIM_IMPL", "cpu:reference")
    assert pickle.loads(stored).impl == "cpu:reference"


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as future:
        future.setattr("convprim._descriptor.PICKLE_VERSION", 99)
        stored = pickle.dumps(ConvDesc(SRC, WEIGHTS))
    with pytest.raises(convprim.UnsupportedError, match="upgrade convprim"):
        pickle.loads(stored)


def test_short_names_of_types_work_unless_numpy_owns_them():
    names = {"bf16": "bfloat16", "F32": "float32", "fp16": "float16", "f64": "float64", "s8": "int8", "u8": "uint64"}
    assert {short: Spec(1, short).dtype.name for short in names} == names
    assert Spec(1, "f16").dtype == np.dtype("f16")
    desc = ConvDesc(Spec((1, 1, 3), "bf16"), Spec((1, 1, 3), "bf16"), dst_dtype="fp32")
    assert b"bf16" not in pickle.dumps(desc) and b"fp32" not in pickle.dumps(desc)


@pytest.mark.parametrize(
    ("given", "needed", "advice"),
    [
        ("float64", "float32", "cast it to that"),
        ("float32", "complex64", "cast it to that"),
        ("complex64", "float64", "drop its imaginary part, so make the descriptor for complex128 arrays"),
        ("bfloat16", "int8", "drop its fractions, so make the descriptor for bfloat16 arrays"),
    ],
)
def test_advice_to_cast_keeps_imaginary_parts_and_fractions(given, needed, advice):
    ones = np.ones((1, 1, 1), needed)
    with pytest.raises(convprim.ArgumentError, match=f"{advice}$"):
        convprim.Primitive(ConvDesc(ones, ones)).execute(ones, ones.real.astype(given))
