"""Compares one step's gradient on real CPU ranks with plain autograd on an unsplit model.

One set of processes checks many layouts, which is far cheaper than a training run for each.
"""

import traceback
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pretrainer.core.errors import PretrainerError
from pretrainer.data.config import DataConfig
from pretrainer.data.sampling.collate import collate
from pretrainer.models.build import build_initialized
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn import block, vocab_parallel
from pretrainer.nn import loss as nn_loss
from pretrainer.nn.config import IGNORE, Kernels, Lora
from pretrainer.nn.moe.layer import MixtureOfExperts
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel import shared_memory
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.device import autocast, to_device
from pretrainer.parallel.mesh import Mesh
from pretrainer.parallel.process_group import process_group
from pretrainer.parallel.shard_spec import slices
from pretrainer.tokenization.processor import Processor
from pretrainer.training.step.forward_backward import ForwardBackward, StepInput
from pretrainer.training.step.load_balancing import finish_balancing

from support import arch_of, randomized

CPU = torch.device("cpu")
VOCABULARY, LENGTH, ROWS = 101, 23, 16  # no layout divides the first two


@dataclass(frozen=True)
class Case:
    dims: ParallelDims
    family: str = "llama"
    settings: dict = field(default_factory=dict)
    fields: tuple = ()  # of an example, beside its inputs and labels
    loss: str = "scores"
    kernels: Kernels = field(default_factory=lambda: Kernels(loss="chunked"))
    keep_gathered: bool = False
    defer_reduce: bool = False
    rows: int = ROWS
    lora: bool = False
    precision: str = "fp32"
    starved: bool = False  # no token goes to the first half of the experts


class Smoothed(LanguageModeling):
    def loss(self, model, batch):
        score = model(batch, 0.1)["lm"]
        return {"loss": score.loss, "acc": score.correct}


class FromLogProbs(LanguageModeling):
    """A loss that is not linear in each row's log-probability, as in DPO."""

    def loss(self, model, batch):
        rows = model(batch, returns="log_probs")["lm"]
        return {"loss": rows.square().sum() / 100, "acc": rows.detach().sum()}


class FromLogits(LanguageModeling):
    def loss(self, model, batch):
        logits = model(batch, returns="logits")["lm"]
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")
        return {"loss": loss, "acc": (logits.argmax(-1) == batch["labels"]).sum().float()}


class OwnStep(LanguageModeling):
    """Runs two backward passes for each micro-batch."""

    def step(self, model, micro_batches, counts, backward):
        batches = list(micro_batches)
        super().step(model, batches, counts, lambda loss: backward(loss / 4))
        return super().step(model, batches, counts, lambda loss: backward(loss * 3 / 4))


OBJECTIVES = {
    "scores": LanguageModeling,
    "smoothed": Smoothed,
    "log_probs": FromLogProbs,
    "logits": FromLogits,
    "own_step": OwnStep,
}


def make_examples(case, step):
    rng = np.random.default_rng(step)
    examples = []
    for _ in range(case.rows):
        length = int(rng.integers(3, LENGTH + 1)) if "ragged" in case.fields else LENGTH
        tokens = rng.integers(VOCABULARY, size=length + 1)
        example = {"inputs": tokens[:-1], "labels": tokens[1:].copy()}
        indices = np.arange(length)
        if "documents" in case.fields:
            starts = rng.random(length) < 0.2
            example["documents"] = np.cumsum(starts)
            example["positions"] = indices - np.maximum.accumulate(indices * starts)
        if "prefix" in case.fields:
            example["segments"] = (indices >= rng.integers(1, length)).astype(int)
            example["labels"][example["segments"] == 0] = IGNORE
        examples.append(example)
    return examples


def prepare_experts(case, model):
    """Give each layer uneven loads from an earlier step, so that balancing has a gradient."""
    for layer in model.modules():
        if isinstance(layer, MixtureOfExperts):
            count = len(layer.load)
            layer.load.copy_(torch.linspace(0.2, 1.8, count))
            if case.starved:
                penalty = 50 * (torch.arange(count) < count // 2)
                layer.router.register_forward_hook(lambda _, __, logits, x=penalty: logits - x)


def whole_step(model, objective, batch, counts):
    """Take a step's gradient in one pass. Return the objective's sums, and any expert metrics."""
    balancer = model.balancer
    with balancer.measuring() if balancer else nullcontext():
        sums = objective.loss(model, batch)
        aux_loss = balancer.take_loss() / counts["tokens"] if balancer else 0
    (sums["loss"] / counts["loss"] + aux_loss).backward()
    whole = ParallelModel(model, Mesh(CPU))
    return sums, finish_balancing(whole, counts["tokens"], speed=torch.ones(()))


def check(case, comm):
    settings = {"heads": 4, "dropout": 0} | case.settings
    layers = 4 if case.dims.pp > 1 else 2
    arch = arch_of(case.family, layers, 32, VOCABULARY, LENGTH, **settings)
    if case.lora:
        arch = arch.with_settings(lora=Lora(rank=2, alpha=4), trainable="adapters")
    torch.manual_seed(0)
    reference = randomized(build_initialized(arch, seed=0)).train()
    reference.set_kernels(Kernels())
    mesh = Mesh(CPU, case.dims)
    parallel = ParallelModel.allocate(arch, mesh, case.precision)
    parallel.model.train().set_kernels(case.kernels)
    parallel.configure_fsdp(case.keep_gathered, case.defer_reduce)
    parallel.fill(lambda name, spec: reference.get_parameter(name)[slices(spec.box)])
    for model in (reference, parallel.model):
        prepare_experts(case, model)
    objective = OBJECTIVES[case.loss](LanguageModeling.Options(), Processor(), LENGTH, DataConfig())
    run = SimpleNamespace(
        dims=case.dims,
        hardware=SimpleNamespace(precision=case.precision, device=CPU),
        config=SimpleNamespace(train=SimpleNamespace(seed=0, adversarial=None, cuda_graphs=False)),
        backends=SimpleNamespace(cuda_graphs=False),
    )
    optimizer = SimpleNamespace(backward=torch.Tensor.backward, loss_scale=torch.ones(()))
    forward_backward = ForwardBackward(run, parallel, objective, optimizer, comm)
    tolerance = 1e-4 if case.precision == "fp32" else 0.1

    for step in (1, 2):  # the second shows stale weights, and gradients left from the first
        examples = make_examples(case, step)
        whole = collate(examples)
        counts = objective.counts(whole)
        expected, expert_metrics = whole_step(reference, objective, to_device(whole, CPU), counts)

        own = examples[mesh.dp_rank :: case.dims.dp]
        widths = {"inputs": LENGTH} if case.dims.pp > 1 or case.kernels.compile else None
        batches = [collate(own[start : start + 2], widths) for start in range(0, len(own), 2)]
        most = -(-case.rows // (2 * case.dims.dp))
        sums = forward_backward(StepInput(step, batches, most, counts, 0.0, False))
        for name in ("loss", "acc") if case.precision == "fp32" else ("loss",):
            torch.testing.assert_close(sums[name], expected[name], rtol=tolerance, atol=0)
        metrics = finish_balancing(parallel, counts["tokens"], speed=torch.ones(()))
        torch.testing.assert_close(metrics, expert_metrics, rtol=tolerance, atol=0)
        assert not case.starved or metrics["expert_load_min"] == 0
        largest = max(x.grad.norm() for x in reference.parameters() if x.grad is not None)
        for name, weight in parallel.weights.items():
            grad = reference.get_parameter(name).grad
            if grad is None:
                assert weight.grad is None, name
                continue
            error = (weight.grad - grad[slices(parallel.shard_specs[name].box)]).norm()
            assert error <= tolerance * (grad.norm() + largest / 100), (name, step, error)

        # An evaluation leaves weights all-gathered, and then the weights change as in a step.
        with torch.no_grad(), parallel.model.evaluating():
            batch = to_device(collate(examples[:3]), CPU)
            with autocast(CPU, case.precision):
                result = parallel.forward_stage(batch, partial(objective.loss, parallel.model))
            if mesh.is_last_stage:
                total = objective.loss(reference, batch)["loss"]
                torch.testing.assert_close(result["loss"], total, rtol=tolerance, atol=0)
            for weight in reference.parameters():
                weight *= 0.9
            parallel.fill(lambda name, spec: reference.get_parameter(name)[slices(spec.box)])
        parallel.zero_grad()
        reference.zero_grad()


def check_compiled(case, comm):
    """Trace the forward and backward graphs without generating code. All blocks must share one."""
    from torch._dynamo.backends.debugging import aot_eager

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    for module in (block, nn_loss, vocab_parallel):
        for value in vars(module).values():
            getattr(value, "cache_clear", lambda: None)()  # of a compiled function
    with mock.patch("torch.compile", partial(torch.compile, backend=backend, fullgraph=True)):
        check(case, comm)
    assert len(graphs) == 2, "one graph for the blocks, and one for the loss"


def check_cases(cases, rank_info, report_error, listener):
    """Check the cases in turn, and return their names. A failure ends all ranks."""
    warnings.filterwarnings("error", "FSDP")
    with process_group(rank_info, CPU, 120, report_error, listener) as comm:
        for name, case in cases.items():
            comm.heartbeat()  # the timeout is for one case
            try:
                (check_compiled if case.kernels.compile else check)(case, comm)
            except Exception:
                raise PretrainerError(f"{name}: {traceback.format_exc()}") from None
    return list(cases)


def check_shared_memory(rank_info, report_error, listener):
    shared_memory.WINDOW_BYTES = 96  # so that a tensor takes many rounds
    with process_group(rank_info, CPU, 120, report_error, listener):
        group = dist.group.WORLD
        shared = shared_memory.SharedMemoryGroup.connect(group)
        for size in (1, 2, 24, 25, 1000):
            values = torch.randint(99, (size,), generator=torch.manual_seed(rank_info.rank)).float()
            expected = values.clone()
            dist.all_reduce(expected)
            shared.all_reduce_(values)
            assert torch.equal(values, expected)

        if rank_info.rank == 2:  # as if it were on another machine
            shared_memory._map_if_same_file = lambda *args: None
        assert shared_memory.SharedMemoryGroup.connect(group) is None
        for loss in ("scores", "own_step"):
            check(Case(ParallelDims(dp_replicate=3), loss=loss), Comm())
    return "checked"
