"""Runs `benchmarks/gpu.py` on the CPU at a tiny size, to find errors before it uses GPU time."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import loss
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from qualification import cases
from qualification.environment import ROOT
from qualification.plain_side import LanguageModel
from qualification.trainer_side import model_config
from qualification.workloads import WORKLOADS

HAS_TORCHTITAN = find_spec("torchtitan") is not None
needs_torchtitan = pytest.mark.skipif(not HAS_TORCHTITAN, reason="needs torchtitan")


def rehearse(part, *names, compiled=False):
    """Run the command, and return the lines of its results by name."""
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--part", str(part), "--out", "out"]
    command += ["--device", "cpu", "--seconds", "7200", "--wheels", "none"]
    if not names and not HAS_TORCHTITAN:
        names = [case.name for case in cases.of_part(part, "cpu") if "torchtitan" not in case.name]
    if names:
        command += ["--cases", *names]
    env = dict(os.environ) if compiled else os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    failures = Path("out/failures.log")
    assert done.returncode == 0, failures.read_text() if failures.exists() else done.stderr
    lines = map(json.loads, Path("out/results.jsonl").read_text().splitlines())
    return {line["case"]: line for line in lines}


def assert_sides_do_the_same_work(lines, model, *baselines):
    reference = lines[f"{model}/pretrainer"]
    assert reference["planned_memory_bytes"] > 0
    for line in [reference, *(lines[f"{model}/{side}"] for side in baselines)]:
        assert (line["parameters"], line["workload"]) == (
            reference["parameters"],
            reference["workload"],
        )
        assert line["losses"][:8] == pytest.approx(reference["losses"][:8], abs=0.1)
        assert len(line["step_seconds"]) == 8 and len(line["top_kernels"]) == 10
        assert line["attention_kernels"] and line["versions"]["torch"] == torch.__version__


@pytest.mark.integration
def test_part_1_runs_gpu_tests():
    tests = rehearse(1, "recurrent")["recurrent"]["tests"]
    assert tests == {"passed": 4, "failed": 0, "skipped": 0, "not_run": 0}


@pytest.mark.thorough
def test_part_2_measures_pretrainer_and_a_baseline():
    assert_sides_do_the_same_work(rehearse(2, "1b/pretrainer", "1b/plain"), "1b", "plain")


@pytest.mark.thorough
@needs_torchtitan
def test_torchtitan_does_the_same_work():
    lines = rehearse(2, "1b/pretrainer", "1b/torchtitan", "1b/torchtitan/fp8")
    assert_sides_do_the_same_work(lines, "1b", "torchtitan", "torchtitan/fp8")


def test_every_contender_of_the_loss_is_a_case():
    assert sorted(cases.LOSS_CONTENDERS) == sorted(loss.CONTENDERS)


@pytest.mark.thorough
def test_part_3_measures_one_of_many_ranks():
    line = rehearse(3, "llama-70b")["llama-70b"]
    assert line["ranks"] == 64 and line["tokens_per_second"] > 0


DENSE = [name for name, work in WORKLOADS.items() if not work.experts]  # as the plain loop's are


def test_the_flop_formula_counts_only_the_active_experts():
    work = WORKLOADS["experts"].tiny()
    options = {"experts_implementation": "eager", "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(model_config(work), **options)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(work.seq_len)[None]).logits.sum().backward()
    assert counter.get_total_flops() == pytest.approx(work.seq_len * work.flops_per_token, rel=1e-3)


@pytest.mark.parametrize("model", DENSE)
@pytest.mark.integration
def test_the_flop_formula_counts_what_a_model_computes(model):
    work = WORKLOADS[model]
    with torch.device("meta"):
        network, tokens = LanguageModel(work), torch.zeros(1, work.seq_len, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        network(tokens, tokens).backward()
    assert counter.get_total_flops() == work.seq_len * work.flops_per_token


def plain_weights(hf_model, family):
    """Return the weights of a `transformers` model in the order of the plain model's."""
    if family == "gpt2":  # whose layers store their matrices transposed
        named = hf_model.named_parameters()
        return [x.T if ".h." in name and x.ndim == 2 else x for name, x in named]
    weights = [hf_model.model.embed_tokens.weight]
    for layer in hf_model.model.layers:
        query, key, value, output = layer.self_attn.parameters()
        weights += [layer.input_layernorm.weight, torch.cat([query, key, value]), output]
        weights += [layer.post_attention_layernorm.weight, *layer.mlp.parameters()]
    weights.append(hf_model.model.norm.weight)
    return weights if hf_model.config.tie_word_embeddings else [*weights, hf_model.lm_head.weight]


@pytest.mark.parametrize("model", DENSE)
def test_both_baselines_compute_the_same_function(model):
    work = WORKLOADS[model].tiny()
    torch.manual_seed(0)
    plain, hf_model = LanguageModel(work), AutoModelForCausalLM.from_config(model_config(work))
    for weight in hf_model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    for plain_weight, weight in zip(
        plain.parameters(), plain_weights(hf_model, work.family), strict=True
    ):
        plain_weight.data.copy_(weight)
    tokens = torch.randint(work.vocab_size, (2, work.seq_len + 1))
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    expected = torch.nn.functional.cross_entropy(hf_model(inputs).logits.mT, labels)
    torch.testing.assert_close(plain(inputs, labels), expected)


@pytest.mark.thorough
def test_all_of_part_1_runs_every_gpu_test_once():
    lines = rehearse(1, compiled=True)
    command = [sys.executable, "-m", "pytest", ROOT / "tests" / "gpu", "--collect-only", "-q"]
    collected = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    passed = sum(line["tests"]["passed"] for line in lines.values() if "tests" in line)
    assert passed == collected.count("::test_") and lines["doctor"]["checks"]


@pytest.mark.thorough
def test_all_of_part_2():
    lines = rehearse(2, compiled=True)
    assert list(lines)[-1] == cases.of_part(2, "cpu")[-1].name
    for model in WORKLOADS:
        assert_sides_do_the_same_work(lines, model, "plain", "trainer", "trainer/whole-graph")
        for side in ("pretrainer", "plain", "trainer"):
            line = lines[f"{model}/{side}"]
            assert line["compiled_graphs"] > 0 and line["compile_cache_misses"] == 0


@pytest.mark.thorough
def test_all_of_part_3():
    lines = rehearse(3, compiled=True)
    assert [lines[recipe]["ranks"] for recipe in ("llama-7b/pretrainer", "llama-70b")] == [8, 64]
    assert 0 < lines["kill-and-resume"]["resumed_from"] < lines["kill-and-resume"]["steps"]
    assert lines["llama-7b/context"]["layout"]["context"] == 8
    assert lines["llama-7b/tensor"]["layout"]["tensor"] == 2
    assert [lines[f"fsdp/{x}"]["resolved"]["defer_reduce"] for x in ("neither", "both")] == [0, 1]


@pytest.mark.thorough
def test_all_of_part_4():
    lines = rehearse(4)
    assert lines["window/dense"]["attention_backends"] == ["sdpa"]
    assert lines["checkpointing/selective"]["resolved"]["activation_checkpointing"] == "selective"
    assert lines["save/pinned"]["save_stall_seconds"] > 0
    assert lines["loss-chunk/8"]["loss_seconds"] > 0
    assert lines["lora/bf16-base"]["losses"]
