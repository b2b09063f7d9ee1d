"""Tests each parallel layout's collectives against a budget, as one of 8, 64 or 512 fake ranks.

The budgets follow from the model's size and from what each kind of parallelism must communicate.
Only the exchange between the hosts may grow with the number of ranks.
"""

from collections import Counter

import pytest
import torch

from traffic import fake_rank, traffic_of_a_step

pytestmark = pytest.mark.integration

LAYERS, WIDTH, VOCABULARY, LENGTH, MICRO_BATCHES = 2, 512, 512, 4, 2
MODEL = ["model.family=llama", f"model.layers={LAYERS}", f"model.width={WIDTH}", "model.heads=8"]
MODEL += [f"model.ffn_width={WIDTH}", f"tokenizer.vocab_size={VOCABULARY}"]
RUN = [f"data.seq_len={LENGTH}", "train.steps=9", "train.compile=false", "train.micro_batch_size=1"]
# Bytes in fp32. SLACK allows for the norm weights and other small tensors.
BLOCK, EMBEDDINGS, HIDDEN = 4 * 7 * WIDTH**2, 4 * 2 * VOCABULARY * WIDTH, 4 * LENGTH * WIDTH
SLACK = 1.01


def budget(dims, muon, gathered_size=1.0):
    """Return the maximum calls and bytes for each kind of collective."""
    calls, sizes = Counter(), Counter()

    def allow(kind, count, size):
        calls[kind] += count
        sizes[kind] += SLACK * size

    layers = LAYERS // dims.pp
    blocks, embeddings = layers * BLOCK / dims.tp, EMBEDDINGS / dims.pp
    allow("all-reduce", 2, 64)  # the metrics and the gradient norm
    if dims.sharded:  # a block is gathered for each pass, and the embeddings once for both
        gathered = 2 * blocks * gathered_size + 2 * embeddings
        allow("all-gather", MICRO_BATCHES * 2 * (layers + 1), MICRO_BATCHES * gathered)
        allow("reduce-scatter", MICRO_BATCHES * (layers + 1), MICRO_BATCHES * (blocks + embeddings))
    if dims.dp_replicate > 1:
        allow("all-reduce", 1, (blocks + embeddings) / dims.dp_shard)
    if dims.tp > 1:  # each branch in both passes, and the gradients that are not split
        allow("all-reduce", MICRO_BATCHES * 4 * layers, MICRO_BATCHES * 4 * layers * HIDDEN)
        allow("all-reduce", 1, embeddings / dims.dp_shard)
    if dims.pp > 1:
        for kind in ("send", "receive"):
            allow(kind, MICRO_BATCHES, MICRO_BATCHES * HIDDEN)
    if muon and dims.dp_shard > 1:  # its own shards or whole matrices, there and back
        allow("all-to-all", 2, 2 * max(2 * blocks / dims.dp_shard, BLOCK / 7))
    if muon and dims.dp_replicate > 1:  # the updates, with at most as much again in padding
        allow("all-gather" if dims.dp_replicate <= 4 * 7 * layers else "all-reduce", 1, 2 * blocks)
    return calls, sizes


def assert_within_budget(collectives, ranks, calls, sizes):
    between_hosts = [x for x in collectives if x.dtype == torch.int64]
    assert len(between_hosts) == 1 and between_hosts[0].bytes <= 64 * ranks
    sent, sent_bytes = Counter(), Counter()
    for collective in collectives:
        if collective.dtype != torch.int64:
            sent[collective.kind] += 1
            sent_bytes[collective.kind] += collective.bytes
    assert sent.keys() == calls.keys()
    assert not sent - calls and not sent_bytes - sizes


@pytest.mark.parametrize("ranks", [8, 64, 512])
@pytest.mark.parametrize(
    ("keys", "model_parallel"),
    [
        ("shard=false optim.name=adamw", 1),
        ("shard=false optim.name=muon", 1),
        ("shard=true optim.name=muon", 1),
        ("replicas=2 optim.name=adamw", 1),
        ("offload=true optim.name=adamw", 1),
        ("tensor=4 shard=true optim.name=adamw", 4),
        ("pipeline=2 shard=true optim.name=adamw", 2),
        ("pipeline=2 tensor=2 shard=false optim.name=adamw", 4),
    ],
)
def test_a_step_stays_within_its_budget(keys, model_parallel, ranks):
    args = [key if "." in key else f"parallel.{key}" for key in keys.split()]
    args += [f"train.batch_size={MICRO_BATCHES * ranks // model_parallel}", "train.precision=fp32"]
    rank = 0 if "muon" in keys else ranks - 1
    with fake_rank(rank, ranks, *MODEL, *RUN, *args) as trainer:
        collectives = traffic_of_a_step(trainer)
    assert_within_budget(collectives, ranks, *budget(trainer.run.dims, "muon" in keys))


def test_blocks_are_gathered_in_bf16_and_gradients_reduced_in_fp32():
    args = ["parallel.shard=true", "optim.name=adamw", "train.precision=bf16"]
    with fake_rank(0, 8, *MODEL, *RUN, *args, f"train.batch_size={8 * MICRO_BATCHES}") as trainer:
        collectives = traffic_of_a_step(trainer)
    assert {x.dtype for x in collectives if x.kind == "reduce-scatter"} == {torch.float32}
    assert_within_budget(collectives, 8, *budget(trainer.run.dims, False, gathered_size=0.5))
