"""No optimizer step makes the host wait for the GPU, which would leave the GPU idle afterwards."""

from contextlib import contextmanager

import pytest
import torch

from pretrainer.training.trainer import Trainer

from every_run import run_args
from gpu_support import (
    DEVICE,
    ON_DEVICE,
    SMALL_RUN,
    ddp_on_one_rank,
    each_objective,
    needs_cuda,
    needs_gpu,
)
from support import succeed, train

pytestmark = [*needs_gpu, needs_cuda]
# The first steps may wait, as they compile and create the optimizer's state.
CHECKED_STEPS = [3, 4, 5, 6]
RUN = [*SMALL_RUN, "train.steps=6", "train.micro_batch_size=2", "train.precision=bf16", ON_DEVICE]


@contextmanager
def waiting_is_an_error():
    if DEVICE != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def checked_steps(monkeypatch):
    """Make any wait inside CHECKED_STEPS an error, and list those of them that were taken."""
    train_step, taken = Trainer.train_step, []

    def checked_train_step(trainer, step_input, *args, **kwargs):
        if step_input.step not in CHECKED_STEPS:
            return train_step(trainer, step_input, *args, **kwargs)
        with waiting_is_an_error():
            result = train_step(trainer, step_input, *args, **kwargs)
        taken.append(step_input.step)
        return result

    monkeypatch.setattr(Trainer, "train_step", checked_train_step)
    return taken


@pytest.mark.parametrize(
    "options",
    [
        "optim.name=adamw",
        "optim.name=adafactor",
        "train.precision=fp16",
        "model.dropout=0.1 train.activation_checkpointing=true",
        "train.activation_checkpointing=selective",
        "train.regularization=1.5",
        "train.sampled_softmax=true model.vocab_size=2000",
        "train.compile=true",
        "train.compile=true data.isolate_documents=true",
    ],
)
def test_a_step_does_not_wait_with_any_option(options, corpus, checked_steps):
    train(corpus, "run", *RUN, *options.split())
    assert checked_steps == CHECKED_STEPS


def test_a_step_does_not_wait_with_ddp(corpus, checked_steps):
    with ddp_on_one_rank() as all_reduce:
        train(corpus, "run", *RUN)
    assert checked_steps == CHECKED_STEPS and all_reduce.called


@each_objective
def test_a_step_does_not_wait_with_any_objective(name, checked_steps):
    succeed(*run_args(name, "run", *RUN))
    assert checked_steps == CHECKED_STEPS
