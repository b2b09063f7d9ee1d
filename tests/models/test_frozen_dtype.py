"""Frozen weights stay in their stored 16-bit dtype, and give the results of fp32 copies."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.hf_wrapper.config import describe_hf_model
from pretrainer.nn import linear
from pretrainer.nn.config import Kernels, Lora
from pretrainer.nn.kernels import has_c_kernels
from pretrainer.nn.widened import Widened
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.device import DTYPES, autocast
from pretrainer.training.planning.memory import Footprint

from support import (
    arch_of,
    assert_same_run,
    continue_args,
    continued,
    corpus_for,
    final_weights,
    losses,
    random_hf_model,
    succeed,
    thorough,
)

TOKENS = torch.randint(1, 96, (3, 12), generator=torch.Generator().manual_seed(0))
BATCH = {"inputs": TOKENS, "decoder_inputs": TOKENS, "labels": TOKENS.roll(1, 1)}
ADAPTERS = {"lora": Lora(rank=2), "trainable": "adapters"}


def wrapped(model_type, kind="causal_lm", **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 48, "vocab_size": 96}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    return describe_hf_model({"model_type": model_type} | sizes | ids | settings, kind)


ARCHS = {
    "llama": lambda: arch_of("llama", 2, 32, 96, 12, heads=4, kv_heads=2, ffn_width=48),
    "bert": lambda: arch_of("bert", 2, 32, 96, 12),
    "bart": lambda: arch_of("bart", 2, 32, 96, 12, scale_embeddings=True),
    "wrapped gemma": lambda: wrapped("gemma"),  # casts a scale to the embeddings' dtype
    "wrapped gpt2": lambda: wrapped("gpt2"),  # has transposed weights
    "wrapped mamba": lambda: wrapped("mamba"),  # multiplies by a layer's weight directly
    "wrapped mixtral": lambda: wrapped("mixtral"),  # has fused experts
    "wrapped t5": lambda: wrapped("t5", "seq2seq_lm", d_ff=48),  # casts to a weight's dtype
}


def both_models(name, dtype):
    """Return a model with 16-bit frozen weights, and one with the same values in fp32."""
    arch = ARCHS[name]().with_settings(**ADAPTERS)
    torch.manual_seed(0)
    weights = {
        name: (0.2 * torch.randn(weight.shape)).to(DTYPES[dtype])
        for name, weight in build_on_meta(arch).weights().items()
    }
    archs = arch.with_settings(frozen_dtype=dtype), arch
    return [build_with_weights(x, weights.__getitem__) for x in archs]


def step(model, precision):
    """Return the loss, the gradients, and the bytes that the backward pass needed to keep."""
    saved = {}

    def record(tensor):
        storage = (tensor.stored if isinstance(tensor, Widened) else tensor).untyped_storage()
        saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    torch.manual_seed(0)
    hooks = torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor)
    with autocast(torch.device("cpu"), precision), hooks:
        (score,) = model(BATCH).values()
    score.loss.backward()
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    grads = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    return score.loss, grads, sum(saved.values())


@pytest.mark.parametrize(
    ("name", "dtype", "precision", "recompute"),
    [
        *(("llama", "bf16", precision, False) for precision in DTYPES),
        ("llama", "fp16", "bf16", True),
        ("bert", "bf16", "fp32", False),
        ("bart", "fp16", "fp32", False),
        ("wrapped gemma", "bf16", "fp32", True),
        ("wrapped gemma", "bf16", "bf16", False),
        ("wrapped gpt2", "fp16", "bf16", False),
        *thorough(
            ("wrapped t5", "bf16", "fp32", True),
            ("wrapped mamba", "fp16", "fp32", True),
            ("wrapped mixtral", "bf16", "bf16", True),
            *(
                (f"wrapped {name}", "bf16", precision, False)
                for name in ("mamba", "mixtral", "t5")
                for precision in ("fp32", "bf16")
            ),
        ),
    ],
)
def test_results_equal_those_of_fp32_copies(name, dtype, precision, recompute):
    model, reference = both_models(name, dtype)
    for each in (model, reference):
        each.set_kernels(Kernels(loss="chunked", recompute=recompute))
    *actual, kept = step(model, precision)
    *expected, reference_kept = step(reference, precision)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert kept <= reference_kept  # so no fp32 copy of a weight is kept
    if precision != "fp32" and not recompute:  # nor the copies that autocast makes from fp32
        assert kept < reference_kept
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    assert sum(x.nbytes for x in frozen) < 2.3 * sum(x.numel() for x in frozen)


@pytest.mark.skipif(not has_c_kernels(), reason="needs the C kernels")
def test_the_c_kernels_give_equal_results(monkeypatch):
    monkeypatch.setitem(linear.MIN_MULTIPLY_ADDS, "native", 0)
    results = []
    for model in both_models("llama", "bf16"):
        model.set_kernels(Kernels(matmul="native", attention="native", native=True, loss="chunked"))
        results.append(step(model, "fp32"))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "precision", "recompute"),
    [("llama", "fp32", False), ("wrapped gemma", "bf16", False), ("wrapped gemma", "fp32", True)],
)
def test_compiled_blocks_keep_no_copies(name, precision, recompute, monkeypatch):
    backend = "aot_eager_decomp_partition"  # which chooses what to keep as Inductor does
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    results = []
    for model in both_models(name, "bf16"):
        model.set_kernels(Kernels(loss="chunked", compile=True, recompute=recompute))
        results.append(step(model, precision))
    torch.testing.assert_close(results[0][:2], results[1][:2])
    assert results[0][2] <= results[1][2]


@pytest.mark.parametrize("trainable", ["adapters", "embeddings"])
def test_the_memory_formula_counts_16_bits(trainable):
    arch = arch_of("llama", 2, 1024, 8000, 64)
    arch = arch.with_settings(lora=Lora(), trainable=trainable, frozen_dtype="bf16")
    weights = list(build_on_meta(arch).parameters())
    trained = sum(x.nbytes for x in weights if x.requires_grad)
    footprint = Footprint(arch, ParallelDims(), "adamw", "bf16", cpu=False)
    assert footprint.state == pytest.approx(sum(x.nbytes for x in weights) + 3 * trained, rel=0.02)
    assert footprint.optimizer_state == pytest.approx(2 * trained, rel=0.1)


def save_bases(family, tokenizer):
    """Save one model as `bf16`, apart from one matrix, and with the same values as `fp32`."""
    for folder in ("bf16", "fp32"):
        random_hf_model(family, folder, tokenizer)
    weights = load_file("fp32/model.safetensors")
    mixed = {x: y if "0.mlp.up_proj" in x else y.bfloat16() for x, y in weights.items()}
    save_file(mixed, "bf16/model.safetensors", {"format": "pt"})
    save_file({x: y.float() for x, y in mixed.items()}, "fp32/model.safetensors", {"format": "pt"})


ARGS = ["train.steps=4", "optim.lr=0.02", "checkpoint.export_dtype=fp32"]


@pytest.mark.integration
@pytest.mark.parametrize("family", ["llama", *thorough("olmo2")])
def test_a_run_resumes_and_exports_as_from_an_fp32_base(family, tokenizer, corpus):
    save_bases(family, tokenizer)
    args = ["model.lora=4", *ARGS]
    continued("fp32", corpus, "reference", *args)
    continued("bf16", corpus, "run", *args, "train.stop_at=2")
    continued("bf16", corpus, "run", *args)
    assert_same_run(Path("run"), Path("reference"))
    arch = json.loads(Path("run/run.json").read_text())["architecture"]
    assert (arch["frozen_dtype"], len(arch["fp32_matrices"])) == ("bf16", 1)


@pytest.mark.thorough
def test_ranks_start_from_a_checkpoint_with_frozen_weights(tokenizer, corpus):
    save_bases("llama", tokenizer)
    continued("bf16", corpus, "base", "model.trainable=embeddings", *ARGS, "train.stop_at=2")
    for processes in (1, 2):
        layout = f"parallel={{processes: {processes}, shard: true}}"
        continued("base", corpus, f"on-{processes}", "model.lora=4", *ARGS, layout)
    assert losses(Path("on-2")) == pytest.approx(losses(Path("on-1")), rel=1e-4)
    arch = json.loads(Path("on-2/run.json").read_text())["architecture"]
    assert arch["frozen_dtype"] == "bf16" and "embedding.tokens.weight" in arch["fp32_matrices"]


@pytest.mark.thorough
def test_dpo_and_the_exported_adapter(tokenizer):
    from peft import PeftModel

    save_bases("llama", tokenizer)
    args = ["objective={name: dpo, template: vicuna}", "data.seq_len=256", "model.lora=4", *ARGS]
    args.append("model.max_positions=256")
    for base in ("bf16", "fp32"):
        succeed(*continue_args(base, corpus_for("dpo"), f"from-{base}", *args))
    assert_same_run(Path("from-bf16"), Path("from-fp32"))
    succeed("export", "from-bf16", "adapter", "--adapter", "--dtype", "fp32")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("fp32"), "adapter")
    merged = AutoModelForCausalLM.from_pretrained("from-bf16/model")
    torch.testing.assert_close(adapted(TOKENS).logits, merged(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "layout", "more"),
    [
        ("llama", "shard: false", ["model.lora=4"]),
        ("llama", "shard: true", ["model.lora=4", "train.activation_checkpointing=true"]),
        ("llama", "shard: true", ["model.lora=4", "train.precision=bf16"]),
        ("llama", "shard: true, offload: true", ["model.lora=4"]),
        ("llama", "context: 2", ["model.lora=4"]),
        ("llama", "tensor: 2", ["model.trainable=embeddings"]),
        ("olmo2", "shard: true", ["model.lora=4"]),
        ("olmo2", "shard: true", ["model.lora=4", "train.activation_checkpointing=true"]),
    ],
)
def test_each_layout_trains_as_from_an_fp32_base(family, layout, more, tokenizer, corpus):
    save_bases(family, tokenizer)
    for base in ("bf16", "fp32"):
        continued(
            base, corpus, f"from-{base}", *ARGS, *more, f"parallel={{processes: 2, {layout}}}"
        )
    runs = Path("from-bf16"), Path("from-fp32")
    assert losses(runs[0]) == pytest.approx(losses(runs[1]), rel=1e-6)
    torch.testing.assert_close(*map(final_weights, runs))
