"""Tests each parallel layout's collectives against a budget, as one of 8, 64 or 512 fake ranks.

The budgets follow from the model's size and from what each kind of parallelism must communicate.
Only the exchange between the hosts may grow with the number of ranks.
"""

from collections import Counter

import pytest
import torch

from support import thorough
from traffic import fake_rank, traffic_of_a_step

pytestmark = pytest.mark.integration

LAYERS, WIDTH, VOCABULARY, LENGTH, MICRO_BATCHES = 4, 512, 512, 4, 2
MODEL = ["model.family=llama", f"model.layers={LAYERS}", f"model.width={WIDTH}", "model.heads=8"]
MODEL += [f"model.ffn_width={WIDTH}", f"tokenizer.vocab_size={VOCABULARY}"]
RUN = [f"data.seq_len={LENGTH}", "train.steps=9", "train.compile=false", "train.micro_batch_size=1"]
# Bytes in fp32. SLACK allows for the norm weights and other small tensors.
BLOCK, EMBEDDINGS, HIDDEN = 4 * 7 * WIDTH**2, 4 * 2 * VOCABULARY * WIDTH, 4 * LENGTH * WIDTH
SLACK = 1.01


def budget(run, gathered_size=1.0, block=BLOCK):
    """Return the maximum calls and bytes for each kind of collective."""
    dims, calls, sizes = run.dims, Counter(), Counter()

    def allow(kind, count, size):
        calls[kind] += count
        sizes[kind] += SLACK * size

    layers = LAYERS // dims.pp
    blocks, embeddings = layers * block / dims.tp, EMBEDDINGS / dims.pp / dims.tp
    units = layers + 3  # with the embedding, the head and the root
    allow("all-reduce", 2, 64)  # the metrics and the gradient norm
    if dims.dp_shard > 1:
        gathers = 1 if run.keep_gathered else 2 * MICRO_BATCHES
        allow("all-gather", gathers * units, gathers * (blocks * gathered_size + embeddings))
        reductions = 1 if run.defer_reduce else MICRO_BATCHES
        allow("reduce-scatter", reductions * units, reductions * (blocks + embeddings))
    if dims.dp_replicate > 1:  # once a step, by unit or by bucket
        allow("all-reduce", units, (blocks + embeddings) / dims.dp_shard)
    hidden = HIDDEN / dims.cp
    if dims.tp > 1:  # each branch in both passes, the embedding, the head and the loss
        exchanges = MICRO_BATCHES * (4 * layers + 2)
        allow("all-gather", exchanges + 2 * MICRO_BATCHES, 1.02 * exchanges * hidden)
        allow("reduce-scatter", exchanges + MICRO_BATCHES, 1.02 * exchanges * hidden)
        unsplit = (2 + run.arch.moe.num_experts) * layers + 1  # the norms, and any routers
        allow("all-reduce", 1, 4 * unsplit * WIDTH)
    if dims.cp > 1:  # queries, keys, values and outputs in both passes, and the loss
        exchanges = MICRO_BATCHES * 8 * layers
        allow("all-to-all", exchanges, exchanges * hidden / dims.tp)
        allow("all-reduce", MICRO_BATCHES, 8 * MICRO_BATCHES)
    if dims.pp > 1:
        exchanges = MICRO_BATCHES * (2 * dims.pp_chunks - 1)
        for kind in ("send", "receive"):
            allow(kind, exchanges, exchanges * hidden / dims.tp)
    if run.optim.name == "muon" and dims.dp_shard > 1:  # shards or whole matrices, there and back
        allow("all-to-all", 2, 2 * max(2 * blocks / dims.dp_shard, BLOCK / 7))
    if run.optim.name == "muon" and dims.dp_replicate > 1:  # with at most as much again in padding
        allow("all-gather" if dims.dp_replicate <= 2 * 7 * layers else "all-reduce", 1, 2 * blocks)
    return calls, sizes


def assert_within_budget(collectives, run, **options):
    assert_within(collectives, run, *budget(run, **options))


def assert_within(collectives, run, calls, sizes):
    between_hosts, *others = collectives
    assert between_hosts.dtype == torch.int64 and between_hosts.bytes <= 64 * run.dims.world_size
    sent, sent_bytes = Counter(), Counter()
    for collective in others:
        sent[collective.kind] += 1
        sent_bytes[collective.kind] += collective.bytes
    assert sent.keys() == calls.keys()
    assert not sent - calls and not sent_bytes - sizes


def step_of(rank, ranks, keys, model_parallel=1):
    """Return the collectives of one step, and the run."""
    args = ["optim.name=adamw", "train.precision=fp32"]
    args += [key if "." in key else f"parallel.{key}" for key in keys.split()]
    args += [f"train.batch_size={MICRO_BATCHES * ranks // model_parallel}"]
    with fake_rank(rank, ranks, *MODEL, *RUN, *args) as trainer:
        return traffic_of_a_step(trainer), trainer.run


@pytest.mark.parametrize("ranks", [512, *thorough(8, 64)])
@pytest.mark.parametrize(
    ("keys", "model_parallel"),
    [
        ("shard=false", 1),
        ("shard=false optim.name=muon", 1),
        ("shard=true optim.name=muon", 1),
        ("replicas=2 keep_gathered=false defer_reduce=false", 1),
        ("offload=true", 1),
        ("tensor=4 shard=true", 4),
        ("context=4 shard=true", 4),
        ("context=2 tensor=2 shard=true", 4),
        ("pipeline=2 pipeline_chunks=2 shard=true", 2),
        ("pipeline=2 pipeline_chunks=1 tensor=2 shard=false", 4),
    ],
)
def test_a_step_stays_within_its_budget(keys, model_parallel, ranks):
    rank = 0 if "muon" in keys else ranks - 1
    assert_within_budget(*step_of(rank, ranks, keys, model_parallel))


def test_few_replicas_all_gather_muons_updates():
    assert_within_budget(*step_of(0, 8, "shard=false optim.name=muon"))


@pytest.mark.parametrize(
    ("keys", "model_parallel"), [("", 1), ("pipeline=2 pipeline_chunks=2", 2)], ids=["fsdp", "pp"]
)
def test_fsdp_can_gather_and_reduce_each_weight_once_a_step(keys, model_parallel):
    keys += " shard=true keep_gathered=true defer_reduce=true"
    collectives, _ = step_of(0, 8, keys, model_parallel)
    weights = (LAYERS * BLOCK + EMBEDDINGS) / model_parallel
    for kind in ("all-gather", "reduce-scatter"):
        sent = sum(x.bytes for x in collectives[1:] if x.kind == kind)
        assert weights <= sent <= SLACK * weights


def test_weights_and_muon_travel_in_bf16_and_gradients_in_fp32():
    collectives, run = step_of(0, 8, "shard=true optim.name=muon train.precision=bf16")
    assert {x.dtype for x in collectives if x.kind == "reduce-scatter"} == {torch.float32}
    assert {x.dtype for x in collectives if x.kind == "all-to-all"} == {torch.bfloat16}
    assert_within_budget(collectives, run, gathered_size=0.5)


@pytest.mark.parametrize("keys", ["shard=false", "shard=true defer_reduce=true"])
def test_gradients_are_reduced_while_the_last_backward_pass_goes_on(keys):
    collectives, _ = step_of(0, 8, f"{keys} model.layers=8")
    reductions = [x for x in collectives if "reduce" in x.kind and x.bytes >= EMBEDDINGS / 2]
    matmuls = collectives[-1].matmuls_before
    last_backward = matmuls * (1 - 2 / 3 / MICRO_BATCHES)
    assert all(x.matmuls_before >= last_backward for x in reductions)
    early = sum(x.bytes for x in reductions if x.matmuls_before < matmuls)
    assert early >= sum(x.bytes for x in reductions) / 2


@pytest.mark.parametrize("keys", ["shard=false", "replicas=2"])
def test_each_rank_orthogonalises_only_its_share_of_the_matrices(keys, monkeypatch):
    counts = []

    def counting(matrices, **options):
        counts.append(len(matrices))
        return matrices

    monkeypatch.setattr("pretrainer.optim.muon.orthogonalize", counting)
    step_of(0, 4, f"{keys} optim.name=muon")
    assert sum(counts) == 2 * 7 * LAYERS / 4  # in two steps


@pytest.mark.parametrize(
    "keys",
    [
        "expert=8",
        "expert=64 optim.name=muon",
        "expert=16 tensor=4 replicas=2",
    ],
)
def test_expert_parallelism_sends_tokens_and_never_gathers_other_ranks_experts(keys):
    ranks, experts, active, inner = 64, 64, 2, 16
    tensor = 4 if "tensor" in keys else 1
    mixture = f"model.experts={experts} model.active_experts={active} model.expert_width={inner}"
    once = "keep_gathered=true defer_reduce=true"
    collectives, run = step_of(0, ranks, f"model.family=mixtral {mixture} {once} {keys}", tensor)
    dims = run.dims
    calls, sizes = budget(run, block=4 * (4 * WIDTH + experts * tensor) * WIDTH)  # with a router
    own_experts = SLACK * LAYERS * 4 * 3 * WIDTH * inner * experts / dims.ep
    if dims.expert_shard > 1:
        for kind in ("all-gather", "reduce-scatter"):
            calls[kind] += LAYERS
            sizes[kind] += own_experts
    if dims.expert_replicate > 1:
        calls["all-reduce"] += LAYERS
        sizes["all-reduce"] += own_experts / dims.expert_shard
    # A layer exchanges its counts, and then its tokens there and back in both passes.
    passes = MICRO_BATCHES * LAYERS
    calls["all-to-all"] += 5 * passes
    sizes["all-to-all"] += passes * (8 * experts + 4 * active * HIDDEN / tensor)
    if run.optim.name == "muon":  # for the routers, and nothing for the experts
        calls["all-to-all"] += 2
        sizes["all-to-all"] += 2 * 4 * experts * WIDTH
    calls["all-reduce"] += 1  # the loads
    sizes["all-reduce"] += 4 * LAYERS * (2 * experts + 1)
    assert_within(collectives, run, calls, sizes)
