"""Token, position and segment tables."""

from torch import Tensor, nn

from pretrainer.nn.config import Architecture, Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.norm import make_norm, normed
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import Rows, strip


class Embedding(nn.Module):
    def __init__(self, shape: Architecture, target: bool = False) -> None:
        super().__init__()
        self.shape, width = shape, shape.table_width
        self.tokens = nn.Embedding(shape.output_size if target else shape.vocab_size, width)
        learned, segments = "learned" in shape.positions, 0 if target else shape.segments
        self.positions = nn.Embedding(shape.max_positions, width) if learned else None
        self.segments = nn.Embedding(segments, width) if segments else None
        self.norm = make_norm(shape, width) if shape.embedding_norm else nn.Identity()
        self.extra_norm = make_norm(shape, width) if shape.extra_norm else nn.Identity()
        self.dropout = Dropout(shape.dropout_at("embedding"))
        factorized = shape.embedding_width and (target or shape.encoder == "transformer")
        self.projection = nn.Linear(width, shape.width) if factorized else nn.Identity()

    def summed(self, rows: Rows) -> Tensor:
        shape, unpadded = self.shape, rows.unpadded
        hidden = self.tokens(strip(rows.tokens, unpadded))
        if shape.scale_embeddings:
            hidden = hidden * shape.table_width**0.5
        if self.positions is not None:
            hidden = hidden + self.positions(strip(rows.position_ids, unpadded))
        if "sinusoidal" in shape.positions:
            hidden = hidden + strip(sinusoids(shape, rows.position_ids), unpadded)
        if self.segments is not None:
            if rows.segments is None or shape.segments == 1:
                hidden = hidden + self.segments.weight[0]
            else:
                hidden = hidden + self.segments(strip(rows.segments, unpadded))
        return hidden

    def finished(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        hidden = self.extra_norm(normed(self.norm, hidden, kernels))
        return self.projection(self.dropout(hidden)).float()

    def forward(self, rows: Rows, kernels: Kernels) -> Tensor:
        return self.finished(self.summed(rows), kernels)
