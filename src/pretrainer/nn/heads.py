"""Output heads: over the vocabulary for each token, and over classes for a whole text."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrainer.models.architecture import Architecture
from pretrainer.nn.activations import activate
from pretrainer.nn.config import Head, Kernels, Pooling
from pretrainer.nn.dropout import Dropout
from pretrainer.nn.linear import apply_linear, linear
from pretrainer.nn.loss import ChunkedCrossEntropy, Score, Scoring, chunk_rows, plain_score
from pretrainer.nn.norm import make_norm, normed
from pretrainer.nn.sequence_batch import SequenceBatch


def pool(hidden: Tensor, rows: SequenceBatch, how: Pooling) -> Tensor:
    """Reduce padded (batch, length, width) to (batch, width), over real tokens only."""
    if how == "first":
        return hidden[:, 0]
    real = rows.real
    real = (torch.ones_like(rows.tokens, dtype=torch.bool) if real is None else real)[..., None]
    if how == "last":
        return hidden.gather(1, (real.sum(1, keepdim=True) - 1).expand_as(hidden[:, :1]))[:, 0]
    if how == "mean":
        return (hidden * real).sum(1) / real.sum(1)
    return hidden.masked_fill(~real, -torch.inf).amax(1)


class Transform(nn.Module):
    """BERT's layer between the encoder and the output matrix."""

    def __init__(self, arch: Architecture, inputs: int, outputs: int) -> None:
        super().__init__()
        self.dense = nn.Linear(inputs, outputs, arch.ffn.bias)
        self.activation = arch.ffn.activation
        self.norm = make_norm(arch, outputs)

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        inner = activate(self.activation, apply_linear(self.dense, hidden, kernels.matmul), kernels)
        return normed(self.norm, inner.float(), kernels)


class VocabularyHead(nn.Module):
    def __init__(self, arch: Architecture, kind: Head) -> None:
        super().__init__()
        width = arch.head_input_size or 0
        self.cap, self.scale = arch.head.logit_cap, width**-0.5 if arch.head.scaled else None
        transforms = kind == "mlm" and arch.head.transform
        self.transform = Transform(arch, arch.hidden_size, width) if transforms else None
        self.weight = nn.Parameter(torch.empty(arch.output_size, width))
        self.bias = nn.Parameter(torch.empty(arch.output_size)) if arch.head.bias else None

    def _logits(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        logits = linear(hidden, self.weight, self.bias, kernels.matmul).float()
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def _log_probs(self, hidden: Tensor, labels: Tensor, kernels: Kernels) -> Tensor:
        return -F.cross_entropy(self(hidden, kernels), labels, reduction="none")

    def log_probs(self, hidden: Tensor, labels: Tensor, kernels: Kernels) -> Tensor:
        """Return each label's. A chunk's logits are formed again for the backward pass."""
        size = chunk_rows(self.weight)
        chunks = zip(hidden.split(size), labels.split(size), strict=True)
        return torch.cat(
            [checkpoint(self._log_probs, *chunk, kernels, use_reentrant=False) for chunk in chunks]
        )

    def forward(
        self,
        hidden: Tensor,
        kernels: Kernels,
        labels: Tensor | None = None,
        smoothing: float = 0.0,
        steady: bool = True,
    ) -> Tensor | Score:
        """Return fp32 logits or, given a label for each row of `hidden`, their score."""
        if self.transform is not None:
            hidden = self.transform(hidden, kernels)
        if self.scale:
            hidden = hidden * self.scale
        if labels is None:
            return self._logits(hidden, kernels)
        if kernels.loss == "chunked" and torch.is_grad_enabled():
            scoring = Scoring(self.cap, smoothing, steady)
            inputs = hidden, self.weight, self.bias, labels, scoring, kernels
            return Score(*ChunkedCrossEntropy.apply(*inputs))
        size = chunk_rows(self.weight) if kernels.loss == "chunked" else max(1, len(hidden))
        scores = [
            plain_score(self._logits(rows, kernels), targets, smoothing)
            for rows, targets in zip(hidden.split(size), labels.split(size), strict=True)
        ]
        return Score(*(torch.stack(sums).sum() for sums in zip(*scores, strict=True)))


class ClassHead(nn.Module):
    """Classifies a pooled vector, or a dual model's two as (u, v, |u - v|, u * v)."""

    def __init__(self, arch: Architecture, kind: Head, classes: int | None = None) -> None:
        super().__init__()
        inputs, style = arch.hidden_size * (4 if arch.dual else 1), arch.head.classifier
        self.dense = nn.Linear(inputs, arch.hidden_size) if style in ("tanh", "score") else None
        self.transform = Transform(arch, inputs, arch.hidden_size) if style == "transform" else None
        self.dropout = Dropout(
            0.0 if style in ("linear", "bare") else arch.dropout_at("classifier")
        )
        self.fixed = int(style == "score")  # the first class then has the logit 0
        width = inputs if style in ("linear", "bare") else arch.hidden_size
        classes = (classes or arch.num_outputs(kind)) - self.fixed
        self.output = nn.Linear(width, classes, bias=style != "bare")

    def forward(self, pooled: Tensor, kernels: Kernels, other: Tensor | None = None) -> Tensor:
        if other is not None:
            pooled = torch.cat([pooled, other, (pooled - other).abs(), pooled * other], dim=-1)
        if self.dense is not None:
            pooled = self.dense(pooled).tanh()
        if self.transform is not None:
            pooled = self.transform(pooled, kernels)
        return F.pad(self.output(self.dropout(pooled)).float(), (self.fixed, 0))


class ClassHeads(nn.Module):
    """A classifier for each of several tasks. All run for every text, so none lacks a gradient."""

    def __init__(self, arch: Architecture, kind: Head) -> None:
        super().__init__()
        self.tasks = nn.ModuleList(ClassHead(arch, kind, count) for count in arch.head.label_groups)

    def forward(self, pooled: Tensor, kernels: Kernels, other: Tensor | None = None) -> Tensor:
        return torch.cat([head(pooled, kernels, other) for head in self.tasks], dim=-1)


class TokenHead(nn.Module):
    """Scores each token: for each tag, or as an answer's start and as its end."""

    def __init__(self, arch: Architecture, kind: Head) -> None:
        super().__init__()
        transforms, classes = arch.head.classifier == "transform", arch.num_outputs(kind)
        self.transform = Transform(arch, arch.hidden_size, arch.hidden_size) if transforms else None
        self.dropout = Dropout(arch.dropout_at("classifier") if kind == "tag" else 0.0)
        self.output = nn.Linear(arch.hidden_size, classes)
        self.transitions = (
            nn.Parameter(torch.empty(classes + 1, classes + 1)) if arch.head.crf else None
        )

    def forward(self, hidden: Tensor, kernels: Kernels) -> Tensor:
        if self.transform is not None:
            hidden = self.transform(hidden, kernels)
        return self.output(self.dropout(hidden)).float()


class ContrastiveHead(nn.Module):
    """Brings a dual model's pooled vectors onto one sphere, and learns their logits' scale."""

    def __init__(self, arch: Architecture, kind: Head) -> None:
        super().__init__()
        size = arch.head.feature_size or arch.hidden_size
        self.first_dense = nn.Linear(arch.hidden_size, size, bias=False)
        self.second_dense = nn.Linear((arch.second or arch).hidden_size, size, bias=False)
        self.logit_scale = nn.Parameter(torch.empty(1))

    def project(self, pooled: Tensor, second: bool) -> Tensor:
        return F.normalize((self.second_dense if second else self.first_dense)(pooled).float())

    def forward(self, pooled: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vectors, (batch, 2, size), and the scale."""
        vectors = torch.stack([self.project(pooled, False), self.project(other, True)], dim=1)
        return vectors, self.logit_scale.float().exp()
