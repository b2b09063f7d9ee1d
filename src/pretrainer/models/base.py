"""What the trainer asks of a model, whether it is ours or a class of `transformers`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pretrainer.core.errors import UserError, suggest
from pretrainer.models.architecture import Architecture
from pretrainer.nn import lora
from pretrainer.nn.config import Kernels
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.optim.optimizer import ParamGroup

Batch = Mapping[str, Tensor]
WeightReader = Callable[[str], Tensor]  # gives a whole weight by its name
# Users know a block's layers by Llama's names.
_LLAMA_NAMES = {
    **{f"{part[0]}_proj": part for part in ("query", "key", "value")},
    "o_proj": "attention.output",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "ffn.output",
}
Returns = Literal["scores", "logits", "log_probs", "states"]


class ModelBase(nn.Module):
    """A subclass builds its modules, with their parameters on the meta device, and then `adapt`s.

    `forward(batch, smoothing, returns)` gives for each prediction its Score on the labels, its
    logits, or the log-probability of each row's labels. Or else it gives the last `states`.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.kernels = Kernels()
        self.computes_on: torch.device | None = None  # if its weights may rest elsewhere

    def blocks(self) -> dict[str, nn.Module]:
        """The layers that repeat, each of which is sharded as a unit."""
        raise NotImplementedError

    def vocab_parameters(self) -> list[str]:
        """The weights that have a row for each token, the input's first."""
        raise NotImplementedError

    def embedding_parameters(self) -> list[str]:
        """The weights that make the first block's input."""
        raise NotImplementedError

    def in_task_head(self, name: str) -> bool:
        """Say whether a weight is of a head that learns even when the rest is frozen."""
        raise NotImplementedError

    def param_group(self, name: str, weight: Tensor) -> tuple[ParamGroup, float]:
        """Say how a weight is optimized, and at what multiple of the rate."""
        raise NotImplementedError

    def init_weights(self, seed: int) -> WeightReader:
        """Return a reader of random weights, which depend on no device or layout."""
        raise NotImplementedError

    def encode(self, rows: SequenceBatch) -> Tensor:
        """Return the encoder's last states."""
        raise NotImplementedError

    def set_kernels(self, kernels: Kernels) -> None:
        """Choose the code paths."""
        raise NotImplementedError

    def _adapter_layers(self, targets: tuple[str, ...]) -> list[nn.Module]:
        layers = {
            f"{prefix}.{name}.": (name, layer)
            for prefix, block in self.blocks().items()
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear) or lora.transposed(layer)
        }
        found = {} if targets else layers
        for target in targets:
            spelt = (f".{target}.", f".{_LLAMA_NAMES.get(target, target)}.")
            if not (named := {k: v for k, v in layers.items() if any(x in k for x in spelt)}):
                names = dict.fromkeys(name for name, _ in layers.values())
                raise UserError(
                    f"model.lora.targets: no layer is called {target}. {suggest(target, names)}"
                )
            found |= named
        if not found:
            raise UserError("model.lora: this model has no blocks with linear layers. Remove it.")
        return [layer for _, layer in found.values()]

    def adapt(self) -> None:
        """Add the adapters, and freeze what is not to be trained."""
        arch = self.arch
        for layer in (
            self._adapter_layers(arch.finetuning.lora.targets) if arch.finetuning.lora else ()
        ):
            lora.attach(layer, arch.finetuning.lora)  # type: ignore[arg-type]
        if arch.finetuning.trainable != "all":
            tables = self.vocab_parameters() * (arch.finetuning.trainable != "adapters")
            for name, weight in self.named_parameters():
                learns = name in tables or lora.is_adapter(name) or self.in_task_head(name)
                weight.requires_grad_(learns)

    def materialize(self, device: torch.device | str) -> None:
        """Like `to_empty`, which would undo the ties and lose the buffers."""
        new = {
            id(x): nn.Parameter(torch.empty_like(x, device=device), x.requires_grad)
            for x in self.parameters()
        }
        for module in list(self.modules()):
            for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, new.get(id(x), x))
        self.place_buffers(self.buffer_values(), device)

    def buffer_values(self) -> list[tuple[nn.Module, str, Tensor]]:
        return [(x, *entry) for x in self.modules() for entry in x.named_buffers(recurse=False)]

    @staticmethod
    def place_buffers(values: list[tuple[nn.Module, str, Tensor]], device: Any) -> None:
        for module, name, tensor in values:
            setattr(module, name, tensor.to(device))

    @property
    def device(self) -> torch.device:
        return self.computes_on or next(self.parameters()).device

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(training)

    def weights(self) -> dict[str, Tensor]:
        """Every parameter by name; a tied one appears once."""
        return {name: parameter.detach() for name, parameter in self.named_parameters()}

    def match_parameters(self, heir: "ModelBase") -> dict[str, str]:
        """Map each weight of `heir` to the one here that it starts from, if any."""
        own = self.weights()
        return {name: name for name in heir.weights() if name in own}

    def checked(self, weights: Mapping[str, Tensor]) -> WeightReader:
        """Return a reader of `weights`, which must be under this model's names and shapes."""
        own = {name: weight.shape for name, weight in self.named_parameters()}
        if wrong := sorted(own.keys() ^ set(weights)):
            state = "is missing" if wrong[0] in own else "belongs to no layer"
            raise UserError(f"The weight {wrong[0]} {state}, so these are another model's weights.")

        def read(name: str) -> Tensor:
            if (tensor := weights[name]).shape != own[name]:
                raise UserError(f"The weight {name} has another shape than the config gives it.")
            return tensor

        return read
