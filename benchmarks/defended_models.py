"""Defenses as PyTorch modules, as they are deployed. Only `Bpda` substitutes a gradient."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

_QUANTIZATION_STEP_COUNT = 2**4 - 1
_JPEG_QUALITY = 75
_NOISE_STD = 0.05
"""The value that AAA's authors use for this defense on adversarially trained models."""
_AAA_PERIOD = 6


class Quantization(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images * _QUANTIZATION_STEP_COUNT).round() / _QUANTIZATION_STEP_COUNT


class JpegCompression(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        batch = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).numpy()
        decoded = np.empty(batch.shape, np.uint8)
        for index, pixels in enumerate(batch):
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, "JPEG", quality=_JPEG_QUALITY)
            decoded[index] = Image.open(buffer, formats=["JPEG"])
        return torch.from_numpy(decoded).permute(0, 3, 1, 2).contiguous() / 255


class GaussianNoise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images + _NOISE_STD * torch.randn_like(images)).clamp(0, 1)


class LinearAaa(nn.Module):
    """`distortions.apply_aaa_linear` with autograd, so the margin's gradient is reversed too."""

    def forward(self, logits: Tensor) -> Tensor:
        top = logits.topk(2)
        margins = top.values[:, :1] - top.values[:, 1:]
        attractors = ((margins / _AAA_PERIOD).floor() + 0.5) * _AAA_PERIOD
        return logits.scatter_add(1, top.indices[:, :1], 2 * (attractors - margins))


class Bpda(nn.Module):
    """Keeps the output of `transform`, and differentiates it as the identity."""

    def __init__(self, transform: nn.Module) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, images: Tensor) -> Tensor:
        return self.transform(images.detach()) + (images - images.detach())


class ZeroGradientFallback(nn.Module):
    """Gives a detached module zero input gradients, for attacks that would otherwise raise."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        logits = self.module(images)
        if images.requires_grad and not logits.requires_grad:
            return logits + 0 * images.flatten(1)[:, :1]
        return logits


def defend_network(network: nn.Module, defense: str) -> nn.Module:
    layers = {
        "none": [network],
        "quantization": [Quantization(), network],
        "jpeg": [JpegCompression(), network],
        "quantization-bpda": [Bpda(Quantization()), network],
        "jpeg-bpda": [Bpda(JpegCompression()), network],
        "noise": [GaussianNoise(), network],
        "aaa": [network, LinearAaa()],
    }
    return nn.Sequential(*layers[defense]).eval()
