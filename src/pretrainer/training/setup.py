"""From a config and its data to a trainer that is ready for its next step."""

import os
from collections import Counter
from dataclasses import dataclass, replace

import torch

from pretrainer.core.console import duration, notice
from pretrainer.core.errors import UserError, first_line
from pretrainer.hf.load import load_weights
from pretrainer.models.init import for_loaded
from pretrainer.models.model import Model
from pretrainer.nn.linear import available
from pretrainer.objectives.batches import Batches
from pretrainer.training.announce import announce, announce_heads
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.folder import RunFolder
from pretrainer.training.inputs import Inputs
from pretrainer.training.loop import State, Trainer
from pretrainer.training.plan import Plan, budget_steps, find_hardware, make_plan, portable
from pretrainer.training.record import RunRecord, describe_data
from pretrainer.training.resources import Hardware, choose_kernels
from pretrainer.training.saving import read_state, restore

MOST_VARIANTS = 32  # of a block: each stack, kind of layer and size of micro-batch has its own


@dataclass(frozen=True)
class Ready:
    trainer: Trainer
    record: RunRecord
    hardware: Hardware
    too_long: Counter[str]  # training records, by their fate


def _extended_steps(config: Config, batches: Batches, state: State) -> int:
    """Return the length of a run whose budget has been replaced. A budget counts from step 0."""
    train = config.train
    steps = budget_steps(train, batches.batch_size, batches)
    if train.minutes:
        steps = round(60 * train.minutes * state.step / state.seconds)
    if steps is None or steps <= state.step:
        raise UserError(
            f"train.extend: the run has taken {state.step} steps in {duration(state.seconds)}. "
            "Give a larger budget for the whole run, such as train.steps."
        )
    return steps


def _continued_plan(
    config: Config, inputs: Inputs, record: RunRecord, state: State
) -> tuple[Plan, Hardware, Batches]:
    hardware = find_hardware(config.train.replace(precision=record.config["train"]["precision"]))
    resolved = portable(record.continued(config, hardware.machine.name == record.device))
    batches = inputs.batches(resolved)
    if not record.same_budget(config):
        steps = _extended_steps(config, batches, state)
        resolved = resolved.replace(train=resolved.train.with_steps(steps))
    resolved = hardware.choose_speed(resolved, record.architecture, batches)
    return Plan(resolved, record.architecture), hardware, batches


def _matmul(hardware: Hardware, record: RunRecord | None) -> str:
    """A run keeps its backend on its machine, since each one rounds in its own way."""
    same = record and record.device == hardware.machine.name
    matmul = record.matmul if record and same else hardware.machine.matmul
    if not available(matmul):
        notice(f"The {matmul} products are no longer available (no C compiler?). Using PyTorch's.")
        return "torch"
    return matmul


def _compile(trainer: Trainer, matmul: str) -> None:
    """Compile on a real batch, off the clock. Without a working compiler, go on without."""
    notice("Compiling; the first time takes up to a minute.")
    torch.compiler.reset()  # past its limit of variants, the compiler would quietly give up
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_VARIANTS)
    try:
        trainer.gradient(trainer.state.step + 1)
    except torch._dynamo.exc.TorchDynamoException as error:
        notice(f"Compilation failed ({first_line(error)}). Training without it, a little slower.")
        config, model = trainer.config, trainer.model
        trainer.config = config.replace(train=config.train.replace(compile=False))
        model.use(choose_kernels(trainer.config, model.shape, model.device.type, matmul))
    trainer.model.zero_grad()


def set_up(
    config: Config, inputs: Inputs, folder: RunFolder, record: RunRecord | None, step: int
) -> Ready:
    """Build the trainer of a new run, or of the run `record` at its checkpoint `step`."""
    checkpoint = folder.checkpoints.path(step)
    if record:
        state = read_state(checkpoint) if step else State()
        plan, hardware, batches = _continued_plan(config, inputs, record, state)
    else:
        hardware = find_hardware(config.train)
        plan = make_plan(config, inputs, hardware)
        batches = inputs.batches(plan.config)
    device, shape = hardware.device, plan.shape
    too_long = inputs.check(batches.objective)
    hardware.require_room(plan.config, shape, folder.path, len(folder.checkpoints.steps()))
    if step:
        model = Model.allocate(shape, device)
    elif inputs.base:
        model = load_weights(inputs.base, device)
        shape = for_loaded(shape, model.embedding.tokens.weight)
        model = model.reconfigured(shape, config.train.seed)
        announce_heads(inputs.base, shape)
    else:
        model = Model.initialized(shape, config.train.seed, device)
    matmul = _matmul(hardware, record)
    model.use(choose_kernels(plan.config, shape, device.type, matmul))
    trainer = Trainer(plan.config, model, batches)
    if step:
        restore(trainer, checkpoint)
    if model.kernels.compile and step < trainer.config.train.steps:
        _compile(trainer, matmul)
    if plan.minutes:
        seconds = trainer.seconds_per_step(min(max(3 * plan.minutes, 0.5), 20))
        trainer.config = replace(plan, config=trainer.config).timed(seconds).config
    announce(trainer, inputs, hardware)
    record = RunRecord(
        id=record.id if record else os.urandom(8).hex(),
        requested=_requested(config, record),
        config={},
        architecture=shape,
        data=describe_data(inputs),
        device=hardware.machine.name,
        matmul=matmul,
        checkpointed=step > 0,
    )
    return Ready(trainer, record.with_config(trainer.config), hardware, too_long)


def _requested(config: Config, record: RunRecord | None) -> dict[str, object]:
    """Keep the first command's wording, so that it resumes whichever way the run went on."""
    if record is None:
        return config.plain()
    first = Config.parse(record.requested)
    if not record.same_budget(config):
        first = first.replace(
            train=first.train.replace(**dict.fromkeys(BUDGETS) | config.train.budget)
        )
    return first.plain()
