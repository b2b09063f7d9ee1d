"""RNN, LSTM and GRU encoders, in one direction or two. Padding never affects their outputs."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pretrainer.nn.config import RecurrentConfig
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.sequence_batch import SequenceBatch, pad, unpad

# cuDNN copies the weights into one buffer for each call, which is the price of `_Unflattened`.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class _Unflattened(nn.RNNBase):
    def flatten_parameters(self) -> None:
        """Leave the weights where they are, and do not move them into a buffer of cuDNN's.

        FSDP would go on all-gathering into their old storage, so the layer would never see the
        result of an optimizer step.
        """


class Rnn(_Unflattened, nn.RNN): ...


class Lstm(_Unflattened, nn.LSTM): ...


class Gru(_Unflattened, nn.GRU): ...


CELLS: dict[str, Callable[..., nn.Module]] = {"rnn": Rnn, "lstm": Lstm, "gru": Gru}


def _reverse(hidden: Tensor, sequences: SequenceBatch) -> Tensor:
    """Reverse each row's real tokens, and keep the padding after them."""
    if sequences.lengths is None:
        return hidden.flip(1)
    order = (sequences.lengths[:, None] - 1 - sequences.token_indices) % hidden.shape[1]
    return hidden.gather(1, order[..., None].expand_as(hidden))


class Recurrent(nn.Module):
    """A stack of recurrent layers.

    Each layer is a separate module, so dropout draws from the seeded generator, not cuDNN's.
    """

    def __init__(self, config: RecurrentConfig) -> None:
        super().__init__()
        self.mix_directions = config.mix_directions
        size = config.hidden_size // 2 if config.bidirectional else config.hidden_size
        later_inputs = config.hidden_size if config.mix_directions else size
        input_sizes = [config.input_size] + [later_inputs] * (config.layers - 1)

        def build_layers() -> nn.ModuleList:
            cell = CELLS[config.cell]
            return nn.ModuleList(cell(inputs, size, batch_first=True) for inputs in input_sizes)

        self.forwards = build_layers()
        self.backwards = build_layers() if config.bidirectional else nn.ModuleList()
        self.dropout = Dropout(config.dropout)

    def forward(self, hidden: Tensor, sequences: SequenceBatch) -> Tensor:
        hidden = left_to_right = right_to_left = pad(hidden, sequences.unpadded)
        # Most CPUs have no bf16 kernels for these layers. On CUDA, autocast runs them in fp16 even
        # in a bf16 run, which has no loss scale, so small gradients would underflow.
        with torch.autocast(hidden.device.type, enabled=False):
            for index, layer in enumerate(self.forwards):
                hidden = left_to_right = self.dropout(layer(left_to_right)[0])
                if self.backwards:
                    outputs = self.backwards[index](_reverse(right_to_left, sequences))[0]
                    right_to_left = self.dropout(_reverse(outputs, sequences))
                    hidden = torch.cat([left_to_right, right_to_left], dim=-1)
                if self.mix_directions:
                    left_to_right = right_to_left = hidden
        return unpad(hidden, sequences.unpadded)
