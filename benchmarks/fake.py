"""One step of the large recipes as their rank 0, on fake tensors and a fake process group.

Nothing is computed or sent, but every arch must agree. The arguments are `key=value` overrides.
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
from pretrainer.parallel.mesh import Mesh
from pretrainer.training.initial_weights import from_scratch
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.kernels import choose_kernels
from pretrainer.training.planning.resolve import make_plan
from pretrainer.training.planning.synthetic_data import Sketch
from pretrainer.training.trainer import Trainer

from common import table


def step(recipe: str, *keys: str) -> dict[str, object]:
    config = load_config(recipe, ["train.compile=false", *keys, *sys.argv[1:]], data=False)
    ranks, started = config.parallel.processes, time.perf_counter()
    hardware = cluster_hardware(config, Cluster(gpu="h100"), ranks)
    plan = make_plan(config, Sketch(config), hardware)
    config, layout = plan.config, hardware.laid_out(config, plan.arch).dims
    vocabulary = SimpleNamespace(frame=SimpleNamespace(before=(), after=()))
    objective = LanguageModeling(
        LanguageModeling.Options(), vocabulary, config.data.seq_len, config.data
    )
    windows = [SimpleNamespace(tokens=np.zeros(config.data.seq_len + 1, np.int64))] * 4
    size = config.train.micro_batch_size * layout.dp  # one round of accumulation stands for all
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    grid = Mesh(torch.device("cpu"), layout)
    with FakeTensorMode(allow_non_fake_inputs=True):
        placed = from_scratch(plan.arch, grid, config.train.precision, seed=0, bias=None)
        placed.model.set_kernels(choose_kernels(config, plan.arch, "cuda", "torch", False, False))
        trainer = Trainer(config, placed, BatchSampler(objective, [windows], None, size, 0))
        trainer.train_step(trainer.step_input(1), config.optim.lr)
        state = trainer.optimizer.tensors()
    dist.destroy_process_group()
    assert all(state[f"{name}/exp_avg"].shape == x.shape for name, x in placed.weights.items())
    held = sum(x.numel() for x in placed.weights.values())
    return {
        "recipe": recipe,
        "layout": layout,
        "parameters": f"{placed.num_parameters / 1e9:.1f}B",
        "on this rank": f"{held / 1e9:.2f}B",
        "seconds": f"{time.perf_counter() - started:.0f}",
    }


if __name__ == "__main__":
    runs = [["llama-13b"], ["llama-70b"], ["llama-70b", "parallel.tensor=8"]]
    table("A step on fake tensors", [step(*words) for words in runs])
