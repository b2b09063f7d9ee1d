"""Hooks, module swaps, new layer types, auxiliary losses and declared parameters take effect."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from pretrainer.core.errors import UserError
from pretrainer.models.build import build_initialized
from pretrainer.nn import block as block_module
from pretrainer.nn import linear
from pretrainer.nn.block import FeedForward
from pretrainer.nn.config import FeedForwardConfig, Kernels
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.norm import LayerNorm, RmsNorm
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.nn.tensor_parallel import split_block
from pretrainer.nn.transformer import Transformer

from support import arch_of, logits, random_model, thorough

TOKENS = torch.randint(96, (2, 24), generator=torch.Generator().manual_seed(0))
BATCH = {"inputs": TOKENS, "labels": TOKENS.flip(1)}
MODES = {
    "plain": Kernels(),
    "onednn": Kernels(matmul="onednn", attention="eager"),
    "native": Kernels(matmul="native", attention="native", native=True),
    "recompute": Kernels(recompute=True),
    "eval": Kernels(),
}


@pytest.fixture
def graphs(monkeypatch):
    """Compile blocks without generating code, and return the list of traced graphs."""
    traced = []
    compile_ = torch.compile

    def backend(graph, _):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda fn, **kw: compile_(fn, backend=backend, **kw))
    torch.compiler.reset()
    block_module._compiled_block.cache_clear()
    yield traced
    block_module._compiled_block.cache_clear()
    torch.compiler.reset()


def linears_and_norms(block):
    classes = nn.Linear | LayerNorm | RmsNorm
    return [name for name, module in block.named_modules() if isinstance(module, classes)]


def negate_output(module, inputs, output):
    return -output


class Negated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return -self.inner(inputs)


def assert_hook_and_swap_take_effect(model, block, name):
    def run():
        return logits(model, TOKENS, decoder_inputs=TOKENS)

    before = run()
    layer = block.get_submodule(name)
    with layer.register_forward_hook(negate_output):
        hooked = run()
    block.set_submodule(name, Negated(layer))
    swapped = run()
    block.set_submodule(name, layer)
    assert not torch.allclose(hooked, before, atol=1e-3), name
    torch.testing.assert_close(swapped, hooked)
    assert torch.equal(run(), before)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["qwen3", "nanochat", "bart"])
def test_a_hook_or_a_swap_of_any_linear_layer_or_norm_takes_effect(family, mode):
    if not linear.matmul_backend_available(MODES[mode].matmul):
        pytest.skip("this machine lacks that matmul backend")
    model = random_model(family, dropout=0).train(mode != "eval")
    model.set_kernels(MODES[mode])
    *_, block = model.blocks().values()
    for name in linears_and_norms(block):
        assert_hook_and_swap_take_effect(model, block, name)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["attention.key", "ffn_norm", *thorough("ffn.output")])
def test_a_hook_or_a_swap_takes_effect_after_compilation(name, graphs):
    model = random_model("llama")
    model.set_kernels(Kernels(compile=True))
    assert_hook_and_swap_take_effect(model, model.encoder.blocks[1], name)


@pytest.mark.integration
@pytest.mark.parametrize("lora", [None, 4])
def test_one_compiled_graph_serves_all_blocks(lora, graphs):
    arch = arch_of("qwen3", 4, 32, 96, 24, heads=4)
    if lora:
        arch = type(arch).parse(arch.settings() | {"lora": lora})
    model = build_initialized(arch, seed=0)
    model.set_kernels(Kernels(compile=True))
    model(BATCH)
    assert len(graphs) == 1


def test_parameter_groups_survive_a_swap_of_every_linear_layer():
    model = random_model("t5")
    before = {name: model.param_group(name, x) for name, x in model.named_parameters()}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):  # as torchao converts a model to float8
            swapped = nn.Linear(layer.in_features, layer.out_features, device="meta")
            swapped.weight, swapped.bias = layer.weight, layer.bias
            model.set_submodule(name, swapped)
    assert {name: model.param_group(name, x) for name, x in model.named_parameters()} == before
    assert before["encoder.blocks.0.attention.query.weight"] == ("hidden", 8**-0.5)


class OtherConfig(FeedForwardConfig): ...


class OtherFeedForward(FeedForward): ...


def test_the_layers_of_a_stack_may_differ(monkeypatch):
    monkeypatch.setitem(block_module.FFN_MODULES, OtherConfig, OtherFeedForward)
    config = arch_of("llama", 3, 32, 96, 24, heads=4).stack_config()
    block = config.blocks[0]
    attention = block.attention.replace(num_heads=2, num_kv_heads=1, head_dim=4, sliding_window=3)
    blocks = (
        replace(block, attention_norm=False),
        replace(block, attention=attention, rope_base=50.0),
        replace(block, ffn=OtherConfig(ffn_width=8)),
    )
    torch.manual_seed(0)
    stack = Transformer(replace(config, blocks=blocks))
    assert [type(x.ffn) for x in stack.blocks] == [FeedForward, FeedForward, OtherFeedForward]

    inputs = expected = torch.randn(2, 24, 32)
    for config_of_layer, layer in zip(blocks, stack.blocks, strict=True):
        alone = Transformer(replace(config, blocks=(config_of_layer,)))
        alone.blocks[0], alone.norm = layer, nn.Identity()
        expected = alone(expected, SequenceBatch(TOKENS))
    outputs = stack(inputs, SequenceBatch(TOKENS))
    assert torch.equal(outputs, stack.norm(expected))

    cache = [LayerCache(24) for _ in blocks]
    stack(inputs[:, :-1], SequenceBatch(TOKENS[:, :-1]), cache)
    visible = torch.ones(2, 1, 1, 24, dtype=torch.bool)
    last = SequenceBatch(TOKENS[:, -1:], positions=torch.tensor([[23]]), mask=visible)
    torch.testing.assert_close(stack(inputs[:, -1:], last, cache), outputs[:, -1:])


def test_tensor_parallelism_refuses_an_attention_module_that_does_not_name_its_layers():
    block = torch.nn.ModuleDict({"attention": torch.nn.MultiheadAttention(8, 2)})
    with pytest.raises(UserError, match="does not support tensor parallelism"):
        split_block(block, mesh=None)
