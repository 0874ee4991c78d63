"""Writes the `models` set: the distinct convolutions of public architectures, traced on the meta device.

pip install timm torchvision transformers diffusers monai einops
python benchmarks/trace_models.py > dispatch/convprim/cli/models.jsonl
"""

import collections
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import timm
import torch
import torchvision
import transformers
from monai.networks import nets
from torch.utils._python_dispatch import TorchDispatchMode

from convprim.cli import benchdnn

Forward = Any  # takes a batch


class Model(NamedTuple):
    name: str
    task: str
    build: Callable[[], Forward]
    sample: tuple[int, ...]
    cpu_batch: int
    gpu_batch: int
    device: str = "meta"  # unless it reads a tensor's value


def by_timm(name: str, side: int = 224) -> Model:
    return Model(name, "classification", lambda: timm.create_model(name).eval(), (3, side, side), 8, 128)


def by_torchvision(name: str, task: str, sample: tuple[int, ...], cpu_batch: int, gpu_batch: int) -> Model:
    def build() -> Forward:
        no_download = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
        with torch.device("cpu"):  # some fill their weights by sampling until they fit
            model = torchvision.models.get_model(name, **no_download)
        model = model.to("meta").eval()
        return (lambda images: model.head(list(model.backbone(images).values()))) if task == "detection" else model

    return Model(name, task, build, sample, cpu_batch, gpu_batch)


def by_transformers(kind: str, call: Callable[[Any, Any], object] = lambda model, input: model(input)) -> Any:
    """With the default configuration."""

    def build() -> Forward:
        model = getattr(transformers, kind)(getattr(transformers, kind).config_class()).eval()
        return lambda input: call(model, input)

    return build


def stable_diffusion() -> Forward:
    model = diffusers.UNet2DConditionModel(cross_attention_dim=768)
    return lambda latents: model(latents, torch.ones(1), torch.empty(1, 77, 768))


def stable_diffusion_vae() -> Forward:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2).decode


def ddpm() -> Forward:
    model = diffusers.UNet2DModel()
    return lambda images: model(images, torch.ones(1))


def nnunet() -> Forward:
    strides, filters = [1, 2, 2, 2, 2, 2], [32, 64, 128, 256, 320, 320]
    return nets.DynUNet(3, 1, 3, [3] * 6, strides, strides[1:], filters).eval()


def monai_unet() -> Forward:
    return nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), [2] * 4, num_res_units=2).eval()


def qwen2_vl_patches() -> Forward:
    embed = transformers.models.qwen2_vl.modeling_qwen2_vl.PatchEmbed(embed_dim=1280)
    return lambda patches: embed(patches[0])


def coded_and_decoded(model: Any, audio: Any) -> object:
    return model.decoder(model.encoder(audio))


def conformer_convolutions(model: Any, features: Any) -> object:
    return model.encoder.layers[0].conv_module(features)


PHOTO, VOLUME = (3, 224, 224), (1, 128, 128, 128)
TUNING = [
    *map(by_timm, ("efficientnet_b0", "mobilenetv3_large_100", "convnext_tiny", "vit_base_patch32_224")),
    by_timm("inception_v3", 299),
    by_torchvision("shufflenet_v2_x1_0", "classification", PHOTO, 8, 128),
    by_torchvision("retinanet_resnet50_fpn", "detection", (3, 800, 1216), 1, 4),
    by_torchvision("fcn_resnet50", "segmentation", (3, 520, 520), 1, 8),
    by_torchvision("r2plus1d_18", "video", (3, 16, 112, 112), 1, 16),
    Model("segformer_b0", "segmentation", by_transformers("SegformerForSemanticSegmentation"), (3, 512, 512), 2, 16),
    Model("wav2vec2", "speech", by_transformers("Wav2Vec2Model"), (160000,), 1, 16),
    Model("encodec", "vocoder", by_transformers("EncodecModel", coded_and_decoded), (1, 24000), 1, 32, "cpu"),
    Model("qwen2_vl_patches", "video", qwen2_vl_patches, (1024, 3 * 2 * 14 * 14), 1, 4),
    Model("stable_diffusion", "diffusion", stable_diffusion, (4, 64, 64), 1, 2),
    Model("stable_diffusion_vae", "diffusion", stable_diffusion_vae, (4, 64, 64), 1, 2),
    Model("nnunet", "segmentation", nnunet, VOLUME, 1, 2),
    Model("segresnet", "segmentation", lambda: nets.SegResNet(init_filters=16).eval(), VOLUME, 1, 2),
]
HELD_OUT = [
    *map(by_timm, ("regnety_016", "densenet121", "inception_next_tiny", "repvgg_a2", "ghostnet_100")),
    by_timm("mobilevit_s", 256),
    by_timm("xception41", 299),
    by_torchvision("ssdlite320_mobilenet_v3_large", "detection", (3, 320, 320), 4, 32),
    by_torchvision("deeplabv3_resnet50", "segmentation", (3, 513, 513), 1, 8),
    by_torchvision("mc3_18", "video", (3, 16, 112, 112), 1, 16),
    Model("videomae", "video", by_transformers("VideoMAEModel"), (16, *PHOTO), 1, 16),
    Model("hifigan", "vocoder", by_transformers("SpeechT5HifiGan"), (128, 80), 1, 16),
    Model("dac", "vocoder", by_transformers("DacModel", coded_and_decoded), (1, 16384), 1, 16),
    Model("conformer", "speech", by_transformers("Wav2Vec2ConformerModel", conformer_convolutions), (499, 768), 2, 32),
    Model("ddpm", "diffusion", ddpm, (3, 64, 64), 2, 32),
    Model("cogvideox_vae", "diffusion", lambda: diffusers.AutoencoderKLCogVideoX().decoder, (16, 2, 15, 22), 1, 1),
    Model("vnet", "segmentation", lambda: nets.VNet().eval(), (1, 64, 128, 128), 1, 2),
    Model("monai_unet", "segmentation", monai_unet, (1, 96, 96, 96), 2, 8),
]


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers: collections.Counter[tuple[str, bool, int]] = collections.Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        output = operator(*arguments, **keywords or {})
        if operator is torch.ops.aten.convolution.default:
            self.layers[in_benchdnn_syntax(output, *arguments), arguments[6], len(output)] += 1
        return output


def in_benchdnn_syntax(output: Any, input: Any, weight: Any, _bias: Any, *settings: Any) -> str:
    """Without the batch, and without what the syntax takes by default."""
    stride, padding, dilation, transposed, output_padding, groups = settings
    rank = input.dim() - 2
    stride, padding, dilation = ([*values * rank][:rank] for values in (stride, padding, dilation))
    sizes = output.shape[2:] if any(output_padding) else [0] * rank
    fields = {"i": input.shape[2:], "o": sizes, "k": weight.shape[2:], "s": stride, "p": padding}
    fields["d"] = [step - 1 for step in dilation]
    axes = "dhw"[-rank:][: 1 if all(len(set(values)) == 1 for values in fields.values()) else rank]
    parts = {
        kind: "".join(f"{kind}{axis}{value}" for axis, value in zip(axes, values, strict=False) if value != usual)
        for (kind, values), usual in zip(fields.items(), (0, 0, 0, 1, -any(output_padding), 0), strict=True)
    }
    text: str = (
        f"g{groups}" * (groups > 1) + f"ic{input.shape[1]}{parts.pop('i')}oc{output.shape[1]}{''.join(parts.values())}"
    )
    case = benchdnn.parse(f"mb{len(input)}{text}", transposed)
    desc = case.describe("forward", "float32", "NCX", impl="cpu:reference")
    assert (case.src, case.weights, desc.dst.shape) == (input.shape, weight.shape, output.shape), text
    return text


def main() -> None:
    for model in TUNING + HELD_OUT:
        with torch.device(model.device), torch.no_grad():
            forward, sample = model.build(), torch.empty(1, *model.sample)
            with Recorder() as recorder:
                forward(sample)
        row = {"name": model.name, "task": model.task, "is_held_out": model in HELD_OUT}
        row["batch"] = {"cpu": model.cpu_batch, "cuda": model.gpu_batch}
        # Each layer's problem, whether it is transposed, its batch for one sample, and how often it runs.
        row["layers"] = [(*layer, count) for layer, count in recorder.layers.items()]
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
