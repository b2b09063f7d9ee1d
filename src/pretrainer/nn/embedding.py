"""Token and position tables."""

from torch import Tensor, nn

from pretrainer.nn.config import Architecture
from pretrainer.nn.norm import make_norm


class Embedding(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        learned = shape.positions == "learned"
        self.tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.positions = nn.Embedding(shape.max_positions, shape.width) if learned else None
        self.norm = make_norm(shape) if shape.embedding_norm else nn.Identity()
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = self.tokens(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions(positions)
        return self.dropout(self.norm(hidden))
