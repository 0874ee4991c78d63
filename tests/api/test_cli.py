import contextlib
import functools
import gc
import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import CPU_AND_CUDA

import convprim
from convprim import cli
from convprim.cli import benchdnn, check, plot
from convprim.cli.cases import Case
from convprim.cli.repertoires import REPERTOIRES
from convprim.cli.sets import model_sets, workloads
from convprim.cli.stopwatch import capture
from convprim_conf.planning import Repertoire
from convprim_cpu.runtime import processor
from convprim_cpu.runtime.kernel import CpuKernel

TINY = "mb3ic8ih9oc12kh3ph1"


def run(capsys, *arguments):
    try:
        status = cli.main(arguments)
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def run_json(capsys, *arguments):
    status, out, _ = run(capsys, *arguments, "--json")
    report = json.loads(out)
    assert (status, report["version"]) == (0, 1), out
    return report


@pytest.mark.parametrize(
    ("text", "src", "weights", "dst", "padding"),
    [
        ("mb8ic64ih56oc32kh3ph1", (8, 64, 56, 56), (32, 64, 3, 3), (56, 56), ((1, 1), (1, 1))),
        ("ic4iw10oc6kw3dw1", (2, 4, 10), (6, 4, 3), (6,), ((0, 0),)),
        ("g2ic4id8oc6kd3sd2", (2, 4, 8, 8, 8), (6, 2, 3, 3, 3), (3, 3, 3), ((0, 0),) * 3),
        ('MB1_ic3oc8_ih224oh112kh7sh2ph3_iw9kw1n"stem:1"', (1, 3, 224, 9), (8, 3, 7, 1), (112, 9), ((3, 3), (0, 0))),
        ("ic1ih8oc1oh4kh3sh2", (2, 1, 8, 8), (1, 1, 3, 3), (4, 4), ((0, 1), (0, 1))),
    ],
)
def test_benchdnn_syntax(text, src, weights, dst, padding):
    desc = benchdnn.parse(text).describe("forward", "float32", "NCX")
    assert (desc.src.shape, desc.weights.shape, desc.dst.shape[2:], desc.padding) == (src, weights, dst, padding)


def test_benchdnn_syntax_transposed():
    desc = benchdnn.parse("ic4ih5oc6oh10kh3sh2ph1", transposed=True).describe("forward", "float32", "NCX")
    assert (desc.weights.shape, desc.dst.shape) == ((4, 6, 3, 3), (2, 6, 10, 10))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["explain", ""], "lacks ih"),
        (["explain", "ic4ih8kh3"], "lacks oc"),
        (["explain", "ic4ih8oc4kh3x1"], "can't read 'x1'"),
        (["explain", "ic4ic4ih8oc4kh3"], "ic twice"),
        (["explain", "ic4ih8oc4kh3sh0"], "sh must be at least 1"),
        (["explain", "g3ic4ih8oc4kh3"], "g3 must divide"),
        (["explain", "ic4id8ih8oc4kd3kh3"], "all of d, h and w"),
        (["explain", "ic4ih2oc4kh3"], "the filter spans 3"),
        (["explain", TINY, "--dtype", "float8"], "invalid choice"),
        (["explain", f"--conv --dt=bf16 {TINY}"], f"convprim explain {TINY} --dtype bfloat16\n"),
        (["bench", "--conv", "--batch=shapes_resnet_50"], "no equivalent of --batch=shapes_resnet_50"),
        (["bench", "--mb=8", "vgg16"], "of --mb=8. For the rest, write:\n  convprim bench vgg16 --pass forward"),
        (["bench", TINY, "--dtpye", "f32"], "unrecognized arguments"),
        (["bench", "resnet51"], "The sets are resnet50"),
        (["bench", "vgg16", "--skip", "typo"], "no row"),
        (["bench", TINY, "--impl", "cpu:winograd"], "needs algorithm"),
        (["check", "--count", "0"], "at least 1"),
    ],
)
def test_bad_usage_exits_2_with_a_message(capsys, arguments, message):
    status, out, err = run(capsys, *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_the_installed_command_reports_a_bad_variable_without_a_traceback(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVPRIM_NUM_THREADS", "many")
    launch = (
        "import importlib.metadata as m, sys; sys.exit(m.entry_points(group='console_scripts')['convprim'].load()())"
    )
    done = subprocess.run([sys.executable, "-c", launch, "info"], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr == "convprim: CONVPRIM_NUM_THREADS is 'many' but must be a whole number, 1 or more\n"


def test_info(capsys):
    report = run_json(capsys, "info")
    assert report["implementations"] == convprim.implementations()
    assert report["cuda"]["devices"] or report["cuda"]["missing"]
    assert "BLAS" in run(capsys, "info")[1]


def test_explain(capsys):
    assert run_json(capsys, "explain", TINY, "--pass", "backward-weights", "--impl", "*:g*")["impl"] == "cpu:gemm"
    assert "picked cpu:direct" in run(capsys, "explain", TINY, "--impl", "cpu:direct")[1]
    assert (
        run_json(capsys, "explain", "ic64ih28oc64kh3", "--impl", "*:w*", "--algorithm", "auto")["impl"]
        == "cpu:winograd"
    )


def test_check(capsys):
    tallies = run_json(capsys, "check", "--count", "8")["implementations"]
    assert {tally["impl"] for tally in tallies} == set(convprim.implementations()) - {"cpu:reference"}
    for tally in tallies:
        assert (
            tally["ran"] == tally["passed"] == 8 * {"cuda:filter": 2, "cpu:fft": 1, "cuda:fft": 1}.get(tally["impl"], 3)
        ), tally


def test_check_takes_amx_where_it_is_asked_for_and_granted(monkeypatch):
    monkeypatch.setattr(processor, "_obtain_amx", lambda: True)
    assert ("cpu:direct", "amx") not in check.variants("cpu")
    monkeypatch.setenv("CONVPRIM_MAX_CPU_ISA", "amx")
    assert ("cpu:direct", "amx") in check.variants("cpu")


def test_check_fails_if_an_implementation_ran_nothing(capsys, monkeypatch):
    monkeypatch.setitem(REPERTOIRES, "cpu:winograd", Repertoire())  # without the algorithm that it needs
    status, out, _ = run(capsys, "check", "--count", "1", "--backend", "cpu")
    assert status == 1 and "it ran none of its problems" in out
    assert "0 ran: 0 agree, 0 fail; 3 declined" in out and "3 ran: 3 agree, 0 fail; 0 declined" in out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dtype f32 --layout nchw --pass fwd", ("forward float32", "NCX")),
        ("--dtype BF16 --layout nhwc --pass BWD_D", ("backward_data bfloat16", "NXC")),
        ("--dtype f16 --layout abx --pass bwd-w", ("backward_weights float16", "NCX")),
        ("--dtype half --layout channels-last --pass wgrad", ("backward_weights float16", "NXC")),
        ("--dtype=fp64 --layout=axb --pass=FWD_I", ("forward float64", "NXC")),
    ],
)
def test_flags_take_other_libraries_spellings(capsys, flags, expected):
    problem = run_json(capsys, "explain", TINY, *flags.split())["explanation"].splitlines()[0]
    assert all(part in problem for part in expected)


def test_gpu_means_cuda(capsys):
    assert run(capsys, "explain", TINY, "--backend", "gpu") == run(capsys, "explain", TINY, "--backend", "cuda")


@pytest.mark.parametrize("form", ["words", "quoted", "without a command"])
@pytest.mark.parametrize(
    ("line", "ours", "lost"),
    [
        (
            "--conv --dir=BWD_W --dt=bf16 --stag=axb --mb=8 ic4ih6oc4kh3ph1",
            "mb8ic4ih6oc4kh3ph1 --pass backward_weights --dtype bfloat16 --layout NXC",
            None,
        ),
        (
            "./benchdnn --deconv --mode=P -v1 --cfg=f32 --stag=nchw --dtag=abx --wtag=any "
            '--mb=1 g1mb32ic4ih6oc4kh3n"a:mb2"',
            """'mb1g1ic4ih6oc4kh3n"a:mb2"' --transposed --dtype float32 --layout NCX --pass forward""",
            None,
        ),
        (
            f"--dir=FWD_D,BWD_D --dt=f16:f16:f16 --alg=WINO --engine=cpu --mb=0 {TINY} --json",
            f"{TINY} --json --pass forward --pass backward_data --dtype float16 --algorithm auto --impl cpu:winograd "
            "--backend cpu",
            None,
        ),
        (
            f"--dir=FWD_B --dt=u8:s8:u8 --stag=abx --dtag=axb --attr-post-ops=relu {TINY}",
            f"{TINY} --pass forward --layout NCX",
            "--dt=u8:s8:u8 or --dtag=axb or --attr-post-ops=relu or the bias",
        ),
    ],
)
def test_a_pasted_benchdnn_line_is_answered_with_the_command(capsys, quick, form, line, ours, lost):
    arguments = {"words": ["bench", *line.split()], "quoted": ["bench", line], "without a command": line.split()}[form]
    status, out, err = run(capsys, *arguments)
    assert (status, out, err.splitlines()[-1]) == (2, "", f"  convprim bench {ours}")
    assert f"no equivalent of {lost}." in err if lost else "no equivalent" not in err
    assert run(capsys, "bench", *shlex.split(ours))[0] == 0


def test_bench_takes_problems_among_its_flags(capsys, quick):
    rows = run_json(capsys, "bench", TINY, "--pass", "forward", "ic4iw9oc4kw3", "--dtype", "f64", "ic2iw9oc2kw2")[
        "rows"
    ]
    assert [row["problem"] for row in rows] == [TINY, "ic4iw9oc4kw3", "ic2iw9oc2kw2"]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("convprim.cli.stopwatch.ROUNDS", 1)
    monkeypatch.setattr("convprim.cli.stopwatch.HostStopwatch.PAUSE_SECONDS", 0)
    monkeypatch.setattr("convprim.cli.stopwatch.HostStopwatch.TURN_SECONDS", 1e-9)


@pytest.mark.parametrize("command", [["check", "--count", "2", "--backend", "cpu"], ["bench", TINY]])
def test_a_wrong_result_exits_1(capsys, monkeypatch, command, quick):
    create = CpuKernel.__init__

    def create_with_wrong_padding(self, *arguments, **keywords):
        create(self, *arguments, **keywords)
        self._plan.problem.geometry.kept_size[2] -= 1

    monkeypatch.setattr(CpuKernel, "__init__", create_with_wrong_padding)
    status, out, _ = run(capsys, *command)
    assert status == 1
    assert out.splitlines()[-1].startswith("FAILED: some results are wrong")


def test_check_fails_when_it_could_check_nothing(capsys, monkeypatch):
    monkeypatch.setenv("CONVPRIM_SCRATCHPAD_LIMIT", "0")
    assert run(capsys, "check", "--count", "1", "--backend", "cpu")[0] == 1


@pytest.mark.parametrize("backend", CPU_AND_CUDA)
@pytest.mark.parametrize("flags", [[], ["--transposed", "--layout", "ncx"], ["--dtype", "bfloat16"]])
def test_bench_against_torch(backend, flags):
    # In a process of its own, since it changes PyTorch's settings and the current stream.
    problems = [TINY, "g2ic4iw30oc6ow15kw3sw2" if not flags else "ic4id5oc2kd2sd2"]
    command = [sys.executable, "-m", "convprim", "bench", *problems, "--backend", backend, "--vs", "torch", "--json"]
    done = subprocess.run(command + flags, capture_output=True, text=True, cwd=Path.home())
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert len(rows) == 6
    assert all(row["speedup"] == row["peer_seconds"] / row["seconds"] and row["ok"] for row in rows)


def test_bench_sums_a_network_by_layer_count(capsys, monkeypatch, quick):
    layers = [Case(name, False, (1, 4, 9), (4, 4, 3), {}, "resnet50", count) for name, count in (("a", 3), ("b", 1))]
    monkeypatch.setattr("convprim.cli.targets.workloads", lambda backend: {"resnet50": layers})
    report = run_json(capsys, "bench", "--pass", "forward")
    (summary,), (first, second) = report["summary"], report["rows"]
    assert summary["seconds"] == pytest.approx(3 * first["seconds"] + second["seconds"])
    assert "GFLOP/s" in run(capsys, "bench", "--skip", "a")[1]


def test_the_workloads():
    sets = workloads("cuda")
    assert (len(sets), sum(map(len, sets.values())), sets["resnet50"][0].src) == (8, 58, (128, 3, 224, 224))


def test_the_models_set():
    sets = model_sets("cuda")
    layers = {name: [(case.name.partition("ic")[2], case.groups) for case in cases] for name, cases in sets.items()}
    assert len(sets) == 3 + 35 and len(layers["models"]) == len(set(layers["models"])) > 500
    assert layers["models"] == layers["models/tuning"] + layers["models/held-out"]
    assert set(layers["models/inception_v3"]) <= set(layers["models/tuning"])
    assert set(layers["models/vnet"]) & set(layers["models/held-out"])
    assert sets["models/efficientnet_b0"][0].src == (128, 3, 224, 224)
    assert model_sets("cpu")["models/qwen2_vl_patches"][0].src == (1024, 3, 2, 14, 14)
    assert {case.transposed for case in sets["models/hifigan"]} == {False, True}


def test_bench_plots_each_pass_against_pytorch(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = run_json(capsys, "bench", TINY, "--plot")
    words = [element.text for element in ElementTree.parse(report["plot"]).iter() if element.tag.endswith("text")]
    assert report["plot"] == "speedup.svg" and report["peer"] in words[0]
    assert words[-4:] == [TINY, *(f"{row['speedup']:.2f}" for row in report["rows"])]


def test_a_loss_is_drawn_left_of_a_gain():
    summary = [{"set": "a<b", "pass": name, "speedup": value} for name, value in (("forward", 0.5), ("all", 9))]
    summary.append({"set": "c", "pass": "forward", "speedup": 4})
    report = {"machine": {"name": "A & B"}, "dtype": "float32", "peer": "other", "rows": [], "summary": summary}
    _, loss, gain = (
        (float(element.get("x")), float(element.get("width")))
        for element in ElementTree.fromstring(plot.draw(report))
        if element.get("fill") == plot.COLOURS["forward"]
    )
    assert (sum(loss), 2 * loss[1]) == pytest.approx(gain, abs=0.2)


@pytest.mark.parametrize(("name", "cause"), [("resnet50", "must end in .svg"), ("missing/a.svg", "can't write")])
def test_a_bad_plot_file_is_refused_before_timing(capsys, tmp_path, name, cause):
    status, out, error = run(capsys, "bench", "--plot", str(tmp_path / name))
    assert (status, out, list(tmp_path.iterdir())) == (2, "", []) and cause in error


@pytest.mark.parametrize("failing", [None, "begin", "work", "end"])
def test_the_collector_rests_only_during_a_capture(failing):
    seen = {}

    def step(name):
        seen[name] = gc.isenabled()
        if name == failing:
            raise RuntimeError(name)

    with pytest.raises(RuntimeError, match=failing) if failing else contextlib.nullcontext():
        capture(*(functools.partial(step, name) for name in ("begin", "work", "end")))
    assert seen == dict.fromkeys(["begin"] if failing == "begin" else ["begin", "work", "end"], False)
    assert gc.isenabled()
