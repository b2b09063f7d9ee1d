"""Embeddings of images: alone, with some patches masked, or after a text."""

import torch
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.embedding import Embedding
from pretrainer.nn.linear import apply_linear
from pretrainer.nn.norm import make_norm
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


class PatchVectors(nn.Module):
    """A class vector, and then the patches in raster order, each with its position added."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        cut = arch.embedding.patches
        assert cut is not None
        self.arch, self.cut, width = arch, cut, arch.hidden_size
        self.projection = nn.Linear(
            cut.channels * cut.patch_size**2, width, arch.embedding.patch_bias
        )
        self.first = nn.Embedding(1, width)
        self.blank = nn.Embedding(1, width) if arch.embedding.patch_mask else None
        learned = "learned" in arch.positions.kinds
        self.positions = nn.Embedding(1 + cut.count, width) if learned else None

    def forward(self, pixels: Tensor, masked: Tensor | None, kernels: Kernels) -> Tensor:
        """`pixels` is (batch, height, width, channels), and `masked` (batch, patches)."""
        (rows, columns), side = self.cut.grid, self.cut.patch_size
        squares = pixels[:, : rows * side, : columns * side]
        squares = squares.unflatten(2, (columns, side)).unflatten(1, (rows, side))
        flat = squares.permute(0, 1, 3, 5, 2, 4).flatten(3).flatten(1, 2)  # as a convolution's
        hidden = apply_linear(self.projection, flat, kernels.matmul).float()
        if self.blank is not None and masked is not None:
            hidden = torch.where(masked[..., None], self.blank.weight, hidden)
        hidden = torch.cat([self.first.weight.expand(len(hidden), 1, -1), hidden], dim=1)
        if self.positions is not None:
            hidden = hidden + self.positions.weight
        if "sinusoidal" in self.arch.positions.kinds:
            steps = torch.arange(hidden.shape[1], device=hidden.device)
            hidden = hidden + sinusoids(self.arch, steps)
        return hidden


class PatchEmbedding(nn.Module):
    """The rows' tokens stand for the class vector and the patches, and are 1 where masked."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.patches = PatchVectors(arch)
        self.norm = make_norm(arch) if arch.embedding.norm else nn.Identity()
        self.extra_norm = make_norm(arch) if arch.embedding.extra_norm else nn.Identity()
        self.dropout = Dropout(arch.dropout_at("embedding"))

    def forward(self, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        hidden = self.patches(rows.media, rows.tokens[:, 1:] > 0, kernels)
        return self.dropout(self.extra_norm(self.norm(hidden))).float()


class WordPatchEmbedding(Embedding):
    """Each row is a text, in segment 0, and then the places of its image, in segment 1."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.patches = PatchVectors(arch)
        self.modalities = nn.Embedding(2, arch.hidden_size)

    def forward(self, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        assert rows.segments is not None
        positions = rows.position_ids.clamp(max=self.arch.max_positions - 1)
        words = self.summed(SequenceBatch(rows.tokens, positions=positions))
        patches = self.patches(rows.media, None, kernels)
        if not (joint := self.arch.embedding.joint_norm):
            words, patches = self.finished(words, kernels), self.dropout(patches)
        places = (rows.segments.cumsum(1) - 1).clamp(min=0)[..., None].expand_as(words)
        hidden = torch.where(rows.segments[..., None] > 0, patches.gather(1, places), words)
        hidden = unpad(hidden + self.modalities(rows.segments), rows.unpadded)
        return self.finished(hidden, kernels) if joint else hidden
