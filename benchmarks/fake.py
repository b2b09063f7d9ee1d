"""One step of each built-in recipe as its rank 0, on fake tensors and a fake process group.

Nothing is computed or sent, but every shape must agree. An argument sets the number of layers.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore

from pretrainer import training
from pretrainer.core.files import write_versioned
from pretrainer.model_io.training_metadata import METADATA_FILE, METADATA_VERSION
from pretrainer.models import parallelize
from pretrainer.nn.moe import expert_parallel
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.parallel.mesh import Mesh
from pretrainer.tokenization.processor import Processor
from pretrainer.training.build import build_loader, build_optimizer
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.resolve import resolve_from_stats
from pretrainer.training.state import TrainerState
from pretrainer.training.step.forward_backward import ForwardBackward
from pretrainer.training.trainer import Trainer

from common import table

RECIPES = sorted(x.stem for x in Path(training.__file__).with_name("recipes").glob("*.yaml"))
CASES = [
    *RECIPES,
    "llama-70b parallel.processes=512",
    "llama-70b parallel.processes=512 parallel.tensor=8",
    "llama-7b data.seq_len=131072 train.batch_size=32 parallel.context=8",
    "olmoe-1b-7b parallel.processes=64 parallel.expert=8",
]
# The sizes of the models that the recipes with a `model.path` begin from.
SIZE_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")
SIZE_KEYS += ("intermediate_size", "vocab_size", "tie_word_embeddings")
LLAMA_13B = (40, 5120, 40, 40, 13824, 32000, False)
SMOLLM2 = (30, 576, 9, 3, 1536, 49152, True)


def arguments(case: str, folder: Path, layers: int | None = None) -> list[str]:
    """Return a case's recipe and keys. A pretrained model's config.json is written to `folder`."""
    recipe, *keys = case.split()
    config = load_config(recipe, data=False)
    if not config.model.path:
        return [recipe, *keys, *([f"model.layers={layers}"] if layers else [])]
    sizes = dict(zip(SIZE_KEYS, LLAMA_13B if "13b" in recipe else SMOLLM2, strict=True))
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    base = {"model_type": "llama", "max_position_embeddings": 16384} | sizes
    (folder / "config.json").write_text(json.dumps(base), encoding="utf-8")
    extended = {"first_new_token": sizes["vocab_size"] - 1000}
    write_versioned(folder / METADATA_FILE, "model", METADATA_VERSION, extended)
    return [recipe, *keys, f"model.path={folder}"]


def even_counts(
    rows: torch.Tensor, ends: torch.Tensor, group: dist.ProcessGroup
) -> tuple[torch.Tensor, list[int], list[int]]:
    """Pretend that all experts get as many tokens, since a fake tensor has no counts to read."""
    sizes = [len(rows) // group.size()] * group.size()
    return ends.long().view(group.size(), -1), sizes, sizes


def step(recipe: str, *keys: str) -> dict[str, object]:
    """Take a step with the recipe's model and layout, and with `lm` in place of its objective."""
    started = time.perf_counter()
    config = load_config(recipe, ["train.compile=false", "train.steps=1000", *keys], data=False)
    ranks = config.parallel.processes
    hardware = cluster_hardware(config, Cluster(gpu="h100"), ranks)
    run = resolve_from_stats(config, assume_data(config), hardware)
    seq_len = run.examples.seq_len
    objective = LanguageModeling(LanguageModeling.Options(), Processor(), seq_len, run.config.data)
    windows = [SimpleNamespace(tokens=np.zeros(seq_len + 1, np.int64))] * 4
    # One micro-batch stands for all, and a second for those that a deferred reduction waits for.
    batch_size = run.micro_batch_size * run.dims.dp * (2 if run.defer_reduce else 1)
    sampler = BatchSampler(objective, [windows], None, batch_size, 0)
    comm = SINGLE_PROCESS
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        mesh = Mesh(torch.device("cpu"), run.dims)
        # A device mesh reads its tensor of ranks, which must be real.
        splits = ("split_sequences", "split_experts", "apply_fsdp")
        real = {x: unset_fake_temporarily()(getattr(parallelize, x)) for x in splits}
        with (
            mock.patch.multiple(parallelize, **real),
            mock.patch.object(expert_parallel, "exchange_counts", even_counts),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            model = parallelize.ParallelModel.allocate(run.arch, mesh, hardware.precision)
            model.model.set_kernels(run.kernels)
            model.configure_fsdp(run.keep_gathered, run.defer_reduce)
            optimizer = build_optimizer(run, model)
            passes = ForwardBackward(run, model, objective, optimizer, comm)
            loader = build_loader(run, sampler, mesh.dp_rank)
            trainer = Trainer(run, sampler, loader, passes, optimizer, TrainerState(), comm)
            trainer.train_step(trainer.step_input(1), run.optim.lr)
            updated = {key.partition("/")[0] for key in optimizer.tensors()}
    finally:
        dist.destroy_process_group()
    assert updated >= {x.name for x in model.trainables()}, "a weight got no gradient"
    held = sum(x.numel() for x in model.weights.values())
    return {
        "recipe": recipe,
        "layout": str(run.dims),
        "length": seq_len,
        "step": run.step_summary,
        "parameters": f"{model.num_parameters / 1e9:.1f}B",
        "on this rank": f"{held / 1e9:.2f}B",
        "seconds": f"{time.perf_counter() - started:.0f}",
    }


if __name__ == "__main__":
    depth = int(sys.argv[1]) if sys.argv[1:] else None
    with TemporaryDirectory() as temporary:
        rows = [step(*arguments(case, Path(temporary), depth)) for case in CASES]
    table("A step on fake tensors", rows)
