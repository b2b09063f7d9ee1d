"""Any language model of `transformers`, as its own class, behind the interface of ours."""

import inspect
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import Batch, ModelBase, Returns, WeightReader
from pretrainer.models.hf_wrapper import registry
from pretrainer.models.hf_wrapper.experts import LoadBalancer, find_routers
from pretrainer.models.hf_wrapper.hub_kernels import without_hub_kernels
from pretrainer.models.hf_wrapper.init import WeightDraws, to_meta
from pretrainer.models.hf_wrapper.sanitize import usable
from pretrainer.models.model import sequence_batch, where_asked
from pretrainer.nn.config import TASK_HEADS, Kernels
from pretrainer.nn.loss import Score, plain_score
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.optim.optimizer import ParamGroup

INNER = "inner."  # before the names that its class gives the weights
LANGUAGE_MODELS = {"causal_lm": "causal", "masked_lm": "masked", "seq2seq_lm": "encoder-decoder"}
KINDS = {kind: f"{name} language model" for kind, name in LANGUAGE_MODELS.items()} | {
    "model": "model without a head",
    "cls": "classifier of texts",
    "tag": "classifier of tokens",
    "span": "model for extractive questions",
    "choice": "model for multiple choice",
}


@contextmanager
def quietly() -> Iterator[None]:
    """We account for every weight and key ourselves, so their reports are only noise."""
    from transformers.utils import logging

    shown, level = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if shown:
            logging.enable_progress_bar()


def kind_of(arch: Architecture) -> str:
    if arch.decoder_layers:
        return "seq2seq_lm"
    head = arch.head.kinds[0] if arch.head.kinds else "model"
    return {"mlm": "masked_lm", "lm": "causal_lm"}.get(head, head)


def model_class(model_type: str, kind: str) -> Any:
    if found := registry.custom(kind, model_type) or registry.stock(kind, model_type):
        return found
    registry.config_class(model_type)  # which tells of an unknown type
    raise UserError(
        f"transformers has no {KINDS[kind]} of the type {model_type}. "
        "Use another model or objective."
    )


def build_config(values: dict[str, Any]) -> Any:
    with quietly():
        return registry.config_class(values["model_type"]).from_dict(usable(values))


def config_of(arch: Architecture) -> Any:
    assert arch.hf_model is not None
    return build_config(json.loads(arch.hf_model.config))


def weightless(kind: Any, config: Any) -> Any:
    """Build a class with its parameters on the meta device. Its buffers are computed, and real."""
    hook = nn.modules.module.register_module_parameter_registration_hook
    with quietly(), torch.random.fork_rng(devices=[]), hook(to_meta), without_hub_kernels():
        return kind(config)


def listed(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost lists, with their names."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield from ((f"{prefix}{name}.{n}", x) for n, x in child.named_children())
        else:
            yield from listed(child, f"{prefix}{name}.")


def _freeze_stored_buffers(model: nn.Module) -> None:
    """As parameters that do not learn, they are saved, sharded and restored like the others."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            owner, _, key = name.rpartition(".")
            frozen = nn.Parameter(tensor.to("meta"), requires_grad=False)
            setattr(model.get_submodule(owner), key, frozen)


class HFModel(ModelBase):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self._class = model_class(arch.family, kind_of(arch))
        self.inner = weightless(self._class, config_of(arch)).float()
        _freeze_stored_buffers(self.inner)
        self._takes = set(inspect.signature(self.inner.forward).parameters)
        self._weight_ids = {name: id(weight) for name, weight in self.named_parameters()}
        self._tables = self._find_tables()
        lookups = (x for x in self.inner.modules() if isinstance(x, nn.Embedding))
        self._lookups = {id(module.weight) for module in lookups}
        routers = find_routers(self.inner)
        self.balancer = LoadBalancer(self.inner, routers) if routers else None
        self.adapt()

    def _find_tables(self) -> list[str]:
        table, head = self.inner.get_input_embeddings().weight, self.inner.get_output_embeddings()
        own = [table, *(head.parameters() if head else ())]
        own += [x for x in self.parameters() if x.shape in ((len(table),), (1, len(table)))]
        names = {number: name for name, number in self._weight_ids.items()}
        return list(dict.fromkeys(names[id(weight)] for weight in own))

    def vocab_parameters(self) -> list[str]:
        return self._tables

    def blocks(self) -> dict[str, nn.Module]:
        found = dict(listed(self))
        owners = Counter(id(x) for block in found.values() for x in block.parameters())
        return {  # a weight cannot be gathered for two of them
            name: block
            for name, block in found.items()
            if {owners[id(x)] for x in block.parameters()} == {1}
        }

    def _in_body(self, name: str) -> str | None:
        """Return a weight's name within the model without its head, if it is there."""
        bare = self.inner.base_model is self.inner
        prefix = INNER if bare else f"{INNER}{self.inner.base_model_prefix}."
        return name.removeprefix(prefix) if name.startswith(prefix) else None

    def embedding_parameters(self) -> list[str]:
        inside = tuple(f"{name}." for name in self.blocks())
        tables = (name for name, x in self._weight_ids.items() if x in self._lookups)
        return [name for name in tables if not name.startswith(inside)]

    def in_task_head(self, name: str) -> bool:
        return kind_of(self.arch) in TASK_HEADS and (".pooler." in name or not self._in_body(name))

    def match_parameters(self, heir: Any) -> dict[str, str]:
        facts = [(kind_of(x.arch), x.arch.head.labels, x.arch.head.problem) for x in (self, heir)]
        if facts[0] == facts[1]:
            return super().match_parameters(heir)
        body = {self._in_body(name): name for name in self.weights()}
        return {x: body[key] for x in heir.weights() if (key := heir._in_body(x)) and key in body}

    def param_group(self, name: str, weight: Tensor) -> tuple[ParamGroup, float]:
        if weight.ndim < 2:
            return "vector", 1.0
        if self._weight_ids.get(name) in self._lookups:
            return "embedding", 1.0
        return "hidden" if weight.ndim == 2 and name not in self._tables else "head", 1.0

    def init_weights(self, seed: int) -> WeightReader:
        """Let the `transformers` class draw the weights, a few blocks at a time."""
        blocks = [name.removeprefix(INNER) for name in self.blocks()]
        draws = WeightDraws(self._construct, blocks, seed)
        return lambda name: draws.weight(name.removeprefix(INNER))

    def _construct(self) -> nn.Module:
        with quietly(), without_hub_kernels():
            return self._class(config_of(self.arch))

    def set_kernels(self, kernels: Kernels) -> None:
        if kernels.recompute and not self.inner.supports_gradient_checkpointing:
            raise UserError(
                f"train.activation_checkpointing: {self._class.__name__} has none. Set it to false."
            )
        if kernels.recompute:
            self.inner.gradient_checkpointing_enable({"use_reentrant": False})
        for block in self.blocks().values() if kernels.compile != self.kernels.compile else ():
            if kernels.compile:
                block.forward = torch.compile(block.forward)
            else:
                del block.forward
        self.kernels = kernels

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        rows = sequence_batch(batch)
        given: dict[str, Any] = {"input_ids": rows.tokens}
        if rows.documents is not None:  # its class tells the documents by where positions restart
            given["position_ids"] = rows.positions
        elif rows.real is not None:
            given["attention_mask"] = rows.real.long()
            pad = getattr(self.inner.config, "pad_token_id", None)
            if pad is not None and 0 <= pad < self.arch.vocab_size:  # a classifier looks for it
                given["input_ids"] = rows.tokens.masked_fill(~rows.real, pad)
        if rows.segments is not None and self.arch.embedding.segments > 1:
            given["token_type_ids"] = rows.segments
        if self.arch.decoder_layers:
            given["decoder_input_ids"] = batch["decoder_inputs"]
        return given | ({"use_cache": False} if "use_cache" in self._takes else {})

    def encode(self, rows: SequenceBatch) -> Tensor:
        stack = self.inner.get_encoder() if self.arch.decoder_layers else self.inner.base_model
        with self._routing(rows):
            return stack(input_ids=rows.tokens, attention_mask=rows.real)[0]

    def _routing(
        self, rows: SequenceBatch, written: Tensor | None = None
    ) -> AbstractContextManager[None]:
        """Let the load balancer see a pass. `written` marks a decoder's real tokens."""
        if self.balancer is None:
            return nullcontext()
        real = torch.ones_like(rows.tokens) if rows.real is None else rows.real
        decoder = {} if written is None else {"decoder": written}
        return self.balancer.forward_pass({"encoder": real} | decoder)

    def forward(
        self, batch: Batch, smoothing: float = 0.0, returns: Returns = "scores"
    ) -> dict[str, Any]:
        if returns == "states":
            return {"states": self.encode(sequence_batch(batch))}
        given, (head,) = self._inputs(batch), self.arch.head.kinds
        if head == "choice":  # each row is a question with one choice
            given = {key: x[:, None] if isinstance(x, Tensor) else x for key, x in given.items()}
        written = batch["labels"] >= 0 if self.arch.decoder_layers and "labels" in batch else None
        with self._routing(sequence_batch(batch), written):
            outputs = self.inner(**given)
        if head == "span":
            return {head: torch.stack([outputs.start_logits, outputs.end_logits], -1).float()}
        logits = outputs.logits.float()
        if returns == "log_probs":
            losses = F.cross_entropy(logits.mT, batch["labels"], reduction="none")
            return {head: -losses.sum(1)}
        if returns == "logits":
            return {head: where_asked(logits, batch)}
        if head == "cls":
            return {head: plain_score(logits, batch["class"], smoothing)}
        loss, correct = plain_score(logits.flatten(0, 1), batch["labels"].flatten(), smoothing)
        balance = None if self.balancer else getattr(outputs, "aux_loss", None)
        if self.training and balance is not None:  # the user's own class of experts
            share = getattr(self.inner.config, "router_aux_loss_coef", 0.0)
            loss = loss + share * balance * (batch["labels"] >= 0).sum()
        return {head: Score(loss, correct)}

    def _trial_tokens(self) -> tuple[Tensor, int]:
        """Return two rows that differ in every token, and half their length."""
        half = min(4, self.arch.max_positions // 2)
        tokens = torch.arange(4 * half, device=self.device).view(2, -1)
        return (tokens + 5) % self.arch.vocab_size, half

    @torch.no_grad()
    def _trial_logits(self, batch: Batch) -> Tensor:
        with self.evaluating():
            return self(batch, returns="logits")["lm"]

    def sees_across(self, isolated: bool) -> bool:
        return not self.keeps_documents_apart() if isolated else self.sees_ahead()

    def sees_ahead(self) -> bool:
        """Say whether a token moves the logits before it."""
        tokens, half = self._trial_tokens()
        tokens[1, :half] = tokens[0, :half]
        return not _alike(*self._trial_logits({"inputs": tokens})[:, :half])

    def keeps_documents_apart(self) -> bool:
        """Say whether the second document of a row gets the logits that it gets alone."""
        tokens, half = self._trial_tokens()
        places = torch.arange(2 * half, device=self.device).expand(2, -1)
        packed = {"inputs": tokens, "documents": places // half, "positions": places % half}
        alone = {"inputs": tokens.roll(half, 1)}  # what follows a document does not reach it
        return _alike(self._trial_logits(packed)[:, half:], self._trial_logits(alone)[:, :half])


def _alike(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= 1e-4 * first.abs().max())
