"""Runs a native model one token at a time over a batch of prompts, with a KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pretrainer.models.model import NativeModel
from pretrainer.nn.heads import pool
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.sequence_batch import SequenceBatch

Prompts = Sequence[Sequence[int]]
Source = tuple[SequenceBatch, Tensor]  # an encoder's input, and its last hidden states


def pad_prompts(rows: Prompts, device: torch.device) -> SequenceBatch:
    """Pad lists of token ids on the right, into one batch."""
    lengths = [len(row) for row in rows]
    max_length = max(lengths)
    tokens = [[*row, *[0] * (max_length - len(row))] for row in rows]
    return SequenceBatch(torch.tensor(tokens, device=device), torch.tensor(lengths, device=device))


def encode_sources(model: NativeModel, sources: Prompts) -> Source:
    """Run the encoder. Beams repeat their source, so each distinct one is encoded only once."""
    distinct = list(dict.fromkeys(map(tuple, sources)))
    memory = model.encode(pad_prompts(distinct, model.device))
    copies = [distinct.index(tuple(source)) for source in sources]
    return pad_prompts(sources, model.device), memory[copies]


class DecodeState:
    """The state of generation for a batch. `logits` predicts each row's next token.

    Rows are padded on the left. When the context is full, generation restarts from the newer half
    of each row. With `answers`, the generated tokens are segment 1, as a prefix LM expects. Given
    an encoded `source`, the prompts begin the decoder's input. Only `allowed` ids are generated.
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
        self._model = model
        self._allowed = allowed
        self._new_tokens = new_tokens
        self.prompts = prompts
        max_length = max(map(len, prompts))
        device = model.device
        padding = [max_length - len(prompt) for prompt in prompts]
        rows = [[0] * pad + list(prompt) for pad, prompt in zip(padding, prompts, strict=True)]
        self._tokens = torch.tensor(rows, device=device)
        self._real = (
            torch.arange(max_length, device=device) >= torch.tensor(padding).to(device)[:, None]
        )
        self._answers = answers
        self._num_generated = 0
        self._source = source
        self._restart(model.arch.max_positions)

    def _restart(self, keep: int) -> None:
        """Keep the last `keep` tokens of each row, and fill a new KV cache from them."""
        self._tokens, self._real = self._tokens[:, -keep:], self._real[:, -keep:]
        arch = self._model.arch
        length = self._tokens.shape[1]
        capacity = min(length + self._new_tokens, arch.max_positions)
        depth = arch.decoder_layers or (arch.layers if arch.encoder == "transformer" else 0)
        self._cache = [LayerCache(capacity) for _ in range(depth)]
        self._predict(length)

    def _segments(self) -> Tensor:
        length = self._tokens.shape[1]
        generated = torch.arange(length, device=self._real.device) >= length - self._num_generated
        return (generated & self._answers).long().expand_as(self._tokens)

    def _mask(self, new: int, segments: Tensor) -> Tensor | None:
        """Return the attention mask of the last `new` tokens, or None if it is plainly causal."""
        length = self._tokens.shape[1]
        prefixed = self._model.arch.mask == "causal_with_prefix"
        if new == length and not prefixed and self._real.all():
            return None  # a long prompt's mask would be far larger than its keys
        keys = torch.arange(length, device=self._tokens.device)
        queries = keys[-new:, None]
        visible = keys <= queries
        if prefixed:
            visible = visible | (segments[0] == 0)
        # Padding sees itself, since a row of attention with nothing to see is not defined.
        return (visible & self._real[:, None, None]) | (keys == queries)

    def _cached_state(self, new: int) -> Tensor:
        """Add the last `new` tokens to the KV cache, and return the last hidden state."""
        model = self._model
        segments = self._segments()
        mask = self._mask(new, segments)
        positions = (self._real.cumsum(1) - 1).clamp(min=0)[:, -new:]
        tokens, segments = self._tokens[:, -new:], segments[:, -new:]
        rows = SequenceBatch(tokens, segments=segments, positions=positions, mask=mask)
        if self._source:
            return model.decode(rows, *self._source, self._cache)[:, -1]
        return model.encode(rows, self._cache)[:, -1]

    def _uncached_state(self) -> Tensor:
        """Encode the whole rows again, right-padded, since RNNs and CNNs have no KV cache."""
        lengths = self._real.sum(1)
        max_length = self._tokens.shape[1]
        order = (torch.arange(max_length, device=lengths.device) - lengths[:, None]) % max_length
        tokens, segments = self._tokens.gather(1, order), self._segments().gather(1, order)
        rows = SequenceBatch(tokens, lengths, segments=segments)
        return pool(self._model.encode(rows), rows, "last")

    def _predict(self, new: int) -> None:
        state = self._cached_state(new) if self._cache else self._uncached_state()
        logits = self._model.heads["lm"](state)
        self.logits: Tensor = logits[:, : self._allowed.stop]
        self.logits[:, : self._allowed.start] = -torch.inf

    def append(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Append a token to each row. For beam search, row `i` first becomes row `parents[i]`."""
        if parents is not None:
            self._tokens, self._real = self._tokens[parents], self._real[parents]
            for layer in self._cache:
                layer.reorder(parents)
        self._tokens = torch.cat([self._tokens, tokens[:, None]], dim=1)
        self._real = torch.cat([self._real, torch.ones_like(self._real[:, :1])], dim=1)
        self._num_generated += 1
        if self._tokens.shape[1] > (limit := self._model.arch.max_positions):
            self._restart(max(1, limit // 2))
        else:
            self._predict(1)
