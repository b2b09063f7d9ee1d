"""One step of the large recipes as their rank 0, on fake tensors and a fake process group.

Nothing is computed or sent, but every shape must agree. The arguments are `key=value` overrides.
"""

import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.parallel.mesh import Mesh
from pretrainer.tokenization.processor import Processor
from pretrainer.training.build import build_loader, build_optimizer
from pretrainer.training.initial_weights import from_scratch
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.resolve import resolve_from_stats
from pretrainer.training.state import TrainerState
from pretrainer.training.step.forward_backward import ForwardBackward
from pretrainer.training.trainer import Trainer

from common import table


def step(recipe: str, *keys: str) -> dict[str, object]:
    started = time.perf_counter()
    config = load_config(recipe, ["train.compile=false", *keys, *sys.argv[1:]], data=False)
    ranks = config.parallel.processes
    hardware = cluster_hardware(config, Cluster(gpu="h100"), ranks)
    run = resolve_from_stats(config, assume_data(config), hardware)
    seq_len = run.examples.seq_len
    objective = LanguageModeling(LanguageModeling.Options(), Processor(), seq_len, run.config.data)
    windows = [SimpleNamespace(tokens=np.zeros(seq_len + 1, np.int64))] * 4
    batch_size = run.micro_batch_size * run.dims.dp  # one micro-batch stands for all
    sampler = BatchSampler(objective, [windows], None, batch_size, 0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = Mesh(torch.device("cpu"), run.dims)
    comm = SINGLE_PROCESS
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = from_scratch(run.arch, mesh, hardware.precision, seed=0, bias=None)
        model.model.set_kernels(run.kernels)
        optimizer = build_optimizer(run, model)
        forward_backward = ForwardBackward(run, model, objective, optimizer, comm)
        loader = build_loader(run, sampler, mesh.dp_rank)
        trainer = Trainer(run, sampler, loader, forward_backward, optimizer, TrainerState(), comm)
        trainer.train_step(trainer.step_input(1), run.optim.lr)
        state = optimizer.tensors()
    dist.destroy_process_group()
    assert all(state[f"{name}/exp_avg"].shape == x.shape for name, x in model.weights.items())
    held = sum(x.numel() for x in model.weights.values())
    return {
        "recipe": recipe,
        "layout": run.dims,
        "parameters": f"{model.num_parameters / 1e9:.1f}B",
        "on this rank": f"{held / 1e9:.2f}B",
        "seconds": f"{time.perf_counter() - started:.0f}",
    }


if __name__ == "__main__":
    runs = [["llama-13b"], ["llama-70b"], ["llama-70b", "parallel.tensor=8"]]
    table("A step on fake tensors", [step(*words) for words in runs])
