"""Setting a new trainer to where a run of the `transformers` Trainer stopped."""

import math

import torch
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.state_dict import from_hf_weights
from pretrainer.models.base import WeightReader
from pretrainer.models.hf_wrapper.model import INNER
from pretrainer.parallel.shard_spec import Slices, slices
from pretrainer.training.hf_trainer.checkpoint import Moments, TrainerRun
from pretrainer.training.hf_trainer.training_arguments import translated
from pretrainer.training.trainer import Trainer

SLOTS = ("exp_avg", "exp_avg_sq")


def _reader(run: TrainerRun, base: PretrainedSource, slot: str) -> WeightReader:
    """A moment has its weight's shape, so it is renamed and split as that is."""
    moments = Moments(run, slot)
    if base.arch.hf_model:
        return lambda name: moments[name.removeprefix(INNER)]
    return from_hf_weights(base.arch, moments, base.hf_config or {}, f"{base.name}/optimizer.pt")


def _load_moments(trainer: Trainer, run: TrainerRun, base: PretrainedSource) -> None:
    readers, updates = {slot: _reader(run, base, slot) for slot in SLOTS}, float(run.updates)
    scalars = {key: x for key, x in trainer.optimizer.tensors().items() if "/" not in key}
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(scalars, ())
    for item in trainer.parallel_model.trainables():
        whole = trainer.parallel_model.shard_specs[item.name].shape
        shapes |= {f"{item.name}/step": (), **{f"{item.name}/{slot}": whole for slot in SLOTS}}

    def read(key: str, box: Slices) -> Tensor:
        name, _, slot = key.rpartition("/")
        if slot not in SLOTS:
            return scalars.get(key, torch.tensor(updates))
        return readers[slot](name)[slices(box)].to(torch.float32, copy=True).contiguous()

    trainer.optimizer.load(shapes, read)


def _moments_fit(trainer: Trainer, run: TrainerRun, base: PretrainedSource) -> bool:
    arch, old = trainer.parallel_model.arch, base.arch
    alike = (arch.vocab_size, arch.head.kinds, arch.finetuning.lora) == (
        old.vocab_size,
        old.head.kinds,
        None,
    )
    names = (item.name.removeprefix(INNER) for item in trainer.parallel_model.trainables())
    named = not arch.hf_model or all(name in run.states for name in names)
    return alike and named and trainer.config.optim.name == "adamw"


def take_over(trainer: Trainer, base: PretrainedSource) -> None:
    run, train = TrainerRun(base.folder), trainer.config.train
    if run.step >= train.steps:
        raise UserError(
            f"train.take_over: {base.name} has taken {run.step} of {train.steps} steps. Raise "
            "train.steps, or remove train.take_over to start a new schedule from its weights."
        )
    lost = translated(run)[1]
    if run.states and _moments_fit(trainer, run, base):
        _load_moments(trainer, run, base)
    elif run.states:
        lost.insert(0, "the optimizer's moments, since this run has other weights or no AdamW")
    trainer.state.step = trainer.state.first_step = run.step
    rate, theirs = trainer.lr(run.step + 1), run.scheduler.get("_last_lr")
    notice(
        f"Taking over {base.name} at step {run.step}, with a batch of {train.batch_size} "
        f"(it ran in {run.ranks} process{'es' * (run.ranks > 1)}). Not recovered:"
    )
    for thing in lost:
        notice(f"  {thing}")
    if theirs and not math.isclose(rate, theirs[0], rel_tol=1e-6, abs_tol=1e-12):
        notice(f"Warning: its next rate was {theirs[0]:.4g}, and this schedule gives {rate:.4g}.")
