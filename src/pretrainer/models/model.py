"""A whole model: embedding, encoder and heads, composed from an Architecture."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.core.seeds import derive_seed
from pretrainer.nn.cache import LayerCache
from pretrainer.nn.config import Architecture, Kernels
from pretrainer.nn.embedding import Embedding
from pretrainer.nn.head import VocabularyHead
from pretrainer.nn.transformer import Transformer
from pretrainer.optim.optimizer import Role, Trainable

USUAL_STD = 0.02
ZERO_HEAD_RATE = 1.5  # a head that starts at zero has further to go


class Model(nn.Module):
    """Build one with `initialized` or `allocate`."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = Embedding(shape)
        self.encoder = Transformer(shape)
        self.heads = nn.ModuleDict({"lm": VocabularyHead(shape)})
        self._tie()
        self.use(Kernels(loss="chunked"))

    def _tie(self) -> None:
        if self.shape.tie_embeddings:
            self.heads["lm"].weight = self.embedding.tokens.weight

    def use(self, kernels: Kernels) -> None:
        """Choose the code paths. Evaluation sees many shapes, so it is never compiled."""
        self.kernels = kernels
        self._eval_kernels = kernels.replace(compile=False, attention="sdpa", recompute=False)

    def forward(
        self,
        tokens: Tensor,
        *,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Return logits for `tokens` (batch, length) or, given `labels`, their summed loss.

        `labels` are aligned with the outputs. `documents` numbers each token's document and keeps
        attention inside it. `mask` (batch, 1, queries, keys) can only narrow causal attention.
        """
        kernels = self.kernels if self.training else self._eval_kernels
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        hidden = self.embedding(tokens, positions)
        hidden = self.encoder(hidden, positions, kernels, documents, mask, cache)
        return self.heads["lm"](hidden[:, -1:] if last_only else hidden, labels, kernels)

    @classmethod
    def allocate(cls, shape: Architecture, device: torch.device | str = "cpu") -> Self:
        """Return a model whose weights are unset, for the caller to load."""
        with torch.device("meta"):
            model = cls(shape)
        model.to_empty(device=device)
        model._tie()
        return model

    @classmethod
    @torch.no_grad()
    def initialized(
        cls, shape: Architecture, seed: int, device: torch.device | str = "cpu"
    ) -> Self:
        """Draw each weight from its own CPU generator, so that no device or layout changes it."""
        model = cls.allocate(shape, device)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.fill_(0.0 if name.endswith("bias") else 1.0)
            elif std := model.initial_std(name):
                generator = torch.Generator().manual_seed(derive_seed(seed, name))
                parameter.copy_(torch.empty(parameter.shape).normal_(0, std, generator=generator))
            else:
                parameter.zero_()
        return model

    def reconfigured(self, shape: Architecture) -> Self:
        """Return a model with these very weights and other settings, such as dropout."""
        with torch.device("meta"):
            model = type(self)(shape)
        model.load_state_dict(self.state_dict(), assign=True)
        model._tie()
        return model

    @property
    def device(self) -> torch.device:
        return self.embedding.tokens.weight.device

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(training)

    def trainables(self) -> list[Trainable]:
        """List the parameters for the optimizer. A table's rate follows its initial size."""
        items = []
        for name, parameter in self.named_parameters():
            role = self.role(name)
            scale = self.initial_std(name) / USUAL_STD if role == "embedding" else 1.0
            if role == "head" and self.shape.init == "zero_output":
                scale = ZERO_HEAD_RATE
            items.append(Trainable(name, parameter, role, scale))
        return items

    def weights(self) -> dict[str, Tensor]:
        """Every parameter by name; a tied one appears once."""
        return {name: parameter.detach() for name, parameter in self.named_parameters()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        own = self.weights()
        if wrong := sorted(own.keys() ^ weights.keys()):
            state = "is missing" if wrong[0] in own else "belongs to no layer"
            raise UserError(f"The weight {wrong[0]} {state}, so these are another model's weights.")
        for name, tensor in own.items():
            tensor.copy_(weights[name])

    def role(self, name: str) -> Role:
        """Say what kind of parameter this is, which decides how it is optimized."""
        if self.get_parameter(name).ndim == 1:
            return "vector"
        if name.startswith("embedding."):
            return "embedding"
        return "head" if name.startswith("heads.") else "hidden"

    def initial_std(self, name: str) -> float:
        shape, role = self.shape, self.role(name)
        ends_branch = name.endswith(".output.weight")
        if shape.init == "zero_output":
            if role == "embedding":
                return USUAL_STD if shape.tie_embeddings else 1.0
            return 0.0 if ends_branch or role == "head" else shape.width**-0.5
        if shape.init == "scaled" and ends_branch:
            return USUAL_STD / math.sqrt(2 * shape.layers)
        return USUAL_STD
