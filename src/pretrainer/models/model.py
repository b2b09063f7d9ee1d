"""A whole model: embedding, encoder, decoder and heads, composed from an Architecture."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.models.init import initial_weight
from pretrainer.nn.attention import View
from pretrainer.nn.cache import LayerCache
from pretrainer.nn.config import PREDICTIONS, Architecture, Kernels
from pretrainer.nn.convolution import GatedCnn
from pretrainer.nn.embedding import Embedding
from pretrainer.nn.heads import ClassHead, VocabularyHead, pool
from pretrainer.nn.loss import Score, plain_score
from pretrainer.nn.masks import padding_mask
from pretrainer.nn.recurrent import Recurrent
from pretrainer.nn.rows import Rows, restore
from pretrainer.nn.transformer import Transformer

Batch = Mapping[str, Tensor]
Reader = Callable[[str], Tensor]  # gives a whole weight by its name
Cache = Sequence[LayerCache] | None
# A new head starts from the like part of an old one, as it does in `transformers`.
_INHERITED = {"cls.dense": "sp.dense", "sp.dense": "cls.dense", "cls.transform": "mlm.transform"}


def _encoder(shape: Architecture) -> nn.Module:
    return {"transformer": Transformer, "gatedcnn": GatedCnn}.get(shape.encoder, Recurrent)(shape)


def rows_of(batch: Batch, name: str = "inputs") -> Rows:
    """Gather one of a batch's sequences, with what is known of its layout."""
    extras = ("segments", "positions", "documents") if name == "inputs" else ()
    layout = {key: batch.get(f"{name}.{key}") for key in ("lengths", "places")}
    return Rows(batch[name], **layout, **{key: batch.get(key) for key in extras})


class Model(nn.Module):
    """Build one with `initialized` or `allocate`."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.passes_on = False  # whether it is a stage of a pipeline, and not the last
        self.computes_on: torch.device | None = None  # if its weights may rest elsewhere
        self.embedding = Embedding(shape)
        self.encoder = _encoder(shape)
        if shape.decoder_layers:
            self.target_embedding = Embedding(shape, target=True)
            self.decoder = Transformer(shape, decodes=True)
        if shape.second:
            parts = {"embedding": Embedding(shape.second), "encoder": _encoder(shape.second)}
            self.second = nn.ModuleDict(parts)
        self.heads: Any = nn.ModuleDict(
            {
                kind: (ClassHead if kind in ("sp", "cls") else VocabularyHead)(shape, kind)
                for kind in shape.targets
            }
        )
        self._tie()
        self.use(Kernels(loss="chunked"))

    def _tie(self) -> None:
        shape, table = self.shape, self.embedding.tokens
        if shape.decoder_layers:
            if shape.share_embedding:
                self.target_embedding.tokens.weight = table.weight
            table = self.target_embedding.tokens
        for head in self.heads.values():
            if shape.tie_embeddings and isinstance(head, VocabularyHead):
                head.weight = cast(nn.Parameter, table.weight)
        both = {"mlm", "cls"} <= set(shape.targets)
        if both and shape.classifier == "transform" and shape.table_width == shape.width:
            self.heads["cls"].transform = self.heads["mlm"].transform

    def use(self, kernels: Kernels) -> None:
        """Choose the code paths. Evaluation sees many shapes, so it is never compiled."""
        self.kernels = kernels
        self._eval_kernels = kernels.replace(compile=False, attention="sdpa", recompute=False)

    @property
    def active_kernels(self) -> Kernels:
        return self.kernels if self.training else self._eval_kernels

    def encode(self, rows: Rows, cache: Cache = None, second: bool = False) -> Tensor:
        """Return the encoder's states, in the layout of `rows`."""
        stream: Any = self.second if second and self.shape.second else self
        kept = (cache,) if cache else ()
        return stream.encoder(stream.embedding(rows), rows, self.active_kernels, *kept)

    def decode(self, rows: Rows, source: Rows, memory: Tensor, cache: Cache = None) -> Tensor:
        view = View(False, padding_mask(source), None, None, rows.unpadded, source.unpadded, memory)
        return self.decoder(self.target_embedding(rows), rows, self.active_kernels, cache, view)

    def forward(self, batch: Batch, smoothing: float = 0.0, scored: bool = True) -> dict[str, Any]:
        """Return each prediction's Score on its labels or, unless `scored`, its logits."""
        rows, kernels = rows_of(batch), self.active_kernels
        hidden = (
            self.encoder(batch["hidden"], rows, kernels) if "hidden" in batch else self.encode(rows)
        )
        if self.passes_on:
            return {"hidden": hidden}
        if self.shape.decoder_layers:
            source, rows = rows, rows_of(batch, "decoder_inputs")
            hidden = self.decode(rows, source, hidden)
        hidden, results = restore(hidden, rows.unpadded), {}
        for kind, head in self.heads.items():
            if isinstance(head, ClassHead):
                pooled = pool(hidden, rows, self.shape.pooling)
                logits = head(pooled, kernels, self._pooled_pair(batch))
                results[kind] = plain_score(logits, batch["class"], smoothing) if scored else logits
                continue
            halves = hidden.chunk(2, dim=-1) if kind == "bilm" else [hidden]
            for (name, key), states in zip(PREDICTIONS[kind].items(), halves, strict=True):
                if scored:
                    results[name] = self._score(head, states, batch, key, smoothing)
                else:
                    results[name] = head(states, kernels)
        return results

    def _pooled_pair(self, batch: Batch) -> Tensor | None:
        if not self.shape.dual:
            return None
        rows = rows_of(batch, "pair_inputs")
        hidden = restore(self.encode(rows, second=True), rows.unpadded)
        return pool(hidden, rows, (self.shape.second or self.shape).pooling)

    def _score(
        self, head: nn.Module, states: Tensor, batch: Batch, key: str, smoothing: float
    ) -> Score:
        """The head runs on the scored positions alone, if the batch lists them."""
        states, labels = states.flatten(0, 1), batch[key].flatten()
        if (places := batch.get(f"{key}.places")) is not None:
            states, labels = states.index_select(0, places), labels[places]
        return head(states, self.active_kernels, labels, smoothing, steady=places is None)

    @classmethod
    def outline(cls, shape: Architecture) -> Self:
        """Return a model on the meta device, whose weights have only names and shapes."""
        with torch.device("meta"):
            return cls(shape)

    @classmethod
    def allocate(cls, shape: Architecture, device: torch.device | str = "cpu") -> Self:
        """Return a model whose weights are unset, for the caller to load."""
        model = cls.outline(shape)
        model.to_empty(device=device)
        model._tie()
        return model

    @classmethod
    def initialized(
        cls, shape: Architecture, seed: int, device: torch.device | str = "cpu"
    ) -> Self:
        model = cls.allocate(shape, device)
        for name, weight in model.weights().items():
            weight.copy_(initial_weight(shape, name, weight, seed))
        return model

    def heirs(self, shape: Architecture) -> dict[str, str]:
        """Map each weight of a model of `shape` to the one here that it starts from, if any."""
        first = {id(weight): name for name, weight in self.named_parameters()}
        old, found = dict(self.named_parameters(remove_duplicate=False)), {}
        if shape.labels != self.shape.labels:
            old = {name: old[name] for name in old if not name.startswith("heads.cls.output")}
        for name, like in self.outline(shape).named_parameters():
            names = [name, *(name.replace(new, former) for new, former in _INHERITED.items())]
            if alike := [old[key] for key in names if key in old and old[key].shape == like.shape]:
                found[name] = first[id(alike[0])]
        return found

    def reconfigured(self, shape: Architecture, seed: int) -> Self:
        """Return a model with these very weights, other settings, and any new heads it needs."""
        model, old, heirs, weights = self.outline(shape), self.weights(), self.heirs(shape), {}
        for name, like in model.weights().items():
            drawn = old[heirs[name]] if name in heirs else initial_weight(shape, name, like, seed)
            weights[name] = drawn.to(self.device)
        model.load_state_dict(weights, strict=False, assign=True)
        model._tie()
        return model

    @property
    def device(self) -> torch.device:
        return self.computes_on or self.embedding.tokens.weight.device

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

    def weights(self) -> dict[str, Tensor]:
        """Every parameter by name; a tied one appears once."""
        return {name: parameter.detach() for name, parameter in self.named_parameters()}

    def checked(self, weights: Mapping[str, Tensor]) -> Reader:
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
