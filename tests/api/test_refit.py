"""`convprim refit`. Most tests have a made-up card, whose true rates differ from those that the planners assume."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
from helpers import H100

import convprim
from convprim.cli import benchdnn, main, refit
from convprim_conf.planning import Implementation
from convprim_gpu.rates import factors, rates_of, stored
from convprim_gpu.runtime import device as gpus

pytestmark = pytest.mark.usefixtures("own_cache")

TRUTH = {"sm90_flops_per_cycle": 0.5, "sm90_start_seconds": 2}
LAYERS = [f"mb{batch}ic{channels}ih28oc{channels}kh3ph1" for batch in (1, 64) for channels in (64, 256, 512)]


@pytest.fixture
def card(monkeypatch):
    class Bench:
        def __init__(self, problem, device):
            true = dataclasses.replace(H100, rate_factors=tuple(TRUTH.items()))
            self.prepare = lambda candidate: candidate.implementation.plan(problem, true, None).seconds
            self.turn = float

    device = SimpleNamespace(facts=H100, name="cuda:0", model=H100.name, prepare_copies=lambda: None)
    monkeypatch.setattr(gpus, "open_device", lambda name: device)
    monkeypatch.setattr(gpus, "current_name", lambda: device.name)
    monkeypatch.setattr(Implementation, "build", staticmethod(lambda *_: None))
    monkeypatch.setattr(refit, "Bench", Bench)


def estimate():
    return (
        benchdnn.parse("mb48ic384ih30oc384kh3ph1").describe("forward", "bfloat16", "NXC", device="cuda:0").conf.seconds
    )


def test_a_refit_finds_the_true_rates_and_later_descriptors_follow(card, capsys, monkeypatch):
    usual = estimate()
    assert main(["refit", *LAYERS, "--pass", "forward", "--json"]) == 0
    before, after = json.loads(capsys.readouterr().out)["errors"]
    assert after < before / 5 and 1.7 < estimate() / usual < 2.1
    monkeypatch.setenv("CONVPRIM_TUNE", "0")
    assert estimate() == usual


@pytest.mark.parametrize(
    "text", ["", "[]", '{"sm90_flops_per_cycle": 0}', '{"sm90_flops_per_cycle": "2"}', '{"old": 2}']
)
def test_a_spoilt_file_leaves_the_usual_rates(card, tmp_path, text):
    usual, path = estimate(), stored.path_for(H100, tmp_path, convprim.__version__)
    path.parent.mkdir()
    path.write_text(text)
    assert estimate() == usual


def test_each_factor_scales_its_own_number_alone():
    usual = factors.numbers(rates_of(H100))
    for name, value in usual.items():
        assert factors.numbers(factors.scaled(rates_of(H100), {name: 2})) == usual | {name: 2 * value}


def test_a_bad_count(capsys):
    assert main(["refit", "--most", "0"]) == 2 and "--most must be at least 1" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_real_card(capsys):
    assert main(["refit", LAYERS[0], "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["timings"] >= 3 and report["errors"][1] <= report["errors"][0] < 3
    assert report["file"].startswith(str(convprim.cache_folder()))
