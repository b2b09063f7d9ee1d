"""The gated convolutional encoder (Dauphin et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.nn.config import CnnConfig
from pretrainer.nn.linear import Linear, project
from pretrainer.nn.sequence_batch import SequenceBatch, pad, unpad


class GatedConvolution(nn.Module):
    """A causal gated convolution, as linear layers so that Muon and the CPU matmuls apply."""

    def __init__(self, kernel_size: int, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.value = Linear(kernel_size * input_size, hidden_size)
        self.gate = Linear(kernel_size * input_size, hidden_size)

    def forward(self, hidden: Tensor, sequences: SequenceBatch) -> Tensor:
        padded = F.pad(pad(hidden, sequences.unpadded), (0, 0, self.kernel_size - 1, 0))
        length = sequences.tokens.shape[1]
        windows = torch.cat([padded[:, i : i + length] for i in range(self.kernel_size)], dim=-1)
        value, gate = project(unpad(windows, sequences.unpadded), (self.value, self.gate))
        return value * gate.sigmoid()


class GatedCnn(nn.Module):
    """A stack of gated convolutions, with a residual connection every `block_size` layers."""

    def __init__(self, config: CnnConfig, input_size: int, hidden_size: int, layers: int) -> None:
        super().__init__()
        self.block_size = config.block_size
        input_sizes = [input_size] + [hidden_size] * (layers - 1)
        self.blocks = nn.ModuleList(
            GatedConvolution(config.kernel_size, size, hidden_size) for size in input_sizes
        )

    def forward(self, hidden: Tensor, sequences: SequenceBatch) -> Tensor:
        hidden = residual = self.blocks[0](hidden, sequences).float()
        for index in range(1, len(self.blocks)):
            hidden = self.blocks[index](hidden, sequences)
            if index % self.block_size == 0:
                hidden = residual = hidden + residual
        return hidden
