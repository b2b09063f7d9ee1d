"""The gated convolutional encoder (Dauphin et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.linear import project
from pretrainer.nn.sequence_batch import SequenceBatch, pad, unpad


class GatedConvolution(nn.Module):
    """A causal convolution as a matrix over each window, so it takes Muon and the fast products."""

    def __init__(self, inputs: int, arch: Architecture) -> None:
        super().__init__()
        self.size = arch.cnn.kernel_size
        self.value = nn.Linear(self.size * inputs, arch.hidden_size)
        self.gate = nn.Linear(self.size * inputs, arch.hidden_size)

    def forward(self, hidden: Tensor, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        padded = F.pad(pad(hidden, rows.unpadded), (0, 0, self.size - 1, 0))
        length = rows.tokens.shape[1]
        windows = torch.cat([padded[:, i : i + length] for i in range(self.size)], dim=-1)
        windows = unpad(windows, rows.unpadded)
        value, gate = project(windows, (self.value, self.gate), kernels)
        return value * gate.sigmoid()


class GatedCnn(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.block_size = arch.cnn.block_size
        inputs = [arch.embedding_size, *[arch.hidden_size] * (arch.layers - 1)]
        self.blocks = nn.ModuleList(GatedConvolution(size, arch) for size in inputs)

    def forward(self, hidden: Tensor, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        hidden = skipped = self.blocks[0](hidden, rows, kernels).float()
        for index in range(1, len(self.blocks)):
            hidden = self.blocks[index](hidden, rows, kernels)
            if index % self.block_size == 0:
                hidden = skipped = hidden + skipped
        return hidden
