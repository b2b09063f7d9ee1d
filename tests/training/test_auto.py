"""`auto` stays sound from a CPU minute to a GPU day."""

from types import SimpleNamespace

import pytest
import torch

from pretrainer.models.costs import Workload, count_parameters
from pretrainer.models.families.presets import MODEL_SIZES
from pretrainer.models.model import NativeModel
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.tokenization.tokenizer import Frame
from pretrainer.training.load_config import load_config
from pretrainer.training.planning import device_profile, scaling_rules
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.resolve import make_plan

from support import ENCODERS, FAMILIES, SEQ2SEQ, shape_of

LAPTOP, H100 = ("cpu", "fp32", 1e11, 16e9), ("cuda", "bf16", 7e14, 80e9)


@pytest.fixture
def plan():
    def make(computer, corpus_tokens, *words):
        device, precision, flops, memory = computer
        config = load_config(None, ["data.train=a", *words])
        vocabulary = SimpleNamespace(
            size=scaling_rules.largest_vocabulary(config), frame=Frame([], [], []), config_ids={}
        )
        vocabulary.target = vocabulary

        def batches(config):
            length = config.data.seq_len
            objective = LanguageModeling(
                LanguageModeling.Options(), vocabulary, length, config.data
            )
            work, examples = Workload(length, 0, length), corpus_tokens // length
            return SimpleNamespace(
                objective=objective, work=work, longest=length, examples=examples
            )

        inputs = SimpleNamespace(
            base=None, tokenizer=vocabulary, records=[], with_options=lambda x: x, batches=batches
        )
        speeds = device_profile.Machine(
            name="", precision=precision, matmul="torch", flops={precision: flops}
        )
        hardware = Hardware(torch.device(device), speeds, precision, memory, memory)
        made = make_plan(config, inputs, hardware)
        train = made.config.train
        return made, train.steps * train.batch_size * made.config.data.seq_len

    return make


def test_models_and_batches_grow_and_rates_fall_with_the_budget(plan):
    budgets = [(LAPTOP, 1), (LAPTOP, 10), (LAPTOP, 600), (H100, 10), (H100, 120), (H100, 1440)]
    plans = [plan(computer, 10**12, f"train.minutes={minutes}")[0] for computer, minutes in budgets]
    sizes = [count_parameters(made.arch) for made in plans]
    rates = [made.config.optim.lr for made in plans]
    assert sizes == sorted(sizes) and rates == sorted(rates, reverse=True)
    assert sizes[0] < 3e6 and 2e8 < sizes[-1] < 1e9
    assert all(100 < made.config.train.steps < 100_000 for made in plans)


def test_a_gpu_day_lands_near_published_recipes(plan):
    made, tokens = plan(H100, 10**12, "train.minutes=1440")
    batch = made.config.train.batch_size * made.config.data.seq_len
    assert 15 < tokens / count_parameters(made.arch) < 60
    assert 2.5e5 < batch < 1.1e6 and 5e-4 < made.config.optim.lr < 4e-3
    assert made.config.train.compile and made.config.train.micro_batch_size < 128


@pytest.mark.parametrize("words", [[], ["train.minutes=1440"]])
def test_a_small_corpus_is_not_ground_to_dust(plan, words):
    made, tokens = plan(H100, 2_500_000, *words)
    assert (
        tokens <= 8.1 * 2_500_000
        and count_parameters(made.arch) < 2e7
        and made.config.train.steps > 200
    )


def test_without_a_budget_a_large_corpus_gets_ten_cpu_minutes(plan):
    assert plan(LAPTOP, 10**10)[0].minutes == 10


@pytest.mark.parametrize(
    "words",
    [
        *(["model.layers=7"], ["model.width=200"], ["model.heads=6"], ["model.kv_heads=3"]),
        ["model.size=small", "model.heads=16", "model.kv_heads=4"],
    ],
)
def test_what_is_given_is_kept_and_the_rest_fits_it(plan, words):
    arch = plan(LAPTOP, 10**7, "train.steps=100", *words)[0].arch
    assert arch.attention.num_heads * arch.attention.head_dim == arch.hidden_size
    for key, value in (word.removeprefix("model.").split("=") for word in words):
        assert key == "size" or arch.setting(key) == int(value)


@pytest.mark.parametrize(
    ("family", "size", "vocab_size", "published"),
    [("gpt2", "124m", 50257, 124_439_808), ("llama", "7b", 32000, 6_738_415_616)],
)
def test_presets_have_their_published_sizes(family, size, vocab_size, published):
    with torch.device("meta"):
        model = NativeModel(shape_of(family, *MODEL_SIZES[size], vocab_size, 1024))
    assert model.num_parameters == published


@pytest.mark.parametrize("family", [*FAMILIES, "bloom", *ENCODERS, *SEQ2SEQ])
@pytest.mark.parametrize("size", ["tiny", "124m", "7b"])
def test_every_preset_builds(family, size):
    arch = shape_of(family, *MODEL_SIZES[size], 32000, 1024)
    with torch.device("meta"):
        assert NativeModel(arch).num_parameters == pytest.approx(
            count_parameters(arch), rel=0.01 if family in FAMILIES else 0.1
        )


def test_a_machine_is_measured_once(empty_cache, monkeypatch):
    first = device_profile.profile(torch.device("cpu"))
    monkeypatch.delattr(device_profile, "measure")
    assert device_profile.profile(torch.device("cpu")) == first
