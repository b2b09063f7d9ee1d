"""The embedding of log-mel frames: gated convolutions, each of which halves their number."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import Architecture, Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.linear import through
from pretrainer.nn.norm import make_norm
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import Rows, strip


class SpeechEmbedding(nn.Module):
    """Each convolution is a matrix over unfolded windows, as Muon and our products want it."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        speech = shape.speech
        assert speech is not None
        self.shape, self.kernel_sizes = shape, speech.kernel_sizes
        self.convolutions = nn.ModuleList(
            nn.Linear(inputs * size, outputs) for outputs, inputs, size in speech.forms(shape.width)
        )
        learned = "learned" in shape.positions
        self.positions = nn.Embedding(shape.max_positions, shape.width) if learned else None
        self.norm = make_norm(shape) if shape.embedding_norm else nn.Identity()
        self.dropout = Dropout(shape.dropout_at("embedding"))

    def forward(self, rows: Rows, kernels: Kernels) -> Tensor:
        hidden, lengths, shape = rows.media, rows.frames, self.shape
        assert hidden is not None and lengths is not None
        for layer, size in zip(self.convolutions, self.kernel_sizes, strict=True):
            real = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
            hidden = F.pad(hidden * real[..., None], (0, 0, size // 2, size // 2))
            hidden = F.glu(through(layer, hidden.unfold(1, size, 2).flatten(2), kernels.matmul))  # type: ignore[arg-type]
            lengths = (lengths + 1) // 2
        hidden = hidden.float() * (shape.width**0.5 if shape.scale_embeddings else 1)
        if self.positions is not None:
            hidden = hidden + self.positions(rows.position_ids)
        if "sinusoidal" in shape.positions:
            hidden = hidden + sinusoids(shape, rows.position_ids)
        return self.dropout(self.norm(strip(hidden, rows.unpadded))).float()
