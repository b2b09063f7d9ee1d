"""A baseline: GPT-2 and Llama in plain PyTorch, trained by a compiled loop.

It uses bf16 autocast over fp32 weights, `scaled_dot_product_attention` and fused AdamW. Each block
is compiled, and so is the output head together with the loss. No step waits for the GPU.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from qualification import workloads
from qualification.corpus import Windows
from qualification.step_timer import StepTimer, fill_compile_cache, record_losses
from qualification.worker import Job
from qualification.workloads import Workload

ROPE_BASE = 10_000.0


def _norm(work: Workload) -> nn.Module:
    if work.family == "llama":
        return nn.RMSNorm(work.hidden_size, eps=1e-6)
    return nn.LayerNorm(work.hidden_size)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(heads)


class Block(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.is_llama = work.family == "llama"
        self.head_counts = [work.heads, work.kv_heads, work.kv_heads]
        self.head_size = work.head_size
        size, bias = work.hidden_size, not self.is_llama
        self.attention_norm = _norm(work)
        self.qkv = nn.Linear(size, sum(self.head_counts) * work.head_size, bias)
        self.attention_output = nn.Linear(size, size, bias)
        self.ffn_norm = _norm(work)
        self.gate = nn.Linear(size, work.ffn_size, bias) if self.is_llama else None
        self.up = nn.Linear(size, work.ffn_size, bias)
        self.down = nn.Linear(work.ffn_size, size, bias)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, self.head_size))
        query, key, value = heads.split(self.head_counts, dim=2)  # (batch, length, heads, size)
        if self.is_llama:
            query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            is_causal=True,
            enable_gqa=self.head_counts[0] != self.head_counts[1],
        )
        hidden = hidden + self.attention_output(attended.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(hidden)
        if self.is_llama:
            inner = F.silu(self.gate(normed)) * self.up(normed)
        else:
            inner = F.gelu(self.up(normed), approximate="tanh")
        return hidden + self.down(inner)


class Loss(nn.Module):
    """The last norm, the output head and the cross-entropy, which compile into one graph."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.norm = _norm(work)
        self.head = nn.Linear(work.hidden_size, work.vocab_size, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.norm(hidden))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class LanguageModel(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.embedding = nn.Embedding(work.vocab_size, work.hidden_size)
        self.positions = None
        if work.family == "gpt2":
            self.positions = nn.Embedding(work.seq_len, work.hidden_size)
        self.blocks = nn.ModuleList(Block(work) for _ in range(work.layers))
        self.loss = Loss(work)
        if work.tie_embeddings:
            self.loss.head.weight = self.embedding.weight
        frequencies = ROPE_BASE ** -(torch.arange(0, work.head_size, 2) / work.head_size)
        angles = torch.outer(torch.arange(work.seq_len), frequencies)[:, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=workloads.INIT_STD)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, self.cos, self.sin)
        return self.loss(hidden, labels)


def _train(job: Job, model: LanguageModel, work: Workload, losses: list[Tensor]) -> None:
    for module in (*model.blocks, model.loss):
        module.compile(dynamic=False, fullgraph=True)
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1]},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups,
        lr=workloads.LEARNING_RATE,
        betas=workloads.BETAS,
        eps=workloads.ADAM_EPS,
        weight_decay=workloads.WEIGHT_DECAY,
        fused=True,
    )
    on_gpu = job.device == "cuda"
    loader = DataLoader(
        Windows(Path(job.scratch), work.seq_len + 1),
        batch_size=work.batch_size,
        shuffle=True,
        num_workers=2 if on_gpu else 0,
        pin_memory=on_gpu,
    )
    for batch in loader:
        micro_batches = batch.to(job.device, non_blocking=True).split(work.micro_batch_size)
        step_loss = torch.zeros((), device=job.device)
        for windows in micro_batches:
            inputs, labels = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
            with torch.autocast(job.device, torch.bfloat16):
                loss = model(inputs, labels) / len(micro_batches)
            loss.backward()
            step_loss += loss.detach()
        losses.append(step_loss)
        nn.utils.clip_grad_norm_(model.parameters(), workloads.MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()


def measure(job: Job, workload: dict[str, Any], compile_only: bool = False) -> None:
    work = Workload(**workload)
    torch.manual_seed(0)
    with torch.device(job.device):
        model = LanguageModel(work)
    losses: list[Tensor] = []

    def train() -> None:
        _train(job, model, work, losses)

    if compile_only:
        fill_compile_cache(job, train)
        return
    parameters = sum(parameter.numel() for parameter in model.parameters())
    job.record(side="plain", workload=workload, parameters=parameters)
    StepTimer(job, work.tokens_per_step, work.flops_per_token).run(train)
    record_losses(job, torch.stack(losses).tolist())
