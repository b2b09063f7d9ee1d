"""Tests that the `auto` settings are sensible for budgets from a CPU minute to a GPU day."""

from dataclasses import replace

import pytest
import torch

from pretrainer.models.costs import count_parameters
from pretrainer.models.families.sizes import MODEL_SIZES
from pretrainer.models.model import NativeModel
from pretrainer.training.load_config import load_config
from pretrainer.training.planning import device_profile
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.device_profile import DeviceProfile
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.resolve import resolve_from_stats, with_train_keys
from pretrainer.training.planning.speed import choose_parallel_dims

from support import ENCODERS, FAMILIES, SEQ2SEQ, arch_of


def computer(device, precision, flops, memory):
    profile = DeviceProfile(name="", precision=precision, matmul="torch", flops={precision: flops})
    return Hardware(torch.device(device), profile, precision, memory, memory)


LAPTOP, H100 = computer("cpu", "fp32", 1e11, 16e9), computer("cuda", "bf16", 7e14, 80e9)


def plan(hardware, corpus_tokens, *overrides):
    """Return the resolved run, and the number of tokens that it trains on."""
    config = load_config(None, overrides, data=False)
    run = resolve_from_stats(config, assume_data(config, corpus_tokens), hardware)
    return run, run.steps * run.batch_size * run.examples.seq_len


def test_changing_a_key_resolves_the_dependent_settings_again():
    run, _ = plan(H100, 10**12, "train.steps=1000", "train.compile=true")
    changed = with_train_keys(run, compile=False, stop_at=7)
    assert (run.kernels.compile, run.last_step) == (True, 1000)
    assert (changed.kernels.compile, changed.last_step, changed.steps) == (False, 7, 1000)
    assert run.validation.every == 100 and run.config.validation.every == "auto"


def test_frozen_weights_count_less_towards_sharding():
    arch = arch_of("llama", 28, 3072, 32000, 1024)  # 3B parameters
    config, node = load_config(data=False), replace(H100, world_size=8)
    assert choose_parallel_dims(config, arch, node).dp_shard == 8
    lora = load_config(None, ["model.path=base", "model.lora.rank=8"], data=False).model.lora
    with_lora = arch.with_settings(lora=lora, trainable="adapters")
    assert choose_parallel_dims(config, with_lora, node).dp_replicate == 8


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


@pytest.mark.parametrize("args", [[], ["train.minutes=1440"]])
def test_a_small_corpus_gets_a_small_model_and_few_epochs(args):
    run, tokens = plan(H100, 2_500_000, *args)
    assert (
        tokens <= 8.1 * 2_500_000
        and count_parameters(run.arch) < 2e7
        and run.config.train.steps > 200
    )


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
