"""Tests that the `auto` settings are sensible for budgets from a CPU minute to a GPU day."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from pretrainer.models.costs import count_parameters
from pretrainer.models.families.sizes import MODEL_SIZES
from pretrainer.models.model import NativeModel
from pretrainer.parallel.config import ParallelDims
from pretrainer.training.calibrate import _with_less_memory
from pretrainer.training.inputs import tokenizer
from pretrainer.training.load_config import load_config
from pretrainer.training.planning import device_profile, scaling_rules
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.device_profile import DeviceProfile
from pretrainer.training.planning.hardware import Hardware, device_label
from pretrainer.training.planning.resolve import (
    resolve_from_stats,
    with_auto_cuda_graphs,
    with_train_keys,
)
from pretrainer.training.planning.speed import choose_parallel_dims, find_previous_dims
from pretrainer.training.run_dir.manifest import RunManifest

from support import ENCODERS, FAMILIES, SEQ2SEQ, arch_of, refused, succeed


def computer(device, precision, flops, memory):
    profile = DeviceProfile(name="", precision=precision, matmul="torch", flops={precision: flops})
    return Hardware(torch.device(device), profile, precision, memory, memory)


LAPTOP, H100 = computer("cpu", "fp32", 1e11, 16e9), computer("cuda", "bf16", 7e14, 80e9)


def plan(hardware, corpus_tokens, *overrides):
    """Return the resolved run, and the number of tokens that it trains on."""
    config = load_config(None, overrides, data=False)
    run = resolve_from_stats(config, assume_data(config, corpus_tokens), hardware)
    return run, run.steps * run.batch_size * run.examples.seq_len


@pytest.mark.parametrize(
    ("keys", "has_driver", "vocab_size"),
    [
        ("", False, 16384),
        ("objective=mlm", False, 8192),
        ("train.minutes=20", False, 8192),
        ("", True, 32768),
        ("train.device=cpu train.minutes=20", True, 8192),
        ("train.device=cuda train.minutes=10", False, 16384),
        ("train.tokens=2e7", True, 8192),
    ],
)
def test_the_vocabulary_suits_the_budget_and_the_device(keys, has_driver, vocab_size, monkeypatch):
    monkeypatch.setattr(scaling_rules, "find_library", lambda _: has_driver)
    assert assume_data(load_config(None, keys.split(), data=False)).vocab_size == vocab_size


def test_a_saved_corpus_gets_the_vocabulary_of_a_gpu_run(corpus, monkeypatch, empty_cache):
    monkeypatch.setattr(scaling_rules, "find_library", lambda _: None)
    with mock.patch.object(tokenizer, "learn_tokenizer", wraps=tokenizer.learn_tokenizer) as learn:
        succeed("prepare", f"data.train={corpus}")
        succeed("prepare", f"data.train={corpus}", "--save", "tokens")
    assert [call.args[3] for call in learn.call_args_list] == [8192, 32768]


def test_changing_a_key_resolves_the_dependent_settings_again():
    run, _ = plan(H100, 10**12, "train.steps=1000", "train.compile=true")
    changed = with_train_keys(run, compile=False, stop_at=7)
    assert (run.kernels.compile, run.last_step) == (True, 1000)
    assert (changed.kernels.compile, changed.last_step, changed.steps) == (False, 7, 1000)
    assert run.validation.every == 100 and run.config.validation.every == "auto"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", True),
        ("train.cuda_graphs=false", False),
        ("train.deterministic=true", False),
        ("train.steps=20", False),
        ("model.layers=12 model.width=768 train.batch_size=128", False),
        ("objective=mlm", False),
        ("parallel.offload=true", False),
    ],
)
def test_auto_uses_cuda_graphs_only_for_a_small_language_model(keys, expected):
    small = ["train.steps=1000", "model.layers=4", "model.width=320", "train.batch_size=32"]
    run = with_auto_cuda_graphs(plan(H100, 10**10, *small, *keys.split())[0])
    assert with_train_keys(run, compile=False).backends.cuda_graphs == expected
    assert run.config.train.cuda_graphs is not True  # which would refuse a resume with FSDP


@pytest.mark.parametrize(
    ("corpus_tokens", "keys", "expected"),
    [
        (10**8, "train.minutes=1", "bigrams sampled"),
        (10**8, "train.minutes=1 model.tie_embeddings=true", "sampled"),
        (10**8, "train.minutes=1 model.bigram_init=false train.sampled_softmax=false", ""),
        (10**8, "train.minutes=1 objective=mlm", ""),
        (10**9, "train.minutes=6000", ""),
        (10**5, "", ""),
        (10**5, "train.epochs=4", ""),
        (10**5, "train.epochs=30", "regularized"),
        (10**5, "train.minutes=60", "regularized"),
        (10**5, "train.minutes=60 model.dropout=0", ""),
        (10**5, "train.minutes=60 model.family=llama", ""),
        (10**4, "train.epochs=30", ""),
    ],
)
def test_the_recipe_suits_the_epochs(corpus_tokens, keys, expected):
    config = plan(LAPTOP, corpus_tokens, *keys.split())[0].config
    chosen = {
        "bigrams": config.model.bigram_init,
        "sampled": config.train.sampled_softmax,
        "regularized": config.train.regularization,
    }
    assert [name for name, value in chosen.items() if value] == expected.split()


def test_more_time_for_a_small_corpus_buys_size_and_regularisation_up_to_a_limit():
    keys = ["tokenizer.vocab_size=2048"]
    runs = [plan(LAPTOP, 10**5, *keys, f"train.minutes={x}") for x in (0.5, 2, 60, 600)]
    choices = [(count_parameters(x.arch), x.arch.regularization, tokens) for x, tokens in runs]
    for column in zip(*choices, strict=True):
        assert 0 < column[0] <= column[1] < column[2] == column[3]
    assert runs[-1][1] == pytest.approx(80 * 10**5, rel=0.01)


def test_frozen_weights_count_less_towards_sharding():
    arch = arch_of("llama", 28, 3072, 32000, 1024)  # 3B parameters
    config, node = load_config(data=False), replace(H100, world_size=8)
    assert choose_parallel_dims(config, arch, node).dp_shard == 8
    lora = load_config(None, ["model.path=base", "model.lora.rank=8"], data=False).model.lora
    with_lora = arch.with_settings(lora=lora, trainable="adapters")
    assert choose_parallel_dims(config, with_lora, node).dp_replicate == 8


LLAMA_7B = ["model={family: llama, size: 7b}", "tokenizer.vocab_size=32000", "optim.name=adamw"]
LLAMA_7B += ["data.seq_len=4096", "train.steps=1000", "train.batch_size=1024"]


def on_gpus(gigabytes, *keys, ranks=8):
    node = replace(H100, memory=gigabytes * 1e9, world_size=ranks)
    return plan(node, 10**12, *LLAMA_7B, *keys)[0]


def choices(run):
    return run.kernels.recompute, run.keep_gathered, run.defer_reduce, run.micro_batch_size


def test_memory_goes_first_to_less_recomputation_and_last_to_a_larger_micro_batch():
    assert [choices(on_gpus(x)) for x in (32, 40, 50, 66, 100, 141)] == [
        (True, False, False, 2),
        ("selective", False, False, 1),
        (False, False, False, 1),
        (False, True, False, 1),
        (False, True, True, 1),
        (False, True, True, 2),
    ]


def test_given_keys_are_kept_and_the_others_make_room():
    assert choices(on_gpus(52, "parallel.keep_gathered=true")) == ("selective", True, False, 1)
    assert choices(on_gpus(100, "train.micro_batch_size=2")) == (False, True, False, 2)
    assert not on_gpus(141, "train.batch_size=8").defer_reduce  # nothing is accumulated


def test_the_trial_gives_up_what_auto_chose_in_the_reverse_order():
    def fallbacks(*keys):
        run, requested = on_gpus(141, *keys), load_config(None, [*LLAMA_7B, *keys], data=False)
        while run := _with_less_memory(run, requested):
            yield choices(run)

    assert list(fallbacks()) == [
        (False, True, True, 1),
        (False, True, False, 1),
        (False, False, False, 1),
        ("selective", False, False, 1),
        (True, False, False, 1),
    ]
    assert list(fallbacks("parallel.defer_reduce=true"))[-1] == (True, False, True, 1)


def test_a_resume_keeps_fsdps_choices_only_on_the_same_device():
    run, config = on_gpus(66), load_config(None, LLAMA_7B, data=False)
    configs = {"requested": config.plain(), "config": run.config.plain()}
    manifest = RunManifest(
        id="", **configs, architecture=run.arch, data={}, device=run.device_label, matmul="torch"
    )
    same, other = (manifest.resumed_config(config, x).parallel for x in (True, False))
    assert (same.keep_gathered, same.defer_reduce) == (True, False)
    assert other == config.parallel
    keys = ["parallel.defer_reduce=true", "train.fp8=true", "train.cuda_graphs=true"]
    changed = load_config(None, [*LLAMA_7B, *keys], data=False)
    resumed = manifest.resumed_config(changed, same_device=True)
    assert not manifest.differences(changed)
    assert resumed.parallel.defer_reduce and resumed.train.fp8 and resumed.train.cuda_graphs


@pytest.mark.parametrize(
    "dims",
    [ParallelDims(pp=2, dp_replicate=4), ParallelDims(pp=2, dp_shard=4, pp_chunks=3)],
)
def test_a_resume_keeps_a_layout_that_auto_would_no_longer_choose(dims):
    run = on_gpus(80, "parallel.pipeline=2")
    label = device_label(run.hardware, dims)
    assert run.dims != dims == find_previous_dims(run.config, run.arch, run.hardware, label)
    assert not find_previous_dims(run.config, run.arch, replace(run.hardware, world_size=4), label)


@pytest.mark.parametrize(
    ("keys", "interleaves"),
    [
        (["train.batch_size=16"], True),
        (["train.batch_size=1024"], False),  # the bubble is small already
        (["train.batch_size=18"], False),  # 9 micro-batches make no two equal rounds
        (["train.batch_size=16", "model.layers=4"], False),
    ],
)
def test_a_pipeline_interleaves_where_that_pays_and_is_possible(keys, interleaves):
    assert (on_gpus(141, "parallel.pipeline=4", *keys).dims.pp_chunks > 1) == interleaves


def test_an_auto_batch_size_suits_an_interleaved_pipeline():
    keys = ["parallel={pipeline: 4, pipeline_chunks: 2}", "train.batch_size=auto"]
    for length in (1000, 3000, 5000, 7000):
        count = on_gpus(141, *keys, f"data.seq_len={length}").step.micro_batches
        assert count >= 4 and count % (count // 4) == 0  # what PyTorch's schedule asserts


def test_a_transformers_model_recomputes_whole_blocks():
    args = ["plan", "model={family: llama, implementation: transformers, layers: 8, width: 1024}"]
    args += ["data.seq_len=32768", "tokenizer.vocab_size=512", "train.steps=9", "--gpu", "h100"]
    assert succeed(*args, "--memory", 18)["activation_checkpointing"] is True
    selective = "train.activation_checkpointing=selective"
    assert "Set it to true" in refused(*args[:-2], selective, *args[-2:])


def test_models_grow_and_learning_rates_fall_with_the_budget():
    budgets = [(LAPTOP, 1), (LAPTOP, 10), (LAPTOP, 600), (H100, 10), (H100, 120), (H100, 1440)]
    plans = [plan(hardware, 10**12, f"train.minutes={minutes}")[0] for hardware, minutes in budgets]
    sizes = [count_parameters(run.arch) for run in plans]
    learning_rates = [run.config.optim.lr for run in plans]
    assert sizes == sorted(sizes) and learning_rates == sorted(learning_rates, reverse=True)
    assert sizes[0] < 3e6 and 2e8 < sizes[-1] < 1e9
    assert all(100 < run.config.train.steps < 100_000 for run in plans)


def test_a_gpu_day_lands_near_published_recipes():
    run, tokens = plan(H100, 10**12, "train.minutes=1440")
    batch = run.config.train.batch_size * run.config.data.seq_len
    assert 15 < tokens / count_parameters(run.arch) < 60
    assert 2.5e5 < batch < 1.1e6 and 5e-4 < run.config.optim.lr < 4e-3
    assert run.config.train.compile and run.config.train.micro_batch_size < 128


@pytest.mark.parametrize(
    ("keys", "epochs"),
    [("", 4), ("train.minutes=1440", 80), ("train.minutes=1440 train.regularization=0", 8)],
)
def test_a_small_corpus_gets_a_small_model_and_limited_epochs(keys, epochs):
    run, tokens = plan(H100, 2_500_000, *keys.split())
    assert tokens == pytest.approx(epochs * 2_500_000, rel=0.01)
    assert count_parameters(run.arch) < 3e7 and run.config.train.steps > 200


def test_without_a_budget_a_large_corpus_gets_ten_cpu_minutes():
    assert plan(LAPTOP, 10**10)[0].plan.minutes == 10


@pytest.mark.parametrize(
    "args",
    [
        *(["model.layers=7"], ["model.width=200"], ["model.heads=6"], ["model.kv_heads=3"]),
        ["model.size=small", "model.heads=16", "model.kv_heads=4"],
    ],
)
def test_given_model_sizes_are_kept_and_the_others_adapt(args):
    arch = plan(LAPTOP, 10**7, "train.steps=100", *args)[0].arch
    assert arch.attention.num_heads * arch.attention.head_dim == arch.hidden_size
    for key, value in (arg.removeprefix("model.").split("=") for arg in args):
        assert key == "size" or arch.setting(key) == int(value)


@pytest.mark.parametrize(
    ("family", "size", "vocab_size", "published"),
    [("gpt2", "124m", 50257, 124_439_808), ("llama", "7b", 32000, 6_738_415_616)],
)
def test_presets_have_their_published_sizes(family, size, vocab_size, published):
    with torch.device("meta"):
        model = NativeModel(arch_of(family, *MODEL_SIZES[size], vocab_size, 1024))
    assert model.num_parameters == published


@pytest.mark.parametrize("family", [*FAMILIES, "bloom", *ENCODERS, *SEQ2SEQ])
@pytest.mark.parametrize("size", ["tiny", "124m", "7b"])
def test_every_preset_builds(family, size):
    arch = arch_of(family, *MODEL_SIZES[size], 32000, 1024)
    with torch.device("meta"):
        assert NativeModel(arch).num_parameters == pytest.approx(
            count_parameters(arch), rel=0.01 if family in FAMILIES else 0.1
        )


def test_a_machine_is_measured_once(empty_cache, monkeypatch):
    first = device_profile.profile(torch.device("cpu"))
    monkeypatch.delattr(device_profile, "measure")
    assert device_profile.profile(torch.device("cpu")) == first
