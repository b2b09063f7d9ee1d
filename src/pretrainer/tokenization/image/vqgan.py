"""A VQGAN (Esser et al., 2021), as a function of weights under taming-transformers' names.

The names and shapes say all there is to say about the network, so it needs no config. One that is
trained here also folds each patch into channels, and so does all its work on the grid of codes.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

GROUPS = 32
CODE_WIDTH = 16  # of one that is trained here; narrow codes are all used (Yu et al., 2022)
PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.")


class Vqgan:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = dict(weights)
        self.gumbel = "quantize.proj.weight" in weights
        self.table = weights[
            "quantize.embed.weight" if self.gumbel else "quantize.embedding.weight"
        ]
        folded = weights["encoder.conv_in.weight"].shape[1]
        self.channels = 3 if folded % 3 == 0 and math.isqrt(folded // 3) ** 2 == folded // 3 else 1
        self._fold = math.isqrt(folded // self.channels)
        self._levels = len(list(self._numbered("decoder.up.{}.block.0.conv1")))
        self.patch_size = self._fold << max(0, self._levels - 1)

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def _numbered(self, pattern: str) -> Iterator[int]:
        return takewhile(lambda number: self._has(pattern.format(number)), count())

    def _conv(self, name: str, hidden: Tensor, halves: bool = False) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if halves:
            return F.conv2d(F.pad(hidden, (0, 1, 0, 1)), weight, bias, stride=2)
        return F.conv2d(hidden, weight, bias, padding=weight.shape[-1] // 2)

    def _norm(self, name: str, hidden: Tensor) -> Tensor:
        gain, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.group_norm(hidden, GROUPS, gain, bias, 1e-6)

    def _residual(self, name: str, hidden: Tensor) -> Tensor:
        branch = hidden
        for step in "12":
            branch = self._conv(
                f"{name}.conv{step}", F.silu(self._norm(f"{name}.norm{step}", branch))
            )
        shortcut = f"{name}.nin_shortcut"
        return branch + (self._conv(shortcut, hidden) if self._has(shortcut) else hidden)

    def _attended(self, name: str, hidden: Tensor) -> Tensor:
        if not self._has(f"{name}.q"):
            return hidden
        normed = self._norm(f"{name}.norm", hidden)
        parts = [self._conv(f"{name}.{x}", normed).flatten(2).mT[:, None] for x in "qkv"]
        mixed = F.scaled_dot_product_attention(parts[0], parts[1], parts[2])[:, 0].mT
        return hidden + self._conv(f"{name}.proj_out", mixed.reshape(hidden.shape))

    def _level(self, name: str, hidden: Tensor) -> Tensor:
        for number in self._numbered(f"{name}.block.{{}}.conv1"):
            hidden = self._residual(f"{name}.block.{number}", hidden)
            hidden = self._attended(f"{name}.attn.{number}", hidden)
        return hidden

    def _middle(self, side: str, hidden: Tensor) -> Tensor:
        hidden = self._attended(f"{side}.mid.attn_1", self._residual(f"{side}.mid.block_1", hidden))
        return self._residual(f"{side}.mid.block_2", hidden)

    def _end(self, side: str, hidden: Tensor) -> Tensor:
        if self._has(f"{side}.norm_out"):
            hidden = F.silu(self._norm(f"{side}.norm_out", hidden))
        return self._conv(f"{side}.conv_out", hidden)

    def latents(self, images: Tensor) -> Tensor:
        """From (batch, channels, height, width), between -1 and 1, to a vector for each patch."""
        hidden = self._conv("encoder.conv_in", F.pixel_unshuffle(images, self._fold))
        for level in range(self._levels):
            hidden = self._level(name := f"encoder.down.{level}", hidden)
            if level < self._levels - 1:
                hidden = self._conv(f"{name}.downsample.conv", hidden, halves=True)
        return self._conv("quant_conv", self._end("encoder", self._middle("encoder", hidden)))

    def nearest(self, latents: Tensor) -> Tensor:
        """The Gumbel form would sample a code. We take its likeliest."""
        if self.gumbel:
            return self._conv("quantize.proj", latents).argmax(1)
        return (self.table.square().sum(1) - 2 * latents.movedim(1, -1) @ self.table.T).argmin(-1)

    def images(self, latents: Tensor) -> Tensor:
        hidden = self._conv("decoder.conv_in", self._conv("post_quant_conv", latents))
        hidden = self._middle("decoder", hidden)
        for level in reversed(range(self._levels)):
            hidden = self._level(name := f"decoder.up.{level}", hidden)
            if level:
                hidden = self._conv(f"{name}.upsample.conv", F.interpolate(hidden, scale_factor=2))
        return F.pixel_shuffle(self._end("decoder", hidden), self._fold)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """From bytes, (batch, height, width, channels), to codes, (batch, rows, columns)."""
        return self.nearest(self.latents(signed(pixels.to(self.table.device))))

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        images = self.images(self.table[codes.to(self.table.device)].movedim(-1, 1))
        return ((images.clamp(-1, 1) + 1) * 127.5).round().movedim(1, -1).byte()


def signed(pixels: Tensor) -> Tensor:
    return pixels.movedim(-1, 1) / 127.5 - 1


def _linear_code(patches: Tensor, width: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Return matrices and biases that take a patch to its principal components, and back."""
    mean, scale = patches.mean(0), 4 / patches.shape[1] ** 0.5
    axes = torch.linalg.eigh(patches.double().T.cov(correction=0)).eigenvectors.T.flip(0).float()
    axes = torch.eye(width, len(axes)) @ axes
    pairs = {
        "encoder.conv_in": (scale * axes, -scale * axes @ mean),
        "decoder.conv_out": (axes.T / scale, mean),
    }
    sizes = {"quant_conv": (CODE_WIDTH, width), "post_quant_conv": (width, CODE_WIDTH)}
    sizes |= dict.fromkeys(("encoder.conv_out", "decoder.conv_in"), (width, width))
    return pairs | {name: (torch.eye(*size), torch.zeros(size[0])) for name, size in sizes.items()}


def new_weights(
    pixels: Tensor, patch_size: int, codes: int, width: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Every branch starts at zero, which leaves the best linear code for these patches."""
    patches = F.pixel_unshuffle(signed(pixels), patch_size).movedim(1, -1).flatten(0, 2)
    weights = {"quantize.embedding.weight": torch.zeros(codes, CODE_WIDTH)}
    for name, (matrix, bias) in _linear_code(patches, width).items():
        weights |= {f"{name}.weight": matrix[..., None, None].contiguous(), f"{name}.bias": bias}
    middle = [f"{side}.mid.block_{step}" for side in ("encoder", "decoder") for step in "12"]
    for block in [*middle, "decoder.up.0.block.0"]:
        drawn = torch.randn(width, width, 3, 3, generator=generator) / (3 * width**0.5)
        for step, kernel in (("1", drawn), ("2", torch.zeros(width, width, 1, 1))):
            weights[f"{block}.conv{step}.weight"] = kernel
            weights[f"{block}.norm{step}.weight"] = torch.ones(width)
            weights |= {f"{block}.{x}{step}.bias": torch.zeros(width) for x in ("conv", "norm")}
    return weights
