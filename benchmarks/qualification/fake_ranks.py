"""Run rank 0 of a large recipe on the real device, with a fake process group for the other ranks.

The rank allocates and computes what it would in the real job, so its memory and compute time are
true. Nothing is sent, so the time leaves out communication and the memory leaves out NCCL's
buffers. The loss means nothing.
"""

import shutil
from collections.abc import Sequence
from typing import Any
from unittest import mock

import pretrainer
from pretrainer.models.parallelize import ParallelModel
from pretrainer.parallel.comm import Comm
from pretrainer.training.load_config import load_config
from pretrainer.training.run import train_rank

from qualification import fake_group
from qualification.pretrainer_side import (
    fill_on_device,
    measuring_keys,
    record_choices,
    record_plan,
    without_export_rehearsal,
)
from qualification.step_timer import StepTimer, fill_compile_cache
from qualification.worker import Job
from qualification.workloads import TINY_VOCAB_SIZE, Workload

MIN_MICRO_BATCHES = 2  # enough for the memory that gradient accumulation takes
TINY = [
    *("model.layers=2", "model.width=128", "model.heads=8", "model.kv_heads=2"),
    *("model.ffn_width=128", "data.seq_len=32", "train.micro_batch_size=2"),
    f"model.vocab_size={TINY_VOCAB_SIZE}",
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


def _fill(parallel_model: ParallelModel, values: Any) -> None:
    fill_on_device(parallel_model, values)
    fake_group.fill_fsdp_collectives(parallel_model.model)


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


def measure(
    job: Job,
    recipe: str,
    examples: int,
    keys: Sequence[str] = (),
    compile_only: bool = False,
    **timing: Any,
) -> None:
    """Measure steps of at least `examples` sequences. The recipe's own steps are far longer.

    The ranks that split a sequence share those examples. `timing` goes to the `StepTimer`.
    """
    shipped = load_config(recipe, [], data=False)
    ranks = shipped.parallel.processes
    changes_layout = any(key.startswith("parallel.") for key in keys)
    vocab_size = f"model.vocab_size={shipped.tokenizer.vocab_size}"
    keys = [*measuring_keys(job), "train.compile=true", vocab_size, *keys]
    if job.device == "cpu":
        keys += TINY
    # The micro-batch is the one that suits the recipe's whole batch. It stays `auto` in the run.
    plan = pretrainer.plan(recipe, *keys)
    if changes_layout and not plan["fits"]:  # that is an answer, whereas the recipe itself must fit
        job.record(reason=f"By the plan, it needs {plan['memory_per_device'] / 1e9:.0f} GB.")
        return
    micro_batch_size = plan["micro_batch_size"]
    examples = micro_batch_size * max(MIN_MICRO_BATCHES, -(-examples // micro_batch_size))
    if compile_only:  # one layer has the same graphs, if the settings stay the same
        examples = micro_batch_size
        keys += ["model.layers=1", f"train.micro_batch_size={micro_batch_size}"]
        keys += [f"train.activation_checkpointing={plan['activation_checkpointing']}"]
    sequence_shards = plan["layout"]["tensor"] * plan["layout"]["context"]
    keys += [f"train.batch_size={ranks // sequence_shards * examples}"]
    config = load_config(recipe, keys)
    work = _workload(config, examples, micro_batch_size)
    if not compile_only:
        job.record(side="pretrainer", ranks=ranks, layout=plan["layout"], workload=vars(work))
        record_plan(job, pretrainer.plan(recipe, *keys))

    def train() -> None:
        train_rank(config, _IdenticalRanks(ranks))

    fake_group.start(job.device, ranks)
    # No checkpoint is written, so the run must not be refused for lack of space.
    large_disk = shutil.disk_usage(".")._replace(free=10**15)
    with (
        without_export_rehearsal(),
        mock.patch.object(ParallelModel, "fill", _fill),
        mock.patch.object(shutil, "disk_usage", return_value=large_disk),
    ):
        if compile_only:
            fill_compile_cache(job, train)
            return
        tokens = work.tokens_per_step // sequence_shards
        StepTimer(job, tokens, work.flops_per_token, **fake_group.FEW_STEPS | timing).run(train)
    record_choices(job)
