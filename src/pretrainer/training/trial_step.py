"""A trial pass before the first step, which finds a failing compiler or too large a micro-batch.

A rank that fails in the middle of a collective cannot rejoin the others. So the trial uses no
collectives: each rank tries alone, and then all agree on what to change.
"""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from pretrainer.core.console import notice
from pretrainer.core.errors import first_line
from pretrainer.models.base import ModelBase
from pretrainer.models.build import build_on_meta
from pretrainer.models.parallelize import gathered_dtype
from pretrainer.nn.config import Kernels
from pretrainer.parallel.device import autocast, release_cached_memory, synchronize, to_device
from pretrainer.training.config import Config
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.trainer import Trainer

MAX_VARIANTS = 32  # of a block: each stack, kind of layer and size of micro-batch has its own
SAFETY_MARGIN = 0.03  # of a GPU's memory, which the trial leaves for fragmentation and NCCL


class Failure(NamedTuple):
    out_of_memory: bool  # otherwise the compiler has failed
    message: str


def stand_in(trainer: Trainer) -> ModelBase:
    """Build an unsharded model that has the activations of this rank's part of the real one.

    Its blocks share one set of weights, so it takes little memory. It has all the layers, since
    the first stage of a pipeline holds as many micro-batches as there are stages.
    """
    arch, layout = trainer.parallel_model.arch, trainer.mesh.dims
    if layout.tp > 1:
        sizes = ("heads", "kv_heads", "ffn_width")
        arch = arch.with_settings(**{key: arch.setting(key) // layout.tp for key in sizes})
    model = build_on_meta(arch)
    dtype = gathered_dtype(arch, trainer.config.train.precision) if layout.sharded else None
    shared: dict[tuple[str, torch.Size], nn.Parameter] = {}
    for block in model.blocks().values():
        for name, weight in list(block.named_parameters()):
            own = nn.Parameter(weight.to(dtype or weight.dtype), weight.requires_grad)
            owner, _, key = name.rpartition(".")
            setattr(block.get_submodule(owner), key, shared.setdefault((name, weight.shape), own))
    model.materialize(trainer.model.device)
    for values in model.weights().values():
        values.normal_(0, 0.02)
    model.set_kernels(trainer.model.kernels)
    return model.train()


def _memory_to_reserve(trainer: Trainer, hardware: Hardware, model: ModelBase) -> int:
    """Return the bytes that real steps will hold on a GPU, beyond what the trial allocates."""
    if hardware.device.type == "cpu":
        return 0
    footprint = hardware.footprint(trainer.config, trainer.parallel_model.arch)
    needed = SAFETY_MARGIN * hardware.memory
    if not hardware.dims.offload:
        loaded = sum(tensor.nbytes for tensor in trainer.optimizer.tensors().values())
        needed += footprint.optimizer_state - loaded
    if model is not trainer.model:
        needed += footprint.gathered + (0 if hardware.dims.offload else footprint.gradients)
        needed -= sum(x.nbytes * (2 if x.requires_grad else 1) for x in model.parameters())
    return max(0, int(needed))


def _run_passes(trainer: Trainer, hardware: Hardware) -> None:
    """Take the next step's first and last micro-batch forward and backward, at full length."""
    train, mesh, batches = trainer.config.train, trainer.mesh, trainer.batches
    model = stand_in(trainer) if mesh.dims.split else trainer.model
    size = _memory_to_reserve(trainer, hardware, model)
    reserved = torch.empty(size, dtype=torch.uint8, device=model.device)
    step, place = trainer.state.step + 1, (mesh.dp_rank, mesh.dims.dp)
    parts = batches.load(step, train.micro_batch_size, *place, fixed=True)
    parts = parts[:1] + parts[1:][-1:]
    with autocast(model.device, train.precision):
        on_device = [to_device(part, model.device) for part in parts]
        batches.objective.step(model, on_device, batches.counts(parts), trainer.optimizer.backward)
    synchronize(model.device)
    del reserved


def _attempt(trainer: Trainer, hardware: Hardware) -> Failure | None:
    try:
        _run_passes(trainer, hardware)
    except torch.OutOfMemoryError as error:
        return Failure(True, first_line(error))
    except RuntimeError as error:
        if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise
        inner = getattr(error, "inner_exception", None)  # tuning a kernel allocates memory too
        return Failure(isinstance(inner, torch.OutOfMemoryError), first_line(error))
    finally:
        trainer.parallel_model.zero_grad()
    return None


def _with_less_memory(config: Config, requested: Config, hardware: Hardware) -> Config | None:
    """Change the next key that the user left at `auto`, or return None if there is none."""
    train, size = config.train, int(config.train.micro_batch_size)
    if requested.train.micro_batch_size == "auto" and size > 1:
        open_choice = config.replace(train=train.replace(micro_batch_size="auto"))
        smaller = hardware.micro_batch(open_choice, size // 2)
        notice(f"A micro-batch of {size} does not fit in memory. Trying {smaller}.")
        return config.replace(train=train.replace(micro_batch_size=smaller))
    if requested.train.activation_checkpointing == "auto" and not train.activation_checkpointing:
        notice(f"A micro-batch of {size} does not fit in memory. Trying activation checkpointing.")
        return config.replace(train=train.replace(activation_checkpointing=True))
    return None


def try_a_step(
    trainer: Trainer,
    requested: Config,
    hardware: Hardware,
    kernels_for: Callable[[Config], Kernels],
) -> None:
    """Compile, and adjust `trainer.config` until the trial passes on every rank.

    A CPU is tried only for the compiler's sake, since it kills a process that takes too much.
    """
    if trainer.model.kernels.compile:
        notice("Compiling; the first time takes up to a minute.")
    while trainer.model.kernels.compile or hardware.device.type != "cpu":
        if trainer.model.kernels.compile:
            torch.compiler.reset()  # past its limit of variants, the compiler would quietly give up
            limit = torch._dynamo.config.recompile_limit
            torch._dynamo.config.recompile_limit = max(limit, MAX_VARIANTS)
        outcomes = trainer.comm.all_gather_object(_attempt(trainer, hardware))
        failures = [Failure(*outcome) for outcome in outcomes if outcome]
        if failures or hardware.dims.split:  # a traceback or the stand-in may be in a cycle
            gc.collect()
        release_cached_memory(hardware.device)
        if not failures:
            return
        config, worst = trainer.config, min(failures)
        if not worst.out_of_memory:
            notice(f"Compilation failed ({worst.message}). Training without it, a little slower.")
            trainer.config = config.replace(train=config.train.replace(compile=False))
        elif smaller := _with_less_memory(config, requested, hardware):
            trainer.config = smaller
        else:
            return  # without the margin a real step may fit; if not, its error names the fix
        trainer.model.set_kernels(kernels_for(trainer.config))
