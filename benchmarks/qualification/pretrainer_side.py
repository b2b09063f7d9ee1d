"""Pretrainer's side of the speed comparison: `pretrainer.train`, as a user would call it."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel

import pretrainer

from qualification import corpus, workloads
from qualification.step_timer import StepTimer, fill_compile_cache, record_losses
from qualification.worker import Job
from qualification.workloads import Workload

OUT = Path("run")
BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def measuring_keys(job: Job) -> list[str]:
    """Return the overrides of a run that neither validates nor saves while it is measured."""
    return [
        *corpus.config_keys(Path(job.scratch)),
        f"out={OUT}",
        f"train.device={job.device}",
        "train.precision=bf16",
        "validation.every=null",
        "checkpoint.every=1000000",
    ]


def _workload_keys(workload: Workload) -> list[str]:
    values = {
        "model.family": workload.family,
        "model.layers": workload.layers,
        "model.width": workload.hidden_size,
        "model.heads": workload.heads,
        "model.kv_heads": workload.kv_heads,
        "model.ffn_width": workload.ffn_size,
        "model.vocab_size": workload.vocab_size,
        "model.tie_embeddings": workload.tie_embeddings,
        "model.dropout": 0,
        "data.seq_len": workload.seq_len,
        "train.steps": 1000,
        "train.batch_size": workload.batch_size,
        "train.micro_batch_size": workload.micro_batch_size,
        "train.compile": True,
        "train.activation_checkpointing": False,
        "optim.name": "adamw",
        "optim.schedule": "constant",
        "optim.lr": workloads.LEARNING_RATE,
        "optim.betas": list(workloads.BETAS),
        "optim.eps": workloads.ADAM_EPS,
        "optim.weight_decay": workloads.WEIGHT_DECAY,
        "optim.clip": workloads.MAX_GRAD_NORM,
    }
    return [f"{key}={value}" for key, value in values.items()]


def record_plan(job: Job, plan: dict[str, Any]) -> None:
    job.record(
        parameters=plan["parameters"],
        planned_memory_bytes=plan["memory_per_device"],
        planned_memory=plan["memory"],
        planned_tokens_per_second=plan["tokens_per_second"] / plan["ranks"],
        planned_micro_batch_size=plan["micro_batch_size"],
    )


def record_choices(job: Job) -> None:
    """Record the settings that the run arrived at, and fail if it could not compile."""
    train = yaml.safe_load((OUT / "config.yaml").read_text(encoding="utf-8"))["train"]
    keys = ("micro_batch_size", "activation_checkpointing", "compile", "deterministic")
    job.record(resolved={key: train[key] for key in keys})
    if not train["compile"]:
        raise RuntimeError("Compilation failed, and the run went on without it.")


def measure(
    job: Job,
    workload: dict[str, Any],
    compile_only: bool = False,
    keys: Sequence[str] = (),
    attention: str | None = None,
    loss_chunk_rows: int | None = None,
) -> None:
    """`keys`, `attention` and `loss_chunk_rows` each change something from the defaults."""
    work = Workload(**workload)
    overrides = [*measuring_keys(job), *_workload_keys(work), *keys]
    if attention == "cudnn" and job.device != "cuda":
        job.record(reason="cuDNN needs a GPU.")
        return
    if loss_chunk_rows:
        from pretrainer.nn.loss import CHUNK_LOGITS

        for device_kind in CHUNK_LOGITS:  # no config key sets this
            CHUNK_LOGITS[device_kind] = loss_chunk_rows * work.vocab_size

    def train() -> None:
        with sdpa_kernel(BACKENDS[attention]) if attention else nullcontext():
            pretrainer.train(None, *overrides)

    if compile_only:
        fill_compile_cache(job, train)
        return
    job.record(side="pretrainer", workload=workload)
    record_plan(job, pretrainer.plan(None, *overrides))
    StepTimer(job, work.tokens_per_step, work.flops_per_token).run(train)
    record_choices(job)
    lines = map(json.loads, (OUT / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    steps = [line for line in lines if "loss" in line]
    record_losses(job, [line["loss"] for line in steps])
    job.record(last_metrics=steps[-1])
