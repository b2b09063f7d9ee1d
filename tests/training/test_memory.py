"""Compares the memory formula with a trace of what a block saves for its backward pass."""

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode

from pretrainer.nn.attention import AttentionArgs
from pretrainer.nn.block import Block
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.nn.transformer import Transformer
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.device import autocast, cgroup_memory_limit
from pretrainer.training.planning.memory import Footprint

from support import arch_of, succeed, thorough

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


def saved_bytes(arch, precision, compiled):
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
        attention_args = stack.attention_args(
            SequenceBatch(torch.zeros(3, LENGTH, dtype=torch.long))
        )[-1]
        hidden = torch.zeros(3, LENGTH, arch.hidden_size, requires_grad=True)
        cross_attention_args = (
            AttentionArgs(False, memory=torch.zeros_like(hidden)) if decodes else None
        )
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
        copies = footprint.forward_buffers(recompute=False) - footprint.forward_buffers(
            recompute=True
        )
        assert copies / arch.layers == pytest.approx(weight_bytes, rel=0.15)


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
