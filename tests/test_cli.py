import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import CPU_AND_CUDA

import convprim
from convprim import cli
from convprim.cli import benchdnn, plot
from convprim.cli.cases import Case, workloads
from convprim.cpu.implementations import CpuKernel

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
        "import importlib.metadata as m, sys; sys.exit(m.distribution('convprim').entry_points['convprim'].load()())"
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
    assert all(tally["passed"] == 24 for tally in tallies if tally["impl"] in ("cpu:gemm", "cuda:simt"))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("convprim.cli.stopwatch.ROUNDS", 1)
    monkeypatch.setattr("convprim.cli.stopwatch.HostStopwatch.PAUSE_SECONDS", 0)
    monkeypatch.setattr("convprim.cli.stopwatch.HostStopwatch.TURN_SECONDS", 1e-9)


@pytest.mark.parametrize("command", [["check", "--count", "2", "--backend", "cpu"], ["bench", TINY]])
def test_a_wrong_result_exits_1(capsys, monkeypatch, command, quick):
    create = CpuKernel.__init__

    def create_with_wrong_padding(self, *arguments):
        create(self, *arguments)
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
    monkeypatch.setattr("convprim.cli.bench.workloads", lambda backend: {"resnet50": layers})
    report = run_json(capsys, "bench", "--pass", "forward")
    (summary,), (first, second) = report["summary"], report["rows"]
    assert summary["seconds"] == pytest.approx(3 * first["seconds"] + second["seconds"])
    assert "GFLOP/s" in run(capsys, "bench", "--skip", "a")[1]


def test_the_workloads():
    sets = workloads("cuda")
    assert (len(sets), sum(map(len, sets.values())), sets["resnet50"][0].src) == (8, 58, (128, 3, 224, 224))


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
