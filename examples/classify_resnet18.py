"""Classifies scikit-image's photograph of a cat with a pretrained ResNet-18 that runs on convprim.

    python examples/classify_resnet18.py [--backend cuda] [--dtype bfloat16] [--weights model.safetensors]

Batch norm is folded into the weights, and each bias, residual and ReLU is fused into its convolution. Pooling is done
in NumPy; between the two pools, the activations stay on the device.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from skimage import data, transform

import convprim
from convprim import post

MODEL = "timm/resnet18.a1_in1k"
CATS = {281: "tabby cat", 282: "tiger cat", 283: "Persian cat", 284: "Siamese cat", 285: "Egyptian cat"}
Array = NDArray[Any]


def load_parameters(path: str | None) -> dict[str, Array]:
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    return dict(load_file(path))


def load_cat() -> Array:
    """The middle square as a (1, 224, 224, 3) batch, normalised as in ImageNet training."""
    photo = data.chelsea()
    margin = (photo.shape[1] - photo.shape[0]) // 2
    square = transform.resize(photo[:, margin : margin + photo.shape[0]], (224, 224), anti_aliasing=True)
    return np.asarray((square[None] - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), np.float32)


class Layer:
    """A convolution with its batch norm, created once for one input shape."""

    def __init__(self, src: convprim.Spec, weights: Any, bias: Any, **options: Any) -> None:
        desc = convprim.ConvDesc(src, weights, bias, padding=weights.shape[-1] // 2, layout="NXC", **options)
        self.primitive = convprim.Primitive(desc)
        self.packed = self.primitive.pack_weights(weights)
        self.bias = bias
        self.dst = desc.dst

    def __call__(self, src: Any, **operands: Any) -> Any:
        return self.primitive.execute(src, self.packed, self.bias, operands=operands)


class ResNet18:
    def __init__(self, parameters: dict[str, Array], backend: str, dtype: str, impl: str | None = None) -> None:
        self.parameters, self.impl = parameters, impl
        self.to_device: Callable[[Array], Any] = np.asarray
        self.to_host: Callable[[Any], Array] = np.asarray
        if backend == "cuda":
            import cupy

            self.to_device, self.to_host = cupy.asarray, cupy.asnumpy
        self.layers: list[Layer] = []

        image = convprim.Spec((1, 224, 224, 3), dtype, device=backend)
        self.dtype = image.dtype
        self.stem = self._layer(image, "conv1", "bn1", 2, post.relu())
        spec = convprim.Spec((1, 56, 56, 64), dtype, device=backend)
        self.blocks = []
        for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
            shrinks = f"{name}.downsample.0.weight" in parameters
            shortcut = self._layer(spec, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else None
            first = self._layer(spec, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1, post.relu())
            second = self._layer(first.dst, f"{name}.conv2", f"{name}.bn2", 1, post.add("skip"), post.relu())
            self.blocks.append((shortcut, first, second))
            spec = second.dst

    def _layer(self, src: convprim.Spec, conv: str, norm: str, stride: int, *post_ops: Any) -> Layer:
        gain, shift, mean, variance = (
            self.parameters[f"{norm}.{name}"].astype(np.float64)
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + 1e-5)
        weights = self.to_device((self.parameters[f"{conv}.weight"] * scale[:, None, None, None]).astype(self.dtype))
        bias = self.to_device((shift - mean * scale).astype(np.result_type(self.dtype, np.float32)))
        self.layers.append(Layer(src, weights, bias, stride=stride, post_ops=post_ops, impl=self.impl))
        return self.layers[-1]

    def __call__(self, image: Array) -> Array:
        x = self.to_host(self.stem(self.to_device(image.astype(self.dtype))))
        x = self.to_device(max_pool(x))
        for shortcut, first, second in self.blocks:
            x = second(first(x), skip=x if shortcut is None else shortcut(x))
        features = self.to_host(x).astype(np.float64).mean(axis=(0, 1, 2))
        return np.asarray(self.parameters["fc.weight"] @ features + self.parameters["fc.bias"], np.float32)


def max_pool(x: Array) -> Array:
    """3 x 3 with stride 2. Padding with zeros does no harm after a ReLU."""
    padded = np.pad(x.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
    return np.asarray(windows.max(axis=(-2, -1)), x.dtype, order="C")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "float64", "float16", "bfloat16"), default="float32")
    parser.add_argument("--impl", help="such as cpu:gemm or cuda:sm90")
    parser.add_argument("--weights", help=f"a safetensors file; by default {MODEL} is fetched from Hugging Face")
    args = parser.parse_args()

    try:
        parameters = load_parameters(args.weights)
    except Exception as error:  # the hub and the file reader each have errors of their own
        sys.exit(f"could not load {args.weights or MODEL}: {error}")
    try:
        network = ResNet18(parameters, args.backend, args.dtype, args.impl)
    except KeyError as error:
        sys.exit(f"{args.weights} is no ResNet-18: it lacks {error}")
    except (convprim.Error, ImportError) as error:
        sys.exit(f"{error}. `convprim info` shows what this machine has")

    logits = network(load_cat())
    chances = np.exp(logits - logits.max())
    print("Ran on", ", ".join(sorted({layer.primitive.desc.impl for layer in network.layers})))
    for index in np.argsort(-logits)[:3]:
        print(f"{chances[index] / chances.sum():6.1%}  ImageNet class {index}  {CATS.get(index, '')}")


if __name__ == "__main__":
    main()
