"""A functional VQGAN (Esser et al., 2021) over a state dict in taming-transformers' format.

The weights' names and shapes determine the architecture, so there is no config. A VQGAN that is
trained here also folds each patch into channels (pixel unshuffle), and so runs entirely at the
resolution of the VQ tokens.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_GROUPS = 32
CODEBOOK_DIM = 16  # for a new VQGAN; a small dimension keeps all entries in use (Yu et al., 2022)
WEIGHT_PREFIXES = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.")


class Vqgan:
    """Encodes images to VQ tokens, and decodes VQ tokens to images."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = dict(weights)
        self.gumbel = "quantize.proj.weight" in weights
        self.codebook = weights[
            "quantize.embed.weight" if self.gumbel else "quantize.embedding.weight"
        ]
        folded = weights["encoder.conv_in.weight"].shape[1]
        self.channels = 3 if folded % 3 == 0 and math.isqrt(folded // 3) ** 2 == folded // 3 else 1
        self._unshuffle = math.isqrt(folded // self.channels)
        self._num_levels = len(list(self._indices("decoder.up.{}.block.0.conv1")))
        self.patch_size = self._unshuffle << max(0, self._num_levels - 1)

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def _indices(self, pattern: str) -> Iterator[int]:
        """Yield 0, 1, ... for as long as the layer `pattern.format(index)` exists."""
        return takewhile(lambda number: self._has(pattern.format(number)), count())

    def _conv(self, name: str, hidden: Tensor, downsample: bool = False) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if downsample:
            return F.conv2d(F.pad(hidden, (0, 1, 0, 1)), weight, bias, stride=2)
        return F.conv2d(hidden, weight, bias, padding=weight.shape[-1] // 2)

    def _norm(self, name: str, hidden: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.group_norm(hidden, NORM_GROUPS, weight, bias, 1e-6)

    def _residual(self, name: str, hidden: Tensor) -> Tensor:
        branch = hidden
        for step in "12":
            branch = self._conv(
                f"{name}.conv{step}", F.silu(self._norm(f"{name}.norm{step}", branch))
            )
        shortcut = f"{name}.nin_shortcut"
        return branch + (self._conv(shortcut, hidden) if self._has(shortcut) else hidden)

    def _attention(self, name: str, hidden: Tensor) -> Tensor:
        if not self._has(f"{name}.q"):
            return hidden
        normed = self._norm(f"{name}.norm", hidden)
        parts = [self._conv(f"{name}.{x}", normed).flatten(2).mT[:, None] for x in "qkv"]
        mixed = F.scaled_dot_product_attention(parts[0], parts[1], parts[2])[:, 0].mT
        return hidden + self._conv(f"{name}.proj_out", mixed.reshape(hidden.shape))

    def _level(self, name: str, hidden: Tensor) -> Tensor:
        for number in self._indices(f"{name}.block.{{}}.conv1"):
            hidden = self._residual(f"{name}.block.{number}", hidden)
            hidden = self._attention(f"{name}.attn.{number}", hidden)
        return hidden

    def _middle(self, side: str, hidden: Tensor) -> Tensor:
        hidden = self._attention(
            f"{side}.mid.attn_1", self._residual(f"{side}.mid.block_1", hidden)
        )
        return self._residual(f"{side}.mid.block_2", hidden)

    def _output_layers(self, side: str, hidden: Tensor) -> Tensor:
        if self._has(f"{side}.norm_out"):
            hidden = F.silu(self._norm(f"{side}.norm_out", hidden))
        return self._conv(f"{side}.conv_out", hidden)

    def encode_latents(self, images: Tensor) -> Tensor:
        """Encode (batch, channels, height, width) images in [-1, 1] to one vector per patch."""
        hidden = self._conv("encoder.conv_in", F.pixel_unshuffle(images, self._unshuffle))
        for level in range(self._num_levels):
            name = f"encoder.down.{level}"
            hidden = self._level(name, hidden)
            if level < self._num_levels - 1:
                hidden = self._conv(f"{name}.downsample.conv", hidden, downsample=True)
        hidden = self._output_layers("encoder", self._middle("encoder", hidden))
        return self._conv("quant_conv", hidden)

    def quantize(self, latents: Tensor) -> Tensor:
        """Return each latent's VQ token. A Gumbel VQGAN takes the likeliest one, not a sample."""
        if self.gumbel:
            return self._conv("quantize.proj", latents).argmax(1)
        return (
            self.codebook.square().sum(1) - 2 * latents.movedim(1, -1) @ self.codebook.T
        ).argmin(-1)

    def decode_latents(self, latents: Tensor) -> Tensor:
        hidden = self._conv("decoder.conv_in", self._conv("post_quant_conv", latents))
        hidden = self._middle("decoder", hidden)
        for level in reversed(range(self._num_levels)):
            name = f"decoder.up.{level}"
            hidden = self._level(name, hidden)
            if level:
                hidden = self._conv(f"{name}.upsample.conv", F.interpolate(hidden, scale_factor=2))
        return F.pixel_shuffle(self._output_layers("decoder", hidden), self._unshuffle)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """Encode uint8 (batch, height, width, channels) pixels to (batch, rows, columns) tokens."""
        return self.quantize(self.encode_latents(normalize_pixels(pixels.to(self.codebook.device))))

    @torch.no_grad()
    def decode(self, tokens: Tensor) -> Tensor:
        """Decode (batch, rows, columns) tokens to uint8 (batch, height, width, channels) pixels."""
        images = self.decode_latents(self.codebook[tokens.to(self.codebook.device)].movedim(-1, 1))
        return ((images.clamp(-1, 1) + 1) * 127.5).round().movedim(1, -1).byte()


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert channels-last uint8 pixels to channels-first floats in [-1, 1]."""
    return pixels.movedim(-1, 1) / 127.5 - 1


def _pca_layers(patches: Tensor, width: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Return weights and biases that project a patch onto its principal components, and back."""
    mean = patches.mean(0)
    scale = 4 / patches.shape[1] ** 0.5
    axes = torch.linalg.eigh(patches.double().T.cov(correction=0)).eigenvectors.T.flip(0).float()
    axes = torch.eye(width, len(axes)) @ axes
    pairs = {
        "encoder.conv_in": (scale * axes, -scale * axes @ mean),
        "decoder.conv_out": (axes.T / scale, mean),
    }
    sizes = {"quant_conv": (CODEBOOK_DIM, width), "post_quant_conv": (width, CODEBOOK_DIM)}
    sizes |= dict.fromkeys(("encoder.conv_out", "decoder.conv_in"), (width, width))
    return pairs | {name: (torch.eye(*size), torch.zeros(size[0])) for name, size in sizes.items()}


def init_vqgan_weights(
    pixels: Tensor, patch_size: int, codebook_size: int, width: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Initialise a VQGAN's weights so that it starts as the PCA of the patches of `pixels`.

    Every residual branch starts at zero, which leaves only that linear map.
    """
    patches = F.pixel_unshuffle(normalize_pixels(pixels), patch_size).movedim(1, -1).flatten(0, 2)
    weights = {"quantize.embedding.weight": torch.zeros(codebook_size, CODEBOOK_DIM)}
    for name, (matrix, bias) in _pca_layers(patches, width).items():
        weights |= {f"{name}.weight": matrix[..., None, None].contiguous(), f"{name}.bias": bias}
    middle = [f"{side}.mid.block_{step}" for side in ("encoder", "decoder") for step in "12"]
    for block in [*middle, "decoder.up.0.block.0"]:
        random = torch.randn(width, width, 3, 3, generator=generator) / (3 * width**0.5)
        for step, kernel in (("1", random), ("2", torch.zeros(width, width, 1, 1))):
            weights[f"{block}.conv{step}.weight"] = kernel
            weights[f"{block}.norm{step}.weight"] = torch.ones(width)
            weights |= {f"{block}.{x}{step}.bias": torch.zeros(width) for x in ("conv", "norm")}
    return weights
