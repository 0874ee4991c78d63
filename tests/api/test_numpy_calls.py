"""The native route, which reads NumPy arrays without Python's checks."""

import sys
import weakref

import numpy as np
import pytest
from helpers import assert_results_close, dirty_out, peak_bytes, pick, random, run_python

import convprim
from convprim import ConvDesc, Primitive, post, testing
from convprim._checked_call import CheckedCalls
from convprim.cli import benchdnn
from convprim.cli.random_problems import random_inputs
from convprim_conf.problem import PASSES


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "complex64"])
@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("has_scratchpad", [False, True])
def test_dense_arrays_and_small_views_skip_the_checks(monkeypatch, dtype, step, has_scratchpad):
    shapes = (2, 4, 6 * abs(step)), (5, 4, 3), (5,), (2, 5, 4)
    src, weights, bias, grad = (testing.fill(convprim.Spec(shape, dtype)) for shape in shapes)
    src = src[..., ::step]
    src.flags.writeable = False
    forward = ConvDesc(src, weights, bias)
    calls = [
        (forward, (src, weights, bias), {}),
        (forward.backward_data(), (grad,), {"weights": weights}),
        (forward.backward_weights(), (grad,), {"src": src}),
    ]
    expected = [testing.reference(desc, *arrays, **keywords) for desc, arrays, keywords in calls]
    calls.append((forward, (src, Primitive(forward).pack_weights(weights), bias), {}))
    monkeypatch.delattr(CheckedCalls, "run")
    for (desc, arrays, keywords), right in zip(calls, [*expected, expected[0]], strict=True):
        scratchpad = bytearray(desc.scratchpad_bytes) if has_scratchpad else None
        assert_results_close(Primitive(desc).execute(*arrays, **keywords, scratchpad=scratchpad), right)


def sliced(array, rng):
    """The same values as a crop of a larger array, with some axes reversed or stepped, and that array."""
    steps, margins = ([pick(rng, choices) for _ in array.shape] for choices in ((1, 1, -1, 2), (0, 1, 3)))
    memory = np.full(np.abs(steps) * array.shape + margins, 7, array.dtype)
    view = memory[tuple(slice(margin, None) for margin in margins)][tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view, memory


@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize(
    ("layer", "dtype", "options"),
    [
        ("mb2ic8ih40oc12kh3ph1", "float64", {}),
        ("mb2ic24iw900oc24kw1", "bfloat16", {}),
        ("g9mb2ic9ih40oc9kh3ph1", "float32", {"padding_mode": "reflect"}),
        ("mb1ic1id28oc1kd3pd1", "float32", {"flip": True}),
        ("mb2ic3ih40oc4kh3ph1", "complex64", {}),
    ],
)
def test_large_slices_skip_the_checks(monkeypatch, layer, dtype, options, layout):
    rng, case = np.random.default_rng(0), benchdnn.parse(layer)
    monkeypatch.delattr(CheckedCalls, "run")
    for pass_ in PASSES:
        post_ops = [post.mul("gate")] if pass_ == "forward" and dtype != "complex64" else []
        desc = case.describe(pass_, dtype, layout, post_ops=post_ops, **options)
        arrays, keywords = random_inputs(desc)
        expected = testing.reference(desc, *arrays, **keywords)
        for _ in range(4):
            arrays[0], _ = sliced(arrays[0], rng)
            if pass_ == "backward_weights":
                assert_results_close(Primitive(desc).execute(*arrays, src=sliced(keywords["src"], rng)[0]), expected)
                continue
            if post_ops:
                keywords["operands"]["gate"], _ = sliced(keywords["operands"]["gate"], rng)
            out, memory = sliced(dirty_out(desc), rng)
            assert_results_close(Primitive(desc).execute(*arrays, **keywords, out=out), expected)
            out[...] = 7
            assert (memory == 7).all()


def test_a_large_slice_may_be_both_operand_and_result_but_not_src():
    memory, weights = np.ones((1, 1, 300, 300)), np.full((1, 1, 1, 1), 2.0)
    crop = memory[..., :200, :200]
    with pytest.raises(convprim.ArgumentError, match="out overlaps src"):
        convprim.conv(memory[..., 100:, 100:], weights, out=crop)
    convprim.conv(crop.copy(), weights, post_ops=[post.add("skip")], operands={"skip": crop}, out=crop)
    assert (crop == 3).all()
    assert memory.sum() == memory.size + 2 * crop.size


def test_a_call_keeps_no_reference_whether_it_runs_or_not():
    src, view, weights, out = random(1, 2, 5), random(1, 2, 10)[..., ::2], random(3, 2, 3), random(1, 3, 3)
    primitive = Primitive(ConvDesc(src, weights, post_ops=[post.add("other")]))

    def counts():
        for image in src, view:
            result = weakref.ref(primitive.execute(image, weights, operands={"other": out}))
            assert result() is None
            primitive.execute(image, weights, operands={"other": out}, out=out)
            for bad in out[..., :2], out.astype(np.float64), None:
                with pytest.raises(convprim.ArgumentError, match="other"):
                    primitive.execute(image, weights, operands={"other": bad}, out=out)
        return [sys.getrefcount(one) for one in (src, view, weights, out)]

    assert counts() == counts()


def test_the_copy_of_a_view_is_freed():
    view, weights = random(1, 2, 4000)[..., ::2], random(1, 2, 1)
    out = convprim.conv(view, weights)
    assert peak_bytes(lambda: [convprim.conv(view, weights, out=out) for _ in range(50)]) < 3 * view.nbytes


@pytest.mark.parametrize("first", range(12))
def test_a_reversed_view_is_refused_just_where_it_meets_the_result(first):
    memory, weights = np.arange(14.0), np.ones((1, 1, 1))
    src, out = memory[None, None, 8:3:-2], memory[None, None, first : first + 3]
    if 2 <= first <= 8:
        with pytest.raises(convprim.ArgumentError, match="out overlaps src"):
            convprim.conv(src, weights, out=out)
        assert memory.tolist() == list(range(14))
    else:
        assert convprim.conv(src, weights, out=out).tolist() == [[[8, 6, 4]]]


@pytest.mark.parametrize("shape", [(1, 2, 6, 1), (1, 6, 2), (2, 6), (12,)])
def test_as_many_values_in_another_shape_are_refused(shape):
    weights = random(3, 2, 3)
    with pytest.raises(convprim.ArgumentError, match="src has shape"):
        Primitive(ConvDesc(random(1, 2, 6), weights)).execute(random(*shape), weights)


def test_the_interpreter_exits_while_threads_make_small_calls():
    script = """
        import threading, time, numpy as np, convprim
        view, weights = np.ones((1, 8, 2000))[..., ::2], np.ones((8, 8, 3))
        def work():
            while True:
                convprim.conv(view, weights)
        print(convprim.conv(view, weights).max())
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
    """
    done = run_python(script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "24.0\n", "")
