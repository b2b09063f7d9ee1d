"""The embeddings of tokens, positions and segments (token types)."""

from torch import Tensor, nn

from pretrainer.nn.config import InputConfig
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.norm import build_norm
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


def embedding_norm(config: InputConfig, enabled: bool, c_kernel: bool = False) -> nn.Module:
    """Build a norm over the embedding size, or the identity if it is not `enabled`."""
    return build_norm(config.norm, config.size, c_kernel) if enabled else nn.Identity()


class Embedding(nn.Module):
    """Turns token ids into the first layer's hidden states."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.config = config
        size, segments = config.size, config.embedding.segments
        self.tokens = nn.Embedding(config.vocab_size, size)
        learned = "learned" in config.positions.kinds
        self.positions = nn.Embedding(config.max_positions, size) if learned else None
        self.segments = nn.Embedding(segments, size) if segments else None
        self.norm = embedding_norm(config, config.embedding.norm, c_kernel=True)
        self.extra_norm = embedding_norm(config, config.embedding.extra_norm)
        self.dropout = Dropout(config.dropout)
        projected = config.projected_size
        self.projection = nn.Linear(size, projected) if projected else nn.Identity()

    def sum_embeddings(self, sequences: SequenceBatch) -> Tensor:
        config, unpadded = self.config, sequences.unpadded
        hidden = self.tokens(unpad(sequences.tokens, unpadded)).float()  # a weight may be 16-bit
        if config.embedding.scaled:
            hidden = hidden * config.size**0.5
        if self.positions is not None:
            hidden = hidden + self.positions(unpad(sequences.position_ids, unpadded))
        if "sinusoidal" in config.positions.kinds:
            waves = sinusoids(sequences.position_ids, config.size, config.positions.sinusoids)
            hidden = hidden + unpad(waves, unpadded)
        if self.segments is not None:
            if sequences.segments is None or config.embedding.segments == 1:
                hidden = hidden + self.segments.weight[0]
            else:
                hidden = hidden + self.segments(unpad(sequences.segments, unpadded))
        return hidden

    def normalize_and_project(self, hidden: Tensor) -> Tensor:
        return self.projection(self.dropout(self.extra_norm(self.norm(hidden)))).float()

    def forward(self, sequences: SequenceBatch) -> Tensor:
        return self.normalize_and_project(self.sum_embeddings(sequences))
