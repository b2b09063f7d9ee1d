"""Run rank 0 of a large recipe on the real device, with a fake process group for the other ranks.

The rank allocates and computes what it would in the real job, so its memory and compute time are
true. Nothing is sent, so the time leaves out communication and the memory leaves out NCCL's
buffers. The loss means nothing.
"""

import shutil
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

import pretrainer
from pretrainer.models.parallelize import ParallelModel
from pretrainer.parallel.comm import Comm
from pretrainer.training.load_config import load_config
from pretrainer.training.run import train_rank

from qualification.pretrainer_side import measuring_keys, record_choices, record_plan
from qualification.step_timer import StepTimer
from qualification.worker import Job
from qualification.workloads import TINY_VOCAB_SIZE, Workload

WEIGHT_STD = 0.02
MICRO_BATCHES = 2  # enough for the memory that gradient accumulation takes
TINY = [
    *("model.layers=2", "model.width=64", "model.heads=4", "model.kv_heads=2"),
    *("model.ffn_width=128", "data.seq_len=32", "train.micro_batch_size=2"),
]


class _IdenticalRanks(Comm):
    """Stands in for ranks that all report what rank 0 does."""

    def __init__(self, size: int) -> None:
        self.size = size

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value] * self.size

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        return self.all_gather_object(list(numbers))

    def all_reduce(self, numbers: Sequence[int]) -> list[int]:
        return [number * self.size for number in numbers]


class _LocalCollective:
    """The interface of FSDP's custom collectives, with its usual allocation."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _RandomAllGather(_LocalCollective):
    """Returns random weights.

    The fake group would repeat this rank's shard, and gradients grow with every layer of a model
    whose matrices have repeated rows.
    """

    def __call__(self, output_tensor: Tensor, **_: Any) -> None:
        output_tensor.normal_(std=WEIGHT_STD)


class _OwnReduceScatter(_LocalCollective):
    """Returns this rank's own gradient. The fake group would leave the result uninitialised."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        output_tensor.copy_(input_tensor[: len(output_tensor)])


@torch.no_grad()
def _fill_on_device(parallel_model: ParallelModel, *_: object) -> None:
    """Draw only this rank's shards. A real run draws every weight on the host, for minutes."""
    for weight in parallel_model.weights.values():
        weight.normal_(std=WEIGHT_STD)
    for module in parallel_model.model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(_RandomAllGather())
            module.set_custom_reduce_scatter(_OwnReduceScatter())


def _workload(config: Any, examples: int, micro_batch_size: int) -> Workload:
    model = config.model
    return Workload(
        family=model.family,
        layers=model.layers,
        hidden_size=model.width,
        heads=model.heads,
        kv_heads=model.kv_heads if isinstance(model.kv_heads, int) else model.heads,
        ffn_size=model.ffn_width,
        vocab_size=model.vocab_size,
        tie_embeddings=model.tie_embeddings is True,
        seq_len=config.data.seq_len,
        batch_size=examples,
        micro_batch_size=micro_batch_size,
    )


def measure(job: Job, recipe: str, timed_steps: int, profile: bool) -> None:
    """Measure steps of MICRO_BATCHES micro-batches. The recipe's own steps are far longer."""
    shipped = load_config(recipe, [], data=False)
    ranks = shipped.parallel.processes
    keys = [*measuring_keys(job), "train.compile=true"]
    if job.device == "cpu":
        keys += [*TINY, f"model.vocab_size={TINY_VOCAB_SIZE}"]
    else:
        keys += [f"model.vocab_size={shipped.tokenizer.vocab_size}"]
    # The micro-batch is the one that suits the recipe's whole batch. It stays `auto` in the run.
    micro_batch_size = pretrainer.plan(recipe, *keys)["micro_batch_size"]
    examples = MICRO_BATCHES * micro_batch_size
    keys += [f"train.batch_size={ranks * examples}"]
    config = load_config(recipe, keys)
    work = _workload(config, examples, micro_batch_size)
    job.record(ranks=ranks, workload=vars(work))
    record_plan(job, pretrainer.plan(recipe, *keys))

    if job.device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    timer = StepTimer(job, work.tokens_per_step, work.flops_per_token, 1, timed_steps, profile)
    # No checkpoint is written, so the run must not be refused for lack of space.
    large_disk = shutil.disk_usage(".")._replace(free=10**15)
    with (
        mock.patch.object(ParallelModel, "fill", _fill_on_device),
        mock.patch.object(shutil, "disk_usage", return_value=large_disk),
    ):
        timer.run(lambda: train_rank(config, _IdenticalRanks(ranks)))
    record_choices(job)
