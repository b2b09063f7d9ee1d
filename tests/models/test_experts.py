"""Load balancing and sizes of mixtures of experts, and the isolation of documents by default."""

import json
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.build import build_initialized, build_on_meta
from pretrainer.models.compose import adjust_pretrained, compose
from pretrainer.models.config import ModelConfig
from pretrainer.models.costs import Workload, count_flops, count_parameters
from pretrainer.models.document_isolation import can_isolate
from pretrainer.models.families import FAMILIES
from pretrainer.models.requirements import ModelRequirements

from support import (
    arch_of,
    assert_same_run,
    continued,
    final_weights,
    losses,
    random_hf_model,
    randomized,
    refused,
    step_lines,
    succeed,
    train,
    train_args,
)

MIXTRAL = ["model.family=mixtral", "model.config.num_local_experts=4", "train.steps=3"]


def test_the_load_balancing_loss_matches_transformers_for_one_layer_and_sequence():
    arch = arch_of("mixtral", 1, 32, 96, 16, heads=2, config={"num_local_experts": 4})
    model, tokens = randomized(build_initialized(arch, 0)).train(), torch.arange(16)[None]
    with model.balancer.measuring():
        model({"inputs": tokens}, returns="logits")
        actual = model.balancer.take_loss() / 16
    logits = model.inner(tokens, output_router_logits=True).router_logits
    torch.testing.assert_close(actual, 0.001 * load_balancing_loss_func(logits, 4, 2))


@pytest.mark.integration
def test_load_balancing_works_and_is_unaffected_by_accumulation_and_fsdp(corpus):
    strong = [*MIXTRAL, "model.config.router_aux_loss_coef=1", "optim.name=adamw", "optim.eps=1e-5"]
    train(corpus, "on", *strong, "model.config.output_router_logits=true")
    train(corpus, "off", *strong, "model.config.router_aux_loss_coef=0")
    parts = ["train.micro_batch_size=1", "train.activation_checkpointing=true"]
    train(corpus, "split", *strong, *parts, "parallel={processes: 2, shard: true}")
    on, off, split = (step_lines(Path(name))[-1] for name in ("on", "off", "split"))
    assert on["aux_loss"] < off["aux_loss"]
    assert split["aux_loss"] == pytest.approx(on["aux_loss"], rel=1e-4)
    torch.testing.assert_close(
        *(final_weights(Path(x)) for x in ("on", "split")), atol=1e-4, rtol=0
    )


@pytest.mark.integration
def test_a_routers_correction_bias_is_updated(corpus):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    keys = f"model.config={json.dumps(sizes | {'first_k_dense_replace': 1})}"
    train(corpus, "run", "model.family=glm4_moe", keys, "train.steps=3")
    (bias,) = (x for name, x in final_weights(Path("run")).items() if "correction_bias" in name)
    assert 0 < bias.abs().max() < 0.01


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_parameters_count_all_experts_and_flops_only_the_active_ones(implementation):
    def architecture(family, **keys):
        config = ModelConfig.parse({"family": family, "size": "1b"} | keys)
        return compose(config, ModelRequirements("lm", 32_000, 128, ("lm",)), 16, 2048)

    assert count_parameters(
        architecture("qwen3_moe", implementation=implementation)
    ) == pytest.approx(count_parameters(architecture("llama")), rel=0.15)
    one, eight = (
        architecture("mixtral", active_experts=count, implementation=implementation)
        for count in (1, 8)
    )
    assert count_parameters(one) == count_parameters(eight)
    assert count_flops(eight, Workload(128)) > 2 * count_flops(one, Workload(128))


def test_plan_counts_total_and_active_parameters_apart():
    keys = ["model.width=768", "model.layers=4", "train.steps=100", "--gpu", "h100"]
    dense, mixture = (
        succeed("plan", *keys),
        succeed("plan", "model.experts=8", "model.expert_width=1024", *keys),
    )
    routers, mlps = 4 * 8 * 768, 4 * 3 * 768 * 2048
    assert mixture["active_parameters"] == dense["active_parameters"] + routers
    assert mixture["parameters"] == dense["parameters"] + routers + 3 * mlps
    assert mixture["flops"] == pytest.approx(dense["flops"], rel=0.01)
    assert mixture["checkpoint_bytes"] == dense["checkpoint_bytes"] + 8 * (routers + 3 * mlps)


def test_model_experts_has_the_same_default_in_the_transformers_implementation():
    arch = arch_of("auto", 1, 32, 96, 16, experts=8, implementation="transformers")
    assert json.loads(arch.hf_model.config)["num_experts_per_tok"] == 2


def test_no_experts_is_a_dense_model_whatever_their_other_keys_say():
    assert arch_of("auto", 1, 32, 96, 16, experts=0, active_experts=2) == arch_of(
        "auto", 1, 32, 96, 16
    )


def test_a_transformers_model_refuses_our_balancing_keys_even_at_zero():
    loaded = arch_of("mixtral", 1, 32, 96, 16, implementation="transformers")
    config = ModelConfig.parse({"path": "base", "load_balancing": 0})
    with pytest.raises(UserError, match="router_aux_loss_coef"):
        adjust_pretrained(config, ModelRequirements("lm", 96, 16), loaded)


@pytest.mark.integration
def test_sizes_that_a_transformers_class_cannot_run_are_refused(corpus):
    args = ["model.family=deepseek_v3", "model.config.first_k_dense_replace=0", "model.experts=8"]
    assert "fails in transformers with these sizes" in refused(*train_args(corpus, "run", *args))
    train(
        corpus, "run", *args, "model.config.n_group=1", "model.config.topk_group=1", "train.steps=1"
    )


@pytest.mark.integration
def test_a_branch_may_change_the_balancing(corpus):
    train(corpus, "parent", "model.experts=4", "train.steps=6", "train.stop_at=3")
    succeed("branch", "parent", "same")
    succeed("branch", "parent", "stronger", "model.load_balancing=5", "train.stop_at=4")
    succeed("train", "stronger")
    succeed("branch", "parent", "unbroken", "model.load_balancing=5")
    assert_same_run(Path("stronger"), Path("unbroken"))
    same, stronger = (step_lines(Path(run))[3] for run in ("same", "stronger"))
    assert stronger["loss"] == same["loss"] and stronger["grad_norm"] > same["grad_norm"]
    train(corpus, "dense", "train.steps=2", "train.stop_at=1")
    assert "without model.experts" in refused("branch", "dense", "new", "model.load_balancing=1")


@pytest.mark.parametrize(
    ("keys", "width"),
    [({}, 384), ({"size": "mini"}, 96), ({"width": 256}, 768), ({"ffn_width": 100}, 100)],
)
def test_an_experts_default_width(keys, width):
    config = ModelConfig.parse({"experts": 8} | keys)
    assert compose(config, ModelRequirements("lm", 96, 16), 4, 256).moe.intermediate_size == width


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"family": "llama", "experts": 4}, "Set model.family to qwen3_moe, mixtral or olmoe"),
        ({"family": "olmoe", "experts": 0}, "olmoe needs experts"),
        ({"family": "qwen3", "expert_width": 8}, "model.expert_width: this has no effect"),
        ({"experts": 4, "encoder": "lstm"}, "only a Transformer over text"),
        ({"family": "olmoe", "config": {"num_experts": 4}}, "cannot use 8 of 4 experts"),
        ({"family": "qwen3_moe", "dense_layers": [2]}, "but not all, of the layers 0 to 1"),
        ({"family": "qwen3_moe", "dense_layers": [0, 1]}, "but not all, of the layers 0 to 1"),
        ({"family": "mixtral", "gated": False}, "experts are gated"),
    ],
)
def test_keys_that_make_no_mixture_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        compose(ModelConfig.parse(keys), ModelRequirements("lm", 96, 16), 2, 32)


@pytest.mark.integration
def test_balancing_evens_the_loads_by_default_and_the_report_shows_them(corpus):
    keys = ["model.experts=8", "train.steps=60", "train.batch_size=8"]
    train(corpus, "on", *keys)
    train(corpus, "off", *keys, "model.load_balancing=0")
    on, off = (
        fmean(line["expert_load_max"] for line in step_lines(Path(run))[-20:])
        for run in ("on", "off")
    )
    assert on < 0.8 * off
    report = Path("on/report.html").read_text()
    assert all(text in report for text in ("Load-balancing loss", "busiest expert", " active)"))


@pytest.mark.integration
def test_an_upcycled_run_starts_at_the_dense_loss_and_its_experts_grow_apart(corpus, tokenizer):
    random_hf_model("llama", "base", tokenizer)
    dense = continued("base", corpus, "dense", "train.steps=1")
    keys = ["train.steps=3", "model.experts=4", "parallel={processes: 2, expert: 2}"]
    upcycled = continued("base", corpus, "upcycled", *keys)
    assert losses(Path("upcycled"))[0] == pytest.approx(losses(Path("dense"))[0], abs=1e-5)
    assert upcycled["parameters"] > upcycled["active_parameters"] > dense["parameters"]
    name = "model.layers.0.block_sparse_moe.experts.{}.w1.weight"
    first, last = (final_weights(Path("upcycled"))[name.format(x)] for x in (0, 3))
    assert 0 < (first - last).abs().max() < 0.01


@pytest.mark.integration
def test_a_run_from_before_the_family_was_built_in_resumes_in_transformers(corpus):
    """Such a run's keys do not name the implementation, but its architecture does."""
    keys = ["model.family=mixtral", "train.steps=4"]
    train(corpus, "straight", *keys, "model.implementation=transformers")
    with mock.patch.dict(FAMILIES):
        del FAMILIES["mixtral"]
        train(corpus, "resumed", *keys, "train.stop_at=2")
    assert train(corpus, "resumed", *keys)["resumed_from"] == 2
    assert_same_run(Path("resumed"), Path("straight"))


def test_a_run_that_was_stored_without_balancing_gets_none():
    stored = arch_of("mixtral", 1, 32, 96, 16, heads=2, implementation="transformers").model_dump()
    assert build_on_meta(Architecture.parse(stored)).balancer
    del stored["foreign"]["idle_weights"]
    assert build_on_meta(Architecture.parse(stored)).balancer is None


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", True), ("gemma2", True), ("mamba", False)]
)
def test_documents_are_isolated_wherever_the_model_can(family, expected):
    assert can_isolate(arch_of(family, 2, 32, 96, 16)) == expected


@pytest.mark.integration
def test_a_new_run_isolates_its_documents(trained):
    assert json.loads((trained / "run.json").read_text())["config"]["data"]["isolate_documents"]
