"""ResNet-50's layers on a GPU in the forms that `convprim bench` leaves out. It needs CuPy and PyTorch with CUDA."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scenarios import MOST_TF32_ERROR, chosen, new_parser, require_right
from torch.nn import functional

import convprim
from convprim import post
from convprim.cli.cases import Case
from convprim.cli.sets import workloads
from convprim.cli.stopwatch import CudaStopwatch, Work, race
from convprim.cli.torch_peer import TorchPeer
from convprim.cli.trial import Trial, max_error
from convprim.testing import relative_error
from convprim_conf.problem import PASSES, Pass

Times = tuple[float, float]  # ours and the peer's


class Scenarios:
    def __init__(self) -> None:
        self.stopwatch, self.peer = CudaStopwatch(), TorchPeer("cuda")
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.stopwatch.stream.ptr))

    def replayed(self, case: Case, pass_: Pass, dtype: str, most_error: float | None = None, **keywords: Any) -> Times:
        """As `convprim bench` does it."""
        torch.backends.cudnn.allow_tf32 = keywords.get("fpmath") == "tf32"
        trial = Trial(case, pass_, dtype, "NXC", self.stopwatch, **keywords)
        contenders = [trial.ours(), *self.peer.contenders(trial)]
        ours, *rivals = race(self.stopwatch, [contender.run for contender in contenders])
        torch.backends.cudnn.allow_tf32 = False
        require_right(case.name, trial.own_error(contenders[0]), most_error or max_error(dtype))
        return ours, min(rivals)

    def batch_one(self, case: Case, pass_: Pass) -> Times:
        return self.replayed(dataclasses.replace(case, src=(1, *case.src[1:])), pass_, "bfloat16")

    def channels_first(self, case: Case, pass_: Pass, dtype: str) -> Times:
        """The one-call forms against PyTorch, both eager, with new results."""
        src, weights, dst = _tensors(case, dtype, torch.contiguous_format)
        stride, padding = _stride_and_padding(case)
        options: dict[str, Any] = {"stride": stride, "padding": padding}
        wanted = [pass_ == "backward_data", pass_ == "backward_weights", False]
        settings = (None, stride, padding, [1, 1], False, [0, 0], 1, wanted)
        if pass_ == "forward":
            return self._eager(
                case, lambda: convprim.conv(src, weights, **options), lambda: functional.conv2d(src, weights, **options)
            )

        def ours() -> Any:
            if pass_ == "backward_data":
                return convprim.conv_backward_data(dst, weights=weights, src_shape=src.shape, **options)
            return convprim.conv_backward_weights(dst, src=src, weights_shape=weights.shape, **options)[0]

        return self._eager(
            case, ours, lambda: torch.ops.aten.convolution_backward(dst, src, weights, *settings)[wanted.index(True)]
        )

    def fused(self, case: Case, pass_: Pass) -> Times:
        """Bias, residual and ReLU, channels last, against PyTorch eager working in place."""
        src, weights, skip = _tensors(case, "bfloat16", torch.channels_last)
        stride, padding = _stride_and_padding(case)
        bias = torch.randn(len(weights), dtype=src.dtype, device="cuda")
        x, w, s = (tensor.permute(0, 2, 3, 1) for tensor in (src, weights, skip))
        options: dict[str, Any] = {"stride": stride, "padding": padding, "layout": "NXC", "weights_layout": "OXI"}
        ops = [post.add("skip"), post.relu()]
        return self._eager(
            case,
            lambda: convprim.conv(x, w, bias, post_ops=ops, operands={"skip": s}, **options).permute(0, 3, 1, 2),
            lambda: functional.conv2d(src, weights, bias, stride, padding).add_(skip).relu_(),
        )

    def int8(self, case: Case, pass_: Pass) -> Times:
        """int8 to int8, against our own bfloat16."""
        quant = convprim.Quant(src_scale=0.02, weights_scale=0.01, dst_scale=0.02 * np.prod(case.weights[1:]) ** 0.5)
        desc = case.describe(pass_, "int8", "NXC", device="cuda", quant=quant, dst_dtype="int8")
        src, weights, out = (
            torch.randint(-127, 128, spec.shape, dtype=torch.int8, device="cuda")
            for spec in (desc.src, desc.weights, desc.dst)
        )
        primitive = convprim.Primitive(desc)
        packed, scratchpad = (
            primitive.pack_weights(weights),
            torch.empty(desc.scratchpad_bytes, dtype=torch.uint8, device="cuda"),
        )
        replay = self.stopwatch.prepare(lambda: primitive.execute(src, packed, out=out, scratchpad=scratchpad))
        halves = Trial(case, pass_, "bfloat16", "NXC", self.stopwatch).ours()
        ours, peer = race(self.stopwatch, [replay, halves.run])
        require_right(
            case.name, relative_error(out, convprim.Primitive(desc.replace(impl="cuda:simt")).execute(src, weights)), 0
        )
        return ours, peer

    def _eager(self, case: Case, ours: Work, peer: Work) -> Times:
        require_right(case.name, relative_error(ours(), peer()), 2e-2)
        own_seconds, peer_seconds = race(self.stopwatch, [ours, peer])
        return own_seconds, peer_seconds

    def by_name(self) -> dict[str, tuple[Callable[[Case, Pass], Times], tuple[Pass, ...]]]:
        forward, partial = PASSES[:1], functools.partial
        return {
            "sm80": (partial(self.replayed, dtype="bfloat16", impl="cuda:sm80"), PASSES),
            "tf32": (partial(self.replayed, dtype="float32", most_error=MOST_TF32_ERROR, fpmath="tf32"), PASSES),
            "int8": (self.int8, forward),
            "ncx-float32": (partial(self.channels_first, dtype="float32"), PASSES),
            "ncx-bfloat16": (partial(self.channels_first, dtype="bfloat16"), PASSES),
            "fused": (self.fused, forward),
            "batch-1": (self.batch_one, forward),
        }

    def report(self, name: str, by_layer: bool) -> None:
        measure, passes = self.by_name()[name]
        totals = np.zeros((len(passes), 2))
        for case in workloads("cuda")["resnet50"]:
            times = np.array([measure(case, pass_) for pass_ in passes])
            totals += case.count * times
            if by_layer:
                print(f"  {case.name:20}", *(f"{ours * 1e6:7.1f} /{peer * 1e6:7.1f} us" for ours, peer in times))
        for label, (ours, peer) in (*zip(passes, totals, strict=True), *[("all", totals.sum(0))] * (len(passes) > 1)):
            print(f"{name:13} {label:17} {ours * 1e3:7.3f} ms, peer {peer * 1e3:7.3f} ms, speed-up {peer / ours:.2f}")


def _tensors(case: Case, dtype: str, memory_format: Any) -> list[Any]:
    dst = case.describe("forward", dtype, "NCX", impl="cpu:reference").dst.shape
    tensors = (
        torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for shape in (case.src, case.weights, dst)
    )
    return [tensor.contiguous(memory_format=memory_format) for tensor in tensors]


def _stride_and_padding(case: Case) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(case.options["stride"]), tuple(before for before, _ in case.options["padding"])


def main() -> None:
    parser = new_parser(__doc__)
    args = parser.parse_args()
    scenarios = Scenarios()
    for name in chosen(args.names, scenarios.by_name(), parser):
        scenarios.report(name, args.by_layer)


if __name__ == "__main__":
    main()
