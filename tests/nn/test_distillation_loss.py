"""The chunked distillation loss against `F.kl_div` on whole logits."""

import pytest
import torch
import torch.nn.functional as F
from teachers import plain_loss
from torch.utils._python_dispatch import TorchDispatchMode

from pretrainer.nn import distillation_loss, loss
from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.distillation_loss import LazyLogits, SoftTargets, distillation_score
from pretrainer.nn.kernels import has_c_kernels

from support import thorough, unavailable

KERNELS = {"eager": Kernels(), "c": Kernels(native=True), "compiled": Kernels(compile=True)}


@pytest.fixture(params=["eager", "c", *thorough("compiled")])
def kernels(request):
    if request.param == "c" and not has_c_kernels():
        unavailable("needs a C compiler")
    return KERNELS[request.param]


def random_logits(rows, features, classes, cap, trained=False):
    shapes = (rows, features), (classes, features), (classes,)
    return LazyLogits(*(torch.randn(x, requires_grad=trained) for x in shapes), cap)


def whole(logits):
    values = F.linear(logits.hidden.double(), logits.weight.double(), logits.bias.double())
    return logits.cap * (values / logits.cap).tanh() if logits.cap else values


@pytest.mark.parametrize(
    ("temperature", "label_weight", "caps", "classes"),
    [(1.0, 0.0, (None, None), 37), (2.5, 0.3, (5.0, 9.0), 37), (0.5, 0.6, (None, 4.0), 70)],
)
def test_the_value_and_the_gradients_match_float64(
    kernels, temperature, label_weight, caps, classes, monkeypatch
):
    """The models differ in width, and a GPU's matmul has several chunks and padded columns."""
    monkeypatch.setattr(loss, "matmul_rows", lambda *_: 10)
    monkeypatch.setattr(distillation_loss, "chunk_rows", lambda _: 5)
    monkeypatch.setattr(loss, "_aligned_matrix", lambda x, _: F.pad(x, (0, 0, 0, 3)))
    torch.manual_seed(0)
    student = random_logits(33, 8, classes, caps[0], trained=True)
    teacher = random_logits(33, 12, 37, caps[1])
    labels = torch.randint(37, (33,))
    labels[:9] = whole(student)[:9].argmax(1).clamp(max=36)
    labels[::4] = IGNORE
    targets = SoftTargets(teacher, temperature, label_weight)
    score = distillation_score(student, labels, targets, kernels, fixed_rows=False)

    expected = plain_loss(whole(student), whole(teacher), labels, temperature, label_weight)
    actual = score.loss, score.cross_entropy, score.kl
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0, check_dtype=False)
    assert score.correct == (whole(student).argmax(1) == labels).sum() > 0
    tensors = student.hidden, student.weight, student.bias
    gradients = [torch.autograd.grad(x / 7, tensors) for x in (score.loss, expected[0])]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_bf16_and_extreme_logits_stay_finite_and_close(kernels):
    torch.manual_seed(0)
    student, teacher = random_logits(20, 8, 50, None, trained=True), random_logits(20, 8, 50, None)
    teacher.bias[:5] = -1e4
    student.bias.data[5] = 300
    labels = torch.randint(50, (20,))
    with torch.autocast("cpu", torch.bfloat16):
        score = distillation_score(student, labels, SoftTargets(teacher, 1, 0.1), kernels, True)
    expected = plain_loss(whole(student), whole(teacher), labels, 1, 0.1)[0]
    assert score.loss.item() == pytest.approx(expected.item(), rel=1e-3)
    actual, wanted = (torch.autograd.grad(x, student.weight)[0] for x in (score.loss, expected))
    assert (actual - wanted).norm() < 0.02 * wanted.norm()


def test_no_tensor_is_larger_than_a_chunk_of_logits(monkeypatch):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 256 * 500)
    student, teacher = (random_logits(2048, 8, 500, 5.0, trained) for trained in (True, False))
    labels = torch.randint(500, (2048,))
    with Sizes():
        targets = SoftTargets(teacher, 2.0, 0.5)
        distillation_score(student, labels, targets, Kernels(), True).loss.backward()
    assert max(sizes) == 256 * 500
