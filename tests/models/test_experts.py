"""Load balancing and sizes of mixtures of experts, and the isolation of documents by default."""

import json
from pathlib import Path

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from pretrainer.models.build import build_initialized
from pretrainer.models.compose import compose
from pretrainer.models.config import ModelConfig
from pretrainer.models.costs import Workload, count_flops, count_parameters
from pretrainer.models.document_isolation import can_isolate
from pretrainer.models.requirements import ModelRequirements

from support import arch_of, final_weights, randomized, step_lines, train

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


def test_parameters_count_all_experts_and_flops_only_the_active_ones():
    def architecture(family, **keys):
        config = ModelConfig.parse({"family": family, "size": "1b"} | keys)
        return compose(config, ModelRequirements("lm", 32_000, 128, ("lm",)), 16, 2048)

    assert count_parameters(architecture("qwen3_moe")) == pytest.approx(
        count_parameters(architecture("llama")), rel=0.15
    )
    one, eight = (
        architecture("mixtral", config={"num_experts_per_tok": count}) for count in (1, 8)
    )
    assert count_parameters(one) == count_parameters(eight)
    assert count_flops(eight, Workload(128)) > 2 * count_flops(one, Workload(128))


@pytest.mark.parametrize(
    ("family", "expected"), [("llama", True), ("gemma2", True), ("mamba", False)]
)
def test_documents_are_isolated_wherever_the_model_can(family, expected):
    assert can_isolate(arch_of(family, 2, 32, 96, 16)) == expected


@pytest.mark.integration
def test_a_new_run_isolates_its_documents(trained):
    assert json.loads((trained / "run.json").read_text())["config"]["data"]["isolate_documents"]
