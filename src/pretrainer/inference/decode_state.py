"""Running a model one token at a time over a batch of prompts, with a key/value cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pretrainer.models.model import NativeModel
from pretrainer.nn.heads import pool
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.sequence_batch import SequenceBatch

Prompts = Sequence[Sequence[int]]
Source = tuple[SequenceBatch, Tensor]  # and the encoder's states


def padded(rows: Prompts, device: torch.device) -> SequenceBatch:
    lengths = [len(row) for row in rows]
    width = max(lengths)
    tokens = [[*row, *[0] * (width - len(row))] for row in rows]
    return SequenceBatch(torch.tensor(tokens, device=device), torch.tensor(lengths, device=device))


def encoded(model: NativeModel, sources: Prompts) -> Source:
    """Beams repeat their source, which is read once."""
    distinct = list(dict.fromkeys(map(tuple, sources)))
    memory = model.encode(padded(distinct, model.device))
    copies = [distinct.index(tuple(source)) for source in sources]
    return padded(sources, model.device), memory[copies]


class Decoder:
    """Holds left-padded rows, and in `logits` the prediction for each row's next token.

    When the model's context is full, it starts again from the newer half of each row. If the model
    `answers`, what it writes is a second segment. Given an encoded `source`, the prompts open its
    decoder. It writes only the `allowed` tokens.
    """

    def __init__(
        self,
        model: NativeModel,
        prompts: Prompts,
        allowed: range,
        new_tokens: int,
        answers: bool = False,
        source: Source | None = None,
    ) -> None:
        self._model, self._allowed, self._new_tokens = model, allowed, new_tokens
        self.prompts = prompts
        width, device = max(map(len, prompts)), model.device
        padding = [width - len(prompt) for prompt in prompts]
        rows = [[0] * pad + list(prompt) for pad, prompt in zip(padding, prompts, strict=True)]
        self._tokens = torch.tensor(rows, device=device)
        self._real = torch.arange(width, device=device) >= torch.tensor(padding).to(device)[:, None]
        self._answers, self._written = answers, 0
        self._source = source
        self._restart(model.arch.max_positions)

    def _restart(self, keep: int) -> None:
        self._tokens, self._real = self._tokens[:, -keep:], self._real[:, -keep:]
        arch, length = self._model.arch, self._tokens.shape[1]
        capacity = min(length + self._new_tokens, arch.max_positions)
        depth = arch.decoder_layers or arch.layers * (arch.encoder == "transformer")
        self._cache = [LayerCache(capacity) for _ in range(depth)]
        self._predict(length)

    def _segments(self) -> Tensor:
        length = self._tokens.shape[1]
        written = torch.arange(length, device=self._real.device) >= length - self._written
        return (written & self._answers).long().expand_as(self._tokens)

    def _mask(self, new: int, segments: Tensor) -> Tensor | None:
        length, prefixed = self._tokens.shape[1], self._model.arch.mask == "causal_with_prefix"
        if new == length and not prefixed and self._real.all():
            return None  # a long prompt's mask would be far larger than its keys
        keys = torch.arange(length, device=self._tokens.device)
        queries = keys[-new:, None]
        visible = (keys <= queries) | (segments[0] == 0) if prefixed else keys <= queries
        # Padding sees itself, since a row of attention with nothing to see is not defined.
        return (visible & self._real[:, None, None]) | (keys == queries)

    def _cached_state(self, new: int) -> Tensor:
        model, segments = self._model, self._segments()
        mask = self._mask(new, segments)
        positions = (self._real.cumsum(1) - 1).clamp(min=0)[:, -new:]
        tokens, segments = self._tokens[:, -new:], segments[:, -new:]
        rows = SequenceBatch(tokens, segments=segments, positions=positions, mask=mask)
        if self._source:
            return model.decode(rows, *self._source, self._cache)[:, -1]
        return model.encode(rows, self._cache)[:, -1]

    def _reread_state(self) -> Tensor:
        """Recurrent and convolutional encoders have no keys, and want their padding last."""
        lengths, width = self._real.sum(1), self._tokens.shape[1]
        order = (torch.arange(width, device=lengths.device) - lengths[:, None]) % width
        tokens, segments = self._tokens.gather(1, order), self._segments().gather(1, order)
        rows = SequenceBatch(tokens, lengths, segments=segments)
        return pool(self._model.encode(rows), rows, "last")

    def _predict(self, new: int) -> None:
        state = self._cached_state(new) if self._cache else self._reread_state()
        logits = self._model.heads["lm"](state, self._model.active_kernels)
        self.logits: Tensor = logits[:, : self._allowed.stop]
        self.logits[:, : self._allowed.start] = -torch.inf

    def append(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Give each row its next token, after replacing it with the row `parents` names."""
        if parents is not None:
            self._tokens, self._real = self._tokens[parents], self._real[parents]
            for layer in self._cache:
                layer.select(parents)
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        self._real = torch.cat([self._real, torch.ones_like(self._real[:, :1])], dim=1)
        self._written += 1
        if self._tokens.shape[1] > (limit := self._model.arch.max_positions):
            self._restart(max(1, limit // 2))
        else:
            self._predict(1)
