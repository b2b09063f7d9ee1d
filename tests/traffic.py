"""Runs one rank of a large job on a fake process group, and records its collectives."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.process_group import GlooComm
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

KINDS = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "send": "send",
    "recv": "receive",
}


class Collective(NamedTuple):
    kind: str
    dtype: torch.dtype
    bytes: int  # the size of the whole buffer that is reduced or gathered
    matmuls_before: int  # in the same step


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []
        self.matmuls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as local operations and collectives
        name = op.__name__.replace("_", "")
        self.matmuls += op is torch.ops.aten.mm.default
        if "c10d" in op.namespace and not name.startswith(("wait", "wrap")):
            result = op(*args, **(kwargs or {}))  # a functional collective returns its buffer
            buffers = [[x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (*args, result)]
            largest = max(buffers, key=lambda tensors: sum(x.nbytes for x in tensors))
            kind = next((kind for word, kind in KINDS.items() if word in name), name)
            size = sum(x.nbytes for x in largest)
            self.collectives.append(Collective(kind, largest[0].dtype, size, self.matmuls))
            if kind == "receive":  # such as the stages' vote that they know their shapes
                largest[0].detach().fill_(1)
            return result
        return op(*args, **(kwargs or {}))


@contextmanager
def fake_rank(rank, ranks, *keys):
    """Yield the trainer of one rank. What it receives is meaningless, but the sizes are real."""
    keys = [*keys, f"parallel.processes={ranks}", "data.workers=0"]
    config = load_config(None, keys, data=False)
    hardware = cluster_hardware(config, Cluster(gpu="h100"), ranks)
    run = resolve_from_stats(config, assume_data(config), hardware)
    length = run.examples.seq_len
    objective = LanguageModeling(LanguageModeling.Options(), Processor(), length, run.config.data)
    windows = [SimpleNamespace(tokens=np.arange(length + 1))] * 4
    sampler = BatchSampler(objective, [windows], None, run.batch_size, 0)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        mesh = Mesh(torch.device("cpu"), run.dims)
        comm = GlooComm(RankInfo(rank, ranks), group=dist.group.WORLD)
        model = from_scratch(run.arch, mesh, hardware.precision, seed=0, bias=None)
        model.configure_fsdp(run.keep_gathered, run.defer_reduce)
        optimizer = build_optimizer(run, model)
        forward_backward = ForwardBackward(run, model, objective, optimizer, comm)
        loader = build_loader(run, sampler, mesh.dp_rank)
        yield Trainer(run, sampler, loader, forward_backward, optimizer, TrainerState(), comm)
    finally:
        dist.destroy_process_group()


def traffic_of_a_step(trainer):
    """Return the collectives of the second step, since the first may include setup."""
    for step in (1, 2):
        with Traffic() as traffic:
            trainer.train_until(step)
    assert trainer.state.step == 2
    return traffic.collectives
