"""The embedding of log-mel frames: gated convolutions, each of which halves their number."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.linear import apply_linear
from pretrainer.nn.norm import make_norm
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


class SpeechEmbedding(nn.Module):
    """Each convolution is a matrix over unfolded windows, as Muon and our products want it."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        speech = arch.embedding.speech
        assert speech is not None
        self.arch, self.kernel_sizes = arch, speech.kernel_sizes
        self.convolutions = nn.ModuleList(
            nn.Linear(inputs * size, outputs)
            for outputs, inputs, size in speech.forms(arch.hidden_size)
        )
        learned = "learned" in arch.positions.kinds
        self.positions = nn.Embedding(arch.max_positions, arch.hidden_size) if learned else None
        self.norm = make_norm(arch) if arch.embedding.norm else nn.Identity()
        self.dropout = Dropout(arch.dropout_at("embedding"))

    def forward(self, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        hidden, lengths, arch = rows.media, rows.frames, self.arch
        assert hidden is not None and lengths is not None
        for layer, size in zip(self.convolutions, self.kernel_sizes, strict=True):
            real = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
            hidden = F.pad(hidden * real[..., None], (0, 0, size // 2, size // 2))
            windows = hidden.unfold(1, size, 2).flatten(2)
            hidden = F.glu(apply_linear(layer, windows, kernels.matmul))  # type: ignore[arg-type]
            lengths = (lengths + 1) // 2
        hidden = hidden.float() * (arch.hidden_size**0.5 if arch.embedding.scaled else 1)
        if self.positions is not None:
            hidden = hidden + self.positions(rows.position_ids)
        if "sinusoidal" in arch.positions.kinds:
            hidden = hidden + sinusoids(arch, rows.position_ids)
        return self.dropout(self.norm(unpad(hidden, rows.unpadded))).float()
