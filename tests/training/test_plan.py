"""Tests the `plan` command and the recipes for clusters."""

import re
import runpy
from itertools import pairwise
from pathlib import Path

import pytest

from pretrainer.nn import loss

from support import TINY, command, random_hf_model, refused, succeed, thorough, train

# The published parameter counts. Here, GPT-2's embedding matrix has 47 more rows as padding.
PARAMETERS = {
    "gpt2-124m": 124_439_808 + 47 * 768,
    "llama-7b": 6_738_415_616,
    "llama-13b": 13_015_864_320,
    "llama-70b": 68_976_648_192,
    "olmoe-1b-7b": 6_919_161_856,
}
# Each has the model and the layout of another case of benchmarks/fake.py, at another size.
SIMILAR_RECIPES = ("llama-7b", "llama-13b", "llama-70b", "taiwan-13b-chat")


@pytest.mark.parametrize("recipe", PARAMETERS)
def test_each_recipe_fits_its_cluster(recipe):
    plan = succeed("plan", recipe, "--gpu", "h100")
    assert plan["parameters"] == PARAMETERS[recipe] and plan["fits"]
    state = (12 if plan["optimizer"] == "adamw" else 9.3) * plan["parameters"]
    assert plan["checkpoint_bytes"] == pytest.approx(state, rel=0.01)
    mfu = 6 * plan["active_parameters"] * plan["tokens_per_second"] / (plan["ranks"] * 989e12)
    assert 0.2 < mfu < 0.61  # what an H100 reaches on llama-7b without communication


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


@pytest.fixture(scope="module")
def fake():
    """The names in benchmarks/fake.py, which runs the same cases at their full depth."""
    folder = Path(__file__).parents[2] / "benchmarks"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return runpy.run_path(str(folder / "fake.py"))


@pytest.mark.integration
def test_every_recipe_fits_and_has_or_names_the_suggested_layout(fake, tmp_path):
    assert {"demo", "llama-70b", "taiwan-13b-chat"} <= set(fake["RECIPES"])
    for recipe in fake["RECIPES"]:
        plan = succeed("plan", *fake["arguments"](recipe, tmp_path), "--gpu", "h100")
        assert plan["fits"], recipe
        if recipe in ("taiwan-13b-context", "taiwan-13b-chat"):  # which run on any number of GPUs
            assert plan["suggested"]["keys"]["parallel.context"] == 4
        else:
            assert plan["suggested"]["layout_text"] == plan["layout_text"], recipe


@pytest.mark.integration
@pytest.mark.parametrize("every", [False, *thorough(True)])
def test_every_recipe_takes_a_step_on_fake_ranks(every, fake, tmp_path, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 2**40)  # each chunk's operators take time
    cases = [x for x in fake["CASES"] if every or x not in SIMILAR_RECIPES]
    rows = [fake["step"](*fake["arguments"](x, tmp_path, layers=1)) for x in cases]
    assert {(row["layout"], row["length"]) for row in rows} >= {
        ("512 shards", 4096),
        ("64 shards x 8 tensor-parallel", 4096),
        ("8 shards, with 8 context-parallel ranks to a sequence", 131072),
    }


def test_a_budget_in_epochs_gives_the_speed_but_no_duration():
    args = ["plan", "llama-7b", "train.epochs=2", "--gpu", "h100"]
    plan, in_tokens = succeed(*args), succeed("plan", "llama-7b", "--gpu", "h100")
    assert plan["steps"] is plan["seconds"] is plan["suggested"]["seconds"] is None
    assert plan["tokens_per_second"] == pytest.approx(in_tokens["tokens_per_second"])
    assert "as many as the data gives" in command(*args).out
    assert "Give train.tokens" in refused("plan", "train.epochs=2")  # the data decides the size


def test_a_long_sequence_gets_context_parallelism():
    args = ["plan", "llama-7b", "data.seq_len=131072", "train.batch_size=32", "--gpu", "h100"]
    plan = succeed(*args)
    assert not plan["fits"] and plan["suggested"]["keys"]["parallel.context"] > 1
    printed_keys = command(*args).out.splitlines()[-1].split()
    followed = succeed(*args[:4], *printed_keys, *args[4:])
    assert followed["fits"] and followed["seconds"] == plan["suggested"]["seconds"]


def test_each_way_to_save_memory_costs_time():
    def plan(*keys):
        args = ["llama-7b", "train.micro_batch_size=1", *keys, "--gpu", "h200"]
        return succeed("plan", *args)

    keys = ["parallel.defer_reduce=false", "parallel.keep_gathered=false"]
    plans = [plan(), plan(keys[0]), plan(*keys)]
    plans += [plan(*keys, f"train.activation_checkpointing={x}") for x in ("selective", "true")]
    for larger, smaller in pairwise(plans):
        assert larger["memory_per_device"] > smaller["memory_per_device"]
        assert larger["seconds"] < smaller["seconds"]
    assert "weights all-gathered once a step, gradients reduced once" in plans[0]["step_text"]
