"""Any part of an initial or pretrained weight equals that part of the whole, and costs its size."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from pretrainer.checkpoint import store
from pretrainer.checkpoint.sharded import StoredShards, save_shards
from pretrainer.model_io.lazy_concatenation import LazyConcatenation
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import open_weights, with_adapters_merged
from pretrainer.models import tiled_random
from pretrainer.models.build import build_on_meta, inherited_weights, random_weights
from pretrainer.models.hf_wrapper import deferred_draws
from pretrainer.models.hf_wrapper.init import GroupedInitializer
from pretrainer.models.hf_wrapper.model import module_list_members
from pretrainer.models.init import arch_for_pretrained_embeddings
from pretrainer.nn.config import Lora
from pretrainer.parallel.shard_spec import ShardSpec, chunk_box, slices, volume, whole_box

from support import arch_of, random_hf_model, thorough, train


@pytest.fixture
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_random, "MAX_UNTILED_VALUES", 1024)
    monkeypatch.setattr(tiled_random, "TILE_COLUMNS", 24)
    monkeypatch.setattr(tiled_random, "TILE_VALUES", 24 * 8)


def some_boxes(shape):
    """Return uneven row shards, parts of both axes, and an empty shard."""
    whole = whole_box(shape)
    rows = [chunk_box(whole, 0, index, 5) for index in (0, 1, 4, 5)]
    return [*rows, *(chunk_box(box, len(shape) - 1, 1, 3) for box in rows[:2])]


def assert_parts_match(read, wholes):
    for name, whole in wholes.items():
        for box in some_boxes(whole.shape):
            torch.testing.assert_close(read(name, box), whole[slices(box)], rtol=0, atol=0)


@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"kv_heads": 2}),
        ("albert", {"embedding_width": 32}),
        *thorough(("bart", {}), ("gpt2", {}), ("llama", {"init": "scaled"})),
    ],
)
def test_parts_of_initial_weights(family, settings):
    settings = {"init": "zero_output", "heads": 6} | settings
    model = build_on_meta(arch_of(family, 1, 96, 70, 40, **settings).with_settings(lora=Lora()))
    read = random_weights(model, seed=3)
    assert_parts_match(read, {name: read(name) for name in model.weights()})


def test_a_tiled_weight_looks_like_one_draw():
    shape = (520, 2100)
    values = tiled_random.draw(torch.Tensor.normal_, 0, shape, whole_box(shape))
    assert abs(values.mean()) < 0.005 and abs(values.std() - 1) < 0.005
    # Repeated or correlated tiles would leave the Marchenko-Pastur interval.
    singular = torch.linalg.svdvals(values)
    assert singular.max() < 1.02 * (2100**0.5 + 520**0.5)
    assert singular.min() > 0.96 * (2100**0.5 - 520**0.5)
    assert not (values[:, :1024] == values[:, 1024:2048]).all(1).any()


def test_a_small_weight_is_a_single_draw_from_its_seed():
    expected = torch.empty(64, 48).normal_(generator=torch.Generator().manual_seed(5))
    actual = tiled_random.draw(torch.Tensor.normal_, 5, (64, 48), whole_box((64, 48)))
    assert torch.equal(actual, expected)


@pytest.mark.usefixtures("_small_tiles")
def test_deferred_draws_keep_a_constructors_meaning():
    def construct():
        layers = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("plain", "scaled", "cut")})
        layers["padded"] = nn.Embedding(64, 64, padding_idx=14)
        layers["copied"] = nn.Linear(64, 64)
        nn.init.normal_(layers["plain"].weight, 3.0, 0.5)
        nn.init.normal_(layers["scaled"].weight).data.mul_(10)
        nn.init.trunc_normal_(layers["cut"].weight, a=-0.5, b=0.5)
        layers["copied"].weight.data.copy_(layers["scaled"].weight.T)
        nn.init.zeros_(layers["plain"].weight[20])
        return layers

    read = GroupedInitializer(construct, [], seed=0).weight
    weights = {name: read(name) for name in construct().state_dict()}
    assert_parts_match(GroupedInitializer(construct, [], seed=0).weight, weights)
    plain = weights["plain.weight"]
    assert not plain[20].any() and not weights["padded.weight"][14].any()
    assert (plain[:20].mean(), plain[:20].std()) == pytest.approx((3, 0.5), rel=0.1)
    assert weights["scaled.weight"].std().item() == pytest.approx(10, rel=0.1)
    assert 0.45 < weights["cut.weight"].abs().max() <= 0.5
    assert torch.equal(weights["copied.weight"], weights["scaled.weight"].T)


@pytest.mark.usefixtures("_small_tiles")
@pytest.mark.parametrize("model_type", ["olmo2", *thorough("gpt2", "mixtral", "mamba")])
def test_a_wrapped_class_keeps_its_distribution_in_parts(model_type, monkeypatch):
    volumes = []

    def counted_draw(fill, seed, shape, box):
        volumes.append(volume(box))
        return tiled_random.draw(fill, seed, shape, box)

    monkeypatch.setattr(deferred_draws, "draw", counted_draw)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 96, "pad_token_id": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(model_type, **sizes)

    def construct():
        return transformers.AutoModelForCausalLM.from_config(config)

    reference = construct()
    blocks = [name for name, _ in module_list_members(reference)]
    read = GroupedInitializer(construct, blocks, seed=0).weight
    name = next(name for name, _ in reference.named_parameters())  # the token embeddings
    read(name, (range(2, 4), range(64)))
    assert volumes == [128]
    weights = {name: read(name) for name, _ in reference.named_parameters()}
    assert_parts_match(read, weights)
    for name, expected in reference.named_parameters():
        assert weights[name].std().item() == pytest.approx(expected.std().item(), rel=0.3), name
        assert torch.equal(weights[name] == 0, expected == 0), name


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        *(("gpt2", "CausalLM"), ("bloom", "CausalLM")),
        *thorough(("roberta", "MaskedLM"), ("llama", "CausalLM")),
    ],
)
def test_parts_of_mapped_weights(model_type, kind):
    random_hf_model(model_type, "base", kind=kind)
    model, read = open_weights(find_model("base"))  # which checks the whole weights' logits
    assert_parts_match(read, {name: read(name) for name in model.weights()})


@pytest.mark.parametrize("model_type", ["mixtral", *thorough("qwen3_moe")])
def test_fused_experts_are_assembled_only_in_parts(model_type, monkeypatch):
    reference = random_hf_model(model_type, "base", moe_intermediate_size=8, num_local_experts=8)
    assert any(".experts.0." in name for name in load_file("base/model.safetensors"))
    with monkeypatch.context() as patch:
        patch.delattr(LazyConcatenation, "read")
        _, read = open_weights(find_model("base", implementation="transformers"))
    assert_parts_match(read, {f"inner.{x}": y for x, y in reference.state_dict().items()})


def test_a_wrapped_model_of_two_dtypes_is_not_rounded():
    random_hf_model("olmo2", "base")
    stored = load_file("base/model.safetensors")
    stored = {x: y if "norm" in x or "k_proj" in x else y.bfloat16() for x, y in stored.items()}
    save_file(stored, "base/model.safetensors", {"format": "pt"})
    _, read = open_weights(find_model("base"))
    assert_parts_match(read, {f"inner.{name}": values for name, values in stored.items()})


def test_parts_of_a_checkpoint_with_adapters_and_a_grown_vocabulary(tmp_path):
    arch = arch_of("llama", 1, 32, 50, 16).with_settings(lora=Lora(rank=2))
    # Small integers make the adapters' matmul exact in any order.
    shapes = {name: x.shape for name, x in build_on_meta(arch).weights().items()}
    weights = {name: torch.randint(-9, 9, shape).float() for name, shape in shapes.items()}
    shards = {name: ShardSpec.whole(x.shape).local_shard(x) for name, x in weights.items()}
    save_shards(shards, tmp_path / "weights")
    read = with_adapters_merged(arch, StoredShards([tmp_path / "weights"]))
    grown = arch.merged.with_settings(vocab_size=70)
    expected = {}
    for name, weight in build_on_meta(grown).weights().items():
        values, layer = weights[name], name.removesuffix("weight")
        if f"{layer}lora_A" in weights:
            values = values + 2 * weights[f"{layer}lora_B"] @ weights[f"{layer}lora_A"]
        added = values.mean(0).expand(len(weight) - len(values), *values.shape[1:])
        expected[name] = torch.cat([values, added])
    assert_parts_match(inherited_weights(build_on_meta(arch.merged), read, grown), expected)


@pytest.mark.parametrize(("std", "init"), [(0.02, "normal"), (1.0, "zero_output")])
def test_the_size_of_large_embeddings_is_sampled(std, init):
    arch = arch_of("llama", 1, 1024, 2**17, 16, init="zero_output", tie_embeddings=False)
    rows = []

    def read(name, box):
        rows.extend(box[0])
        return std * torch.randn(tuple(map(len, box)))

    assert arch_for_pretrained_embeddings(arch, build_on_meta(arch), read).init == init
    assert len(set(rows)) == 1024 and max(rows) > 0.9 * 2**17


@pytest.mark.integration
def test_other_ranks_do_not_hash_a_checkpoint_again(corpus, monkeypatch):
    train(corpus, "run", "train.steps=4", "train.stop_at=2")
    first = find_model("run")
    monkeypatch.delattr(store, "verify")
    for name in ("run", "run/checkpoints/step-2"):
        other = find_model(name, verified_step=first.checkpoint_step)
        assert replace(other, name="run") == first


def test_the_dtype_comes_from_the_weights_or_else_from_the_config():
    random_hf_model("llama", "base").half().save_pretrained("base")
    config = Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    assert (find_model("base").dtype, find_model("base", weights=False).dtype) == ("fp16", "bf16")
