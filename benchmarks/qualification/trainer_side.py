"""A baseline: the `transformers` Trainer, with the settings that make it fast on a GPU."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen3MoeConfig,
    Trainer,
    TrainingArguments,
)

from qualification import workloads
from qualification.corpus import Windows
from qualification.step_timer import StepTimer, fill_compile_cache, record_losses
from qualification.worker import Job
from qualification.workloads import Workload


def model_config(work: Workload) -> PreTrainedConfig:
    shared = {"vocab_size": work.vocab_size, "tie_word_embeddings": work.tie_embeddings}
    shared |= {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    if work.family == "gpt2":
        return GPT2Config(
            n_layer=work.layers,
            n_embd=work.hidden_size,
            n_head=work.heads,
            n_inner=work.ffn_size,
            n_positions=work.seq_len,
            activation_function="gelu_pytorch_tanh",
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            **shared,
        )
    shared |= {
        "num_hidden_layers": work.layers,
        "hidden_size": work.hidden_size,
        "num_attention_heads": work.heads,
        "num_key_value_heads": work.kv_heads,
        "intermediate_size": work.ffn_size,
        "max_position_embeddings": work.seq_len,
    }
    if not work.experts:
        return LlamaConfig(**shared)
    return Qwen3MoeConfig(
        num_experts=work.experts,
        num_experts_per_tok=work.active_experts,
        moe_intermediate_size=work.ffn_size,
        norm_topk_prob=True,
        **shared,
    )


def _compile_by_block(model: PreTrainedModel, family: str) -> None:
    """Compile each block, the last norm and the loss, which takes far less time than the whole."""
    body = model.base_model
    modules = [*body.h, body.ln_f] if family == "gpt2" else [*body.layers, body.norm]
    for module in modules:
        module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def _collate(windows: list[np.ndarray]) -> dict[str, Tensor]:
    tokens = torch.from_numpy(np.stack(windows))
    labels = tokens.clone()
    labels[:, 0] = -100  # it is never predicted, but the Trainer would count it in GPT-2's mean
    return {"input_ids": tokens, "labels": labels}


class _LossKeepingTrainer(Trainer):
    """Keeps each micro-batch's share of its step's loss, without waiting for the GPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.losses: list[Tensor] = []

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        self.losses.append(loss)
        return loss


def measure(
    job: Job, workload: dict[str, Any], compile_only: bool = False, whole_graph: bool = False
) -> None:
    """`whole_graph` uses the Trainer's own `torch_compile`, which compiles the model as one."""
    work = Workload(**workload)
    on_gpu = job.device == "cuda"
    torch.manual_seed(0)
    with torch.device(job.device):
        model = AutoModelForCausalLM.from_config(
            model_config(work), attn_implementation="sdpa", dtype=torch.float32
        )
    if not whole_graph:
        _compile_by_block(model, work.family)
    micro_batches = work.batch_size // work.micro_batch_size
    arguments = TrainingArguments(
        output_dir="run",
        max_steps=1000,
        per_device_train_batch_size=work.micro_batch_size,
        gradient_accumulation_steps=micro_batches,
        optim="adamw_torch_fused",
        learning_rate=workloads.LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta1=workloads.BETAS[0],
        adam_beta2=workloads.BETAS[1],
        adam_epsilon=workloads.ADAM_EPS,
        weight_decay=workloads.WEIGHT_DECAY,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        bf16=True,
        torch_compile=whole_graph,
        use_cpu=not on_gpu,
        dataloader_num_workers=2 if on_gpu else 0,
        dataloader_pin_memory=on_gpu,
        accelerator_config={"non_blocking": on_gpu},
        remove_unused_columns=False,
        logging_nan_inf_filter=False,  # it would wait for the GPU after every micro-batch
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    windows = Windows(Path(job.scratch), work.seq_len)
    trainer = _LossKeepingTrainer(model, arguments, _collate, train_dataset=windows)
    if compile_only:
        fill_compile_cache(job, trainer.train)
        return
    job.record(side="trainer", workload=workload, parameters=model.num_parameters())
    StepTimer(job, work.tokens_per_step, work.flops_per_token).run(trainer.train)
    record_losses(job, torch.stack(trainer.losses).view(-1, micro_batches).sum(1).tolist())
