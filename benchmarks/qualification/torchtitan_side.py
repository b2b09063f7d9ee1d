"""A peer: torchtitan's own trainer, model and parallelism, with the settings that make it fastest.

Those are compiled blocks and loss, fused AdamW, no activation checkpointing, cuDNN's attention and,
under FSDP, no second all-gather for the backward pass. Its `TrainSpec` extension point gives it the
same data and the same shape of model as the other sides. `wheels.TORCHTITAN` names the release.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from qualification import fake_group, workloads
from qualification.corpus import Windows
from qualification.step_timer import StepTimer, fill_compile_cache, record_losses
from qualification.wheels import TORCHTITAN
from qualification.worker import Job
from qualification.workloads import Workload

# torchtitan imports these for its own text loader and for TensorBoard, neither of which runs here.
UNUSED_MODULES = ("datasets", "datasets.distributed", "torch.utils.tensorboard")
# Only a mixture of experts uses Triton directly, and a CPU build of PyTorch comes without it.
TRITON_MODULE = "torchtitan.models.moe.kernels"


def _cpu_as_device_module() -> mock.Mock:
    """Return what a rehearsal needs of `torch.cuda`, since torchtitan does not support a CPU."""
    module = mock.Mock()
    module.get_device_name.return_value = "CPU"
    module.current_device.return_value = 0
    module.get_device_properties.return_value.total_memory = 1
    module.memory_stats.return_value = {}
    return module


@contextmanager
def _importing_torchtitan() -> Iterator[None]:
    try:
        installed = metadata.version("torchtitan")
    except metadata.PackageNotFoundError:
        installed = "none"
    if installed != TORCHTITAN:
        raise ImportError(
            f"This needs torchtitan {TORCHTITAN}, and found {installed}. Run `gpu.py pack`."
        )
    with ExitStack() as stack:
        names = UNUSED_MODULES if find_spec("triton") else (*UNUSED_MODULES, TRITON_MODULE)
        if not torch.cuda.is_available():
            stand_ins = {
                "_get_available_device_type": lambda: "cpu",
                "_get_device_module": lambda _: _cpu_as_device_module(),
            }
            stack.enter_context(mock.patch.multiple(torch._utils, **stand_ins))
        for name in names:
            sys.modules[name] = mock.Mock()
            stack.callback(sys.modules.pop, name)
        yield


with _importing_torchtitan():
    from torchtitan.config import JobConfig
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.tools.logging import init_logger
    from torchtitan.train import Trainer


class _LossKeepingTrainer(Trainer):
    """Keeps each micro-batch's share of its step's loss, without waiting for the GPU."""

    def __init__(self, config: JobConfig) -> None:
        super().__init__(config)
        self.losses: list[Tensor] = []

    def forward_backward_step(self, **kwargs: Any) -> Tensor:
        loss = super().forward_backward_step(**kwargs)
        self.losses.append(loss.detach())
        return loss


def _collate(windows: list[np.ndarray]) -> tuple[dict[str, Tensor], Tensor]:
    tokens = torch.from_numpy(np.stack(windows))
    return {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


def _register_workload(job: Job, work: Workload) -> None:
    class Llama(llama3.Transformer):
        """Adds tied embeddings, and starts from the same distribution as the other sides."""

        def init_weights(self, buffer_device: torch.device | None = None) -> None:
            super().init_weights(buffer_device)
            if work.tie_embeddings:
                self.output.weight = self.tok_embeddings.weight
            for weight in self.parameters():
                if weight.ndim > 1:
                    weight.normal_(std=workloads.INIT_STD)

    def build_dataloader(**_: Any) -> DataLoader:
        on_gpu = job.device == "cuda"
        return DataLoader(
            Windows(Path(job.scratch), work.seq_len + 1),
            batch_size=work.micro_batch_size,
            shuffle=True,
            collate_fn=_collate,
            num_workers=2 if on_gpu else 0,
            pin_memory=on_gpu,
        )

    shape = llama3.TransformerModelArgs(
        dim=work.hidden_size,
        n_layers=work.layers,
        n_heads=work.heads,
        n_kv_heads=work.kv_heads,
        vocab_size=work.vocab_size,
        # The MLP's size cannot be given. It is a fraction of the width, rounded up to a multiple.
        ffn_dim_multiplier=0.25,
        multiple_of=work.ffn_size,
    )
    spec = replace(
        llama3.get_train_spec(),
        model_cls=Llama,
        model_args={"workload": shape},
        build_dataloader_fn=build_dataloader,
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    register_train_spec("workload", spec)


def _config(work: Workload, ranks: int) -> JobConfig:
    config = JobConfig()
    config.model.name = config.model.flavor = "workload"
    config.debug.seed = 0
    config.training.seq_len = work.seq_len
    config.training.local_batch_size = work.micro_batch_size
    config.training.global_batch_size = ranks * work.batch_size
    config.training.max_norm = workloads.MAX_GRAD_NORM
    config.optimizer.lr = workloads.LEARNING_RATE
    config.optimizer.beta1, config.optimizer.beta2 = workloads.BETAS
    config.optimizer.eps = workloads.ADAM_EPS
    config.optimizer.weight_decay = workloads.WEIGHT_DECAY
    config.lr_scheduler.warmup_steps = 0
    config.lr_scheduler.min_lr_factor = 1.0
    config.compile.enable = True
    config.activation_checkpoint.mode = "none"
    config.parallelism.fsdp_reshard_after_forward = "never"
    return config


def _enable_float8(config: JobConfig, recipe: str, on_gpu: bool) -> None:
    """Follow torchtitan's docs/float8.md. Without a recipe's name, the scaling is tensorwise."""
    config.model.converters = ["quantize.linear.float8"]
    float8 = config.quantize.linear.float8
    float8.filter_fqns = ["output"]
    if recipe == "tensorwise":
        float8.enable_fsdp_float8_all_gather = True
        float8.precompute_float8_dynamic_scale_for_fsdp = True
    else:
        float8.recipe_name = recipe
    if on_gpu:
        float8.filter_fqns.append("auto_filter_small_kn")
    else:  # it emulates float8 only without compilation
        float8.emulate, config.compile.enable = True, False


def measure(
    job: Job,
    workload: dict[str, Any],
    compile_only: bool = False,
    float8: str | None = None,
    ranks: int = 1,
) -> None:
    """With several `ranks`, measure rank 0 under FSDP. The workload's batch is one rank's."""
    work = Workload(**workload)
    if float8 == "rowwise" and job.device != "cuda":
        job.record(reason="torchtitan cannot emulate rowwise float8.")
        return
    config = _config(work, ranks)
    if float8:
        _enable_float8(config, float8, job.device == "cuda")
    _register_workload(job, work)
    init_logger()
    os.environ["LOCAL_RANK"] = "0"
    fake_group.start(job.device, ranks)
    trainer = _LossKeepingTrainer(config)
    (model,) = trainer.model_parts
    fake_group.fill_fsdp_collectives(model)
    if compile_only:
        fill_compile_cache(job, trainer.train)
        return
    converted = sum(type(module).__name__ == "Float8Linear" for module in model.modules())
    if float8 and not converted:
        raise RuntimeError("torchtitan converted no layer to float8.")
    parameters = sum(weight.numel() for weight in model.parameters())
    job.record(side="torchtitan", workload=workload, parameters=parameters, ranks=ranks)
    job.record(float8_layers=converted)
    steps = fake_group.FEW_STEPS if ranks > 1 else {}
    StepTimer(job, work.tokens_per_step, work.flops_per_token, **steps).run(trainer.train)
    by_step = torch.stack(trainer.losses).view(-1, trainer.gradient_accumulation_steps)
    record_losses(job, by_step.sum(1).tolist())
