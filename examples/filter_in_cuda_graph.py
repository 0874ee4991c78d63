"""Captures a 3D filter in a CUDA graph on the caller's stream, and replays it on new volumes.

    python examples/filter_in_cuda_graph.py

The filter is an unsharp mask: twice the volume, less its blur. Each replay is checked against the float64 reference.
"""

import sys
from typing import Any

import numpy as np

import convprim
from convprim import post, testing

SHAPE = (1, 1, 48, 64, 64)
REPLAYS = 3
BINOMIAL = np.array([1, 2, 1], np.float32) / 4
BLUR = np.einsum("i,j,k->ijk", BINOMIAL, BINOMIAL, BINOMIAL)[None, None]


def describe(device: str) -> convprim.ConvDesc:
    src, weights = (convprim.Spec(shape, "float32", device=device) for shape in (SHAPE, BLUR.shape))
    post_ops = [post.linear(-1), post.add("volume", scale=2)]
    return convprim.ConvDesc(src, weights, padding="same", padding_mode="edge", post_ops=post_ops)


class CapturedFilter:
    """Filters `src` into `dst` at each launch of `graph`.

    The graph holds bare addresses, so this object keeps the primitive and every buffer alive.
    """

    def __init__(self, desc: convprim.ConvDesc, cupy: Any, stream: Any) -> None:
        # Nothing may compile or allocate during a capture, so all of that comes first.
        self.primitive = convprim.Primitive(desc)
        with stream:
            self.src, self.dst = cupy.zeros(SHAPE, np.float32), cupy.empty(SHAPE, np.float32)
            self.weights = self.primitive.pack_weights(cupy.asarray(BLUR), stream=stream)
            self.scratchpad = cupy.cuda.alloc(desc.scratchpad_bytes)
        stream.synchronize()

        stream.begin_capture()
        try:
            self.primitive.execute(
                self.src,
                self.weights,
                operands={"volume": self.src},
                out=self.dst,
                scratchpad=self.scratchpad,
                stream=stream,
            )
        finally:
            self.graph = stream.end_capture()


def main() -> None:
    try:
        desc = describe("cuda")
        import cupy
    except (convprim.Error, ImportError) as error:
        sys.exit(f"{error}. `convprim info` shows what this machine has")

    stream = cupy.cuda.Stream(non_blocking=True)  # the default stream can't be captured
    captured = CapturedFilter(desc, cupy, stream)
    print("Captured", desc.impl)
    for seed in range(REPLAYS):
        volume = testing.fill(convprim.Spec(SHAPE, "float32"), seed=seed)
        captured.src.set(volume, stream=stream)
        captured.graph.launch(stream)
        result = captured.dst.get(stream=stream)
        stream.synchronize()

        expected = testing.reference(desc, volume, BLUR, operands={"volume": volume})
        testing.assert_close(result, expected)
        print(f"Replay {seed} matches the reference: relative error {testing.relative_error(result, expected):.1e}")


if __name__ == "__main__":
    main()
