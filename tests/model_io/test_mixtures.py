"""Import, export and upcycling of mixtures of experts, against `transformers` and llama.cpp."""

import json
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from gguf_support import EXACT, hf_logits, largest_difference
from safetensors.torch import load_file, save_file

import pretrainer
from pretrainer.core.errors import UserError
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights, open_weights
from pretrainer.model_io.parity.logits import check_logits
from pretrainer.model_io.save.export import export_model
from pretrainer.models.build import build_with_weights, inherited_weights
from pretrainer.models.compose import adjust_pretrained
from pretrainer.models.config import ModelConfig
from pretrainer.models.costs import count_inactive_parameters, count_parameters
from pretrainer.models.requirements import ModelRequirements
from pretrainer.tokenization.processor import Processor

from llama_cpp_server import llama_server
from support import hub_model, logits, random_hf_model, random_model, thorough

TOKENS = torch.randint(96, (2, 40), generator=torch.Generator().manual_seed(0))
SIZES = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN = SIZES | {"moe_intermediate_size": 24, "norm_topk_prob": True}
CASES = [
    ("qwen3_moe", QWEN | {"head_dim": 16, "tie_word_embeddings": True}),
    ("qwen3_moe", QWEN | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    ("qwen3_moe", QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2}),
    ("mixtral", {"num_local_experts": 12, "sliding_window": 9}),
    ("olmoe", SIZES | {"clip_qkv": 0.8, "attention_bias": True}),
]


def saved(family, settings, fused, tokenizer=None):
    model = random_hf_model(family, "model", tokenizer, **settings)
    if fused:
        model.save_pretrained("model", save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file("model/model.safetensors")) == fused
    return model


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_both_file_layouts_import_and_export_as_transformers_saves(
    family, settings, fused, tokenizer
):
    reference = saved(family, settings, fused, tokenizer)
    model = load_weights(find_model("model"))
    assert not model.arch.hf_model
    torch.testing.assert_close(logits(model, TOKENS), reference(TOKENS).logits, atol=1e-4, rtol=0)

    pretrainer.export("model", "again")
    reference.save_pretrained("usual")
    torch.testing.assert_close(*(load_file(f"{x}/model.safetensors") for x in ("again", "usual")))
    again = transformers.AutoModelForCausalLM.from_pretrained("again")
    assert torch.equal(again(TOKENS).logits, reference(TOKENS).logits)

    matrices = sum(weight.numel() for weight in reference.parameters() if weight.ndim > 1)
    assert count_parameters(model.arch) == matrices
    wrapped = find_model("model", implementation="transformers").arch
    assert count_inactive_parameters(model.arch) == count_inactive_parameters(wrapped) > 0


@pytest.mark.parametrize("fused", [False, True])
def test_a_rank_reads_any_rows_of_the_experts(fused):
    saved("mixtral", {}, fused)
    _, read = open_weights(find_model("model"))
    name = "encoder.blocks.1.ffn.experts.up"
    for rows in (range(0), range(50, 60), range(40, 150), range(336, 384)):
        assert torch.equal(read(name, (rows, range(3, 9))), read(name)[list(rows), 3:9])


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "olmoe"])
def test_a_new_model_loads_in_transformers_even_with_an_odd_width(family, tokenizer):
    model = random_model(family, vocab_size=tokenizer.size, expert_width=10, active_experts=3)
    export_model(model, Processor(tokenizer), Path("model"), {})
    loaded = transformers.AutoModelForCausalLM.from_pretrained("model")
    assert loaded.config.model_type == family
    torch.testing.assert_close(loaded(TOKENS).logits, logits(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("target", ["again", "model.gguf"])
def test_a_missing_expert_is_named(target, tokenizer):
    saved("mixtral", {}, False, tokenizer)
    weights = load_file("model/model.safetensors")
    del weights["model.layers.1.block_sparse_moe.experts.5.w3.weight"]
    save_file(weights, "model/model.safetensors")
    with pytest.raises(UserError, match=r"it lacks model.layers.1.block_sparse_moe.experts.5.w3"):
        pretrainer.export("model", target)


def test_the_logit_check_allows_for_a_tie_but_not_for_another_router():
    saved("olmoe", SIZES, False)
    weights = load_file("model/model.safetensors")
    router = weights["model.layers.0.mlp.gate.weight"]
    router[1:] = router[0]
    save_file(weights, "model/model.safetensors")
    model = load_weights(find_model("model"))
    ours = model.weights()["encoder.blocks.0.ffn.router.weight"]
    ours += 1e-6 * torch.randn(ours.shape)
    assert check_logits(model, Path("model"), "model") < 1e-3
    ours += 1e-3 * torch.randn(ours.shape)
    with pytest.raises(pretrainer.PretrainerError, match="logits of model differ"):
        check_logits(model, Path("model"), "model")


def test_a_mixtral_with_jitter_keeps_the_transformers_implementation():
    saved("mixtral", {"router_jitter_noise": 0.1}, False)
    assert find_model("model").arch.hf_model


def upcycle(source, **keys):
    config = ModelConfig.parse({"path": source.name} | keys)
    required = ModelRequirements("lm", source.arch.vocab_size, 40)
    arch = adjust_pretrained(config, required, source.arch)
    return build_with_weights(arch, inherited_weights(*open_weights(source), arch)).eval()


@pytest.mark.parametrize(
    ("family", "keys", "result"),
    [
        ("llama", {"experts": 4}, "mixtral"),
        ("qwen3", {"experts": 5, "active_experts": 3, "dense_layers": [0]}, "qwen3_moe"),
    ],
)
def test_upcycling_keeps_the_logits(family, keys, result, tokenizer):
    dense = random_hf_model(family, "dense", tokenizer)
    export_model(upcycle(find_model("dense"), **keys), Processor(tokenizer), Path("model"), {})
    mixture = transformers.AutoModelForCausalLM.from_pretrained("model")
    assert (mixture.config.model_type, mixture.config.num_experts) == (result, keys["experts"])
    torch.testing.assert_close(mixture(TOKENS).logits, dense(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_upcycling_keeps_the_logits_of_smollm2():
    folder = str(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    dense = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        actual = logits(upcycle(find_model(folder), experts=4), TOKENS)
        torch.testing.assert_close(actual, dense(TOKENS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gpt2", {}, "model.experts: dense is a gpt2"),
        ("llama", {"family": "olmoe"}, "only as a mixture with model.family=mixtral"),
        ("llama", {"expert_width": 8}, "only as a mixture with model.expert_width=48"),
        ("llama", {"lora": 2}, "model.lora: upcycled experts stay equal"),
        ("mixtral", {}, "model.experts: dense has 8, not 4"),
    ],
)
def test_an_upcycling_that_would_change_the_model_is_refused(family, keys, message):
    random_hf_model(family, "dense")
    with pytest.raises(UserError, match=message):
        upcycle(find_model("dense"), experts=4, **keys)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("family", "settings", "fused", "architecture"),
    [
        ("qwen3_moe", QWEN | {"head_dim": 16}, False, "qwen3moe"),
        ("mixtral", {"tie_word_embeddings": True}, False, "llama"),
        ("olmoe", SIZES | {"num_key_value_heads": 4, "tie_word_embeddings": True}, True, "olmoe"),
        *thorough(("mixtral", {}, True, "llama")),
    ],
)
def test_llama_cpp_gives_the_same_probabilities(family, settings, fused, architecture, tokenizer):
    saved(family, settings, fused, tokenizer)
    assert pretrainer.export("model", "model.gguf", quantize="f32")["architecture"] == architecture
    ids = TOKENS[0].tolist()
    with llama_server("model.gguf", *EXACT) as server:
        assert largest_difference(server, ids, hf_logits("model", ids), (1, 7, 40)) < 1e-4


def test_a_quantized_file_keeps_its_routers_in_fp32(tokenizer):
    saved("mixtral", {"intermediate_size": 64}, False, tokenizer)
    pretrainer.export("model", "model.gguf", quantize="q8_0")
    tensors = {x.name: x for x in gguf.GGUFReader("model.gguf").tensors}
    assert tensors["blk.0.ffn_gate_inp.weight"].tensor_type.name == "F32"
    experts = tensors["blk.0.ffn_down_exps.weight"]
    assert (experts.tensor_type.name, experts.shape.tolist()) == ("Q8_0", [64, 32, 8])


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_moe", QWEN | {"norm_topk_prob": False}, "model.normalize_routing=false"),
        ("qwen3_moe", QWEN | {"mlp_only_layers": [1]}, "model.dense_layers=1"),
        ("olmoe", SIZES, "model.kv_heads to equal model.heads"),
        ("olmoe", SIZES | {"clip_qkv": 8.0}, "clip_qkv=8"),
    ],
)
def test_a_mixture_that_llama_cpp_would_compute_otherwise_is_refused(
    family, settings, message, tokenizer
):
    saved(family, settings, False, tokenizer)
    assert json.loads(Path("model/config.json").read_text())["model_type"] == family
    with pytest.raises(UserError, match=message):
        pretrainer.export("model", "model.gguf")
