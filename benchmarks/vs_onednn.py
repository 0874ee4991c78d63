"""`convprim bench` against oneDNN itself: float32, channels last, convolution_auto, weights packed ahead.

micromamba create -p ./onednn -c conda-forge onednn
python benchmarks/vs_onednn.py --onednn ./onednn resnet50 --pass forward
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from cffi import FFI

import convprim
from convprim import cli
from convprim.cli import bench
from convprim.cli.trial import Contender, Trial
from convprim.conf.problem import PASSES

DECLARATIONS = """
typedef struct { float* data; int rank; int64_t shape[6], strides[6]; } Tensor;
const char* peer_start(int threads);
void* peer_create(int pass, int transposed, const Tensor* tensors, const int64_t* window);
void peer_run(void*);
void peer_unpack(void*);
void peer_destroy(void*);
"""


class OneDnnPeer:
    def __init__(self, prefix: Path) -> None:
        ffi: Any = FFI()
        self._ffi = ffi
        self._ffi.cdef(DECLARATIONS)
        with tempfile.TemporaryDirectory() as folder:
            library, lib = Path(folder, "peer.so"), prefix.resolve() / "lib"
            command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp"]
            command += [str(Path(__file__).with_name("onednn_peer.cpp")), f"-I{prefix}/include", f"-L{lib}", "-ldnnl"]
            subprocess.run([*command, f"-Wl,-rpath,{lib}", "-o", str(library)], check=True)
            self._lib: Any = self._ffi.dlopen(str(library))
        self.name: str = self._ffi.string(self._lib.peer_start(convprim.get_num_threads())).decode()

    def contenders(self, trial: Trial) -> list[Contender]:
        case = trial.case
        src, dst, weights = trial.src.copy(order="K"), trial.dst.copy(order="K"), trial.weights.copy(order="C")
        grouped = weights.reshape(case.groups, -1, *weights.shape[1:])
        grouped = grouped.swapaxes(1, 2) if case.transposed else grouped
        tensors = [self._tensor(array) for array in (src, grouped if case.groups > 1 else grouped[0], dst)]
        before, after = zip(*trial.desc.padding, strict=True)
        extra = case.options.get("output_padding", [0] * len(after))
        window = [*case.options["stride"], *(step - 1 for step in case.options["dilation"]), *before]
        window += [side - added for side, added in zip(after, extra, strict=True)]
        index = PASSES.index(trial.pass_)
        runner = self._ffi.gc(self._lib.peer_create(index, case.transposed, tensors, window), self._lib.peer_destroy)

        def result() -> Any:
            self._lib.peer_unpack(runner)
            return (dst, src, weights)[index]

        return [Contender(lambda: self._lib.peer_run(runner), result)]

    def _tensor(self, array: Any) -> tuple[Any, ...]:
        return self._ffi.cast("float*", array.ctypes.data), array.ndim, array.shape, [s // 4 for s in array.strides]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--onednn", type=Path, required=True, help="the folder that holds oneDNN's include and lib")
    parser.add_argument("--json", action="store_true")
    bench.add_arguments(parser)
    args = parser.parse_args()
    if args.dtype != "float32" or args.backend == "cuda" or args.vs:
        parser.error("this comparison is for float32 on the CPU, against oneDNN alone")
    if not (args.onednn / "include" / "dnnl.hpp").exists():
        parser.error(f"{args.onednn} holds no include/dnnl.hpp")
    # NumPy has loaded the system's C++ library by now, and conda's oneDNN may need its own, newer one.
    runtime = args.onednn.resolve() / "lib" / "libstdc++.so.6"
    if runtime.exists() and os.environ.get("LD_PRELOAD") != str(runtime):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"LD_PRELOAD": str(runtime)})
    try:
        return cli.show(bench.run(args, OneDnnPeer(args.onednn)), args.json, bench.render)
    except convprim.Error as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
