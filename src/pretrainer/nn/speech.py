"""The embedding of log-mel audio frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import InputConfig
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.embedding import embedding_norm
from pretrainer.nn.linear import Linear
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch, unpad


class SpeechEmbedding(nn.Module):
    """Embeds frames with two gated convolutions, each of which halves the number of frames.

    A convolution is a linear layer over unfolded windows, so Muon and the CPU matmuls apply to it.
    """

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        speech = config.embedding.speech
        assert speech is not None
        self.config = config
        self.kernel_sizes = speech.kernel_sizes
        self.convolutions = nn.ModuleList(
            Linear(in_channels * kernel_size, out_channels)
            for out_channels, in_channels, kernel_size in speech.conv_shapes(config.size)
        )
        learned = "learned" in config.positions.kinds
        self.positions = nn.Embedding(config.max_positions, config.size) if learned else None
        self.norm = embedding_norm(config, config.embedding.norm)
        self.dropout = Dropout(config.dropout)
        if config.embedding.scaled:  # the last convolution makes up for that factor
            spec = ParamSpec("hidden", scale=3 * config.size**-0.5)
            self.param_specs = {"convolutions.1.weight": spec}

    def forward(self, sequences: SequenceBatch) -> Tensor:
        config = self.config
        hidden, lengths = sequences.media, sequences.frame_lengths
        assert hidden is not None and lengths is not None
        for layer, size in zip(self.convolutions, self.kernel_sizes, strict=True):
            real = torch.arange(hidden.shape[1], device=hidden.device) < lengths[:, None]
            hidden = F.pad(hidden * real[..., None], (0, 0, size // 2, size // 2))
            hidden = F.glu(layer(hidden.unfold(1, size, 2).flatten(2)))
            lengths = (lengths + 1) // 2
        hidden = hidden.float() * (config.size**0.5 if config.embedding.scaled else 1)
        positions = sequences.position_ids
        if self.positions is not None:
            hidden = hidden + self.positions(positions)
        if "sinusoidal" in config.positions.kinds:
            hidden = hidden + sinusoids(positions, config.size, config.positions.sinusoids)
        return self.dropout(self.norm(unpad(hidden, sequences.unpadded))).float()
