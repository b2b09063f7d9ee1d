"""Tests the `plan` command and the recipes for clusters."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import TINY, command, random_hf_model, refused, succeed, train

# The published parameter counts. Here, GPT-2's embedding matrix has 47 more rows as padding.
PARAMETERS = {
    "gpt2-124m": 124_439_808 + 47 * 768,
    "llama-7b": 6_738_415_616,
    "llama-13b": 13_015_864_320,
    "llama-70b": 68_976_648_192,
}


@pytest.mark.parametrize("recipe", PARAMETERS)
def test_each_recipe_fits_its_cluster(recipe):
    plan = succeed("plan", recipe, "--gpu", "h100")
    assert plan["parameters"] == PARAMETERS[recipe] and plan["fits"]
    state = (12 if plan["optimizer"] == "adamw" else 9.3) * plan["parameters"]
    assert plan["checkpoint_bytes"] == pytest.approx(state, rel=0.01)
    mfu = 6 * plan["parameters"] * plan["tokens_per_second"] / (plan["ranks"] * 989e12)
    assert 0.2 < mfu < 0.5


@pytest.mark.integration
def test_a_layout_that_does_not_fit_gets_a_suggestion_that_does():
    args = ["plan", "llama-13b", "parallel.shard=false", "--gpu", "a100", "--devices", 16]
    plan = succeed(*args)
    assert not plan["fits"] and "DOES NOT FIT" in command(*args).out
    keys = [f"{key}={value}" for key, value in plan["suggested"]["keys"].items()]
    assert succeed(*args, *keys)["fits"]
    assert succeed("plan", "llama-70b", "--gpu", "rtx4090", "--devices", 8)["suggested"] is None
    assert "Did you mean h100?" in refused("plan", "llama-7b", "--gpu", "h100s")


@pytest.mark.integration
def test_the_plan_matches_a_real_run(corpus):
    args = [*TINY, "train.steps=2", "model.family=gpt2", "optim.name=adamw"]
    plan, result = succeed("plan", *args), train(corpus, "run", *args)
    assert (plan["parameters"], plan["tokens"]) == (result["parameters"], result["tokens"])
    stored = sum(x.stat().st_size for x in Path("run/checkpoints/step-2").glob("*.safetensors"))
    assert plan["checkpoint_bytes"] == pytest.approx(stored, rel=0.1)


@pytest.mark.parametrize("part", ["model.lora=2", "model.trainable=embeddings"])
def test_training_a_part_of_a_stored_model_can_be_planned(part):
    base_parameters = random_hf_model("llama", "base").num_parameters()
    plan = succeed("plan", "model.path=base", part, "train.steps=2")
    adapters = 2 * 2 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))  # layers x rank x sides
    assert plan["parameters"] == base_parameters + (adapters if "lora" in part else 0)


def test_a_pretrained_model_of_the_wrong_modality_is_refused():
    random_hf_model("vit", "base", kind="ImageClassification")
    assert "model.path: base" in refused("plan", "model.path=base", "train.steps=2")


def test_the_time_has_a_unit():
    assert re.search(r"about \d+ hours at", command("plan", "gpt2-124m", "--gpu", "h100").out)


@pytest.mark.thorough
def test_the_large_recipes_complete_a_step_on_fake_tensors():
    """This uses two layers. Without arguments, `benchmarks/fake.py` runs the full depth."""
    script = Path(__file__).parents[2] / "benchmarks" / "fake.py"
    done = subprocess.run(
        [sys.executable, script, "model.layers=2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "| llama-13b | 8 shards |" in done.stdout
    assert "| llama-70b | 64 shards |" in done.stdout
    assert "| llama-70b | 8 shards x 8 tensor-parallel |" in done.stdout
