"""Hooks, module swaps, new layer types, auxiliary losses and declared parameters take effect."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from pretrainer.core.errors import UserError
from pretrainer.models.build import build_initialized
from pretrainer.nn import block as block_module
from pretrainer.nn import linear
from pretrainer.nn.aux_loss import AuxLoss
from pretrainer.nn.block import FeedForward
from pretrainer.nn.config import FeedForwardConfig, Kernels
from pretrainer.nn.kernels import set_kernels
from pretrainer.nn.kv_cache import LayerCache
from pretrainer.nn.norm import LayerNorm, RmsNorm
from pretrainer.nn.param_spec import ParamSpec
from pretrainer.nn.sequence_batch import SequenceBatch
from pretrainer.nn.tensor_parallel import split_block
from pretrainer.nn.transformer import Transformer

from support import arch_of, logits, random_model, step_lines, thorough, train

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


class PenalizedConfig(FeedForwardConfig): ...


class Penalized(FeedForward):
    """Has a parameter that only its auxiliary loss gives a gradient."""

    def __init__(self, config):
        super().__init__(config)
        self.knob = nn.Parameter(torch.empty(1))
        self.param_specs["knob"] = ParamSpec("vector", lr_scale=3.0, constant=2.0)

    def forward(self, hidden):
        num_tokens = hidden.new_tensor(hidden.shape[:2].numel())
        penalty = AuxLoss(self.knob.square().sum() * num_tokens, num_tokens, coefficient=0.5)
        return super().forward(hidden), {"penalty": penalty}


def test_the_layers_of_a_stack_may_differ(monkeypatch):
    monkeypatch.setitem(block_module.FFN_MODULES, PenalizedConfig, Penalized)
    config = arch_of("llama", 3, 32, 96, 24, heads=4).stack_config()
    block = config.blocks[0]
    attention = block.attention.replace(num_heads=2, num_kv_heads=1, head_dim=4, sliding_window=3)
    blocks = (
        replace(block, attention_norm=False),
        replace(block, attention=attention, rope_base=50.0),
        replace(block, ffn=PenalizedConfig(ffn_width=8)),
    )
    torch.manual_seed(0)
    stack = Transformer(replace(config, blocks=blocks))
    assert [type(x.ffn) for x in stack.blocks] == [FeedForward, FeedForward, Penalized]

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


@pytest.mark.integration
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_an_auxiliary_loss_reaches_the_gradient_once(recompute, compiled, graphs, monkeypatch):
    monkeypatch.setitem(block_module.FFN_MODULES, FeedForwardConfig, Penalized)
    model = build_initialized(arch_of("llama", 2, 32, 96, 24, heads=4), seed=0)
    set_kernels(model, Kernels(recompute=recompute, compile=compiled))
    knob = model.encoder.blocks[0].ffn.knob
    assert model.param_group("encoder.blocks.0.ffn.knob", knob) == ("vector", 3.0)
    with model.aux_losses.added_to(torch.Tensor.backward, TOKENS.numel()) as backward:
        for row in range(2):
            backward(model({key: x[row : row + 1] for key, x in BATCH.items()})["lm"].loss)
        with model.aux_losses.paused():
            backward(model(BATCH)["lm"].loss * 0)
    assert knob.grad.item() == pytest.approx(0.5 * 2 * 2.0)
    loss_sum, num_tokens = model.aux_losses.totals["penalty"].tolist()
    assert (loss_sum / num_tokens, num_tokens) == (4.0, 2 * TOKENS.numel())


@pytest.mark.integration
def test_the_trainer_minimises_and_logs_an_auxiliary_loss(corpus, monkeypatch):
    monkeypatch.setitem(block_module.FFN_MODULES, FeedForwardConfig, Penalized)
    model = ["model.family=llama", "model.embedding_norm=true"]  # exported in the native format
    train(corpus, "run", *model, "train.steps=6", "train.activation_checkpointing=true")
    penalties = [line["penalty"] for line in step_lines(Path("run"))]
    assert penalties[0] == 4.0 and penalties[-1] < 4.0


def test_tensor_parallelism_refuses_an_attention_module_that_does_not_name_its_layers():
    block = torch.nn.ModuleDict({"attention": torch.nn.MultiheadAttention(8, 2)})
    with pytest.raises(UserError, match="does not support tensor parallelism"):
        split_block(block, mesh=None)
