"""Optimizers and learning-rate schedules, compared with their reference implementations."""

import json
from typing import get_args

import pytest
import torch
from transformers import optimization

from pretrainer.optim.adaptive import Adafactor
from pretrainer.optim.config import OptimConfig
from pretrainer.optim.muon import NEWTON_SCHULZ, Muon, orthogonalize
from pretrainer.optim.optimizer import OPTIMIZERS, Optimizer, Trainable
from pretrainer.optim.resolved_settings import OptimSettings
from pretrainer.optim.schedules import lr_multiplier
from pretrainer.training.planning.scaling_rules import auto_optim

from support import arch_of, shared


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16), (24, 16)])
@pytest.mark.parametrize("rank", [2, 16])
def test_orthogonalisation_applies_the_polynomial_to_each_singular_value(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for a, b, c in NEWTON_SCHULZ:
        values = a * values + b * values**3 + c * values**5
    actual = orthogonalize(matrix[None], torch.float32)[0]
    torch.testing.assert_close(actual, (left * values @ right).float(), rtol=0, atol=5e-3)


def test_muon_matches_pytorch():
    torch.manual_seed(0)
    start = [torch.randn(16, 48), torch.randn(16, 48), torch.randn(32, 32)]
    actual, expected = ([torch.nn.Parameter(w.clone()) for w in start] for _ in range(2))
    optimizers = [
        Muon(actual, lr=0.02, momentum=0.9, weight_decay=0.5),
        torch.optim.Muon(expected, 0.02, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for a, b in zip(actual, expected, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, a, b in zip(start, actual, expected, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # PyTorch's Muon rounds to bf16


def build(precision="fp32", name="muon", **more):
    torch.manual_seed(0)
    items = [
        Trainable("matrix", torch.nn.Parameter(torch.randn(8, 8)), "hidden"),
        Trainable("norm_weight", torch.nn.Parameter(torch.ones(8)), "vector"),
    ]
    settings = OptimSettings(name, 0.1, weight_decay=0.1, betas=(0.9, 0.95), momentum=0.9, **more)
    return [item.parameter for item in items], Optimizer(items, settings, precision)


def test_every_optimizer_of_the_config_has_a_builder():
    names, _ = get_args(OptimConfig.model_fields["name"].annotation)
    assert set(get_args(names)) == set(OPTIMIZERS)


def take_step(parameters, optimizer, factor=1.0):
    loss = sum(p.square().sum() for p in parameters)
    optimizer.backward(loss * factor)
    return optimizer.step(0.1, loss.detach())


@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    "keys", [{}, {"name": "adafactor"}, {"name": "adamw", "correct_bias": False}]
)
def test_a_step_with_non_finite_gradients_changes_nothing(factor, keys):
    parameters, optimizer = build(**keys)
    take_step(parameters, optimizer)
    before = [tensor.clone() for tensor in [*parameters, *optimizer.tensors().values()]]
    assert take_step(parameters, optimizer, factor)[1] == 1
    torch.testing.assert_close([*parameters, *optimizer.tensors().values()], before, rtol=0, atol=0)


def test_loss_scaling_does_not_change_the_step_and_backs_off_on_overflow():
    (plain, optimizer), (scaled, scaler) = build(), build("fp16")
    norms = take_step(plain, optimizer)[0], take_step(scaled, scaler)[0]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(plain, scaled)
    take_step(scaled, scaler, float("inf"))
    assert scaler.loss_scale == 2**15


def test_norm_weights_do_not_decay():
    (matrix, norm_weight), optimizer = build(name="adamw")
    before = matrix.detach().clone()
    take_step([matrix, norm_weight], optimizer, 0.0)
    torch.testing.assert_close([matrix, norm_weight], [before * 0.99, torch.ones(8)])


def resolved(**keys):
    return auto_optim(OptimConfig.parse(keys), arch_of("llama", 2, 32, 96, 8), 100).to_settings()


@pytest.mark.parametrize(
    ("name", "keys", "hf_options"),
    [
        *[(name, {}, {}) for name in ("linear", "cosine", "constant_with_warmup", "inverse_sqrt")],
        ("wsd", {}, {"num_decay_steps": 70, "decay_type": "linear"}),
        ("cosine_with_restarts", {"cycles": 3}, {"num_cycles": 3}),
        ("polynomial", {"power": 2}, {"power": 2}),
    ],
)
def test_schedules_follow_transformers(name, keys, hf_options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    known_as = "warmup_stable_decay" if name == "wsd" else name
    (expected,) = optimization.get_scheduler(known_as, optimizer, 10, 100, hf_options).lr_lambdas
    config = resolved(schedule=name, lr=1e-3, warmup=0.1, **keys)
    multipliers = [lr_multiplier(config, step, 100) for step in range(1, 101)]
    assert multipliers == pytest.approx([expected(done) for done in range(100)])


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd"])
def test_a_schedule_ends_on_its_floor(name):
    assert lr_multiplier(resolved(schedule=name, lr_floor=0.25), 101, 100) == pytest.approx(0.25)


def numerics():
    return json.loads(shared("fixtures/tencentpretrain/numerics.json").read_text())


def test_schedules_give_tencentpretrains_numbers():
    for case in numerics()["schedulers"]:
        assert len(case["multipliers"]) == 8
        for name, expected in case["multipliers"].items():
            warmup = 0 if name == "constant" else case["warmup"]
            steps = case["total_steps"]
            decay_keys = {"lr_decay": 0.5} if name == "tri_stage" else {}
            config = resolved(schedule=name, lr=case["learning_rate"], warmup=warmup, **decay_keys)
            multipliers = [lr_multiplier(config, step + 1, steps) for step in range(steps)]
            assert multipliers == pytest.approx(expected[:steps]), name


@pytest.mark.parametrize(
    ("run", "keys"),
    [
        ("adamw", {"name": "adamw", "correct_bias": False}),
        ("adamw_correct_bias", {"name": "adamw", "correct_bias": True}),
        ("adafactor", {"name": "adafactor"}),
    ],
)
def test_optimizers_give_tencentpretrains_numbers(run, keys):
    case = numerics()["optimizers"]
    weights = {k: torch.nn.Parameter(torch.tensor(v)) for k, v in case["initial"].items()}
    items = [Trainable(k, v, "hidden" if k == "matrix" else "vector") for k, v in weights.items()]
    optimizer = Optimizer(items, resolved(**keys, weight_decay=0.01, clip=None), "fp32")
    for grads, expected in zip(case["gradients"], case["runs"][run]["after_step"], strict=True):
        for name, weight in weights.items():
            weight.grad = torch.tensor(grads[name])
        optimizer.step(0.1, torch.zeros(()))
        expected = {name: torch.tensor(values) for name, values in expected.items()}
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5)


def test_adafactor_follows_transformers_on_a_tensor_of_three_axes():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(2, 3, 4)) for _ in range(2))
    reference = optimization.Adafactor([expected], 0.1, relative_step=False, scale_parameter=False)
    optimizer = Adafactor([actual], 0.1)
    for _ in range(4):
        actual.grad = torch.randn_like(actual)
        expected.grad = actual.grad.clone()
        optimizer.step()
        reference.step()
    torch.testing.assert_close(actual, expected)
