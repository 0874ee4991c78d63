"""Public architectures from timm and transformers, with random weights, and the steps that a user runs on them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

MODES = ("training", "inference", "batch_1")


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]  # the shape of one
    gpu_batch: int
    cpu_batch: int
    is_held_out: bool = False  # as `models/held-out` is


class FirstOutput(nn.Module):  # type: ignore[misc]
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = self.inner(input)
        return output if isinstance(output, torch.Tensor) else output[0]


def from_timm(name: str, **options: Any) -> Callable[[], nn.Module]:
    return lambda: importlib.import_module("timm").create_model(name, **options)


def from_transformers(family: str, kind: str, config: str, **options: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        settings = getattr(module, config)(**options)
        # On a GPU, dropout's mask depends on the type, so the output could not be checked against float64.
        settings.update({name: 0.0 for name in settings.to_dict() if "dropout" in name})
        return FirstOutput(getattr(module, kind)(settings))

    return build


# By default the last layer of a block starts out scaled to nothing, which would hide a wrong convolution.
UNHIDDEN = {"zero_init_last": False}
PHOTO = (3, 224, 224)
MODELS = {
    "resnet50": Model(from_timm("resnet50", **UNHIDDEN), PHOTO, 64, 4),
    "efficientnet_b0": Model(from_timm("efficientnet_b0"), PHOTO, 64, 4),
    "mobilenetv3": Model(from_timm("mobilenetv3_large_100"), PHOTO, 64, 8),
    "convnext_tiny": Model(from_timm("convnext_tiny", ls_init_value=0.1), PHOTO, 64, 4),
    "segformer_b0": Model(
        from_transformers("segformer", "SegformerForSemanticSegmentation", "SegformerConfig", drop_path_rate=0.0),
        (3, 256, 256),
        32,
        4,
    ),
    # The decoder of latent diffusion, from 8 x 8 latents to 128 x 128 pixels.
    "vae_decoder": Model(from_transformers("janus", "JanusVQVAEDecoder", "JanusVQVAEConfig"), (256, 8, 8), 32, 2),
    "wav2vec2": Model(
        from_transformers("wav2vec2", "Wav2Vec2Model", "Wav2Vec2Config", layerdrop=0.0, mask_time_prob=0.0),
        (32000,),
        32,
        2,
    ),
    "regnety_016": Model(from_timm("regnety_016", **UNHIDDEN), PHOTO, 64, 4, is_held_out=True),
    "densenet121": Model(from_timm("densenet121"), PHOTO, 64, 4, is_held_out=True),
    "deeplabv3": Model(
        from_transformers("mobilenet_v2", "MobileNetV2ForSemanticSegmentation", "MobileNetV2Config", output_stride=16),
        (3, 257, 257),
        32,
        4,
        is_held_out=True,
    ),
    "hifigan": Model(
        from_transformers("speecht5", "SpeechT5HifiGan", "SpeechT5HifiGanConfig"), (64, 80), 32, 2, is_held_out=True
    ),
}


@functools.lru_cache(maxsize=1)
def built(name: str, device: str) -> nn.Module:
    """With the statistics of a batch in its batch norms, so that values keep their size as in a trained model."""
    torch.manual_seed(0)
    model = MODELS[name].build().to(device)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, *MODELS[name].sample, device=device))
    return model


def batch_for(name: str, mode: str, device: str) -> torch.Tensor:
    model = MODELS[name]
    count = 1 if mode == "batch_1" else model.cpu_batch if device == "cpu" else model.gpu_batch
    return torch.randn(count, *model.sample, device=device)


def step_of(model: nn.Module, batch: torch.Tensor, mode: str, precision: str) -> Callable[[], torch.Tensor]:
    """Training is forward, loss, backward and SGD, at a rate of 0, so that every step has the same answer."""
    model.train(mode == "training")
    autocast = torch.autocast(batch.device.type, torch.bfloat16, enabled=precision == "bfloat16")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        with autocast:
            output = model(batch)
        output.to(batch.dtype).square().mean().backward()
        optimizer.step()
        return output.detach()

    def infer() -> torch.Tensor:
        with torch.no_grad(), autocast:
            return model(batch)

    return train if mode == "training" else infer
