"""Embeddings of images: alone, with some patches masked, or after a text."""

import torch
from torch import Tensor, nn

from pretrainer.nn.config import InputConfig
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.embedding import Embedding, embedding_norm
from pretrainer.nn.linear import Linear
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


class PatchVectors(nn.Module):
    """Embeds an image as a class token and then its patches in raster order, with positions."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        patches, size = config.embedding.patches, config.size
        assert patches is not None
        self.config = config
        self.grid, self.patch_size = patches.grid, patches.patch_size
        patch_values = patches.channels * patches.patch_size**2
        self.projection = Linear(patch_values, size, config.embedding.patch_bias)
        self.first = nn.Embedding(1, size)  # the class token
        self.blank = nn.Embedding(1, size) if config.embedding.patch_mask else None  # mask token
        learned = "learned" in config.positions.kinds
        self.positions = nn.Embedding(1 + patches.count, size) if learned else None

    def forward(self, pixels: Tensor, masked: Tensor | None = None) -> Tensor:
        """Embed (batch, height, width, channels) `pixels`. `masked` is (batch, patches)."""
        rows, columns = self.grid
        side = self.patch_size
        squares = pixels[:, : rows * side, : columns * side]
        squares = squares.unflatten(2, (columns, side)).unflatten(1, (rows, side))
        flat = squares.permute(0, 1, 3, 5, 2, 4).flatten(3).flatten(1, 2)  # Conv2d's weight order
        hidden = self.projection(flat).float()
        if self.blank is not None and masked is not None:
            hidden = torch.where(masked[..., None], self.blank.weight, hidden)
        hidden = torch.cat([self.first.weight.expand(len(hidden), 1, -1), hidden], dim=1)
        if self.positions is not None:
            hidden = hidden + self.positions.weight
        if "sinusoidal" in self.config.positions.kinds:
            positions = torch.arange(hidden.shape[1], device=hidden.device)
            hidden = hidden + sinusoids(
                positions, self.config.size, self.config.positions.sinusoids
            )
        return hidden


class PatchEmbedding(nn.Module):
    """Embeds images. The tokens are placeholders for the patches, and are 1 for a masked patch."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.patches = PatchVectors(config)
        self.norm = embedding_norm(config, config.embedding.norm)
        self.extra_norm = embedding_norm(config, config.embedding.extra_norm)
        self.dropout = Dropout(config.dropout)

    def forward(self, sequences: SequenceBatch) -> Tensor:
        hidden = self.patches(sequences.media, sequences.tokens[:, 1:] > 0)
        return self.dropout(self.extra_norm(self.norm(hidden))).float()


class WordPatchEmbedding(Embedding):
    """Embeds rows that hold a text in segment 0, and then an image's placeholders in segment 1."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__(config)
        self.patches = PatchVectors(config)
        self.modalities = nn.Embedding(2, config.size)

    def forward(self, sequences: SequenceBatch) -> Tensor:
        segments, joint_norm = sequences.segments, self.config.embedding.joint_norm
        assert segments is not None
        positions = sequences.position_ids.clamp(max=self.config.max_positions - 1)
        words = self.sum_embeddings(SequenceBatch(sequences.tokens, positions=positions))
        patches = self.patches(sequences.media)
        if not joint_norm:
            words = self.normalize_and_project(words)
            patches = self.dropout(patches)
        patch_indices = (segments.cumsum(1) - 1).clamp(min=0)[..., None].expand_as(words)
        hidden = torch.where(segments[..., None] > 0, patches.gather(1, patch_indices), words)
        hidden = unpad(hidden + self.modalities(segments), sequences.unpadded)
        return self.normalize_and_project(hidden) if joint_norm else hidden
