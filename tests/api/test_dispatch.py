"""Backends, `impl`, the environment, and the one-call cache."""

import numpy as np
import pytest
from helpers import assert_results_close, random, run_python

import convprim
from convprim import ConvDesc, Primitive, Spec, _environment, _one_call, testing
from convprim_conf.planning import ISAS
from convprim_cpu.runtime.processor import BEST_ISA

SRC, WEIGHTS = Spec((2, 12, 12, 32), "float32"), Spec((32, 32, 3, 3), "float32")


def describe(**keywords):
    return ConvDesc(SRC, WEIGHTS, layout="NXC", **keywords)


def describe_with_a_huge_edge(**keywords):
    """cpu:direct declines its backward-data."""
    return describe(padding=1, padding_mode="edge", **keywords).replace(src=Spec((1, 900, 900, 32), "float32"))


def test_the_default_is_a_tuned_kernel_and_explain_gives_every_reason():
    desc = describe()
    assert (desc.backend, desc.impl) == ("cpu", "cpu:direct")
    text = describe_with_a_huge_edge().backward_data().explain()
    assert "picked cpu:im2col" in text
    assert "not cpu:direct: takes backward-data with a padding mode only up to" in text
    assert "not cpu:reference: runs only when named" in text


@pytest.mark.parametrize(
    ("impl", "forward", "backward"),
    [
        ("cpu:gemm,cpu:direct", "cpu:gemm", "cpu:gemm"),
        (" CPU:Direct , cpu:reference ", "cpu:direct", "cpu:reference"),
        ("*:g*", "cpu:gemm", "cpu:gemm"),
        ("cpu:*", "cpu:direct", "cpu:im2col"),
        ("cpu:[dg]*", "cpu:direct", "cpu:gemm"),
        ("cuda:simt,cpu:gemm", "cpu:gemm", "cpu:gemm"),
    ],
)
def test_impl_is_a_list_in_order_of_preference(impl, forward, backward):
    desc = describe_with_a_huge_edge(impl=impl)
    assert (desc.impl, desc.backward_data().impl) == (forward, backward)


def test_there_is_no_silent_fallback():
    with pytest.raises(
        convprim.UnsupportedError, match="cpu:direct: takes backward-data with a padding mode only up to"
    ):
        describe_with_a_huge_edge(impl="cpu:direct").backward_data()


@pytest.mark.parametrize("impl", ["gemm", "cpu:ref*", "cpu:gemm,cpu:nope", ","])
def test_an_unknown_impl_lists_the_known(impl):
    with pytest.raises(convprim.ArgumentError, match="cpu:direct, cpu:depthwise"):
        describe(impl=impl)


def test_an_argument_beats_a_variable_that_conflicts(monkeypatch):
    monkeypatch.setenv("CONVPRIM_IMPL", "cuda:simt")
    assert describe(backend="cpu").impl == describe(backend="auto").impl == "cpu:direct"
    monkeypatch.setenv("CONVPRIM_IMPL", " CPU:gemm ")
    assert describe(backend="cpu").impl == "cpu:gemm"
    monkeypatch.setenv("CONVPRIM_BACKEND", "cuda")
    assert describe(impl="cpu:direct").impl == "cpu:direct"


def test_two_arguments_or_two_variables_that_conflict_raise(monkeypatch):
    with pytest.raises(convprim.ArgumentError, match="backend='cpu' conflicts with impl='cuda:simt'"):
        describe(backend="cpu", impl="cuda:simt")
    monkeypatch.setenv("CONVPRIM_BACKEND", "cuda")
    monkeypatch.setenv("CONVPRIM_IMPL", "cpu:gemm")
    with pytest.raises(convprim.ArgumentError, match="CONVPRIM_BACKEND='cuda' conflicts with CONVPRIM_IMPL"):
        describe()


@pytest.mark.parametrize(
    ("name", "valid"),
    [
        ("BACKEND", "'fastest'"),
        ("IMPL", "cpu:gemm"),
        ("MAX_CPU_ISA", "'avx2'"),
        ("SCRATCHPAD_LIMIT", "64MiB"),
        ("VERBOSE", "'2'"),
        ("CACHE_CAPACITY", "whole number"),
    ],
)
def test_a_bad_variable_raises_and_an_empty_one_is_unset(name, valid, monkeypatch):
    monkeypatch.setenv(f"CONVPRIM_{name}", "nonsense")
    with pytest.raises(convprim.ArgumentError, match=f"CONVPRIM_{name} is 'nonsense'.*{valid}"):
        describe()
    monkeypatch.setenv(f"CONVPRIM_{name}", "  ")
    assert describe().impl == "cpu:direct"


@pytest.mark.parametrize(("text", "value"), [("4096", 4096), (" 64MiB", 64 << 20), ("1.5 gib", 3 << 29), ("2kB", 2000)])
def test_byte_counts(text, value, monkeypatch):
    monkeypatch.setenv("CONVPRIM_SCRATCHPAD_LIMIT", text)
    assert _environment.read().scratchpad_limit == value


def test_the_isa_can_be_capped(monkeypatch):
    monkeypatch.setenv("CONVPRIM_MAX_CPU_ISA", "Generic")
    assert describe().conf.isa == "generic"


@pytest.mark.parametrize("cap", ISAS)
def test_a_cap_that_the_processor_lacks_changes_nothing(cap, monkeypatch):
    monkeypatch.setenv("CONVPRIM_MAX_CPU_ISA", cap)
    has = {"avx2": ["avx2"], "avx512": ["avx2", "avx512"], "neon": ["neon"]}.get(BEST_ISA, [])
    assert describe().conf.isa == (cap if cap in ("generic", *has) else BEST_ISA)


def test_verbose(monkeypatch, capsys):
    src, weights = testing.fill(SRC), testing.fill(WEIGHTS)
    for level, creations, executions in (("0", 0, 0), ("1", 1, 0), ("2", 1, 1)):
        monkeypatch.setenv("CONVPRIM_VERBOSE", level)
        Primitive(describe()).execute(src, weights)
        out, err = capsys.readouterr()
        assert (out, err.count("not cpu:gemm"), err.count("execute cpu:direct")) == ("", creations, executions)


def test_without_a_gpu():
    script = """
        import convprim, pytest
        specs = convprim.Spec((64, 64, 56, 56), "float32"), convprim.Spec((64, 64, 3, 3), "float32")
        names = ("direct", "depthwise", "winograd", "rows", "fft", "im2col", "gemm", "reference")
        assert convprim.implementations() == [f"cpu:{name}" for name in names]
        assert convprim.ConvDesc(*specs, backend="fastest").backend == "cpu"
        for keywords in ({"backend": "cuda"}, {"impl": "cuda:*"}):
            with pytest.raises(convprim.BackendError):
                convprim.ConvDesc(*specs, **keywords)
    """
    done = run_python(script, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr


def test_numpy_arrays_do_not_start_cuda_or_import_other_libraries():
    script = """
        import sys, numpy, convprim
        convprim.conv(numpy.ones((1, 1, 5)), numpy.ones((1, 1, 3)))
        print("libcuda.so" in open("/proc/self/maps").read(), {"cupy", "torch", "rich"} & set(sys.modules))
    """
    assert run_python(script).stdout == "False set()\n"


def test_the_one_call_forms_match_the_primitives():
    desc = ConvDesc(SRC, WEIGHTS, Spec(32, "float32"), layout="NXC", stride=2)
    src, weights, grad = (testing.fill(spec) for spec in (desc.src, desc.weights, desc.dst))
    keywords = {"layout": "NXC", "stride": 2}
    grad_src = convprim.conv_backward_data(grad, weights=weights, src_shape=src.shape, **keywords)
    testing.assert_close(grad_src, testing.reference(desc.backward_data(), grad, weights=weights))
    gradients = convprim.conv_backward_weights(grad, src=src, weights_shape=weights.shape, bias=True, **keywords)
    assert_results_close(gradients, testing.reference(desc.backward_weights(), grad, src=src))
    assert convprim.conv_backward_weights(grad, src=src, weights_shape=weights.shape, **keywords)[1] is None


def test_the_cache_is_bounded_and_keeps_the_most_recent(monkeypatch):
    monkeypatch.setenv("CONVPRIM_CACHE_CAPACITY", "2")
    convprim.clear_cache()
    for width in (5, 6, 5, 7):
        convprim.conv(random(1, 1, width), random(1, 1, 3), padding=[1])
    assert [kept.primitive.desc.src.shape[2] for kept in _one_call._cache.values()] == [5, 7]
    convprim.clear_cache()
    assert not _one_call._cache


def test_the_cache_follows_variables_types_and_changed_weights(monkeypatch):
    src, weights = np.ones((1, 1, 5), np.float32), np.ones((1, 1, 5), np.float32)
    assert convprim.conv(src, weights, stride=1).item() == 5
    weights *= 2
    assert convprim.conv(src, weights, stride=1).item() == 10
    for bad in (1.0, {}):
        with pytest.raises(convprim.ArgumentError, match="stride must be an integer"):
            convprim.conv(src, weights, stride=bad)
    monkeypatch.setenv("CONVPRIM_IMPL", "nonsense")
    with pytest.raises(convprim.ArgumentError, match="CONVPRIM_IMPL"):
        convprim.conv(src, weights, stride=1)


def test_the_cache_follows_a_tensor_that_holds_an_option():
    stride = pytest.importorskip("torch").tensor(1)
    src, weights = np.ones((1, 1, 9)), np.ones((1, 1, 1))
    assert convprim.conv(src, weights, stride=stride).size == 9
    stride += 2
    assert convprim.conv(src, weights, stride=stride).size == 3


def test_the_cache_tells_the_two_zeros_apart():
    ones = np.ones((1, 1, 1))
    results = [convprim.conv(ones, ones, post_ops=[convprim.post.clip(None, zero)]) for zero in (0.0, -0.0)]
    assert [np.signbit(result).item() for result in results] == [False, True]


def test_a_misspelt_keyword_of_execute_is_recognised():
    with pytest.raises(convprim.ArgumentError, match="operands"):
        convprim.conv(np.ones((1, 1, 1)), np.ones((1, 1, 1)), operand={})
