"""Output heads: over the vocabulary, over classes or tags, and for contrastive learning."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrainer.nn.activations import activate
from pretrainer.nn.config import IGNORE, OutputConfig, Pooling
from pretrainer.nn.distillation_loss import (
    DistillationScore,
    LazyLogits,
    SoftTargets,
    distillation_score,
)
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.kernels import KernelModule, c_cross_entropy, use_c_kernel
from pretrainer.nn.linear import Linear, linear, matmul_dtype
from pretrainer.nn.loss import (
    ChunkedCrossEntropy,
    ClassSample,
    LossOptions,
    Score,
    cap_logits,
    chunk_rows,
    cross_entropy_score,
)
from pretrainer.nn.norm import build_norm
from pretrainer.nn.param_spec import BIAS_TABLE_LR_SCALE, ParamSpec
from pretrainer.nn.sequence_batch import SequenceBatch

INITIAL_LOGIT_SCALE = math.log(1 / 0.07)  # as in CLIP


def pool(hidden: Tensor, sequences: SequenceBatch, pooling: Pooling) -> Tensor:
    """Reduce padded (batch, length, hidden) states to (batch, hidden), ignoring the padding."""
    if pooling == "first":
        return hidden[:, 0]
    real = sequences.token_mask
    if real is None:
        real = torch.ones_like(sequences.tokens, dtype=torch.bool)
    real = real[..., None]
    if pooling == "last":
        return hidden.gather(1, (real.sum(1, keepdim=True) - 1).expand_as(hidden[:, :1]))[:, 0]
    if pooling == "mean":
        return (hidden * real).sum(1) / real.sum(1)
    return hidden.masked_fill(~real, -torch.inf).amax(1)


class Transform(KernelModule):
    """BERT's dense layer, activation and norm between the encoder and the output matrix."""

    def __init__(self, config: OutputConfig, input_size: int, output_size: int) -> None:
        super().__init__()
        self.dense = Linear(input_size, output_size, config.ffn.bias)
        self.activation = config.ffn.activation
        self.norm = build_norm(config.norm, output_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(activate(self.activation, self.dense(hidden), self.kernels).float())


class VocabularyHead(KernelModule):
    """The language modelling head. It also computes the loss, so that it can chunk the logits."""

    def __init__(self, config: OutputConfig) -> None:
        super().__init__()
        head, size = config.head, config.vocab_input_size
        self.logit_cap = head.logit_cap
        self.scale = size**-0.5 if head.scaled else None
        has_transform = config.kind == "mlm" and head.transform
        self.transform = Transform(config, config.hidden_size, size) if has_transform else None
        self.weight = nn.Parameter(torch.empty(config.num_outputs, size))
        self.bias = nn.Parameter(torch.empty(config.num_outputs)) if head.bias else None
        self.param_specs = {"weight": ParamSpec("head")}

    def _prepare(self, hidden: Tensor) -> Tensor:
        if self.transform is not None:
            hidden = self.transform(hidden)
        return hidden * self.scale if self.scale else hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._logits_from(hidden, self.weight)

    def _logits_from(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = linear(hidden, weight, self.bias, self.kernels.matmul).float()
        return cap_logits(logits, self.logit_cap)

    def _log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return -F.cross_entropy(self._logits(self._prepare(hidden)), labels, reduction="none")

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return each label's log-probability. The backward pass recomputes the logits by chunk."""
        size = chunk_rows(self.weight)
        chunks = zip(hidden.split(size), labels.split(size), strict=True)
        return torch.cat([checkpoint(self._log_probs, *x, use_reentrant=False) for x in chunks])

    def lazy_logits(self, hidden: Tensor) -> LazyLogits:
        return LazyLogits(self._prepare(hidden), self.weight, self.bias, self.logit_cap)

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        smoothing: float = 0.0,
        fixed_rows: bool = True,
        targets: SoftTargets | None = None,
        sample: ClassSample | None = None,
    ) -> Tensor | Score | DistillationScore:
        """Return fp32 logits or, given a label for each row of `hidden`, their `Score`.

        `fixed_rows` says that every batch has the same number of rows.
        """
        if targets and labels is not None:
            logits = self.lazy_logits(hidden)
            return distillation_score(logits, labels, targets, self.kernels, fixed_rows)
        hidden = self._prepare(hidden)
        if labels is None:
            return self._logits(hidden)
        if sample:
            return self._score_sample(hidden, labels, sample)
        return self._score(hidden, labels, smoothing, fixed_rows)

    def _score_sample(self, hidden: Tensor, labels: Tensor, sample: ClassSample) -> Score:
        weight = self.weight.index_select(0, sample.ids)
        bias = sample.bias if self.bias is None else sample.bias + self.bias[sample.ids]
        labels = torch.where(labels == IGNORE, IGNORE, torch.searchsorted(sample.ids, labels))
        options = LossOptions(None, 0.0, False, self.kernels.replace(compile=False))  # shapes vary
        return Score(*ChunkedCrossEntropy.apply(hidden, weight, bias, labels, options))

    def _score(self, hidden: Tensor, labels: Tensor, smoothing: float, fixed_rows: bool) -> Score:
        chunked = self.kernels.loss == "chunked"
        if chunked and torch.is_grad_enabled():
            options = LossOptions(self.logit_cap, smoothing, fixed_rows, self.kernels)
            return Score(
                *ChunkedCrossEntropy.apply(hidden, self.weight, self.bias, labels, options)
            )
        size = chunk_rows(self.weight) if chunked else max(1, len(hidden))
        weight = self.weight.to(matmul_dtype(hidden))  # autocast would cast it for each chunk
        in_c = chunked and use_c_kernel(self.kernels, weight)
        score = self._score_chunk_in_c if in_c else self._score_chunk
        scores = [
            score(rows, weight, targets, smoothing)
            for rows, targets in zip(hidden.split(size), labels.split(size), strict=True)
        ]
        return Score(*(torch.stack(sums).sum() for sums in zip(*scores, strict=True)))

    def _score_chunk(self, rows: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Score:
        return cross_entropy_score(self._logits_from(rows, weight), labels, smoothing)

    def _score_chunk_in_c(
        self, rows: Tensor, weight: Tensor, labels: Tensor, smoothing: float
    ) -> Score:
        """Score without autograd. The kernel's gradient is unused, and yet it is much faster."""
        logits = linear(rows, weight, None, self.kernels.matmul)
        loss, correct, _ = c_cross_entropy(logits, self.bias, labels, self.logit_cap, smoothing)
        return Score(loss, correct)


class ClassHead(nn.Module):
    """Classifies a pooled vector, or a dual encoder's two vectors as (u, v, |u - v|, u * v)."""

    def __init__(self, config: OutputConfig, num_classes: int | None = None) -> None:
        super().__init__()
        style, hidden_size = config.head.classifier, config.hidden_size
        input_size = 4 * hidden_size if config.dual else hidden_size
        self.dense = nn.Linear(input_size, hidden_size) if style in ("tanh", "score") else None
        self.transform = (
            Transform(config, input_size, hidden_size) if style == "transform" else None
        )
        single_layer = style in ("linear", "bare")
        self.dropout = Dropout(0.0 if single_layer else config.dropout)
        self.num_zero_logits = 1 if style == "score" else 0  # the first class's logit is then 0
        num_logits = (num_classes or config.num_outputs) - self.num_zero_logits
        output_inputs = input_size if single_layer else hidden_size
        self.output = nn.Linear(output_inputs, num_logits, bias=style != "bare")
        self.param_specs = {"output.weight": ParamSpec("head", is_output=True)}

    def forward(self, pooled: Tensor, pair: Tensor | None = None) -> Tensor:
        if pair is not None:
            pooled = torch.cat([pooled, pair, (pooled - pair).abs(), pooled * pair], dim=-1)
        if self.dense is not None:
            pooled = self.dense(pooled).tanh()
        if self.transform is not None:
            pooled = self.transform(pooled)
        return F.pad(self.output(self.dropout(pooled)).float(), (self.num_zero_logits, 0))


class MultiTaskHead(nn.Module):
    """A classifier for each of several tasks. All run on every text, so none lacks a gradient."""

    def __init__(self, config: OutputConfig) -> None:
        super().__init__()
        self.tasks = nn.ModuleList(ClassHead(config, count) for count in config.head.label_groups)

    def forward(self, pooled: Tensor, pair: Tensor | None = None) -> Tensor:
        return torch.cat([head(pooled, pair) for head in self.tasks], dim=-1)


class TokenHead(nn.Module):
    """Gives each token a logit for each tag, or one for an answer's start and one for its end."""

    def __init__(self, config: OutputConfig) -> None:
        super().__init__()
        size, num_tags = config.hidden_size, config.num_outputs
        has_transform = config.head.classifier == "transform"
        self.transform = Transform(config, size, size) if has_transform else None
        self.dropout = Dropout(config.dropout if config.kind == "tag" else 0.0)
        self.output = nn.Linear(size, num_tags)
        crf = config.head.crf
        self.transitions = nn.Parameter(torch.empty(num_tags + 1, num_tags + 1)) if crf else None
        self.param_specs = {
            "output.weight": ParamSpec("head", is_output=True),
            "transitions": ParamSpec("head", lr_scale=BIAS_TABLE_LR_SCALE),
        }

    def forward(self, hidden: Tensor) -> Tensor:
        if self.transform is not None:
            hidden = self.transform(hidden)
        return self.output(self.dropout(hidden)).float()


class ContrastiveHead(nn.Module):
    """Projects a dual encoder's pooled vectors to unit vectors, and learns the logit scale."""

    def __init__(self, config: OutputConfig) -> None:
        super().__init__()
        size = config.head.feature_size or config.hidden_size
        self.first_dense = nn.Linear(config.hidden_size, size, bias=False)
        self.second_dense = nn.Linear(config.second_hidden_size, size, bias=False)
        self.logit_scale = nn.Parameter(torch.empty(1))
        self.param_specs = {"logit_scale": ParamSpec("vector", constant=INITIAL_LOGIT_SCALE)}

    def project(self, pooled: Tensor, second: bool) -> Tensor:
        return F.normalize((self.second_dense if second else self.first_dense)(pooled).float())

    def forward(self, pooled: Tensor, pair: Tensor) -> tuple[Tensor, Tensor]:
        """Return both unit vectors as (batch, 2, size), and the logit scale."""
        vectors = torch.stack([self.project(pooled, False), self.project(pair, True)], dim=1)
        return vectors, self.logit_scale.float().exp()


def build_head(config: OutputConfig) -> nn.Module:
    if config.kind == "clr":
        return ContrastiveHead(config)
    if config.kind in ("tag", "span"):
        return TokenHead(config)
    if config.kind == "cls" and config.head.label_groups:
        return MultiTaskHead(config)
    return ClassHead(config) if config.kind in ("sp", "cls", "choice") else VocabularyHead(config)
