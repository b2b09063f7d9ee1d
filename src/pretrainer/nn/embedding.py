"""Token, position and segment tables."""

from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.norm import make_norm, normed
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


class Embedding(nn.Module):
    def __init__(self, arch: Architecture, target: bool = False) -> None:
        super().__init__()
        self.arch, width = arch, arch.embedding_size
        self.tokens = nn.Embedding(arch.output_size if target else arch.vocab_size, width)
        learned, segments = (
            "learned" in arch.positions.kinds,
            0 if target else arch.embedding.segments,
        )
        self.positions = nn.Embedding(arch.max_positions, width) if learned else None
        self.segments = nn.Embedding(segments, width) if segments else None
        self.norm = make_norm(arch, width) if arch.embedding.norm else nn.Identity()
        self.extra_norm = make_norm(arch, width) if arch.embedding.extra_norm else nn.Identity()
        self.dropout = Dropout(arch.dropout_at("embedding"))
        factorized = arch.embedding.size and (target or arch.encoder == "transformer")
        self.projection = nn.Linear(width, arch.hidden_size) if factorized else nn.Identity()

    def summed(self, rows: SequenceBatch) -> Tensor:
        arch, unpadded = self.arch, rows.unpadded
        hidden = self.tokens(unpad(rows.tokens, unpadded))
        if arch.embedding.scaled:
            hidden = hidden * arch.embedding_size**0.5
        if self.positions is not None:
            hidden = hidden + self.positions(unpad(rows.position_ids, unpadded))
        if "sinusoidal" in arch.positions.kinds:
            hidden = hidden + unpad(sinusoids(arch, rows.position_ids), unpadded)
        if self.segments is not None:
            if rows.segments is None or arch.embedding.segments == 1:
                hidden = hidden + self.segments.weight[0]
            else:
                hidden = hidden + self.segments(unpad(rows.segments, unpadded))
        return hidden

    def finished(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        hidden = self.extra_norm(normed(self.norm, hidden, kernels))
        return self.projection(self.dropout(hidden)).float()

    def forward(self, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        return self.finished(self.summed(rows), kernels)
