"""Starts a run at the step, and with the AdamW moments, of a `transformers` Trainer checkpoint."""

import math

import torch
from torch import Tensor

from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.state_dict import from_hf_weights
from pretrainer.models.base import WeightReader
from pretrainer.models.hf_wrapper.model import INNER_PREFIX
from pretrainer.models.parallelize import ParallelModel
from pretrainer.optim.optimizer import Optimizer
from pretrainer.parallel.shard_spec import Slices, slices
from pretrainer.training.hf_trainer.checkpoint import Moments, TrainerRun
from pretrainer.training.hf_trainer.training_arguments import translate_arguments
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.state import TrainerState

MOMENTS = ("exp_avg", "exp_avg_sq")


def _moment_reader(hf_run: TrainerRun, base: PretrainedSource, moment: str) -> WeightReader:
    """Read a moment by our weight names. It is renamed and split just as its weight is."""
    moments = Moments(hf_run, moment)
    if base.arch.hf_model:
        return lambda name: moments[name.removeprefix(INNER_PREFIX)]
    return from_hf_weights(base.arch, moments, base.hf_config or {}, f"{base.name}/optimizer.pt")


def _load_moments(
    parallel_model: ParallelModel, optimizer: Optimizer, hf_run: TrainerRun, base: PretrainedSource
) -> None:
    readers = {moment: _moment_reader(hf_run, base, moment) for moment in MOMENTS}
    steps = float(hf_run.optimizer_steps)
    scalars = {key: value for key, value in optimizer.tensors().items() if "/" not in key}
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(scalars, ())
    for name in optimizer.parameters:
        shapes[f"{name}/step"] = ()
        for moment in MOMENTS:
            shapes[f"{name}/{moment}"] = parallel_model.shard_specs[name].shape

    def read(key: str, box: Slices) -> Tensor:
        name, _, moment = key.rpartition("/")
        if moment not in MOMENTS:
            return scalars.get(key, torch.tensor(steps))
        return readers[moment](name)[slices(box)].to(torch.float32, copy=True).contiguous()

    optimizer.load(shapes, read)


def _moments_fit(
    run: ResolvedRun, optimizer: Optimizer, hf_run: TrainerRun, base: PretrainedSource
) -> bool:
    """Return whether this run trains the same weights as the Trainer did, with AdamW."""
    arch = run.arch
    if run.optim.name != "adamw" or arch.finetuning.lora:
        return False
    if (arch.vocab_size, arch.head.kinds) != (base.arch.vocab_size, base.arch.head.kinds):
        return False
    names = (name.removeprefix(INNER_PREFIX) for name in optimizer.parameters)
    return not arch.hf_model or all(name in hf_run.states for name in names)


def take_over(
    run: ResolvedRun, parallel_model: ParallelModel, optimizer: Optimizer, base: PretrainedSource
) -> TrainerState:
    """Load the Trainer's moments, list what cannot be recovered, and return the first state."""
    hf_run = TrainerRun(base.folder)
    if hf_run.step >= run.steps:
        raise UserError(
            f"train.take_over: {base.name} has taken {hf_run.step} of {run.steps} steps. Raise "
            "train.steps, or remove train.take_over to start a new schedule from its weights."
        )
    _, lost = translate_arguments(hf_run)
    if hf_run.states and _moments_fit(run, optimizer, hf_run, base):
        _load_moments(parallel_model, optimizer, hf_run, base)
    elif hf_run.states:
        lost.insert(0, "the optimizer's moments, since this run has other weights or no AdamW")
    processes = "1 process" if hf_run.ranks == 1 else f"{hf_run.ranks} processes"
    notice(
        f"Taking over {base.name} at step {hf_run.step}, with a batch of {run.batch_size} "
        f"(it ran in {processes}). Not recovered:"
    )
    for item in lost:
        notice(f"  {item}")
    lr = run.lr(hf_run.step + 1)
    hf_lrs = hf_run.scheduler.get("_last_lr")
    if hf_lrs and not math.isclose(lr, hf_lrs[0], rel_tol=1e-6, abs_tol=1e-12):
        warn(
            f"the Trainer's next learning rate was {hf_lrs[0]:.4g}, and this schedule "
            f"gives {lr:.4g}."
        )
    return TrainerState(step=hf_run.step, first_step=hf_run.step)
