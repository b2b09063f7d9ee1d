"""Pretrainer's side of the speed comparison: `pretrainer.train`, as a user would call it."""

import importlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import yaml
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import pretrainer
from pretrainer.checkpoint import host_buffers
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn import transformer
from pretrainer.nn.attention_backends import choice
from pretrainer.parallel.shard_spec import ShardSpec
from pretrainer.training import build
from pretrainer.training.checkpointer import Checkpointer
from pretrainer.training.launch import PRELOAD
from pretrainer.training.planning import kernel_choice

from qualification import corpus, workloads
from qualification.step_timer import StepTimer, fill_compile_cache, record_losses
from qualification.worker import Job
from qualification.workloads import Workload

for _module in PRELOAD:  # now, while an earlier case has the GPU
    importlib.import_module(_module)

OUT, BASE = Path("run"), Path("base")
SDPA_KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
RESOLVED_KEYS = {
    "train": (
        *("micro_batch_size", "activation_checkpointing", "compile", "deterministic"),
        *("fp8", "cuda_graphs"),
    ),
    "parallel": ("keep_gathered", "defer_reduce"),
}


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


def _model_keys(workload: Workload) -> list[str]:
    values = {
        "model.family": workload.family,
        "model.layers": workload.layers,
        "model.width": workload.hidden_size,
        "model.heads": workload.heads,
        "model.kv_heads": workload.kv_heads,
        "model.ffn_width": workload.ffn_size,
        "model.vocab_size": workload.vocab_size,
        "model.tie_embeddings": workload.tie_embeddings,
    }
    if workload.experts:
        values |= {
            "model.experts": workload.experts,
            "model.active_experts": workload.active_experts,
        }
    return [f"{key}={value}" for key, value in values.items()]


def _training_keys(workload: Workload) -> list[str]:
    values = {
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
    config = yaml.safe_load((OUT / "config.yaml").read_text(encoding="utf-8"))
    resolved = {key: config[name][key] for name, keys in RESOLVED_KEYS.items() for key in keys}
    job.record(resolved=resolved)
    if not resolved["compile"]:
        raise RuntimeError("Compilation failed, and the run went on without it.")


@torch.no_grad()
def fill_on_device(model: ParallelModel, values: Callable[[str, ShardSpec], Tensor]) -> None:
    """Draw the matrices on the device, as the peers do. A real run takes seconds on the host."""
    for name, weight in model.weights.items():
        if weight.ndim > 1:
            weight.normal_(std=workloads.INIT_STD)
        else:
            weight.copy_(values(name, model.shard_specs[name]))


def without_export_rehearsal() -> AbstractContextManager[Any]:
    """Skip the check before step 1 that the export will work, which takes seconds."""
    return mock.patch.object(build, "rehearse_export")


@contextmanager
def _attention(job: Job, wanted: str | None) -> Iterator[None]:
    """Record the backends that the layers use, and force `wanted`, for which there is no key.

    `flash` and `cudnn` are kernels of SDPA, and `dense` is SDPA with a whole mask at any length.
    """
    expected = "sdpa" if wanted in (*SDPA_KERNELS, "dense") else wanted
    used: set[str] = set()

    def choose_backend(call: choice.AttentionCall, *args: Any) -> str:
        backend = choice.choose_backend(call, *args)
        if not call.training:  # a pretrained model's logits are being checked
            return backend
        if backend not in used:
            used.add(backend)
            job.record(attention_backends=sorted(used))
        if expected not in (None, backend):
            raise RuntimeError(f"{wanted} does not apply here, and a layer would use {backend}.")
        return backend

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(transformer, "choose_backend", choose_backend))
        if wanted:
            stack.enter_context(
                mock.patch.object(kernel_choice, "choose_attention", return_value=expected)
            )
        if wanted == "dense":
            stack.enter_context(mock.patch.object(choice, "MAX_DENSE_LENGTH", float("inf")))
        if wanted in SDPA_KERNELS:
            stack.enter_context(sdpa_kernel(SDPA_KERNELS[wanted]))
        yield


@contextmanager
def _timed_saves(job: Job, pinned: bool) -> Iterator[None]:
    """Record how long each save holds up training. The first one also allocates the buffers."""
    save, stalls = Checkpointer.save, []

    def timed_save(*args: Any, **kwargs: Any) -> None:
        torch.get_device_module(job.device).synchronize()
        started = time.perf_counter()
        save(*args, **kwargs)
        stalls.append(time.perf_counter() - started)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Checkpointer, "save", timed_save))
        if not pinned:
            stack.enter_context(mock.patch.object(host_buffers, "_is_on_cuda", lambda _: False))
        yield
    job.record(first_save_stall_seconds=stalls[0], save_stall_seconds=median(stalls[1:]))


def _write_base(job: Job, work: Workload, dtype: str) -> list[str]:
    """Save a random `transformers` model, and return the overrides that start from it."""
    from transformers import AutoModelForCausalLM

    from qualification.trainer_side import model_config

    with torch.device(job.device):
        model = AutoModelForCausalLM.from_config(model_config(work), dtype=getattr(torch, dtype))
    model.save_pretrained(BASE)
    return [f"model.path={BASE}"]


def measure(
    job: Job,
    workload: dict[str, Any],
    compile_only: bool = False,
    keys: Sequence[str] = (),
    attention: str | None = None,
    save_buffers: str | None = None,
    base_dtype: str | None = None,
) -> None:
    """Each of the last four arguments changes something from the defaults.

    `save_buffers` is "pinned" or "pageable", and times the saves that `keys` ask for. `base_dtype`
    starts from a model that is stored in that dtype.
    """
    work = Workload(**workload)
    if attention in ("cudnn", "varlen", "flex") and job.device != "cuda":
        job.record(reason=f"Training with {attention} needs a GPU.")
        return
    model_keys = _write_base(job, work, base_dtype) if base_dtype else _model_keys(work)
    overrides = [*measuring_keys(job), *model_keys, *_training_keys(work), *keys]

    def train() -> None:
        pretrainer.train(None, *overrides)

    with ExitStack() as stack:
        stack.enter_context(without_export_rehearsal())
        stack.enter_context(_attention(job, attention))
        if not base_dtype:
            stack.enter_context(mock.patch.object(ParallelModel, "fill", fill_on_device))
        if compile_only:
            fill_compile_cache(job, train)
            return
        if save_buffers:
            stack.enter_context(_timed_saves(job, pinned=save_buffers == "pinned"))
        job.record(side="pretrainer", workload=workload)
        record_plan(job, pretrainer.plan(None, *overrides))
        StepTimer(job, work.tokens_per_step, work.flops_per_token).run(train)
    record_choices(job)
    lines = map(json.loads, (OUT / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    steps = [line for line in lines if "loss" in line]
    record_losses(job, [line["loss"] for line in steps])
    job.record(last_metrics=steps[-1])
