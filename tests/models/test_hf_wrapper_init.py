"""A `transformers` model's initial weights are created a few blocks at a time."""

import copy

import pytest
import torch
import transformers
from torch import nn

from pretrainer.models.hf_wrapper import init
from pretrainer.models.hf_wrapper.init import GroupedInitializer
from pretrainer.models.hf_wrapper.model import module_list_members

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "vocab_size": 256, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "intermediate_size": 128, "num_key_value_heads": 4}


@pytest.fixture(autouse=True)
def _one_block_at_a_time(monkeypatch):
    monkeypatch.setattr(init, "MAX_GROUP_PARAMETERS", 1)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("gpt2", {"n_head": 4}), ("olmo2", HEADS), ("mamba", {})]
)
def test_each_weight_has_the_distribution_that_transformers_gives_it(model_type, settings):
    config, allocated = transformers.AutoConfig.for_model(model_type, **SIZES, **settings), []

    def construct():
        model = transformers.AutoModelForCausalLM.from_config(config)
        allocated.append(sum(x.numel() for x in model.parameters() if not x.is_meta))
        return model

    torch.manual_seed(0)
    whole = construct()
    blocks = [name for name, _ in module_list_members(whole)]
    initializer = GroupedInitializer(construct, blocks, seed=0)
    weights = {name: initializer.weight(name) for name, _ in whole.named_parameters()}
    assert max(allocated[1:]) < allocated[0] / 2
    for name, reference in whole.named_parameters():
        std = float(reference.detach().std())
        assert float(weights[name].std()) == pytest.approx(std, rel=0.3), name
        assert float(weights[name].mean()) == pytest.approx(
            reference.mean().item(), abs=std / 2 + 1e-6
        )
    matrices = [x for x in weights.values() if x.ndim == 2 and x.std(0).all()]
    assert len({float(x.sum()) for x in matrices}) == len(matrices)  # no two blocks start alike
    again = GroupedInitializer(construct, blocks, seed=0)
    assert all(torch.equal(again.weight(name), weights[name]) for name in reversed(weights))


@pytest.mark.parametrize("copied", [False, True])
def test_what_only_a_constructor_initialises_is_kept(copied):
    def block():
        module = nn.Linear(2, 2)
        module.scale = nn.Parameter(torch.full((2,), 7.0))
        return module

    def construct():
        first = block()
        return nn.ModuleList([first, copy.deepcopy(first) if copied else block()])

    assert GroupedInitializer(construct, ["0", "1"], seed=0).weight("1.scale").tolist() == [7, 7]
