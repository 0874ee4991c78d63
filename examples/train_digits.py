"""Trains a small CNN on scikit-learn's digits with only NumPy or CuPy and convprim's three primitives.

    python examples/train_digits.py [--backend cuda] [--epochs 15] [--seed 0]

Every layer is a convolution: the last one spans its whole input, which makes it the classifier. The script fails below
95% accuracy on the images that it held out.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", from the UCI Machine Learning
Repository. scikit-learn only loads it.
"""

import argparse
import importlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.datasets import load_digits  # type: ignore[import-untyped]

import convprim
from convprim import post

BATCH = 40
HELD_OUT = 9 * BATCH  # a fifth of the 1,797 images
REQUIRED_ACCURACY = 0.95
LEARNING_RATE = 0.01


class Parameter:
    """An array that Adam updates."""

    def __init__(self, value: Any) -> None:
        self.value, self.mean, self.mean_square, self.steps = value, 0.0, 0.0, 0

    def update(self, gradient: Any, rate: float) -> None:
        self.steps += 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.mean_square = 0.999 * self.mean_square + 0.001 * gradient**2
        spread = (self.mean_square / (1 - 0.999**self.steps)) ** 0.5
        self.value -= rate / (1 - 0.9**self.steps) * self.mean / (spread + 1e-8)


class Layer:
    """A convolution, perhaps with a fused ReLU. Its three primitives are created once."""

    def __init__(self, src: convprim.Spec, weights: Any, bias: Any, *, relu: bool, **options: Any) -> None:
        self.weights, self.bias, self.relu = Parameter(weights), Parameter(bias), relu
        plain = convprim.ConvDesc(src, weights, bias, layout="NXC", **options)
        self.forward = convprim.Primitive(plain.replace(post_ops=[post.relu()] if relu else []))
        self.backward_data = convprim.Primitive(plain.backward_data())
        self.backward_weights = convprim.Primitive(plain.backward_weights())


class Network:
    def __init__(self, xp: Any, device: str, rng: np.random.Generator) -> None:
        self.xp = xp
        self.layers: list[Layer] = []
        src = convprim.Spec((BATCH, 8, 8, 1), "float32", device=device)
        for channels, taps, stride, padding, relu in ((16, 3, 1, 1, True), (32, 3, 2, 1, True), (10, 4, 1, 0, False)):
            shape = (channels, src.shape[-1], taps, taps)
            weights = xp.asarray(rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32))
            bias = xp.zeros(channels, np.float32)
            self.layers.append(Layer(src, weights, bias, relu=relu, stride=stride, padding=padding))
            src = self.layers[-1].forward.desc.dst

    def activations(self, images: Any) -> list[Any]:
        """The images, then each layer's result. The last holds the logits, shaped (BATCH, 1, 1, 10)."""
        values = [images]
        for layer in self.layers:
            values.append(layer.forward.execute(values[-1], layer.weights.value, layer.bias.value))
        return values

    def gradients(self, images: Any, labels: Any) -> Iterator[tuple[Parameter, Any]]:
        """Of the mean cross-entropy. A parameter may be updated as soon as it is yielded."""
        values = self.activations(images)
        powers = self.xp.exp(values[-1] - values[-1].max(axis=-1, keepdims=True))
        one_hot = (labels.reshape(-1, 1, 1, 1) == self.xp.arange(10)).astype(np.float32)
        gradient = (powers / powers.sum(axis=-1, keepdims=True) - one_hot) / BATCH
        for index, layer in reversed(list(enumerate(self.layers))):
            if layer.relu:
                gradient *= values[index + 1] > 0
            grad_weights, grad_bias = layer.backward_weights.execute(gradient, src=values[index])
            if index:
                gradient = layer.backward_data.execute(gradient, weights=layer.weights.value)
            yield layer.weights, grad_weights
            yield layer.bias, grad_bias

    def accuracy(self, images: Any, labels: Any) -> float:
        logits = [self.activations(images[start : start + BATCH])[-1] for start in range(0, len(images), BATCH)]
        return float((self.xp.concatenate(logits).argmax(axis=-1).ravel() == labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    try:
        convprim.ConvDesc(*[convprim.Spec((1, 1, 1), "float32", device=args.backend)] * 2)  # says if there is no GPU
        xp = importlib.import_module("cupy" if args.backend == "cuda" else "numpy")
        network = Network(xp, args.backend, rng)
    except (convprim.Error, ImportError) as error:
        sys.exit(f"{error}. `convprim info` shows what this machine has")

    digits = load_digits()
    order = rng.permutation(len(digits.target))
    images = xp.asarray((digits.images[order, :, :, None] / 16).astype(np.float32))
    labels = xp.asarray(digits.target[order])
    for epoch in range(args.epochs):
        shuffled = xp.asarray(rng.permutation(np.arange(HELD_OUT, len(images))))
        for start in range(0, len(shuffled) - BATCH + 1, BATCH):
            batch = shuffled[start : start + BATCH]
            for parameter, gradient in network.gradients(images[batch], labels[batch]):
                parameter.update(gradient, LEARNING_RATE * (1 - epoch / args.epochs))

    accuracy = network.accuracy(images[:HELD_OUT], labels[:HELD_OUT])
    print("Ran on", ", ".join(sorted({layer.forward.desc.impl for layer in network.layers})))
    print(f"Held-out accuracy on {HELD_OUT} images: {accuracy:.1%}")
    if accuracy < REQUIRED_ACCURACY:
        sys.exit(f"that is below {REQUIRED_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
