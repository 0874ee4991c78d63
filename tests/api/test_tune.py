"""convprim.tune, CONVPRIM_TUNE and `convprim tune`. The clock is scripted, but for the tests that say otherwise."""

import json
import pickle

import numpy as np
import pytest
from helpers import CPU_AND_CUDA, run_python

import convprim
from convprim import Spec, post, testing
from convprim._tuning import measuring
from convprim.cli import main
from convprim_cpu.runtime.kernel import CpuKernel

pytestmark = pytest.mark.usefixtures("own_cache")

SRC, WEIGHTS = Spec((2, 4, 40, 40), "float32"), Spec((8, 4, 3, 3), "float32")


@pytest.fixture
def clock(monkeypatch):
    """Seconds by (implementation, runner-up), or else 1. `timed` collects those keys."""

    class Clock(dict):
        timed = set()  # noqa: RUF012

    def prepare(self, candidate):
        work = real_prepare(self, candidate)
        work.key = candidate.implementation.name, candidate.facts.runner_up
        return work

    seconds, real_prepare = Clock(), measuring.Bench.prepare
    monkeypatch.setattr(measuring.Bench, "prepare", prepare)
    monkeypatch.setattr(
        measuring.Bench, "turn", lambda _, work: seconds.timed.add(work.key) or seconds.get(work.key, 1)
    )
    return seconds


def describe(**keywords):
    return convprim.ConvDesc(SRC, WEIGHTS, **keywords)


def assert_right(desc):
    src, weights = testing.fill(desc.src), testing.fill(desc.weights, seed=1)
    found = convprim.Primitive(desc).execute(src, weights)
    assert testing.relative_error(found, testing.reference(desc, src, weights)) < 1e-5


def test_the_quickest_plan_wins_and_later_descriptors_follow(clock, monkeypatch):
    untuned = describe()
    clock["cpu:depthwise", 1] = 0.5
    tuned = convprim.tune(untuned)
    assert {name for name, _ in clock.timed} == {"cpu:direct", "cpu:depthwise", "cpu:rows", "cpu:im2col"}
    assert tuned.impl == "cpu:depthwise" != untuned.impl
    assert tuned.conf.details() != describe(impl="cpu:depthwise").conf.details()
    assert "measured at 500 ms" in tuned.explain() and f"not {untuned.impl}: was measured at 1 s" in tuned.explain()
    assert "measured" not in untuned.explain()
    assert_right(tuned)

    clock.timed.clear()
    assert describe().explain() == pickle.loads(pickle.dumps(untuned)).explain() == tuned.explain()
    script = f"import convprim\nfrom convprim import Spec\nprint(convprim.ConvDesc({SRC!r}, {WEIGHTS!r}).explain())"
    assert run_python(script).stdout.strip() == tuned.explain()
    for other in (describe(padding=1), describe(threads=7), describe(scratchpad_limit="1MiB"), untuned.backward_data()):
        assert "measured" not in other.explain()
    monkeypatch.setenv("CONVPRIM_TUNE", "0")
    assert describe().explain() == untuned.explain() and not clock.timed


def test_a_tie_goes_to_the_cost_model(clock):
    clock["cpu:im2col", 0] = 0.98
    assert convprim.tune(describe()).conf == describe(impl=describe().impl).conf


def test_the_impl_list_and_the_limit_hold(clock):
    clock["cpu:im2col", 0] = 0.1
    assert convprim.tune(describe(impl="cpu:direct,cpu:im2col")).impl == "cpu:direct"
    assert convprim.tune(describe(scratchpad_limit=20_000)).scratchpad_bytes <= 20_000


def test_the_variable_tunes_each_new_problem_once(clock, monkeypatch):
    monkeypatch.setenv("CONVPRIM_TUNE", "1")
    clock["cpu:im2col", 0] = 0.5
    assert describe().impl == "cpu:im2col"
    clock.timed.clear()
    assert describe().impl == "cpu:im2col" and not clock.timed
    monkeypatch.setenv("CONVPRIM_TUNE", "yes")
    with pytest.raises(convprim.ArgumentError, match="CONVPRIM_TUNE"):
        describe()


@pytest.mark.parametrize("post_ops", [[], [post.silu()]])
def test_a_plan_with_other_results_is_left_out(post_ops, clock, monkeypatch):
    def pack(self, weights, target, stream):
        real_pack(self, weights, target, stream)
        if "im2col" in self.name:
            np.frombuffer(measuring.ffi.buffer(target.pointer, 4), np.float32)[0] += 1

    def build(self, problem):
        kernel = real_build(self, problem)
        kernel.name = self.implementation.name
        return kernel

    real_pack, real_build = CpuKernel.pack, measuring.Candidate.build
    monkeypatch.setattr(CpuKernel, "pack", pack)
    monkeypatch.setattr(measuring.Candidate, "build", build)
    clock["cpu:im2col", 0] = 0.1
    with pytest.warns(RuntimeWarning, match="cpu:im2col gave other results"):
        tuned = convprim.tune(describe(post_ops=post_ops))
    assert tuned.impl != "cpu:im2col" and "not cpu:im2col: gave other results" in tuned.explain()


@pytest.mark.parametrize(
    "text", ["", "[]", "7", '["cpu:im2col", 0, "another plan", 1, {}, 1]', '["x", 0, 0, 1, {}, 1]']
)
def test_a_damaged_outcome_is_ignored(text, clock, tmp_path):
    untuned = describe()
    convprim.tune(untuned)
    (path,) = tmp_path.glob("tuned/*")
    path.write_text(text)
    assert describe().explain() == untuned.explain()


def test_a_folder_that_cant_be_written_still_gives_a_tuned_descriptor(clock, tmp_path):
    (tmp_path / "tuned").touch()
    with pytest.warns(RuntimeWarning, match="can't be kept"):
        assert "measured" in convprim.tune(describe()).explain() and "measured" not in describe().explain()


def test_an_outcome_for_threads_that_did_not_run_is_not_kept(clock):
    assert "measured" in convprim.tune(describe(threads=3)).explain()
    assert "measured" not in describe(threads=3).explain()


def test_the_variable_leaves_the_reference_alone(clock, monkeypatch):
    monkeypatch.setenv("CONVPRIM_TUNE", "1")
    assert "measured" not in describe(impl="cpu:reference").explain() and not clock.timed


def test_a_signal_ends_tuning_and_a_forked_child_can_tune():
    done = run_python("""
import os, signal, threading, time, convprim
from convprim import ConvDesc, Spec, _tuning
long = ConvDesc(Spec((8, 256, 56, 56), "float32"), Spec((256, 256, 7, 7), "float32"), impl="cpu:direct")
def interrupt_in_a_kernel(self, work):
    signal.signal(signal.SIGALRM, signal.default_int_handler), signal.setitimer(signal.ITIMER_REAL, 0.01)
    work()
    raise SystemExit("the signal was lost")
results, _tuning.measuring.Bench.results = _tuning.measuring.Bench.results, interrupt_in_a_kernel
try:
    convprim.tune(long)
except KeyboardInterrupt:
    _tuning.measuring.Bench.results = results
(holder := threading.Thread(target=_tuning._one_at_a_time.acquire)).start(), holder.join()
if not os.fork():
    signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
    convprim.tune(ConvDesc(Spec((1, 2, 9), "float32"), Spec((2, 2, 3), "float32")))
    os._exit(0)
assert os.wait()[1] == 0
""")
    assert done.returncode == 0, done.stderr


def test_only_a_descriptor_is_tuned():
    with pytest.raises(convprim.ArgumentError, match="not a Primitive"):
        convprim.tune(convprim.Primitive(describe()))


CHAIN = [post.mul("gate", per="tensor"), post.add("skip"), post.log()]
KINDS = {
    "plain": ("float32", {}, None),
    "data": ("bfloat16", {"stride": 2}, "backward_data"),
    "weights": ("float16", {"bias": True}, "backward_weights"),
    "winograd": ("float32", {"algorithm": "auto"}, None),
    "winograd-and-log": ("float32", {"algorithm": "auto", "post_ops": [post.log()]}, None),
    "halves-and-post-ops": ("bfloat16", {"post_ops": [post.gelu()]}, None),
    "post-ops": ("float32", {"post_ops": CHAIN, "bias": True}, None),
    "quantised": ("int8", {"quant": convprim.Quant(src_scale=0.5), "dst_dtype": "uint8"}, None),
    "scatter": ("float32", {"scatter_rows": 9}, None),
    "complex": ("complex64", {}, None),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", CPU_AND_CUDA)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_problem_on_the_real_clock(kind, device):
    dtype, keywords, pass_ = KINDS[kind]
    keywords = keywords | {"bias": Spec((16,), dtype, device=device) if "bias" in keywords else None}
    src, weights = (Spec(shape, dtype, device=device) for shape in ((2, 12, 12, 16), (16, 16, 3, 3)))
    desc = convprim.ConvDesc(src, weights, layout="NXC", **keywords)
    tuned = convprim.tune(getattr(desc, pass_)(accumulate=True) if pass_ else desc)
    assert tuned.backend == device and 0 < tuned._choice.winner.seconds < 10
    assert tuned.replace().explain() == tuned.explain()
    if kind == "plain":
        assert "was measured at" in tuned.explain()
        assert_right(tuned)


@pytest.mark.parametrize(("shape", "layout"), [((0, 8, 9), "NCX"), ((2, 1, 9, 8), "NCX8c")])
def test_empty_and_blocked_arrays_on_the_real_clock(shape, layout):
    desc = convprim.ConvDesc(Spec(shape, "float32"), Spec((8, 8, 3), "float32"), layout=layout)
    assert "measured at" in convprim.tune(desc).explain()


def test_the_command(clock, capsys):
    clock["cpu:im2col", 0] = 0.5
    problem = ["mb2ic4ih40oc8kh3", "--layout", "nchw", "--pass", "fwd"]
    assert main(["tune", *problem, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["impl"], row["gain"]) == ("cpu:im2col", pytest.approx(2)) and describe().impl == "cpu:im2col"
    assert main(["tune", *problem]) == 0 and "geometric mean of 2.00" in capsys.readouterr().out
    assert main(["tune", "models/alexnet"]) == 2 and "models/vnet" in capsys.readouterr().err
