"""`convprim info`."""

import argparse
import platform
from importlib.util import find_spec

import numpy as np

import convprim
from convprim import _environment
from convprim.cli.report import Report
from convprim_cpu.runtime import blas, processor
from convprim_cpu.runtime.cores import processor_name
from convprim_gpu.runtime import device as gpus
from convprim_gpu.runtime import nvrtc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no flags of its own."""


def run(args: argparse.Namespace) -> Report:
    return {
        "convprim": convprim.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "cpu": describe_cpu(),
        "cuda": describe_cuda(),
        "implementations": convprim.implementations(),
    }


def describe_cpu() -> Report:
    facts = processor.facts(_environment.read().max_cpu_isa)
    found = blas.connect()
    return {
        "name": processor_name(),
        "isa": facts.isa,
        "best_isa": processor.BEST_ISA,
        "threads": facts.threads,
        "blas": found and found.name,
    }


def describe_cuda() -> Report:
    folder = convprim.cache_folder()
    report: Report = {
        "driver": None,
        "nvrtc": None,
        "cupy": find_spec("cupy") is not None,
        "kernel_cache": folder and str(folder),
        "devices": [],
        "missing": [],
    }
    count = 0
    try:
        count, driver = gpus.start(), nvrtc.driver_version()
        report["driver"] = driver and nvrtc.dotted(driver)
    except convprim.BackendError as error:
        report["missing"].append(f"{error}. CUDA needs an NVIDIA GPU and its driver, for CUDA 12 or later")
    try:
        report["nvrtc"] = nvrtc.dotted(nvrtc.version())
        for ordinal in range(count):
            facts = gpus.open_device(f"cuda:{ordinal}").facts
            capability = nvrtc.dotted(facts.capability)
            report["devices"].append(
                {"name": facts.name, "capability": capability, "multiprocessors": facts.multiprocessors}
            )
    except convprim.BackendError as error:
        report["missing"].append(str(error))
    if count and not report["cupy"]:
        report["missing"].append(f"`convprim bench` needs CuPy on a GPU; {nvrtc.INSTALL_ADVICE}")
    return report


def render(report: Report) -> None:
    cpu, cuda = report["cpu"], report["cuda"]
    capped = "" if cpu["isa"] == cpu["best_isa"] else f" (capped; it has {cpu['best_isa']})"
    no_blas = "none found, so cpu:gemm uses its own microkernel; NumPy from PyPI brings OpenBLAS"
    lines = [
        ("convprim", f"{report['convprim']}, Python {report['python']}, NumPy {report['numpy']}"),
        ("CPU", f"{cpu['name']}, {cpu['isa']}{capped}, {cpu['threads']} threads"),
        ("BLAS", cpu["blas"] or no_blas),
        *(
            (f"GPU {index}", f"{gpu['name']}, capability {gpu['capability']}, {gpu['multiprocessors']} multiprocessors")
            for index, gpu in enumerate(cuda["devices"])
        ),
        *([] if cuda["devices"] else [("GPU", "none usable")]),
        ("CUDA", f"driver {cuda['driver'] or 'none'}, NVRTC {cuda['nvrtc'] or 'none'}"),
        ("Kernel cache", cuda["kernel_cache"] or "none"),
        ("Implementations", ", ".join(report["implementations"])),
        *(("Missing", advice) for advice in cuda["missing"]),
    ]
    for label, text in lines:
        print(f"{label:<16}{text}")
