"""A whole model: embedding, encoder, decoder and heads, composed from an Architecture."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase, Returns, WeightReader
from pretrainer.models.head_weights import HeadWeight
from pretrainer.models.init import initial_weight, rate_scale, role
from pretrainer.nn.attention import AttentionArgs
from pretrainer.nn.config import POOLING_HEADS, PREDICTIONS, TASK_HEADS, Head, Kernels
from pretrainer.nn.embedding import Embedding
from pretrainer.nn.gated_cnn import GatedCnn
from pretrainer.nn.heads import (
    ClassHead,
    ClassHeads,
    ContrastiveHead,
    TokenHead,
    VocabularyHead,
    pool,
)
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.loss import Score, plain_score
from pretrainer.nn.masks import padding_mask
from pretrainer.nn.patches import PatchEmbedding, WordPatchEmbedding
from pretrainer.nn.recurrent import Recurrent
from pretrainer.nn.sequence_batch import SequenceBatch, pad
from pretrainer.nn.speech import SpeechEmbedding
from pretrainer.nn.transformer import Block, Transformer
from pretrainer.optim.optimizer import ParamGroup

Cache = Sequence[LayerCache] | None
_HEADS: dict[str, Any] = {"clr": ContrastiveHead}
_HEADS |= dict.fromkeys(("sp", "cls", "choice"), ClassHead) | {"tag": TokenHead, "span": TokenHead}


def _head(arch: Architecture, kind: Head) -> nn.Module:
    several = kind == "cls" and arch.head.label_groups
    return (ClassHeads if several else _HEADS.get(kind, VocabularyHead))(arch, kind)


def _embedding(arch: Architecture) -> Any:
    if arch.embedding.patches:
        return WordPatchEmbedding(arch) if arch.vocab_size else PatchEmbedding(arch)
    return SpeechEmbedding(arch) if arch.embedding.speech else Embedding(arch)


def _encoder(arch: Architecture) -> nn.Module:
    return {"transformer": Transformer, "gatedcnn": GatedCnn}.get(arch.encoder, Recurrent)(arch)


def _media(batch: Batch) -> Tensor | None:
    """Pixels travel as bytes, and are normalised here."""
    if "pixels.scale" in batch:
        return torch.addcmul(batch["pixels.shift"], batch["pixels"].float(), batch["pixels.scale"])
    return batch.get("pixels", batch.get("frames"))


def sequence_batch(batch: Batch, name: str = "inputs") -> SequenceBatch:
    """Gather one of a batch's sequences, with what is known of its layout."""
    extras = ("segments", "positions", "documents") if name == "inputs" else ()
    layout = {key: batch.get(f"{name}.{key}") for key in ("lengths", "indices")}
    if name == ("pair_inputs" if "pair_inputs" in batch else "inputs"):
        layout |= {"media": _media(batch), "frames": batch.get("frames.lengths")}
    return SequenceBatch(batch[name], **layout, **{key: batch.get(key) for key in extras})


def where_asked(values: Tensor, batch: Batch) -> Tensor:
    """Keep each row's one position that the batch asks about, if it does."""
    if "asked" not in batch:
        return values
    return values.take_along_dim(batch["asked"][:, None, None], 1)[:, 0]


class NativeModel(ModelBase):
    """Our own. `models.build` makes one."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.passes_on = False  # whether it is a stage of a pipeline, and not the last
        self.embedding = _embedding(arch)
        self.encoder = _encoder(arch)
        if arch.decoder_layers:
            self.target_embedding = Embedding(arch, target=True)
            self.decoder = Transformer(arch, decodes=True)
        if arch.second:
            parts = {"embedding": _embedding(arch.second), "encoder": _encoder(arch.second)}
            self.second = nn.ModuleDict(parts)
        self.heads: Any = nn.ModuleDict({kind: _head(arch, kind) for kind in arch.head.kinds})
        self._tie()
        self.adapt()
        self.set_kernels(Kernels(loss="chunked"))

    def _tie(self) -> None:
        arch = self.arch
        table: Any = getattr(self.embedding, "tokens", None)
        if arch.decoder_layers:
            if arch.embedding.shared and table:
                self.target_embedding.tokens.weight = table.weight
            table = self.target_embedding.tokens
        for head in self.heads.values():
            if arch.head.tied and isinstance(head, VocabularyHead):
                head.weight = cast(nn.Parameter, table.weight)
        both = {"mlm", "cls"} <= set(arch.head.kinds)
        if both and arch.head.classifier == "transform" and arch.embedding_size == arch.hidden_size:
            self.heads["cls"].transform = self.heads["mlm"].transform

    def set_kernels(self, kernels: Kernels) -> None:
        """Choose the code paths. Evaluation sees many shapes, so it is never compiled."""
        self.kernels = kernels
        attention = "native" if kernels.attention == "native" else "sdpa"
        self._eval_kernels = kernels.replace(compile=False, attention=attention, recompute=False)

    @property
    def active_kernels(self) -> Kernels:
        return self.kernels if self.training else self._eval_kernels

    def encode(
        self, rows: SequenceBatch, cache: Cache = None, second: bool = False, pooled: bool = False
    ) -> Tensor:
        """Return the states in the layout of `rows`, or at least those that will be `pooled`."""
        stream: Any = self.second if second and self.arch.second else self
        kept, kernels = (cache,) if cache else (), self.active_kernels
        hidden, arch = (
            stream.embedding(rows, kernels),
            (second and self.arch.second) or self.arch,
        )
        if pooled and arch.head.pooling == "first" and arch.encoder == "transformer":
            return stream.encoder(hidden, rows, kernels, first_only=True)
        return stream.encoder(hidden, rows, kernels, *kept)

    def decode(
        self, rows: SequenceBatch, source: SequenceBatch, memory: Tensor, cache: Cache = None
    ) -> Tensor:
        view = AttentionArgs(
            False, padding_mask(source), None, None, rows.unpadded, source.unpadded, memory
        )
        kernels = self.active_kernels
        return self.decoder(self.target_embedding(rows, kernels), rows, kernels, cache, view)

    def forward(
        self, batch: Batch, smoothing: float = 0.0, returns: Returns = "scores"
    ) -> dict[str, Any]:
        rows = sequence_batch(batch)
        hidden = self._encoded(batch, rows, returns)
        if self.passes_on:
            return {"hidden": hidden}
        if self.arch.decoder_layers:
            source, rows = rows, sequence_batch(batch, "decoder_inputs")
            hidden = self.decode(rows, source, hidden)
        hidden, results = pad(hidden, rows.unpadded), dict[str, Any]()
        if returns == "states":
            return {"states": hidden}
        for kind, head in self.heads.items():
            if isinstance(head, TokenHead):
                results |= self._tags(kind, hidden)
            elif isinstance(head, VocabularyHead):
                results |= self._words(kind, hidden, batch, smoothing, returns)
            else:
                pooled = pool(hidden, rows, self.arch.head.pooling)
                results[kind] = self._whole_rows(head, pooled, batch, smoothing, returns)
        return results

    def _encoded(self, batch: Batch, rows: SequenceBatch, returns: Returns) -> Tensor:
        """Run the encoder, whose last block may leave out the states that no head reads."""
        arch, kernels = self.arch, self.active_kernels
        if "hidden" in batch:
            return self.encoder(batch["hidden"], rows, kernels)
        if returns == "states" or self.passes_on or arch.decoder_layers:
            return self.encode(rows)
        if returns != "logits" and (wanted := self._wanted(batch, rows)) is not None:
            return self.encoder(self.embedding(rows, kernels), rows, kernels, wanted=wanted)
        return self.encode(rows, pooled=set(arch.head.kinds) <= {"sp", *POOLING_HEADS})

    def _tags(self, kind: Head, hidden: Tensor) -> dict[str, Tensor]:
        head = self.heads[kind]
        results: dict[str, Tensor] = {kind: head(hidden, self.active_kernels)}
        if head.transitions is not None:  # a copy, since a sharded one is gathered only now
            results["transitions"] = head.transitions.clone()
        return results

    def _whole_rows(
        self, head: nn.Module, pooled: Tensor, batch: Batch, smoothing: float, returns: Returns
    ) -> Any:
        if isinstance(head, ContrastiveHead):
            return head(pooled, self._pooled_pair(batch))
        logits = head(pooled, self.active_kernels, self._pooled_pair(batch))
        return logits if returns == "logits" else plain_score(logits, batch["class"], smoothing)

    def _words(
        self, kind: Head, hidden: Tensor, batch: Batch, smoothing: float, returns: Returns
    ) -> dict[str, Any]:
        head, results = self.heads[kind], dict[str, Any]()
        halves = hidden.chunk(2, dim=-1) if kind == "bilm" else [hidden]
        for (name, key), states in zip(PREDICTIONS[kind].items(), halves, strict=True):
            if returns == "log_probs":
                results[name] = self._by_row(head, states, batch, key)
            elif returns == "scores":
                results[name] = self._score(head, states, batch, key, smoothing)
            else:
                results[name] = head(where_asked(states, batch), self.active_kernels)
        return results

    def _wanted(self, batch: Batch, rows: SequenceBatch) -> Tensor | None:
        """Return where the heads read the encoder, if its last block may leave out the rest."""
        arch, places = self.arch, batch.get("labels.indices")
        pooling = set(arch.head.kinds) - {"lm", "mlm"}
        fits = not pooling or (pooling <= {"sp", "cls"} and arch.head.pooling == "first")
        fits &= arch.encoder == "transformer" and not arch.mean_first
        fits &= not self.active_kernels.compile  # which needs one shape
        if places is None or not len(places) or not fits:
            return None
        if pooling:
            count, length = rows.tokens.shape
            places = torch.cat([places, torch.arange(count, device=places.device) * length])
        return places if rows.indices is None else torch.searchsorted(rows.indices, places)

    def _pooled_pair(self, batch: Batch) -> Tensor | None:
        if not self.arch.dual:
            return None
        rows = sequence_batch(batch, "pair_inputs")
        hidden = pad(self.encode(rows, second=True, pooled=True), rows.unpadded)
        return pool(hidden, rows, (self.arch.second or self.arch).head.pooling)

    def _score(
        self, head: nn.Module, states: Tensor, batch: Batch, key: str, smoothing: float
    ) -> Score:
        """The head runs on the scored positions alone, if the batch lists them."""
        states, labels = states.flatten(0, 1), batch[key].flatten()
        if (places := batch.get(f"{key}.indices")) is not None:
            states, labels = states.index_select(0, places), labels[places]
        return head(states, self.active_kernels, labels, smoothing, steady=places is None)

    def _by_row(self, head: VocabularyHead, states: Tensor, batch: Batch, key: str) -> Tensor:
        states, labels = states.flatten(0, 1), batch[key].flatten()
        places = batch.get(f"{key}.indices", torch.arange(len(labels), device=labels.device))
        each = head.log_probs(states.index_select(0, places), labels[places], self.active_kernels)
        return each.new_zeros(len(labels)).index_copy(0, places, each).view_as(batch[key]).sum(1)

    def blocks(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Block)}

    def vocab_parameters(self) -> list[str]:
        heads = (name for name, head in self.heads.items() if isinstance(head, VocabularyHead))
        ends = (".tokens.weight", *(f"heads.{x}.{y}" for x in heads for y in ("weight", "bias")))
        return [name for name, _ in self.named_parameters() if name.endswith(ends)]

    def embedding_parameters(self) -> list[str]:
        blocks = ("embedding.", "target_embedding.", "second.embedding.")
        return [name for name, _ in self.named_parameters() if name.startswith(blocks)]

    def in_task_head(self, name: str) -> bool:
        return HeadWeight.named(name).head in ("sp", *TASK_HEADS)

    def param_group(self, name: str, weight: Tensor) -> tuple[ParamGroup, float]:
        return role(name, weight), rate_scale(self.arch, name, weight)

    def init_weights(self, seed: int) -> WeightReader:
        likes = self.weights()
        return lambda name: initial_weight(self.arch, name, likes[name], seed)

    def match_parameters(self, heir: ModelBase) -> dict[str, str]:
        first = {id(weight): name for name, weight in self.named_parameters()}
        old, found, tables = (
            dict(self.named_parameters(remove_duplicate=False)),
            {},
            heir.vocab_parameters(),
        )
        parts = {name: HeadWeight.named(name) for name in old}
        for name, (head, part, _) in parts.items():
            if part == "scorer" and self.arch.head_outputs(head) != heir.arch.head_outputs(head):
                del old[name]
        for name, like in heir.named_parameters():
            names, own = [name, name.removeprefix("second.")], HeadWeight.named(name)
            if own.part in ("pooler", "transform"):  # as in `transformers`, any old head's serves
                names += [other for other, theirs in parts.items() if theirs[1:] == own[1:]]
            same = slice(name in tables, None)  # a table may gain rows
            if alike := [
                old[x] for x in names if x in old and old[x].shape[same] == like.shape[same]
            ]:
                found[name] = first[id(alike[0])]
        return found
