"""Wraps the `transformers` implementation of a language model as a `ModelBase`."""

import inspect
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase, Returns, SliceReader
from pretrainer.models.hf_wrapper import registry
from pretrainer.models.hf_wrapper.experts import LoadBalancer, find_routers
from pretrainer.models.hf_wrapper.hub_kernels import without_hub_kernels
from pretrainer.models.hf_wrapper.init import GroupedInitializer, to_meta
from pretrainer.models.hf_wrapper.output_head import OutputHead, measure_output_head
from pretrainer.models.hf_wrapper.sanitize import sanitize_config
from pretrainer.models.model import select_asked, sequence_batch
from pretrainer.nn.config import TASK_HEADS, Kernels
from pretrainer.nn.distillation_loss import (
    DistillationScore,
    LazyLogits,
    SoftTargets,
    distillation_score,
)
from pretrainer.nn.lora import is_transposed
from pretrainer.nn.loss import Score, cross_entropy_score
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.nn.widened import widen_during_forward

INNER_PREFIX = "inner."  # the prefix that the wrapper adds to the `transformers` parameter names
LANGUAGE_MODELS = {"causal_lm": "causal", "masked_lm": "masked", "seq2seq_lm": "encoder-decoder"}
KINDS = {kind: f"{name} language model" for kind, name in LANGUAGE_MODELS.items()} | {
    "model": "model without a head",
    "cls": "classifier of texts",
    "tag": "classifier of tokens",
    "span": "model for extractive questions",
    "choice": "model for multiple choice",
}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the warnings and progress bars of `transformers`. We check every weight ourselves."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    level = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if shown:
            logging.enable_progress_bar()


def hf_model_kind(arch: Architecture) -> str:
    """Return which kind of `transformers` class implements `arch`, as a key of `KINDS`."""
    if arch.decoder_layers:
        return "seq2seq_lm"
    head = arch.head.kinds[0] if arch.head.kinds else "model"
    return {"mlm": "masked_lm", "lm": "causal_lm"}.get(head, head)


def model_class(model_type: str, kind: str) -> Any:
    """Return the user's registered class, or else the one in `transformers`."""
    if cls := registry.custom(kind, model_type) or registry.stock(kind, model_type):
        return cls
    registry.config_class(model_type)  # raises if the type is unknown
    raise UserError(
        f"transformers has no {KINDS[kind]} of the type {model_type}. "
        "Use another model or objective."
    )


def build_config(values: dict[str, Any]) -> Any:
    with quiet_transformers():
        return registry.config_class(values["model_type"]).from_dict(sanitize_config(values))


def hf_config_of(arch: Architecture) -> Any:
    assert arch.hf_model is not None
    return build_config(json.loads(arch.hf_model.config))


def build_hf_on_meta(cls: Any, config: Any) -> Any:
    """Build a `transformers` model with its parameters on the meta device, but real buffers."""
    hook = nn.modules.module.register_module_parameter_registration_hook
    with (
        quiet_transformers(),
        torch.random.fork_rng(devices=[]),
        hook(to_meta),
        without_hub_kernels(),
    ):
        return cls(config)


def module_list_members(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the name and the module of each member of the outermost `ModuleList`s."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield from ((f"{prefix}{name}.{n}", x) for n, x in child.named_children())
        else:
            yield from module_list_members(child, f"{prefix}{name}.")


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        else:
            yield child


def _freeze_stored_buffers(model: nn.Module) -> None:
    """Turn persistent float buffers into frozen parameters, which are loaded and exported too."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            owner, _, key = name.rpartition(".")
            frozen = nn.Parameter(tensor.to("meta"), requires_grad=False)
            setattr(model.get_submodule(owner), key, frozen)


class HFModel(ModelBase):
    """A model that uses the `transformers` implementation, which is its `inner` module."""

    may_skip_parameters = True
    uses_hf_generate = True

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self._class = model_class(arch.family, hf_model_kind(arch))
        self.inner = build_hf_on_meta(self._class, hf_config_of(arch)).float()
        _freeze_stored_buffers(self.inner)
        self._forward_arguments = set(inspect.signature(self.inner.forward).parameters)
        self._vocab_names = self._find_vocab_parameters()
        embeddings = {id(x.weight) for x in self.modules() if isinstance(x, nn.Embedding)}
        self.param_specs = {
            name: ParamSpec("embedding" if id(weight) in embeddings else "head")
            for name, weight in self.named_parameters()
            if weight.ndim > 1 and (id(weight) in embeddings or name in self._vocab_names)
        }
        self._embedding_names = [n for n, x in self.named_parameters() if id(x) in embeddings]
        self.balancer: LoadBalancer | None = None
        # A run of Pretrainer 0.1 counted no inactive experts, and resumes without balancing.
        if arch.hf_model and arch.hf_model.num_inactive_parameters:
            self.balancer = LoadBalancer(self.inner, find_routers(self.inner))
        self.prepare_finetuning()
        if arch.frozen_dtype != "fp32":
            self._widen_frozen_weights()

    def _widen_frozen_weights(self) -> None:
        """Make 16-bit weights look like fp32, since a class may cast its activations to match."""
        entry_points = [self.inner, self._encoder()]
        entry_points += self.blocks().values()  # FSDP all-gathers a block as it is called
        for module in self.inner.modules():
            if hasattr(module, "gradient_checkpointing"):  # which calls `forward` without hooks
                entry_points += _callable_children(module)
        for module in dict.fromkeys(entry_points):
            widen_during_forward(module)

    def _encoder(self) -> nn.Module:
        return self.inner.get_encoder() if self.arch.decoder_layers else self.inner.base_model

    def _find_vocab_parameters(self) -> list[str]:
        embeddings = self.inner.get_input_embeddings().weight
        weights = [embeddings]
        if head := self.inner.get_output_embeddings():
            weights += head.parameters()
        bias_shapes = (len(embeddings),), (1, len(embeddings))
        weights += [x for x in self.parameters() if x.shape in bias_shapes]
        names = {id(weight): name for name, weight in self.named_parameters()}
        return list(dict.fromkeys(names[id(weight)] for weight in weights))

    def vocab_parameters(self) -> list[str]:
        return self._vocab_names

    def blocks(self) -> dict[str, nn.Module]:
        candidates = dict(module_list_members(self))
        owners = Counter(id(x) for block in candidates.values() for x in block.parameters())
        return {  # FSDP cannot put a shared parameter in two units
            name: block
            for name, block in candidates.items()
            if {owners[id(x)] for x in block.parameters()} == {1}
        }

    def _name_in_base_model(self, name: str) -> str | None:
        """Return a parameter's name within the base model, or None if it belongs to the head."""
        bare = self.inner.base_model is self.inner
        prefix = INNER_PREFIX if bare else f"{INNER_PREFIX}{self.inner.base_model_prefix}."
        return name.removeprefix(prefix) if name.startswith(prefix) else None

    def embedding_parameters(self) -> list[str]:
        in_blocks = tuple(f"{name}." for name in self.blocks())
        return [name for name in self._embedding_names if not name.startswith(in_blocks)]

    def matrix_parameters(self) -> list[Any]:
        layers = [
            x for x in self.modules() if isinstance(x, nn.Linear | nn.Embedding) or is_transposed(x)
        ]
        experts = [x for name, x in self.named_parameters() if "experts" in name and x.ndim == 3]
        return [*(layer.weight for layer in layers), *experts]

    def in_task_head(self, name: str) -> bool:
        return hf_model_kind(self.arch) in TASK_HEADS and (
            ".pooler." in name or not self._name_in_base_model(name)
        )

    def match_parameters(self, new: Any) -> dict[str, str]:
        heads = [
            (hf_model_kind(x.arch), x.arch.head.labels, x.arch.head.problem) for x in (self, new)
        ]
        if heads[0] == heads[1]:
            return super().match_parameters(new)
        old_names = {self._name_in_base_model(name): name for name in self.weights()}
        base_names = {name: new._name_in_base_model(name) for name in new.weights()}
        return {name: old_names[x] for name, x in base_names.items() if x and x in old_names}

    def init_weights(self, seed: int) -> SliceReader:
        """Let the `transformers` class draw the weights, a few blocks at a time."""
        blocks = [name.removeprefix(INNER_PREFIX) for name in self.blocks()]
        draws = GroupedInitializer(self._construct, blocks, seed)
        return lambda name, box=None: draws.weight(name.removeprefix(INNER_PREFIX), box)

    def _construct(self) -> nn.Module:
        with quiet_transformers(), without_hub_kernels():
            return self._class(hf_config_of(self.arch))

    def set_kernels(self, kernels: Kernels) -> None:
        if kernels.recompute and not self.inner.supports_gradient_checkpointing:
            raise UserError(
                f"train.activation_checkpointing: {self._class.__name__} does not support it. "
                "Set it to false."
            )
        if kernels.recompute:
            renamed = getattr(self.inner, "activation_checkpointing_enable", None)
            (renamed or self.inner.gradient_checkpointing_enable)({"use_reentrant": False})
        if kernels.compile != self.kernels.compile:
            for block in self.blocks().values():
                if kernels.compile:
                    block.forward = torch.compile(block.forward)
                else:
                    del block.forward
        self.kernels = kernels

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        """Translate a batch into keyword arguments for the `transformers` model."""
        sequences = sequence_batch(batch)
        inputs: dict[str, Any] = {"input_ids": sequences.tokens}
        if sequences.documents is not None:  # a new document begins where positions restart
            inputs["position_ids"] = sequences.positions
        elif sequences.token_mask is not None:
            inputs["attention_mask"] = sequences.token_mask.long()
            pad = getattr(self.inner.config, "pad_token_id", None)
            if pad is not None and 0 <= pad < self.arch.vocab_size:  # a classifier pools by it
                inputs["input_ids"] = sequences.tokens.masked_fill(~sequences.token_mask, pad)
        if sequences.segments is not None and self.arch.embedding.segments > 1:
            inputs["token_type_ids"] = sequences.segments
        if self.arch.decoder_layers:
            inputs["decoder_input_ids"] = batch["decoder_inputs"]
        if "use_cache" in self._forward_arguments:
            inputs["use_cache"] = False
        return inputs

    def encode(self, sequences: SequenceBatch) -> Tensor:
        stack = self._encoder()
        with self._routing(sequences):
            return stack(input_ids=sequences.tokens, attention_mask=sequences.token_mask)[0]

    def masked_logits(self, sequences: SequenceBatch, masked: Tensor) -> Tensor:
        batch = {"inputs": sequences.tokens, "inputs.lengths": sequences.lengths}
        return self(batch, returns="logits")["mlm"][masked]  # its head cannot be run separately

    def _routing(
        self, sequences: SequenceBatch, decoder_mask: Tensor | None = None
    ) -> AbstractContextManager[None]:
        """Let the load balancer record a forward pass. `decoder_mask` is false for padding."""
        if self.balancer is None:
            return nullcontext()
        real = (
            torch.ones_like(sequences.tokens)
            if sequences.token_mask is None
            else sequences.token_mask
        )
        decoder = {} if decoder_mask is None else {"decoder": decoder_mask}
        return self.balancer.forward_pass({"encoder": real} | decoder)

    @cached_property
    def output_head(self) -> OutputHead | None:
        """How a causal model computes its logits, or None if they cannot be computed in chunks."""
        tokens = self._trial_tokens()[0].flatten()[None, :4]
        with torch.autocast(self.device.type, enabled=False):
            layer = self.inner.get_output_embeddings()
            return measure_output_head(layer, lambda: self._trial_logits({"inputs": tokens}))

    def lazy_logits(self, batch: Batch) -> LazyLogits:
        assert self.output_head is not None
        return self.output_head.lazy_logits(lambda: self(batch, returns="logits"))[0]

    def _distill(self, batch: Batch, targets: SoftTargets) -> DistillationScore:
        assert self.output_head is not None
        with self._routing(sequence_batch(batch)):
            logits, outputs = self.output_head.lazy_logits(
                lambda: self.inner(**self._inputs(batch))
            )
        labels = batch["labels"].flatten()
        if (indices := batch.get("labels.indices")) is not None:
            logits = replace(logits, hidden=logits.hidden.index_select(0, indices))
            labels = labels[indices]
        score = distillation_score(logits, labels, targets, self.kernels, indices is None)
        return score._replace(loss=self._with_own_aux_loss(score.loss, outputs, batch))

    def _with_own_aux_loss(self, loss: Tensor, outputs: Any, batch: Batch) -> Tensor:
        """Add the load-balancing loss that a user's own mixture of experts returns in training."""
        balance = None if self.balancer else getattr(outputs, "aux_loss", None)
        if not self.training or balance is None:
            return loss
        coefficient = getattr(self.inner.config, "router_aux_loss_coef", 0.0)
        return loss + coefficient * balance * (batch["labels"] >= 0).sum()

    def forward(
        self,
        batch: Batch,
        smoothing: float = 0.0,
        returns: Returns = "scores",
        targets: SoftTargets | None = None,
    ) -> dict[str, Any]:
        if targets:
            return {"lm": self._distill(batch, targets)}
        if returns == "states":
            return {"states": self.encode(sequence_batch(batch))}
        inputs = self._inputs(batch)
        (head,) = self.arch.head.kinds
        if head == "choice":  # each row is a question with one choice
            inputs = {key: x[:, None] if isinstance(x, Tensor) else x for key, x in inputs.items()}
        decoder_mask = None
        if self.arch.decoder_layers and "labels" in batch:
            decoder_mask = batch["labels"] >= 0
        with self._routing(sequence_batch(batch), decoder_mask):
            outputs = self.inner(**inputs)
        if head == "span":
            return {head: torch.stack([outputs.start_logits, outputs.end_logits], -1).float()}
        logits = outputs.logits.float()
        if returns == "log_probs":
            losses = F.cross_entropy(logits.mT, batch["labels"], reduction="none")
            return {head: -losses.sum(1)}
        if returns == "logits":
            return {head: select_asked(logits, batch)}
        if head == "cls":
            return {head: cross_entropy_score(logits, batch["class"], smoothing)}
        loss, correct = cross_entropy_score(
            logits.flatten(0, 1), batch["labels"].flatten(), smoothing
        )
        return {head: Score(self._with_own_aux_loss(loss, outputs, batch), correct)}

    def _trial_tokens(self) -> tuple[Tensor, int]:
        """Return two sequences that differ in every token, and half their length."""
        half = min(4, self.arch.max_positions // 2)
        tokens = torch.arange(4 * half, device=self.device).view(2, -1)
        return (tokens + 5) % self.arch.vocab_size, half

    @torch.no_grad()
    def _trial_logits(self, batch: Batch) -> Tensor:
        with self.evaluating():
            return self(batch, returns="logits")["lm"]

    def sees_across(self, isolated: bool) -> bool:
        """Return whether a token sees later tokens or, if `isolated`, other documents."""
        return not self.keeps_documents_apart() if isolated else self.sees_ahead()

    def sees_ahead(self) -> bool:
        """Return whether changing a token changes the logits before it."""
        tokens, half = self._trial_tokens()
        tokens[1, :half] = tokens[0, :half]
        return not _is_close(*self._trial_logits({"inputs": tokens})[:, :half])

    def keeps_documents_apart(self) -> bool:
        """Return whether a packed row's second document gets the same logits as it does alone."""
        tokens, half = self._trial_tokens()
        indices = torch.arange(2 * half, device=self.device).expand(2, -1)
        packed = {"inputs": tokens, "documents": indices // half, "positions": indices % half}
        alone = {"inputs": tokens.roll(half, 1)}  # the model is causal, so later tokens do no harm
        return _is_close(self._trial_logits(packed)[:, half:], self._trial_logits(alone)[:, :half])


def _is_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-4 * first.abs().max())
