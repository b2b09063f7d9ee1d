"""`plan`, and the recipes for clusters."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import TINY, command, refused, succeed, their_model, train

# As their papers and model cards give them; GPT-2's has 47 rows of padding here.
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
    used = 6 * plan["parameters"] * plan["tokens_per_second"] / (plan["ranks"] * 989e12)
    assert 0.2 < used < 0.5


def test_a_layout_that_does_not_fit_gets_a_suggestion_that_does():
    words = ["plan", "llama-13b", "parallel.shard=false", "--gpu", "a100", "--devices", 16]
    plan = succeed(*words)
    assert not plan["fits"] and "DOES NOT FIT" in command(*words).out
    keys = [f"{key}={value}" for key, value in plan["suggested"]["keys"].items()]
    assert succeed(*words, *keys)["fits"]
    assert succeed("plan", "llama-70b", "--gpu", "rtx4090", "--devices", 8)["suggested"] is None
    assert "Did you mean h100?" in refused("plan", "llama-7b", "--gpu", "h100s")


def test_it_foretells_a_real_run(corpus):
    words = [*TINY, "train.steps=2", "model.family=gpt2", "optim.name=adamw"]
    plan, result = succeed("plan", *words), train(corpus, "run", *words)
    assert (plan["parameters"], plan["tokens"]) == (result["parameters"], result["tokens"])
    stored = sum(x.stat().st_size for x in Path("run/checkpoints/step-2").glob("*.safetensors"))
    assert plan["checkpoint_bytes"] == pytest.approx(stored, rel=0.1)


@pytest.mark.parametrize("part", ["model.lora=2", "model.trainable=embeddings"])
def test_training_a_part_of_a_stored_model_can_be_planned(part):
    theirs = their_model("llama", "base").num_parameters()
    plan = succeed("plan", "model.path=base", part, "train.steps=2")
    adapters = 2 * 2 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))  # layers x rank x sides
    assert plan["parameters"] == theirs + adapters * ("lora" in part)


def test_a_stored_model_must_read_what_the_objective_gives():
    their_model("vit", "base", kind="ImageClassification")
    assert "model.path: base" in refused("plan", "model.path=base", "train.steps=2")


def test_the_time_has_a_unit():
    assert re.search(r"about \d+ hours at", command("plan", "gpt2-124m", "--gpu", "h100").out)


@pytest.mark.thorough
def test_the_large_recipes_complete_a_step_on_fake_tensors():
    """With two of their layers; `benchmarks/fake.py` alone runs all of them."""
    script = Path(__file__).parents[2] / "benchmarks" / "fake.py"
    done = subprocess.run(
        [sys.executable, script, "model.layers=2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "| llama-13b | 8 shards |" in done.stdout
    assert "| llama-70b | 64 shards |" in done.stdout
    assert "| llama-70b | 8 shards x 8 tensor-parallel |" in done.stdout
