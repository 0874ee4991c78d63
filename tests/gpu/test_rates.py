"""The plans for cards that have not been run, against the peaks that NVIDIA publishes for them."""

import contextlib
import dataclasses

import pytest
from helpers import CARDS, H100, problem

from convprim._registry import IMPLEMENTATIONS
from convprim_conf.planning import Declined, Gpu
from convprim_conf.problem import PASSES

BY_NAME = {card.name: card for card in CARDS} | {
    "T4": Gpu("Tesla T4", (7, 5), 40, 65536, 1.59e9, 0.32e12),
    "A10": Gpu("NVIDIA A10", (8, 6), 72, 101376, 1.695e9, 0.6e12),
    "L4": Gpu("NVIDIA L4", (8, 9), 58, 101376, 2.04e9, 0.3e12),
}
# TFLOP/s of 16-bit tensor cores that sum in float32, of float32 and of float64. No kernel uses the T4's tensor cores,
# nor the instructions that reach the B200's peak.
PEAKS = {
    "T4": (8.1, 8.1, 0.254),
    "A100": (312, 19.5, 9.7),
    "A10": (125, 31.2, 0.49),
    "L4": (121, 30.3, 0.47),
    "GeForce RTX 3090": (71, 35.6, 0.56),
    "GeForce RTX 4090": (165, 82.6, 1.29),
    "GeForce RTX 5090": (209.5, 104.8, 1.64),
    "B200": (2250, 75, 37),
}
DEEP, FILTER = "mb64ic256ih28oc256kh3ph1", "mb8ic1ih2048oc1kh15ph7"


def plans(one, card):
    found = {}
    for implementation in IMPLEMENTATIONS:
        with contextlib.suppress(Declined):
            if implementation.backend == "cuda":
                found[implementation.name] = implementation.plan(one, card, None)
    return found


def teraflops(one, conf):
    return one.geometry.flops / conf.seconds / 1e12


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("name", PEAKS)
def test_no_plan_is_expected_to_beat_the_peak_and_the_best_comes_near(name, pass_):
    halves, singles, doubles = PEAKS[name]
    for text, dtype in (
        (DEEP, "bfloat16"),
        (DEEP, "float32"),
        (DEEP, "float64"),
        (FILTER, "float32"),
        (FILTER, "float64"),
    ):
        one = problem(text, pass_, dtype)
        plain = doubles if dtype == "float64" else singles
        by_tensor_cores = halves / (6 if dtype == "float32" else 1)  # three limbs make six products
        rates = {impl: teraflops(one, conf) for impl, conf in plans(one, BY_NAME[name]).items()}
        for impl, rate in rates.items():
            assert rate <= 1.01 * (by_tensor_cores if impl == "cuda:sm80" else plain), (text, dtype, impl)
        if text == DEEP:
            peak = max(plain, by_tensor_cores if "cuda:sm80" in rates and name != "B200" else 0)
            assert max(rates.values()) >= peak / 2.5, dtype


def test_strict_float32_takes_the_tensor_cores_only_where_six_products_are_quicker_than_one():
    def best(name):
        found = plans(problem(DEEP), BY_NAME[name])
        return min(found, key=lambda impl: found[impl].cost)

    assert [best(name) for name in ("A100", "GeForce RTX 3090", "GeForce RTX 4090")] == [
        "cuda:sm80",
        *["cuda:simt"] * 2,
    ]


@pytest.mark.parametrize("text", [DEEP, FILTER, "g64mb64ic64ih56oc64kh3ph1", "g8mb64ic128ih28oc128kh3ph1"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_runner_up_is_another_plan_that_is_not_expected_to_be_quicker(text, dtype):
    one = problem(text, dtype=dtype)
    first, again, second = (plans(one, dataclasses.replace(H100, runner_up=place)) for place in (0, 0, 1))
    assert len(second) >= 2
    for name, conf in second.items():
        assert conf.details() != first[name].details() == again[name].details() and conf.seconds >= first[name].seconds
