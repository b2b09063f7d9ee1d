"""The interface that native models and wrapped `transformers` models share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor, nn

from pretrainer.checkpoint.sharded import StoredShards
from pretrainer.core.errors import UserError, suggest
from pretrainer.models.architecture import Architecture
from pretrainer.nn import lora
from pretrainer.nn.aux_loss import AuxLossCollector
from pretrainer.nn.config import Kernels
from pretrainer.nn.distillation_loss import LazyLogits
from pretrainer.nn.param_spec import ParamSpec, find_param_spec
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.optim.optimizer import ParamGroup
from pretrainer.parallel.device import DTYPES
from pretrainer.parallel.shard_spec import Slices, slices

Batch = Mapping[str, Tensor]
WeightReader = Callable[[str], Tensor]  # returns an unsharded weight, given its name
# `model.lora.targets` also accepts Llama's names for a block's layers.
_LLAMA_NAMES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "attention.output",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "ffn.output",
}
Returns = Literal["scores", "logits", "log_probs", "states"]


class SliceReader(Protocol):
    """A `WeightReader` that can also return the part `box` of a weight, at that part's cost.

    All parts of a weight have one dtype, including an empty part.
    """

    def __call__(self, name: str, box: Slices | None = None) -> Tensor: ...


def select_box(weight: Tensor, box: Slices | None) -> Tensor:
    """Return a view of the part `box`. Of a memory-mapped weight, only that part is then read."""
    return weight if box is None else weight[slices(box)]


class ModelBase(nn.Module):
    """A model as the trainer, the objectives and inference use it.

    A subclass builds its modules with their parameters on the meta device, and then calls
    `prepare_finetuning`. `forward(batch, smoothing, returns)` returns a dict with an entry for each
    prediction: its `Score`, its logits, or the log-probability of each row's labels. With
    `returns="states"` it returns the last hidden states instead. A causal language model also takes
    `targets`, a teacher's `SoftTargets`, and its score is then a `DistillationScore`.
    """

    may_skip_parameters: ClassVar[bool] = False  # a trained parameter may get no gradient in a step
    uses_hf_generate: ClassVar[bool] = False  # only `transformers` can manage its KV cache

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.kernels = Kernels()  # those for training
        self.balancer: AuxLossCollector | None = None  # of a mixture of experts
        self.compute_device: torch.device | None = None  # its weights may be offloaded from there

    def blocks(self) -> dict[str, nn.Module]:
        """Return the repeated layers by name. FSDP shards each as a unit."""
        raise NotImplementedError

    def vocab_parameters(self) -> list[str]:
        """Return the names of the parameters with a row per token, the input embeddings first."""
        raise NotImplementedError

    def embedding_parameters(self) -> list[str]:
        """Return the names of the parameters that produce the first block's input."""
        raise NotImplementedError

    def in_task_head(self, name: str) -> bool:
        """Return whether a parameter is in a head that trains even when the rest is frozen."""
        raise NotImplementedError

    def matrix_parameters(self) -> list[nn.Parameter]:
        """Return the large parameters whose layers can compute in fp32 from a 16-bit weight."""
        raise NotImplementedError

    def init_weights(self, seed: int) -> SliceReader:
        """Return a reader of random initial weights, which depend on neither device nor mesh."""
        raise NotImplementedError

    def encode(self, sequences: SequenceBatch) -> Tensor:
        """Return the encoder's last hidden states."""
        raise NotImplementedError

    def masked_logits(self, sequences: SequenceBatch, masked: Tensor) -> Tensor:
        """Return the masked LM's logits at the tokens where `masked` is true."""
        raise NotImplementedError

    def lazy_logits(self, batch: Batch) -> LazyLogits:
        """Return a frozen causal language model's logits, with a row for each token."""
        raise NotImplementedError

    def set_kernels(self, kernels: Kernels) -> None:
        """Choose the implementations of the layers, compilation and activation checkpointing."""
        raise NotImplementedError

    def partly_trained_parameters(self) -> list[str]:
        """Return the names of the parameters in which only the new tokens' rows are trained."""
        return self.vocab_parameters() if self.arch.finetuning.trainable == "new_embeddings" else []

    def param_group(self, name: str, weight: Tensor) -> tuple[ParamGroup, float]:
        """Return a parameter's optimizer group and its multiple of the learning rate.

        Both follow from the `ParamSpec` that a module declares for it.
        """
        spec = find_param_spec(self, name, weight)
        scale = self._lr_scale(name, spec, weight)
        return "rows" if name in self.partly_trained_parameters() else spec.group, scale

    def _lr_scale(self, name: str, spec: ParamSpec, weight: Tensor) -> float:
        return 1.0

    def _lora_layers(self, targets: tuple[str, ...]) -> list[nn.Module]:
        """Return the blocks' linear layers that `targets` names, or all if it is empty."""
        layers = {
            f"{prefix}.{name}.": (name, layer)
            for prefix, block in self.blocks().items()
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear) or lora.is_transposed(layer)
        }
        selected = {} if targets else layers
        for target in targets:
            spellings = (f".{target}.", f".{_LLAMA_NAMES.get(target, target)}.")
            paths = [path for path in layers if any(spelling in path for spelling in spellings)]
            if not paths:
                names = dict.fromkeys(name for name, _ in layers.values())
                hint = suggest(target, names)
                if self.arch.moe.num_experts:
                    hint = f"Experts get no adapters. {hint}"
                raise UserError(f"model.lora.targets: no layer is called {target}. {hint}")
            selected |= {path: layers[path] for path in paths}
        if not selected:
            raise UserError("model.lora: this model has no blocks with linear layers. Remove it.")
        return [layer for _, layer in selected.values()]

    def prepare_finetuning(self) -> None:
        """Add the LoRA adapters, and freeze the parameters that are not trained."""
        finetuning = self.arch.finetuning
        if finetuning.lora:
            for layer in self._lora_layers(finetuning.lora.targets):
                lora.attach_adapter(layer, finetuning.lora)
        if finetuning.trainable != "all":
            vocab_names = [] if finetuning.trainable == "adapters" else self.vocab_parameters()
            for name, weight in self.named_parameters():
                trained = name in vocab_names or lora.is_adapter(name) or self.in_task_head(name)
                weight.requires_grad_(trained)
        if self.arch.frozen_dtype != "fp32":
            self._cast_frozen_matrices(DTYPES[self.arch.frozen_dtype])

    def _cast_frozen_matrices(self, dtype: torch.dtype) -> None:
        in_fp32 = {id(self.get_parameter(name)) for name in self.arch.fp32_matrices}
        frozen = [x for x in self.matrix_parameters() if not (x.requires_grad or id(x) in in_fp32)]
        self._replace_parameters({id(x): nn.Parameter(x.to(dtype), False) for x in frozen})

    def _replace_parameters(self, new: Mapping[int, nn.Parameter]) -> None:
        """Replace parameters, given by their `id`, in every module that holds them."""
        for module in list(self.modules()):
            for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, new.get(id(x), x))

    def materialize(self, device: torch.device | str) -> None:
        """Allocate the parameters on `device`. Unlike `to_empty`, this keeps ties and buffers."""
        new = {
            id(x): nn.Parameter(torch.empty_like(x, device=device), x.requires_grad)
            for x in self.parameters()
        }
        self._replace_parameters(new)
        self.place_buffers(self.buffer_values(), device)

    def buffer_values(self) -> list[tuple[nn.Module, str, Tensor]]:
        """List each buffer with its module and its name there, for `place_buffers`."""
        return [(x, *entry) for x in self.modules() for entry in x.named_buffers(recurse=False)]

    @staticmethod
    def place_buffers(values: list[tuple[nn.Module, str, Tensor]], device: Any) -> None:
        for module, name, tensor in values:
            setattr(module, name, tensor.to(device))

    @property
    def device(self) -> torch.device:
        return self.compute_device or next(self.parameters()).device

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to evaluation mode, and restore the previous mode afterwards."""
        training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(training)

    def weights(self) -> dict[str, Tensor]:
        """Return every parameter by name, detached. A tied one appears once."""
        return {name: parameter.detach() for name, parameter in self.named_parameters()}

    def persistent_buffers(self) -> dict[str, Tensor]:
        """Return the buffers that belong in a checkpoint, by name."""
        return {
            f"{prefix}.{name}".removeprefix("."): buffer
            for prefix, module in self.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def match_parameters(self, new: "ModelBase") -> dict[str, str]:
        """Map each parameter name of `new` to the parameter of this model that initialises it."""
        weights = self.weights()
        return {name: name for name in new.weights() if name in weights}

    def checked_reader(self, weights: Mapping[str, Tensor]) -> SliceReader:
        """Return a reader of `weights` that requires this model's parameter names and shapes."""
        shapes = {name: weight.shape for name, weight in self.named_parameters()}
        stored_names = set(weights) - self.persistent_buffers().keys()
        if wrong := sorted(shapes.keys() ^ stored_names):
            state = "is missing" if wrong[0] in shapes else "belongs to no layer"
            raise UserError(f"The weight {wrong[0]} {state}, so these are another model's weights.")

        def require_shape(name: str, shape: tuple[int, ...]) -> None:
            if shape != shapes[name]:
                raise UserError(f"The weight {name} has another shape than the config gives it.")

        def read(name: str, box: Slices | None = None) -> Tensor:
            if box is not None and isinstance(weights, StoredShards):
                require_shape(name, weights.shapes[name])
                return weights.read(name, box)
            weight = weights[name]
            require_shape(name, weight.shape)
            return select_box(weight, box)

        return read
