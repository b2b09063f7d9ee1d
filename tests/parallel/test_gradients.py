"""Tests every weight's gradient under each kind of parallelism, on four real ranks."""

from dataclasses import replace
from functools import partial

import pytest
from rank_gradients import Case, check_cases

from pretrainer.nn.config import Kernels
from pretrainer.nn.kernels import has_c_kernels
from pretrainer.parallel.config import ParallelDims as Dims
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.launch import PRELOAD

from support import thorough

pytestmark = pytest.mark.integration

TIED = {"tie_embeddings": True}
PREFIX = {"mask": "causal_with_prefix"}
ONCE = {"keep_gathered": True, "defer_reduce": True}
RECOMPUTE = Kernels(loss="chunked", recompute=True)
TENSOR = Dims(dp_shard=2, tp=2)
CONTEXT = Dims(dp_shard=4, cp=2)
BOTH = Dims(dp_shard=2, cp=2, tp=2)
INTERLEAVED = Dims(pp=2, pp_chunks=2, dp_shard=2)
# These only combine what other cases check, so they are left to the thorough tier.
RECOMBINED = {
    "data_parallel: FSDP once a step, bf16",
    "data_parallel: FSDP, log-probabilities",
    "data_parallel: HSDP, deferred",
    "context_parallel: with tensor, documents",
    "context_parallel: with tensor, ALiBi",
    "pipelines: interleaved, FSDP",
    "pipelines: interleaved, replicas",
}


def in_c():
    if not has_c_kernels():
        return Kernels(loss="chunked")
    return Kernels(loss="chunked", native=True, attention="native", matmul="native")


def data_parallel():
    hsdp = Dims(dp_replicate=2, dp_shard=2)
    return {
        "DDP, uneven": Case(Dims(dp_replicate=4), rows=9),
        "DDP, an objective's own step": Case(Dims(dp_replicate=4), loss="own_step"),
        "FSDP once a step, uneven": Case(Dims(dp_shard=4), rows=9, **ONCE),
        "FSDP once a step, bf16": Case(Dims(dp_shard=4), precision="bf16", **ONCE),
        "FSDP, log-probabilities": Case(Dims(dp_shard=4), loss="log_probs"),
        "HSDP, kept weights": Case(hsdp, "gpt2", keep_gathered=True, kernels=RECOMPUTE),
        "HSDP, deferred": Case(hsdp, defer_reduce=True),
        "HSDP, an objective's own step": Case(hsdp, loss="own_step", **ONCE),
    }


def tensor_parallel():
    return {
        "biases, tied": Case(Dims(tp=4), "gpt2", fields=("ragged",), loss="smoothed"),
        "ALiBi, replicas": Case(Dims(dp_replicate=2, tp=2), "bloom", loss="logits", rows=5),
        "QK-norm, capped logits": Case(TENSOR, "nanochat", fields=("documents",), kernels=in_c()),
        "bf16": Case(TENSOR, "qwen3", precision="bf16", **ONCE),
        "log-probabilities": Case(TENSOR, fields=("ragged",), loss="log_probs"),
    }


def context_parallel():
    grouped = {"kv_heads": 2}
    relative = {"positions": "relative"}
    return {
        "packed documents": Case(CONTEXT, "qwen3", grouped, ("documents",), kernels=in_c()),
        "fewer key heads than ranks": Case(Dims(dp_replicate=4, cp=4), "llama", grouped),
        "a window": Case(CONTEXT, "mistral", {"window": 5}, ("ragged",), "logits"),
        "LoRA": Case(CONTEXT, fields=("ragged",), loss="log_probs", lora=True, **ONCE),
        "with tensor, documents": Case(BOTH, "gpt2", fields=("documents",), kernels=RECOMPUTE),
        "with tensor, ALiBi": Case(BOTH, "bloom", loss="smoothed", **ONCE),
        "with tensor, a prefix": Case(BOTH, "llama", PREFIX | relative | grouped, ("prefix",)),
    }


def pipelines():
    return {
        "interleaved, FSDP": Case(INTERLEAVED, "gpt2"),
        "interleaved, once a step": Case(INTERLEAVED, precision="bf16", **ONCE),
        "interleaved, replicas": Case(Dims(pp=2, pp_chunks=2, dp_replicate=2), fields=("ragged",)),
        "interleaved, tensor": Case(Dims(pp=2, pp_chunks=2, tp=2), "llama", TIED),
        "1F1B, context": Case(Dims(pp=2, dp_shard=2, cp=2), fields=("documents",), **ONCE),
    }


def experts():
    def case(dims, family="qwen3_moe", settings=(), **options):
        strong = {"experts": 4, "load_balancing": 1.0, "router_z_loss": 0.1}
        return Case(dims, family, strong | dict(settings), **options)

    ragged, grouped = ("ragged",), {"kv_heads": 2}
    selective = Kernels(loss="chunked", recompute="selective")
    return {
        "DDP, uneven": case(Dims(dp_replicate=4), rows=9, fields=ragged),
        "FSDP cuts an expert": case(Dims(dp_shard=4), "mixtral", {"experts": 3}, rows=9),
        "ranks without tokens": case(Dims(dp_shard=4, ep=4), starved=True, kernels=in_c()),
        "with FSDP, uneven": case(Dims(dp_shard=4, ep=2), rows=9, fields=ragged, **ONCE),
        "with replicas": case(Dims(dp_replicate=4, ep=2), starved=True, kernels=RECOMPUTE),
        "with HSDP": case(Dims(dp_replicate=2, dp_shard=2, ep=2)),
        "with FSDP, selective": case(Dims(dp_shard=4, ep=2), kernels=selective),
        "with tensor and FSDP": case(Dims(dp_shard=2, tp=2, ep=4), "olmoe", fields=ragged),
        "tensor alone": case(TENSOR, settings={"dense_layers": [1]}),
        "tensor without FSDP": case(Dims(tp=4, ep=2), "olmoe", fields=("documents",)),
        "with context": case(Dims(dp_shard=4, cp=4, ep=2), "olmoe", grouped, fields=ragged),
        "with tensor and context": case(replace(BOTH, ep=2), "olmoe", grouped),
        "in a pipeline": case(
            replace(INTERLEAVED, ep=2), settings={"dense_layers": [0, 2]}, fields=ragged, **ONCE
        ),
        "in a pipeline, with tensor": case(Dims(pp=2, tp=2, ep=2)),
        "LoRA": case(Dims(dp_shard=4, ep=2), lora=True),
    }


def assert_all_match(cases):
    assert run_ranks(partial(check_cases, cases), 4, PRELOAD, needs_main=False) == list(cases)


@pytest.mark.parametrize("recombined", [False, *thorough(True)])
def test_gradients_and_losses_match_one_process(recombined):
    """One set of ranks checks many cases, since DTensor's first use takes each rank seconds."""
    groups = data_parallel, tensor_parallel, context_parallel, pipelines, experts
    cases = {f"{x.__name__}: {name}": case for x in groups for name, case in x().items()}
    assert cases.keys() >= RECOMBINED
    assert_all_match({name: x for name, x in cases.items() if (name in RECOMBINED) == recombined})


@pytest.mark.thorough
def test_compiled_blocks_share_one_graph_under_tensor_and_context_parallelism():
    kernels = Kernels(loss="chunked", compile=True)
    assert_all_match({"compiled": Case(BOTH, fields=("documents",), kernels=kernels, **ONCE)})
