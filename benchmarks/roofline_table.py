"""Prints the manual's table from the JSON of `convprim bench` on an H200, or of vs_onednn.py."""

import argparse
import json
from pathlib import Path
from typing import Any

from convprim.cli.bench_report import over_ours
from convprim.cli.sets import workloads
from convprim_conf.problem import PASSES, nbytes

BYTES_PER_SECOND = 4.3e12  # a large copy
TENSOR_FLOPS = 786e12  # a large bfloat16 GEMM; strict float32 takes six products
PLAIN_FLOPS = 60e12
PLAIN_SETS = ("depthwise", "filters")  # which have no sum over channels


def roofline_seconds(row: dict[str, Any], report: dict[str, Any]) -> float:
    """On the CPU, only the multiplying counts."""
    if "peak_gflops" in report:
        return float(row["seconds"] * row["gflops"] / report["peak_gflops"])
    dtype = report["dtype"]
    case = next(case for case in workloads("cuda")[row["set"]] if case.name == row["problem"])
    problem = case.describe("forward", dtype, "NXC", impl="cpu:reference")._problem
    flops = PLAIN_FLOPS if row["set"] in PLAIN_SETS else TENSOR_FLOPS / (6 if dtype == "float32" else 1)
    moved = sum(map(nbytes, (problem.src, problem.weights, problem.dst)))
    return max(problem.geometry.flops / flops, moved / BYTES_PER_SECOND)


def cell(rows: list[dict[str, Any]]) -> str:
    """Empty for a pass that the report leaves out."""
    return f"{over_ours(rows, 'peer_seconds'):.2f} ({over_ours(rows, 'roofline_seconds'):.0%})" if rows else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--peak-gflops", type=float, help="of the CPU, in place of the one that the report measured")
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    if args.peak_gflops:
        report["peak_gflops"] = args.peak_gflops
    rows = [row | {"roofline_seconds": roofline_seconds(row, report)} for row in report["rows"]]
    print(f"| {report['dtype']} | Forward | Backward-data | Backward-weights | All | Worst row and pass |")
    print("|---" * 6 + "|")
    for name in dict.fromkeys(row["set"] for row in rows):
        own = [row for row in rows if row["set"] == name]
        parts = [*([row for row in own if row["pass"] == pass_] for pass_ in PASSES), own]
        print(f"| `{name}` | {' | '.join(map(cell, parts))} | {min(row['speedup'] for row in own):.2f} |")


if __name__ == "__main__":
    main()
