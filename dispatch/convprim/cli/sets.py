"""The sets of benchmark layers: the eight workloads, and the layers of public models."""

import json
from dataclasses import replace
from pathlib import Path

from convprim.cli import benchdnn
from convprim.cli.cases import Case, from_row

MODEL_SETS = ("models", "models/tuning", "models/held-out")


def workloads(backend: str) -> dict[str, list[Case]]:
    """The benchmark sets, at the batch sizes for this backend."""
    sets: dict[str, list[Case]] = {}
    for line in (Path(__file__).parent / "workloads.jsonl").read_text().splitlines():
        row = json.loads(line)
        sets.setdefault(row["set"], []).append(from_row(row, (row["batch"][backend], row["channels"], *row["spatial"])))
    return sets


def model_sets(backend: str) -> dict[str, list[Case]]:
    """Each model's distinct layers, and those of each part. None of the held-out part is in any other set."""
    models = [json.loads(line) for line in Path(__file__).with_name("models.jsonl").read_text().splitlines()]
    sets: dict[str, list[Case]] = {name: [] for name in MODEL_SETS}
    fitted = {_shape(case) for cases in workloads(backend).values() for case in cases}
    seen = set()
    for model in sorted(models, key=lambda model: model["is_held_out"]):
        own, part = f"models/{model['name']}", MODEL_SETS[1 + model["is_held_out"]]
        for layer, transposed, rows, count in model["layers"]:
            case = benchdnn.parse(f"mb{rows * model['batch'][backend]}{layer}", transposed)
            case = replace(case, name=case.name + "ntransposed" * transposed, count=count)
            sets.setdefault(own, []).append(replace(case, set_name=own))
            if (layer, transposed) not in seen and not (model["is_held_out"] and _shape(case) in fitted):
                seen.add((layer, transposed))
                sets[part].append(replace(case, set_name=part))
    return sets | {"models": sets[MODEL_SETS[1]] + sets[MODEL_SETS[2]]}


def _shape(case: Case) -> tuple[object, ...]:
    return case.transposed, case.src[1:], case.weights, *(tuple(case.options[name]) for name in ("stride", "dilation"))
