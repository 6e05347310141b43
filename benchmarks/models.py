"""The benchmark's models, with random weights that keep activations in a normal range. Nothing is downloaded."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], tuple[torch.Tensor, ...]]  # from the batch size


class FirstOutput(nn.Module):
    """The logits or the last hidden state, as a plain tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


class UNet(nn.Module):
    """Diffusion-style: group norms, SiLU, a time embedding, attention in the middle, and skip connections."""

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.first = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
            self.second = nn.Sequential(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
            self.time = nn.Linear(128, outputs)
            self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

        def forward(self, image: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
            return self.skip(image) + self.second(self.first(image) + self.time(time)[:, :, None, None])

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256)) -> None:
        super().__init__()
        self.enter = nn.Conv2d(4, widths[0], 3, padding=1)
        self.down = nn.ModuleList(self.Block(*pair) for pair in zip((widths[0], *widths), widths, strict=False))
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in widths)
        self.middle = nn.MultiheadAttention(widths[-1], 4, batch_first=True)
        below = (widths[-1], *widths[::-1])
        self.up = nn.ModuleList(self.Block(a + b, b) for a, b in zip(below, widths[::-1], strict=False))
        self.leave = nn.Conv2d(widths[0], 4, 3, padding=1)

    def forward(self, image: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        angles = step[:, None] * torch.exp(torch.arange(64) * -0.14)
        time, image, skips = torch.cat([angles.sin(), angles.cos()], 1), self.enter(image), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(image, time))
            image = shrink(skips[-1])
        tokens = image.flatten(2).transpose(1, 2)
        image = image + self.middle(tokens, tokens, tokens, need_weights=False)[0].transpose(1, 2).view(image.shape)
        for block in self.up:
            image = block(torch.cat([nn.functional.interpolate(image, scale_factor=2.0), skips.pop()], 1), time)
        return self.leave(image)


def odd_channels() -> nn.Module:
    widths = (3, 27, 51, 99, 195)
    layers = [
        layer
        for inputs, outputs in itertools.pairwise(widths)
        for layer in (nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, 1, 1), nn.ReLU())
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 37))


def images(side: int) -> Callable[[int], tuple[torch.Tensor, ...]]:
    return lambda batch: (torch.randn(batch, 3, side, side),)


def tokens(length: int) -> Callable[[int], tuple[torch.Tensor, ...]]:
    return lambda batch: (torch.randint(1000, 30000, (batch, length)),)


def resnet() -> nn.Module:
    return FirstOutput(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)))


def bert() -> nn.Module:
    return FirstOutput(hf.BertModel(hf.BertConfig()))


def whisper_encoder() -> nn.Module:
    return FirstOutput(hf.WhisperModel(hf.WhisperConfig()).encoder)


MAIN = {
    "resnet50": Case(resnet, images(224)),
    "mobilenet_v2": Case(
        lambda: FirstOutput(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))), images(224)
    ),
    "vit_b16": Case(lambda: FirstOutput(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))), images(224)),
    "bert_base": Case(bert, tokens(128)),
}
WIDE = {
    "convnext_tiny": Case(
        lambda: FirstOutput(
            hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.3))
        ),
        images(224),
    ),
    "whisper_tiny_encoder": Case(whisper_encoder, lambda batch: (torch.randn(batch, 80, 3000),)),
    "unet": Case(UNet, lambda batch: (torch.randn(batch, 4, 64, 64), torch.rand(batch) * 1000)),
    "resnet50_300px": Case(resnet, images(300)),
    "bert_77_tokens": Case(bert, tokens(77)),
    "odd_channels": Case(odd_channels, images(300)),
}
CASES = MAIN | WIDE


def make(name: str, batch: int) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    case = CASES[name]
    model = case.build().eval().requires_grad_(False)
    # Batch norms learn their statistics from one batch. Residual branches start small and the other norms keep most
    # units active, as in a trained network: a deep random one would amplify any rounding.
    norms = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]
    for path, norm in norms:
        norm.momentum = None
        norm.weight.fill_(0.25 if path.endswith("layer.2.normalization") else 1.0)
        norm.bias.fill_(0.0 if path.endswith("layer.2.normalization") else 1.5)
        norm.train()
    if norms:
        model(*case.inputs(2))
    return model.eval(), case.inputs(batch)
