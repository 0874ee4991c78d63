"""The plans for many cores, by the simulation in benchmarks/many_cores.py. Nothing here is timed."""

import dataclasses
import itertools
import random
import statistics

import many_cores
import pytest
from helpers import check_against_reference, problem

import convprim
from convprim.cli import benchdnn
from convprim.cli.sets import model_sets, workloads
from convprim_conf.problem import PASSES

AVX2, AVX512, _ = (dataclasses.replace(cpu, threads=128) for cpu in many_cores.MACHINES)


def test_the_simulated_workers_start_with_their_own_runs_and_then_help():
    assert many_cores.span([1, 1, 1, 1, 1], 2) == 3
    assert many_cores.span([4, 1, 1, 1], 2) == 4
    assert many_cores.span([3, 3, 1, 1], 2) == 5  # one queue would take 4
    assert many_cores.span([1] * 256, 128) == 2
    assert many_cores.span([2, 1], 128) == 2


@pytest.mark.parametrize("threads", many_cores.THREADS)
@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize(("impl", "most_scratch"), [("cpu:*", 12), ("cpu:im2col", 24)])
def test_the_cores_are_busy_and_scratch_is_modest(impl, most_scratch, batch, threads):
    layers = [*itertools.chain(*workloads("cpu").values()), *model_sets("cpu")["models/tuning"]]
    problems = many_cores.problems(random.Random(0).sample(layers, 20), batch)
    outcomes = [
        many_cores.simulate(one, dataclasses.replace(cpu, threads=threads), impl)
        for one, cpu in itertools.product(problems, many_cores.MACHINES)
    ]
    busy, efficiency, scratch = zip(*filter(None, outcomes), strict=True)
    assert len(busy) >= 40
    assert statistics.mean(busy) >= 0.9 and min(busy) >= 0.5
    assert statistics.mean(efficiency) >= 0.65
    assert max(scratch) <= most_scratch


@pytest.mark.parametrize(
    ("layer", "pass_", "cpu", "impl"),
    [
        pytest.param("mb8ic32ih147oc64kh3ph1", "backward_weights", AVX512, "cpu:direct", id="one panel of sums"),
        pytest.param("g96mb8ic96ih56oc96kh7ph3", "backward_weights", AVX512, "cpu:depthwise", id="sums of one input"),
        pytest.param("mb1ic768ih7oc2048kh1", "backward_weights", AVX2, "cpu:direct", id="a wide bias"),
        pytest.param("mb4ic512ih16oc64kh3ph1", "forward", AVX512, "cpu:direct", id="one panel to pack"),
        pytest.param("mb1ic512ih7oc512kh3ph1", "forward", AVX2, "cpu:im2col", id="few pixels"),
        pytest.param("mb1ic512ih7oc512kh3ph1", "backward_weights", AVX2, "cpu:im2col", id="few pixels to sum"),
        pytest.param("mb1ic256ih100oc256kh3ph1", "backward_data", AVX2, "cpu:im2col", id="boxes of whole rows"),
        pytest.param("g144mb8ic144ih56oc144kh3ph1", "backward_data", AVX2, "cpu:im2col", id="a few groups too many"),
    ],
)
def test_no_step_is_left_to_a_few_threads(layer, pass_, cpu, impl):
    outcome = many_cores.simulate(problem(layer, pass_), cpu, impl)
    assert outcome.busy >= 0.75 and outcome.efficiency >= 0.25


def test_tasks_do_not_crumble_for_the_sake_of_balance():
    conf = many_cores.chosen(problem("mb1ic512ih50iw76oc512kh3kw3sh2sw2ph1pw1"), AVX512).conf
    assert 96 <= conf.tasks <= 128


@pytest.mark.parametrize("threads", many_cores.THREADS)
@pytest.mark.parametrize("pass_", PASSES)
def test_im2col_pays_for_its_small_tasks(pass_, threads):
    for layer, cpu in itertools.product(("mb1ic128ih28oc128kh3ph1", "mb8ic512ih7oc512kh3ph1"), many_cores.MACHINES):
        winner = many_cores.chosen(problem(layer, pass_), dataclasses.replace(cpu, threads=threads))
        assert winner.implementation.name == "cpu:direct"


@pytest.mark.parametrize("threads", [5, 16, 128])
@pytest.mark.parametrize("layout", ["NCX", "NXC"])
@pytest.mark.parametrize(
    ("impl", "layer"),
    [
        ("cpu:direct", "mb2ic43ih19oc21kh3ph1"),
        ("cpu:direct", "mb3ic3ih30oc16kh5sh2"),
        ("cpu:direct", "mb1ic70ih3oc210kh2"),
        ("cpu:depthwise", "g20mb2ic20ih23oc20kh7ph3"),
        ("cpu:rows", "mb2ic2ih70oc3kh5"),
        ("cpu:winograd", "mb2ic43ih18oc21kh3ph1"),
        ("cpu:im2col", "mb1ic133ih7oc139kh3ph1"),
        ("cpu:im2col", "g3mb2ic66ih13oc30kh3sh2"),
    ],
)
@pytest.mark.sweep
def test_many_threads_give_the_right_results(impl, layer, layout, threads, isa, eager_threads):
    convprim.set_num_threads(threads)
    options = {"bias": True, "impl": impl, "algorithm": "auto" if impl == "cpu:winograd" else "direct"}
    for pass_ in PASSES:
        check_against_reference(benchdnn.parse(layer).describe(pass_, "float32", layout, **options))
