"""Running a model one token at a time over a batch of prompts, with a key/value cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pretrainer.models.model import Model
from pretrainer.nn.cache import LayerCache


class Decoder:
    """Holds left-padded rows, and in `logits` the prediction for each row's next token.

    When the model's context is full, it starts again from the newer half of each row.
    """

    def __init__(
        self, model: Model, prompts: Sequence[Sequence[int]], vocab_size: int, new_tokens: int
    ) -> None:
        self._model, self._vocab_size, self._new_tokens = model, vocab_size, new_tokens
        width, device = max(map(len, prompts)), model.device
        padding = [width - len(prompt) for prompt in prompts]
        rows = [[0] * pad + list(prompt) for pad, prompt in zip(padding, prompts, strict=True)]
        self._tokens = torch.tensor(rows, device=device)
        self._real = torch.arange(width, device=device) >= torch.tensor(padding).to(device)[:, None]
        self._restart(model.shape.max_positions)

    def _restart(self, keep: int) -> None:
        self._tokens, self._real = self._tokens[:, -keep:], self._real[:, -keep:]
        shape, length = self._model.shape, self._tokens.shape[1]
        capacity = min(length + self._new_tokens, shape.max_positions)
        self._cache = [LayerCache(capacity) for _ in range(shape.layers)]
        self._predict(length)

    def _predict(self, new: int) -> None:
        keys = torch.arange(self._tokens.shape[1], device=self._tokens.device)
        queries = keys[-new:, None]
        # Padding sees itself, since a row of attention with nothing to see is not defined.
        mask = ((keys <= queries) & self._real[:, None, None]) | (keys == queries)
        positions = (self._real.cumsum(1) - 1).clamp(min=0)[:, -new:]
        logits = self._model(
            self._tokens[:, -new:],
            positions=positions,
            mask=mask,
            cache=self._cache,
            last_only=True,
        )
        self.logits: Tensor = logits[:, 0, : self._vocab_size]  # further rows have no token

    def append(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Give each row its next token, after replacing it with the row `parents` names."""
        if parents is not None:
            self._tokens, self._real = self._tokens[parents], self._real[parents]
            for layer in self._cache:
                layer.select(parents)
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        self._real = torch.cat([self._real, torch.ones_like(self._real[:, :1])], dim=1)
        if self._tokens.shape[1] > (limit := self._model.shape.max_positions):
            self._restart(max(1, limit // 2))
        else:
            self._predict(1)
