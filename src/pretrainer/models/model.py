"""The native model: embeddings, an encoder, a decoder and heads, built from an `Architecture`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase, Returns, SliceReader
from pretrainer.models.head_weights import HeadWeight
from pretrainer.models.init import initial_weight, lr_scale
from pretrainer.nn.block import Block
from pretrainer.nn.config import POOLING_HEADS, PREDICTIONS, TASK_HEADS, Head, Kernels
from pretrainer.nn.distillation_loss import LazyLogits, SoftTargets
from pretrainer.nn.embedding import Embedding
from pretrainer.nn.gated_cnn import GatedCnn
from pretrainer.nn.heads import ContrastiveHead, TokenHead, VocabularyHead, build_head, pool
from pretrainer.nn.kernels import set_kernels
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.linear import Linear
from pretrainer.nn.loss import ClassSample, Score, cross_entropy_score
from pretrainer.nn.moe.balancing import ExpertBalancer
from pretrainer.nn.moe.layer import Experts
from pretrainer.nn.param_spec import ParamSpec, find_param_spec
from pretrainer.nn.patches import PatchEmbedding, WordPatchEmbedding
from pretrainer.nn.recurrent import Recurrent
from pretrainer.nn.sequence_batch import DocumentLimits, SequenceBatch, pad
from pretrainer.nn.speech import SpeechEmbedding
from pretrainer.nn.transformer import Transformer
from pretrainer.parallel.shard_spec import Slices

if TYPE_CHECKING:  # it imports DTensor, which takes a second
    from pretrainer.nn.sequence_parallel import SequenceSplit

Cache = Sequence[LayerCache] | None


def _build_embedding(arch: Architecture) -> Any:
    config = arch.input_config()
    if arch.embedding.patches:
        return WordPatchEmbedding(config) if arch.vocab_size else PatchEmbedding(config)
    return SpeechEmbedding(config) if arch.embedding.speech else Embedding(config)


def _media(batch: Batch) -> Tensor | None:
    """Return a batch's pixels or audio frames. Pixels arrive as bytes, and are normalised here."""
    if "pixels.scale" in batch:
        return torch.addcmul(batch["pixels.shift"], batch["pixels"].float(), batch["pixels.scale"])
    return batch.get("pixels", batch.get("frames"))


def sequence_batch(batch: Batch, name: str = "inputs") -> SequenceBatch:
    """Collect the tokens `batch[name]` and the arrays that describe them."""
    fields: dict[str, Any] = {key: batch.get(f"{name}.{key}") for key in ("lengths", "indices")}
    if name == "inputs":
        fields |= {key: batch.get(key) for key in ("segments", "positions", "documents")}
        if "documents.limits" in batch:
            fields["document_limits"] = DocumentLimits(*batch["documents.limits"].shape[:2])
    if name == ("pair_inputs" if "pair_inputs" in batch else "inputs"):
        fields |= {"media": _media(batch), "frame_lengths": batch.get("frames.lengths")}
    return SequenceBatch(batch[name], **fields, idle="idle" in batch)


def select_asked(values: Tensor, batch: Batch) -> Tensor:
    """Keep only the position `batch["asked"]` of each row, if the batch has that key."""
    if "asked" not in batch:
        return values
    return values.take_along_dim(batch["asked"][:, None, None], 1)[:, 0]


class NativeModel(ModelBase):
    """A model made of the layers in `pretrainer.nn`. Use `models.build` to create one."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.returns_hidden = False  # true on every pipeline stage but the last
        self.sequence_split: SequenceSplit | None = None  # under tensor or context parallelism
        self.balancer: ExpertBalancer | None = None
        if arch.moe.num_experts:
            self.balancer = ExpertBalancer(arch.moe, arch.sparse_layers)
        self.embedding = _build_embedding(arch)
        self.encoder = self._build_encoder(arch)
        if arch.decoder_layers:
            self.target_embedding = Embedding(arch.input_config(decoder=True))
            self.decoder = Transformer(arch.stack_config(decoder=True))
        if arch.second:
            self.second = nn.ModuleDict({"embedding": _build_embedding(arch.second)})
            self.second["encoder"] = self._build_encoder(arch.second)
        heads: dict[str, nn.Module] = {
            kind: build_head(arch.output_config(kind)) for kind in arch.head.kinds
        }
        self.heads: Any = nn.ModuleDict(heads)
        self._tie_weights()
        self.prepare_finetuning()
        self.set_kernels(Kernels(loss="chunked"))

    def _build_encoder(self, arch: Architecture) -> nn.Module:
        if arch.encoder == "transformer":
            return Transformer(arch.stack_config(), self.balancer)
        if arch.encoder == "gatedcnn":
            return GatedCnn(arch.cnn, arch.embedding_size, arch.hidden_size, arch.layers)
        return Recurrent(arch.recurrent_config())

    def _tie_weights(self) -> None:
        arch = self.arch
        tokens: Any = getattr(self.embedding, "tokens", None)
        if arch.decoder_layers:
            if arch.embedding.shared and tokens:
                self.target_embedding.tokens.weight = tokens.weight
            tokens = self.target_embedding.tokens
        for head in self.heads.values():
            if arch.head.tied and isinstance(head, VocabularyHead):
                head.weight = cast(nn.Parameter, tokens.weight)
        both = {"mlm", "cls"} <= set(arch.head.kinds)
        if both and arch.head.classifier == "transform" and arch.embedding_size == arch.hidden_size:
            self.heads["cls"].transform = self.heads["mlm"].transform

    def set_kernels(self, kernels: Kernels) -> None:
        self.kernels = kernels
        set_kernels(self, kernels)

    def encode(
        self,
        sequences: SequenceBatch,
        cache: Cache = None,
        second: bool = False,
        pooled: bool = False,
    ) -> Tensor:
        """Return the encoder's last hidden states, unpadded if `sequences` is.

        `second` picks a dual encoder's second encoder. With `pooled`, the states that pooling does
        not read may be left out.
        """
        stream: Any = self
        arch = self.arch
        if second and arch.second:
            stream, arch = self.second, arch.second
        hidden = stream.embedding(sequences)
        if arch.encoder != "transformer":
            return stream.encoder(hidden, sequences)
        first_only = pooled and arch.head.pooling == "first" and not self.balancer
        return stream.encoder(hidden, sequences, cache, first_only=first_only)

    def decode(
        self, sequences: SequenceBatch, source: SequenceBatch, memory: Tensor, cache: Cache = None
    ) -> Tensor:
        """Return the decoder's last hidden states. `memory` is the encoded `source`."""
        cross_args = self.decoder.cross_attention_args(sequences, source, memory, bool(cache))
        return self.decoder(self.target_embedding(sequences), sequences, cache, cross_args)

    def masked_logits(self, sequences: SequenceBatch, masked: Tensor) -> Tensor:
        return self.heads["mlm"](self.encode(sequences)[masked])

    def lazy_logits(self, batch: Batch) -> LazyLogits:
        states, head = self(batch, returns="states")["states"], self.heads["lm"]
        if hasattr(head, "unshard"):  # FSDP all-gathers a head only when it is called
            head.unshard()
        return head.lazy_logits(states.flatten(0, 1))

    def forward(
        self,
        batch: Batch,
        smoothing: float = 0.0,
        returns: Returns = "scores",
        targets: SoftTargets | None = None,
    ) -> dict[str, Any]:
        sequences = sequence_batch(batch)
        hidden = self._run_encoder(batch, sequences, returns)
        if self.returns_hidden:
            return {"hidden": hidden}
        if split := self.sequence_split:
            is_sum_over_tokens = returns in ("scores", "log_probs") and set(self.heads) == {"lm"}
            if split.cp_mesh is not None and is_sum_over_tokens:
                return self._score_context_slice(split, hidden, batch, smoothing, returns)
            hidden = split.gather_sequence(hidden, sequences.tokens.shape[1])
            sequences = replace(sequences, indices=None)
        if self.arch.decoder_layers:
            source, sequences = sequences, sequence_batch(batch, "decoder_inputs")
            hidden = self.decode(sequences, source, hidden)
        hidden = pad(hidden, sequences.unpadded)
        if returns == "states":
            return {"states": hidden}
        results: dict[str, Any] = {}
        for kind, head in self.heads.items():
            if isinstance(head, TokenHead):
                results[kind] = head(hidden)
                if head.transitions is not None:  # copied, since FSDP frees it after this pass
                    results["transitions"] = head.transitions.clone()
            elif isinstance(head, VocabularyHead):
                results |= self._run_vocab_head(kind, hidden, batch, smoothing, returns, targets)
            else:
                pooled = pool(hidden, sequences, self.arch.head.pooling)
                results[kind] = head(pooled, self._pooled_pair(batch))
                if returns != "logits" and not isinstance(head, ContrastiveHead):
                    results[kind] = cross_entropy_score(results[kind], batch["class"], smoothing)
        return results

    def _run_encoder(self, batch: Batch, sequences: SequenceBatch, returns: Returns) -> Tensor:
        """Run the encoder, whose last block may leave out the states that no head reads."""
        split = self.sequence_split
        if split:
            sequences = split.padded(sequences)
        if "hidden" in batch:  # from the previous pipeline stage
            return self.encoder(batch["hidden"], sequences)
        if split:
            return self.encoder(self.embedding(split.local(sequences)), sequences)
        if returns == "states" or self.returns_hidden or self.arch.decoder_layers:
            return self.encode(sequences)
        indices = None if returns == "logits" else self._head_indices(batch, sequences)
        if indices is not None:
            return self.encoder(self.embedding(sequences), sequences, output_indices=indices)
        return self.encode(sequences, pooled=set(self.arch.head.kinds) <= {"sp", *POOLING_HEADS})

    def _score_context_slice(
        self,
        split: "SequenceSplit",
        hidden: Tensor,
        batch: Batch,
        smoothing: float,
        returns: Returns,
    ) -> dict[str, Any]:
        """Score this context-parallel rank's tokens, and add the results of the other ranks."""
        hidden = split.gather_context_slice(hidden)
        labels = {key: values for key, values in batch.items() if key.startswith("classes")}
        labels["labels"] = split.context_labels(batch["labels"])
        ((name, local),) = self._run_vocab_head("lm", hidden, labels, smoothing, returns).items()
        if isinstance(local, Score):
            loss, correct = split.sum_over_context(torch.stack(local))
            return {name: Score(loss.clone(), correct.detach())}  # FSDP warns of views
        return {name: split.sum_over_context(local)}

    def _head_indices(self, batch: Batch, sequences: SequenceBatch) -> Tensor | None:
        """Return the indices of the states that the heads read, or None to compute all states."""
        arch, indices = self.arch, batch.get("labels.indices")
        if indices is None or not len(indices) or arch.encoder != "transformer" or arch.mean_first:
            return None
        if self.training and self.kernels.compile:  # a compiled block needs fixed shapes
            return None
        if self.balancer:  # the experts' loads count every token, under any layout
            return None
        if other_heads := set(arch.head.kinds) - {"lm", "mlm"}:
            if not other_heads <= {"sp", "cls"} or arch.head.pooling != "first":
                return None
            count, length = sequences.tokens.shape
            indices = torch.cat([indices, torch.arange(count, device=indices.device) * length])
        if sequences.indices is None:
            return indices
        return torch.searchsorted(sequences.indices, indices)

    def _pooled_pair(self, batch: Batch) -> Tensor | None:
        """Return the pooled vectors of a dual encoder's second input."""
        if not self.arch.dual:
            return None
        sequences = sequence_batch(batch, "pair_inputs")
        hidden = pad(self.encode(sequences, second=True, pooled=True), sequences.unpadded)
        return pool(hidden, sequences, (self.arch.second or self.arch).head.pooling)

    def _run_vocab_head(
        self,
        kind: Head,
        hidden: Tensor,
        batch: Batch,
        smoothing: float,
        returns: Returns,
        targets: SoftTargets | None = None,
    ) -> dict[str, Any]:
        head = self.heads[kind]
        directions = hidden.chunk(2, dim=-1) if kind == "bilm" else [hidden]
        results: dict[str, Any] = {}
        for (name, key), states in zip(PREDICTIONS[kind].items(), directions, strict=True):
            if returns == "log_probs":
                results[name] = _row_log_probs(head, states, batch, key)
            elif returns == "scores":
                results[name] = _score(head, states, batch, key, smoothing, targets)
            else:
                results[name] = head(select_asked(states, batch))
        return results

    def blocks(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Block)}

    def vocab_parameters(self) -> list[str]:
        heads = (name for name, head in self.heads.items() if isinstance(head, VocabularyHead))
        in_heads = (f"heads.{head}.{key}" for head in heads for key in ("weight", "bias"))
        suffixes = (".tokens.weight", *in_heads)
        return [name for name, _ in self.named_parameters() if name.endswith(suffixes)]

    def embedding_parameters(self) -> list[str]:
        prefixes = ("embedding.", "target_embedding.", "second.embedding.")
        return [name for name, _ in self.named_parameters() if name.startswith(prefixes)]

    def matrix_parameters(self) -> list[Any]:
        layers = [x for x in self.modules() if isinstance(x, Linear | VocabularyHead)]
        tokens = [x.tokens for x in self.modules() if isinstance(x, Embedding)]
        experts = [x for x in self.modules() if isinstance(x, Experts)]
        stacked = [weight for module in experts for weight in module.parameters()]
        return [*(module.weight for module in (*layers, *tokens)), *stacked]

    def in_task_head(self, name: str) -> bool:
        return HeadWeight.from_name(name).head in ("sp", *TASK_HEADS)

    def _lr_scale(self, name: str, spec: ParamSpec, weight: Tensor) -> float:
        return lr_scale(self.arch, name, spec, weight)

    def init_weights(self, seed: int) -> SliceReader:
        weights = self.weights()

        def read(name: str, box: Slices | None = None) -> Tensor:
            spec = find_param_spec(self, name, weights[name])
            return initial_weight(self.arch, name, spec, weights[name], seed, box)

        return read

    def match_parameters(self, new: ModelBase) -> dict[str, str]:
        first_names = {id(weight): name for name, weight in self.named_parameters()}
        old = dict(self.named_parameters(remove_duplicate=False))
        old_heads = {name: HeadWeight.from_name(name) for name in old}
        for name, (head, part, _) in old_heads.items():
            if part == "scorer" and self.arch.head_output_meaning(
                head
            ) != new.arch.head_output_meaning(head):
                del old[name]
        vocab_names = new.vocab_parameters()
        matches = {}
        for name, weight in new.named_parameters():
            candidates = [name, name.removeprefix("second.")]
            in_head = HeadWeight.from_name(name)
            if in_head.part in ("pooler", "transform"):  # any old head's, as in `transformers`
                candidates += [key for key, other in old_heads.items() if other[1:] == in_head[1:]]
            start = 1 if name in vocab_names else 0  # the vocabulary may grow
            for candidate in candidates:
                if candidate in old and old[candidate].shape[start:] == weight.shape[start:]:
                    matches[name] = first_names[id(old[candidate])]
                    break
        return matches


def _score(
    head: nn.Module,
    states: Tensor,
    batch: Batch,
    key: str,
    smoothing: float,
    targets: SoftTargets | None,
) -> Score:
    """Score the labels `batch[key]`. If the batch lists their indices, the head runs only there."""
    states, labels = states.flatten(0, 1), batch[key].flatten()
    if (indices := batch.get(f"{key}.indices")) is not None:
        states, labels = states.index_select(0, indices), labels[indices]
    sample = ClassSample(batch["classes"], batch["classes.bias"]) if "classes" in batch else None
    return head(states, labels, smoothing, indices is None, targets, sample)


def _row_log_probs(head: VocabularyHead, states: Tensor, batch: Batch, key: str) -> Tensor:
    """Return the summed log-probability of each row of the labels `batch[key]`."""
    states, labels = states.flatten(0, 1), batch[key].flatten()
    indices = batch.get(f"{key}.indices", torch.arange(len(labels), device=labels.device))
    scored = head.log_probs(states.index_select(0, indices), labels[indices])
    log_probs = scored.new_zeros(len(labels)).index_copy(0, indices, scored)
    return log_probs.view_as(batch[key]).sum(1)
