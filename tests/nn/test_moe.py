"""The mixture-of-experts layer, its losses and its optimizer, against plain references."""

import pytest
import torch
import torch.nn.functional as F

from pretrainer.models.build import build_initialized
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn import block as block_module
from pretrainer.nn.config import Kernels
from pretrainer.nn.kernels import has_c_kernels, set_kernels
from pretrainer.nn.moe.grouping import group_by_expert
from pretrainer.optim.muon import Muon
from pretrainer.parallel.mesh import Mesh
from pretrainer.training.step.load_balancing import finish_balancing

from support import arch_of, random_model, randomized, thorough

TOKENS = torch.randint(96, (3, 20), generator=torch.Generator().manual_seed(0))
BATCH = {"inputs": TOKENS, "labels": TOKENS.roll(-1, 1)}


def every_expert_on_every_token(layer, hidden):
    """Compute the layer densely in float64, with a weight of 0 for the experts not chosen."""
    config, experts = layer.config, layer.experts
    hidden = hidden.double()
    probabilities = (hidden @ layer.router.weight.double().T).softmax(-1)
    ranks = probabilities.argsort(-1, descending=True).argsort(-1)
    weights = probabilities * (ranks < config.top_k)
    if config.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    matrices = (x.double().chunk(config.num_experts) for x in experts.parameters())
    outputs = [
        (F.silu(hidden @ gate.T) * (hidden @ up.T)) @ down.T
        for gate, up, down in zip(*matrices, strict=True)
    ]
    return (torch.stack(outputs, -1) * weights[..., None, :]).sum(-1)


@pytest.mark.parametrize("mode", ["plain", "native", "bf16"])
@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (1, {"experts": 16}),  # most experts get no token
        (700, {"experts": 4, "expert_width": 160}),  # the groups are padded
        (33, {"experts": 5, "active_experts": 5, "expert_width": 7}),
        (33, {"active_experts": 1}),
    ],
)
def test_outputs_and_gradients_match_a_dense_computation(length, settings, mode):
    layer = random_model("qwen3_moe", **settings).encoder.blocks[0].ffn
    if mode == "native":
        if not has_c_kernels():
            pytest.skip("this machine lacks the kernels in C")
        set_kernels(layer, Kernels(matmul="native", native=True))
    torch.manual_seed(0)
    hidden, direction = torch.randn(3, length, 32, requires_grad=True), torch.randn(3, length, 32)
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "bf16"):
        actual, _ = layer(hidden)
    results = [
        (x, *torch.autograd.grad((x * direction).sum(), [hidden, *layer.parameters()]))
        for x in (actual, every_expert_on_every_token(layer, hidden))
    ]
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() <= (0.03 if mode == "bf16" else 1e-5) * expected.norm()


def test_no_token_is_dropped_when_all_choose_one_expert():
    grouping = group_by_expert(torch.full((1000, 1), 2), num_experts=4)
    assert grouping.tokens[grouping.rows[:, 0]].tolist() == list(range(1000))
    assert grouping.ends[1] == 0 and grouping.rows.max() < grouping.ends[2] <= len(grouping.tokens)


def balanced_step(model, batches, speed=1.0):
    """Take the gradient of the auxiliary losses alone, and return the step's metrics."""
    with model.balancer.measuring():
        for batch in batches:
            states = model(batch, returns="states")["states"]
            (0 * states.sum() + model.balancer.take_loss()).backward()
    return finish_balancing(ParallelModel(model, Mesh(model.device)), 0, torch.tensor(speed))


def test_each_layer_is_balanced_by_its_loads_in_the_last_step_without_padding():
    model = random_model("olmoe", experts=4, load_balancing=0.5, router_z_loss=0.25)
    lengths = torch.tensor([20, 5, 11])
    batch, real = BATCH | {"inputs.lengths": lengths}, torch.arange(20) < lengths[:, None]
    metrics = balanced_step(model, [batch])
    model.zero_grad()
    rows = [{key: values[row : row + 1] for key, values in batch.items()} for row in range(3)]
    balanced_step(model, [*rows, BATCH | {"idle": torch.ones(1)}])

    logits = []
    routers = [block.ffn.router for block in model.encoder.blocks]
    for router in routers:
        router.register_forward_hook(lambda _, __, output: logits.append(output[real.flatten()]))
    model(batch)
    loads = [F.one_hot(x.topk(2).indices, 4).sum((0, 1)) * 4 / (2 * 36) for x in logits]
    balance = sum(load @ x.softmax(-1).mean(0) for load, x in zip(loads, logits, strict=True)) / 2
    z_loss = torch.cat(logits).logsumexp(-1).square().mean()
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(
        {
            "aux_loss": balance.item(),
            "router_z_loss": z_loss.item(),
            "expert_load_max": torch.cat(loads).max().item(),
            "expert_load_min": torch.cat(loads).min().item(),
        }
    )
    expected = torch.autograd.grad(
        36 * (0.5 * balance + 0.25 * z_loss), [x.weight for x in routers]
    )
    torch.testing.assert_close([x.weight.grad for x in routers], list(expected), atol=1e-4, rtol=0)


def test_a_skipped_step_leaves_the_loads_as_they_were():
    model = random_model("mixtral")
    assert balanced_step(model, [BATCH], speed=0.0)["expert_load_max"] > 1
    assert all(load.eq(1).all() for load in model.persistent_buffers().values())


@pytest.mark.parametrize(
    "kernels",
    [
        Kernels(recompute=True),
        Kernels(recompute="selective"),
        pytest.param(Kernels(compile=True), marks=pytest.mark.integration),
        *thorough(Kernels(compile=True, recompute="selective")),
    ],
)
def test_recomputed_and_compiled_blocks_give_the_same_step(kernels, monkeypatch):
    compile_ = torch.compile
    whole_graph = {"backend": "aot_eager", "fullgraph": True}
    monkeypatch.setattr(
        torch, "compile", lambda x, **options: compile_(x, **whole_graph, **options)
    )
    block_module._compiled_block.cache_clear()
    results = []
    for chosen in (Kernels(), kernels):
        model = random_model("qwen3_moe", dense_layers=[0]).train()
        model.set_kernels(chosen)
        metrics = [balanced_step(model, [BATCH]) for _ in range(2)]
        model(BATCH)["lm"].loss.backward()
        results.append((metrics, [weight.grad for weight in model.parameters()]))
    block_module._compiled_block.cache_clear()
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_muon_treats_each_expert_as_a_matrix_of_its_own():
    model = randomized(build_initialized(arch_of("mixtral", 1, 32, 96, 8, experts=3), seed=0))
    for item in ParallelModel(model, Mesh(model.device)).trainables():
        if ".experts." not in item.name:
            assert item.matrices == 1
            continue
        stacked = item.parameter
        apart = [matrix.detach().clone() for matrix in stacked.chunk(3)]
        optimizers = Muon([stacked], 0.1, matrices={stacked: item.matrices}), Muon(apart, 0.1)
        for _ in range(2):
            grads = [torch.randn_like(apart[0]) * scale for scale in (1, 100, 0)]
            stacked.grad = torch.cat(grads)
            for matrix, grad in zip(apart, grads, strict=True):
                matrix.grad = grad
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(stacked.detach(), torch.cat(apart))
