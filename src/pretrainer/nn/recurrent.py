"""RNN, LSTM and GRU encoders, in one direction or two. Padding changes none of their outputs."""

import warnings

import torch
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import Kernels
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.sequence_batch import SequenceBatch, pad, unpad

# cuDNN copies the weights into one buffer for each call, which is the price of `_Unflattened`.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class _Unflattened(nn.RNNBase):
    def flatten_parameters(self) -> None:
        """Leave the weights where they are, and do not move them into a buffer of cuDNN's.

        FSDP would go on all-gathering into their old storage, so the layer would never see an
        update.
        """


class Rnn(_Unflattened, nn.RNN): ...


class Lstm(_Unflattened, nn.LSTM): ...


class Gru(_Unflattened, nn.GRU): ...


CELLS: dict[str, type[nn.RNNBase]] = {"rnn": Rnn, "lstm": Lstm, "gru": Gru}


def _mirrored(hidden: Tensor, rows: SequenceBatch) -> Tensor:
    """Reverse each row within its true length."""
    if rows.lengths is None:
        return hidden.flip(1)
    order = (rows.lengths[:, None] - 1 - rows.steps) % hidden.shape[1]
    return hidden.gather(1, order[..., None].expand_as(hidden))


class Recurrent(nn.Module):
    """`bidirectional` mixes the directions after each layer; the `bi` forms only at the top.

    Each layer is a module of its own, so dropout draws from the seeded generator, not cuDNN's.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.mixes = not arch.encoder.startswith("bi")
        width = arch.hidden_size // (1 + arch.is_bidirectional_rnn)
        inputs = [
            arch.embedding_size,
            *[arch.hidden_size if self.mixes else width] * (arch.layers - 1),
        ]
        cell = CELLS[arch.encoder.removeprefix("bi")]
        self.forwards, self.backwards = (
            nn.ModuleList(cell(size, width, batch_first=True) for size in sizes)  # type: ignore[call-arg, arg-type, misc]
            for sizes in (inputs, inputs if arch.is_bidirectional_rnn else [])
        )
        self.dropout = Dropout(arch.dropout)

    def forward(self, hidden: Tensor, rows: SequenceBatch, kernels: Kernels) -> Tensor:
        hidden = ahead = behind = pad(hidden, rows.unpadded)
        # Most CPUs have no bf16 kernels for these layers. On CUDA, autocast runs them in fp16 even
        # in a bf16 run, which has no loss scale, so small gradients would underflow.
        with torch.autocast(hidden.device.type, enabled=False):
            for index, layer in enumerate(self.forwards):
                hidden = ahead = self.dropout(layer(ahead)[0])
                if self.backwards:
                    behind = self.backwards[index](_mirrored(behind, rows))[0]
                    behind = self.dropout(_mirrored(behind, rows))
                    hidden = torch.cat([ahead, behind], dim=-1)
                if self.mixes:
                    ahead = behind = hidden
        return unpad(hidden, rows.unpadded)
