import pytest
import torch
from transformers import optimization

from pretrainer.optim.config import OptimConfig
from pretrainer.optim.muon import NEWTON_SCHULZ, Muon, orthogonalize
from pretrainer.optim.optimizer import Optimizer, Trainable
from pretrainer.optim.schedules import multiplier


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16), (24, 16)])
@pytest.mark.parametrize("rank", [2, 16])
def test_orthogonalisation_applies_the_polynomial_to_each_singular_value(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for a, b, c in NEWTON_SCHULZ:
        values = a * values + b * values**3 + c * values**5
    ours = orthogonalize(matrix[None], torch.float32)[0]
    torch.testing.assert_close(ours, (left * values @ right).float(), rtol=0, atol=5e-3)


def test_muon_follows_pytorchs():
    torch.manual_seed(0)
    start = [torch.randn(16, 48), torch.randn(16, 48), torch.randn(32, 32)]
    ours, theirs = ([torch.nn.Parameter(w.clone()) for w in start] for _ in range(2))
    optimizers = [
        Muon(ours, lr=0.02, momentum=0.9, weight_decay=0.5),
        torch.optim.Muon(theirs, 0.02, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, a, b in zip(start, ours, theirs, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()  # PyTorch's rounds to bf16


def build(precision="fp32", name="muon"):
    torch.manual_seed(0)
    items = [
        Trainable("matrix", torch.nn.Parameter(torch.randn(8, 8)), "hidden"),
        Trainable("gain", torch.nn.Parameter(torch.ones(8)), "vector"),
    ]
    config = OptimConfig(name=name, lr=0.1, weight_decay=0.1, betas=(0.9, 0.95), momentum=0.9)
    config = config.replace(eps=1e-8)
    return [item.parameter for item in items], Optimizer(items, config, precision)


def take_step(parameters, optimizer, factor=1.0):
    loss = sum(p.square().sum() for p in parameters)
    optimizer.backward(loss * factor)
    return optimizer.step(0.1, loss.detach())


@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_an_update_that_is_not_finite_changes_nothing(factor):
    parameters, optimizer = build()
    take_step(parameters, optimizer)
    before = [tensor.clone() for tensor in [*parameters, *optimizer.tensors().values()]]
    assert take_step(parameters, optimizer, factor)[1] == 1
    torch.testing.assert_close([*parameters, *optimizer.tensors().values()], before, rtol=0, atol=0)


def test_loss_scaling_is_invisible_and_backs_off():
    (plain, optimizer), (scaled, scaler) = build(), build("fp16")
    norms = take_step(plain, optimizer)[0], take_step(scaled, scaler)[0]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(plain, scaled)
    take_step(scaled, scaler, float("inf"))
    assert scaler.loss_scale == 2**15


def test_gains_do_not_decay():
    (matrix, gain), optimizer = build(name="adamw")
    before = matrix.detach().clone()
    take_step([matrix, gain], optimizer, 0.0)
    torch.testing.assert_close([matrix, gain], [before * 0.99, torch.ones(8)])


@pytest.mark.parametrize("name", ["linear", "cosine", "wsd"])
def test_schedules_follow_transformers(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    if name == "wsd":
        theirs = optimization.get_wsd_schedule(optimizer, 10, 70, 100, decay_type="linear")
    else:
        theirs = optimization.get_scheduler(name, optimizer, 10, 100)
    # Theirs spends its first step at rate 0; ours is at the peak on the last step of warm-up.
    expected = [theirs.lr_lambdas[0](step) for step in [*range(1, 11), *range(10, 100)]]
    ours = [multiplier(name, step, 100, 0.1, 0.7, 0.0) for step in range(1, 101)]
    assert ours == pytest.approx(expected)
    assert multiplier(name, 100, 100, 0.1, 0.7, 0.25) == pytest.approx(0.25, abs=0.02)
