"""PyTorch as a peer: cuDNN on a GPU, and mostly oneDNN on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import convprim
from convprim.cli.stopwatch import CudaStopwatch, Work, capture
from convprim.cli.trial import Contender, Trial


class TorchPeer:
    def __init__(self, backend: str, layouts: Sequence[str] = ("NXC", "NCX"), allows_tf32: bool = False) -> None:
        try:
            import torch
        except ImportError as error:
            raise convprim.BackendError("--vs torch needs PyTorch; install convprim's bench extra") from error
        if backend == "cuda" and not torch.cuda.is_available():
            raise convprim.BackendError(f"PyTorch {torch.__version__} has no CUDA; install a build that does")
        self._torch, self._layouts = torch, layouts
        torch.set_num_threads(convprim.get_num_threads())
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = allows_tf32
        cudnn = f", cuDNN {torch.backends.cudnn.version()}" if backend == "cuda" else ""
        self.name = f"PyTorch {torch.__version__}{cudnn}"

    def contenders(self, trial: Trial) -> list[Contender]:
        """One for each layout."""
        torch = self._torch
        channels_last = torch.channels_last_3d if len(trial.case.src) == 5 else torch.channels_last
        formats = [channels_last if layout == "NXC" else torch.contiguous_format for layout in self._layouts]
        if not isinstance(trial.stopwatch, CudaStopwatch):
            return [self._contender(trial, memory_format, None) for memory_format in formats]
        stream = torch.cuda.ExternalStream(trial.stopwatch.stream.ptr)
        with torch.cuda.stream(stream):
            return [self._contender(trial, memory_format, stream) for memory_format in formats]

    def _contender(self, trial: Trial, memory_format: Any, stream: Any) -> Contender:
        torch, case = self._torch, trial.case
        is_1d = len(case.src) == 3
        src, weights, dst = (self._tensor(array, is_1d) for array in (trial.src, trial.weights, trial.dst))
        stride, dilation, extra = (
            [unit] * is_1d + list(case.options.get(name, [unit] * (len(case.src) - 2)))
            for name, unit in (("stride", 1), ("dilation", 1), ("output_padding", 0))
        )
        # It pads only evenly. The rest is done here, outside the timing.
        pads = [(0, 0)] * is_1d + list(trial.desc.padding)
        even = [max(0, min(pad)) for pad in pads]
        rest = [side - common for pad, common in zip(pads[::-1], even[::-1], strict=True) for side in pad]
        pad = torch.nn.functional.pad
        src, dst = (src, pad(dst, rest)) if case.transposed else (pad(src, rest), dst)
        src, weights, dst = (tensor.contiguous(memory_format=memory_format) for tensor in (src, weights, dst))

        settings = (stride, even, dilation, case.transposed, extra, case.groups)
        wanted = [trial.pass_ == "backward_data", trial.pass_ == "backward_weights", False]
        latest: list[Any] = []

        def work() -> None:
            if trial.pass_ == "forward":
                latest[:] = [torch.convolution(src, weights, None, *settings)]
            else:
                gradients = torch.ops.aten.convolution_backward(dst, src, weights, None, *settings, wanted)
                latest[:] = [gradients[wanted.index(True)]]

        def result() -> Any:
            _ = work  # a graph holds only addresses, so keep what they point to
            tensor = latest[0]
            if trial.pass_ == ("forward" if case.transposed else "backward_data") and any(rest):
                tensor = pad(tensor, [-side for side in rest])
            return tensor.squeeze(2) if is_1d else tensor

        return Contender(work if stream is None else self._captured(work, stream), result)

    def _tensor(self, array: Any, is_1d: bool) -> Any:
        """Through integers, since neither library knows the other's bfloat16. 1D becomes 2D, which has both layouts."""
        bits = array.view(f"i{array.dtype.itemsize}")
        tensor = self._torch.from_numpy(bits) if isinstance(array, np.ndarray) else self._torch.from_dlpack(bits)
        tensor = tensor.view(getattr(self._torch, array.dtype.name))
        return tensor.unsqueeze(2) if is_1d else tensor

    def _captured(self, work: Work, stream: Any) -> Work:
        cuda = self._torch.cuda
        work()  # cuDNN picks its kernel here
        graph = cuda.CUDAGraph()
        capture(graph.capture_begin, work, graph.capture_end)

        def replay() -> None:
            with cuda.stream(stream):
                graph.replay()

        return replay
