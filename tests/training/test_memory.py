"""Compares the memory formula with traces of a block, and of a step on fake ranks."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrainer.core.processes import cgroup_memory_limit
from pretrainer.models.costs import count_block_parameters, count_expert_parameters
from pretrainer.nn import block, loss
from pretrainer.nn.attention import AttentionArgs
from pretrainer.nn.block import Block
from pretrainer.nn.config import Kernels
from pretrainer.nn.kernels import set_kernels
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.nn.transformer import Transformer
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.device import autocast, to_device
from pretrainer.training.planning import memory
from pretrainer.training.planning.memory import Footprint, Step
from pretrainer.training.proxy_model import build_proxy_model

from support import arch_of, succeed, thorough
from traffic import Traffic, fake_rank

LENGTH = 4096
MODELS = {
    "llama-7b": ("llama", 4096, {"ffn_width": 11008}),
    "llama-70b": ("llama", 8192, {"heads": 64, "kv_heads": 8, "ffn_width": 28672}),
    "qwen3": ("qwen3", 2048, {"kv_heads": 8, "ffn_width": 6144}),
    "nanochat": ("nanochat", 1280, {}),
    "gpt2": ("gpt2", 768, {}),
    "bert": ("bert", 1024, {}),
    "bart": ("bart", 1024, {}),
}


class LiveMemory(TorchDispatchMode):
    """Follows the bytes of the storages that operators allocate."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakValueDictionary()
        self.peak = 0

    @property
    def now(self):
        return sum(storage.nbytes() for storage in self.storages.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, FakeTensor}:
            return NotImplemented  # a DTensor comes back as local operations
        outputs = op(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves(args) if torch.is_tensor(x)}
        for tensor in tree_leaves(outputs):
            if type(tensor) in (torch.Tensor, FakeTensor):
                storage = tensor.untyped_storage()
                if id(storage) not in given:
                    self.storages[id(storage)] = storage
                    self.peak = max(self.peak, self.now)
        return outputs


def saved_bytes(arch, precision, compiled, recompute=False):
    """Trace a block with fake tensors. Return the bytes saved per token and for weights."""
    compute, decodes, cpu = Block.compute, bool(arch.decoder_layers), torch.device("cpu")
    if compiled:  # with Inductor's choice of what to save, but without generating its kernels
        torch.compiler.reset()
        backend = aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(graph),
            decompositions=select_decomp_table(),
            partition_fn=min_cut_rematerialization_partition,
        )
        compute = torch.compile(compute, backend=backend, dynamic=False)
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with FakeTensorMode(allow_non_fake_inputs=True):
        stack = Transformer(arch.stack_config(decodes))
        set_kernels(stack, Kernels(recompute=recompute))
        attention_args = stack.attention_args(
            SequenceBatch(torch.zeros(3, LENGTH, dtype=torch.long))
        )[-1]
        hidden = torch.zeros(3, LENGTH, arch.hidden_size, requires_grad=True)
        cross_attention_args = (
            AttentionArgs(False, memory=torch.zeros_like(hidden)) if decodes else None
        )
        if recompute and not compiled:  # what an eager checkpoint keeps passes through no hook
            with LiveMemory() as live, autocast(cpu, precision):
                output = compute(
                    stack.blocks[-1], hidden, attention_args, cross_attention_args, None
                )
            assert output.hidden.nbytes == hidden.nbytes  # so it stands for the saved input
            return live.now / (3 * LENGTH), 0
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), autocast(cpu, precision):
            compute(stack.blocks[-1], hidden, attention_args, cross_attention_args, None)
    sizes = [
        (x.shape[0] in (3, 3 * LENGTH), x.untyped_storage().nbytes()) for x in storages.values()
    ]
    activation_bytes = sum(size for batched, size in sizes if batched)
    return activation_bytes / (3 * LENGTH), sum(size for _, size in sizes) - activation_bytes


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "precision", "compiled"),
    [
        *((name, precision, False) for name in MODELS for precision in ("bf16", "fp32")),
        *((name, "bf16", True) for name in ("llama-7b", "nanochat")),
        *thorough(
            *((name, "bf16", True) for name in ("llama-70b", "qwen3", "gpt2", "bert", "bart"))
        ),
        *thorough(*((name, "fp32", True) for name in MODELS)),
    ],
)
def test_the_formula_is_within_15_percent_of_a_trace(name, precision, compiled):
    if compiled and torch.__version__ < "2.11":
        pytest.skip("torch 2.10 cannot compile a function of fake tensors")
    family, hidden_size, settings = MODELS[name]
    arch = arch_of(family, 2, hidden_size, 32000, LENGTH, dropout=0, **settings)
    footprint = Footprint(arch, ParallelDims(), "adamw", precision, cpu=True, compiled=compiled)
    per_token, weight_bytes = saved_bytes(arch, precision, compiled)
    predicted = footprint.block_activations(cross_attention=bool(arch.decoder_layers))
    assert predicted == pytest.approx(per_token, rel=0.15)
    if precision == "bf16" and not arch.decoder_layers:  # autocast's copies of the weights
        copies = footprint.weight_copies(Step(1, LENGTH))
        assert copies / arch.layers == pytest.approx(weight_bytes, rel=0.15)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        *((name, False) for name in ("llama-70b", "bart")),
        *thorough(*((name, False) for name in ("llama-7b", "qwen3", "gpt2", "bert"))),
        *thorough(*((name, True) for name in MODELS)),
    ],
)
def test_selective_checkpointing_keeps_what_the_formula_says(name, compiled):
    if compiled and torch.__version__ < "2.11":
        pytest.skip("torch 2.10 cannot compile a function of fake tensors")
    family, hidden_size, settings = MODELS[name]
    arch = arch_of(family, 2, hidden_size, 32000, LENGTH, dropout=0, **settings)
    footprint = Footprint(arch, ParallelDims(), "adamw", "bf16", cpu=True, compiled=compiled)
    per_token, _ = saved_bytes(arch, "bf16", compiled, "selective")
    predicted = footprint.kept_activations("selective", bool(arch.decoder_layers))
    assert predicted == pytest.approx(per_token, rel=0.15)
    assert per_token < 0.65 * footprint.block_activations(bool(arch.decoder_layers))


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_formula_for_experts_is_within_15_percent_of_a_trace(precision):
    arch = arch_of("olmoe", 1, 2048, 32000, LENGTH, experts=64, expert_width=1024)
    footprint = Footprint(arch, ParallelDims(), "adamw", precision, cpu=True)
    parameters = 4 * count_block_parameters(arch)  # of which autocast saves copies, or else them
    activations, weights = saved_bytes(arch, precision, compiled=False)
    saved = 3 * LENGTH * activations + weights - footprint.weight_copies(Step(1, LENGTH))
    saved -= parameters if precision == "fp32" else 4 * count_expert_parameters(arch)
    assert footprint.block_activations() == pytest.approx(saved / (3 * LENGTH), rel=0.15)


SMALL = "model={family: nanochat, layers: 8, width: 128, heads: 8, kv_heads: 2}"
SMALL = [SMALL, "optim.name=adamw", "train.steps=9"]
SMALL += ["train.compile=false", "train.precision=fp32", "train.micro_batch_size=1"]
DEFAULTS = "keep_gathered=false defer_reduce=false train.activation_checkpointing=false"
SELECTIVE = "train.activation_checkpointing=selective"


@pytest.fixture
def exact_sizes(monkeypatch):
    """Leave out the overheads that no trace of tensors sees, and scale the loss's chunk down."""
    monkeypatch.setattr(memory, "HEAP_OVERHEAD", 1)
    monkeypatch.setitem(memory.RUNTIME, "cpu", 0)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 2**13)
    monkeypatch.setattr(loss, "MIN_ROWS", 1)


def small_rank(layout, length, batch_size):
    keys = [x if "." in x else f"parallel.{x}" for x in f"{DEFAULTS} {layout}".split()]
    sizes = [f"data.seq_len={length}", f"tokenizer.vocab_size={max(320, length + 64)}"]
    return fake_rank(0, 8, *SMALL, *sizes, f"train.batch_size={batch_size}", *keys)


def traced_step(trainer):
    """Return the peak bytes of a step's passes, beside the weights and the optimizer's state."""
    run, parallel_model = trainer.run, trainer.forward_backward.parallel_model
    parallel_model.model.set_kernels(run.kernels)
    with Traffic(), LiveMemory() as live:
        trainer.forward_backward(trainer.step_input(1))
    return live.peak


# A short sequence shows the weights and gradients, and a long one the activations.
@pytest.mark.integration
@pytest.mark.parametrize(
    ("layout", "length", "batch_size"),
    [
        ("shard=true keep_gathered=true defer_reduce=true", 8, 16),
        (f"tensor=2 context=4 {SELECTIVE}", 1024, 2),
        *thorough(
            ("shard=false", 8, 16),
            ("shard=true", 8, 16),
            ("shard=true keep_gathered=true", 8, 16),
            ("shard=true defer_reduce=true", 8, 16),
            ("shard=true model.tie_embeddings=true", 8, 16),
            ("shard=true keep_gathered=true train.precision=bf16", 8, 16),
            ("replicas=2", 8, 16),
            ("context=2 shard=false", 8, 8),
            ("tensor=2", 256, 8),
            ("tensor=2 train.precision=bf16", 256, 8),
            ("tensor=2 tokenizer.vocab_size=16384", 256, 8),
            (f"tensor=2 {SELECTIVE}", 256, 8),
            ("tensor=2 train.activation_checkpointing=true", 256, 8),
            ("context=8", 1024, 2),
            ("tensor=2 context=4", 1024, 2),
            ("pipeline=4 pipeline_chunks=1", 128, 16),
            ("pipeline=4 pipeline_chunks=2", 128, 16),
            ("pipeline=2 pipeline_chunks=2 train.activation_checkpointing=true", 128, 64),
        ),
    ],
)
def test_a_layouts_peak_is_close_to_a_trace(layout, length, batch_size, exact_sizes):
    with small_rank(layout, length, batch_size) as trainer:
        traced = traced_step(trainer)
    footprint = replace(trainer.run.footprint, cpu=True)
    predicted = footprint.needed(trainer.run.step) - footprint.snapshot
    # The formula adds up FSDP's temporary buffers, since a GPU's streams hold them for longer.
    assert 0.9 < predicted / traced < (1.35 if length == 8 else 1.2)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("layout", "batch_size"),
    [
        ("tensor=2 context=4", 2),
        *thorough(("tensor=2", 8), ("context=8", 2), ("pipeline=2 pipeline_chunks=2", 16)),
        *thorough((f"tensor=2 context=2 {SELECTIVE}", 4)),
    ],
)
def test_the_proxy_and_its_reserve_take_the_real_memory(layout, batch_size, exact_sizes):
    with small_rank(layout, 512, batch_size) as trainer:
        traced = traced_step(trainer)
    run, cpu = trainer.run, torch.device("cpu")
    proxy = build_proxy_model(replace(run, hardware=replace(run.hardware, device=cpu)))
    batch = to_device(trainer.sampler.load(1, 1, fixed=True)[0], cpu)
    with LiveMemory() as live:
        for _ in range(2):  # as in the trial
            proxy(batch)["lm"].loss.backward()
    footprint = replace(run.footprint, cpu=True)
    reserve = footprint.beyond_proxy(run.step) + footprint.gradients
    reserve -= sum(weight.nbytes for weight in proxy.parameters())  # the proxy's own gradients
    assert 0.9 < (live.peak + reserve) / traced < 1.3


@pytest.mark.thorough
def test_the_proxy_compiles_into_one_graph(monkeypatch, request):
    compile_ = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_)
    for compiled_function in (block._compiled_block, loss._compiled_chunk_loss):
        compiled_function.cache_clear()
        request.addfinalizer(compiled_function.cache_clear)
    layout = f"tensor=2 context=4 train.compile=true train.precision=bf16 {SELECTIVE}"
    with small_rank(layout, 30, 2) as trainer:  # a length that has to be padded
        run, cpu = trainer.run, torch.device("cpu")
    proxy = build_proxy_model(replace(run, hardware=replace(run.hardware, device=cpu)))
    with autocast(cpu, "bf16"):
        score = proxy(to_device(trainer.sampler.load(1, 1, fixed=True)[0], cpu))["lm"]
    score.loss.backward()
    assert all(weight.grad.isfinite().all() for weight in proxy.parameters())


def test_the_13b_recipe_needs_no_activation_checkpointing():
    plan = succeed("plan", "llama-13b", "--gpu", "h100")
    assert plan["fits"] and not plan["activation_checkpointing"]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_slurm_job_is_seen(tmp_path, line, file):
    files = {
        "proc/self/cgroup": line,
        "sys/fs/cgroup/memory.max": "max",
        f"sys/fs/cgroup/{file}": "4096",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_memory_limit(tmp_path) == 4096
