"""Teachers and students of many kinds, against the whole logits of `transformers`."""

import pytest
import torch
from teachers import plain_loss
from torch import nn

from pretrainer.data.sampling.collate import collate
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights, open_weights
from pretrainer.models.hf_wrapper.output_head import measure_output_head
from pretrainer.models.teacher import Teacher
from pretrainer.nn.config import Kernels
from pretrainer.nn.distillation_loss import SoftTargets
from pretrainer.parallel.device import autocast, to_device
from pretrainer.parallel.mesh import Mesh

from support import logits, random_hf_model, random_model, thorough

CPU = torch.device("cpu")
CLASSES = 90  # of the models' 96 rows
SETTINGS = {
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "gpt2": {"resid_pdrop": 0.5},
    "gptj": {"rotary_dim": 4},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 48},
    "mixtral": {"num_local_experts": 4},
}
each_class = pytest.mark.parametrize(
    "model_type",
    [
        *("gemma2", "granite", "gpt2"),
        *thorough("cohere", "phi", "gptj", "opt", "mamba", "mixtral", "nanochat", "bloom"),
    ],
)


def padded_batch():
    rows = [torch.randint(CLASSES, (n,), generator=torch.manual_seed(n)).numpy() for n in (13, 6)]
    return to_device(collate([{"inputs": x[:-1], "labels": x[1:]} for x in rows]), CPU)


def teacher_of(arch, read, precision="fp32"):
    return Teacher(arch, read, CLASSES, Mesh(CPU), precision, Kernels())


def computed(lazy):
    values = nn.functional.linear(lazy.hidden.float(), lazy.weight.float(), lazy.bias)
    return lazy.cap * (values / lazy.cap).tanh() if lazy.cap else values


@each_class
def test_a_class_teaches_and_learns_as_with_whole_logits(model_type):
    reference = random_hf_model(model_type, "model", **SETTINGS.get(model_type, {}))
    source, batch = find_model("model"), padded_batch()
    labels = batch["labels"].flatten()
    expected = reference(batch["inputs"]).logits.flatten(0, 1).detach()

    teacher = teacher_of(source.arch, open_weights(source)[1])
    lazy = teacher.logits(batch)
    torch.testing.assert_close(computed(lazy), expected[labels >= 0, :CLASSES])
    assert not any(x.requires_grad for x in teacher.model.parameters())

    student = load_weights(source)
    score = student(batch, targets=SoftTargets(lazy, 2.0, 0.25))["lm"]
    whole = student(batch, returns="logits")["lm"].flatten(0, 1)
    loss = plain_loss(whole, expected[:, :CLASSES], labels, 2.0, 0.25)[0]
    torch.testing.assert_close(score.loss, loss, rtol=1e-4, atol=1e-4)
    weights = [x for x in student.parameters() if x.requires_grad]
    gradients = (torch.autograd.grad(x, weights, allow_unused=True) for x in (score.loss, loss))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_the_output_layer_of_a_class_sees_one_token_of_each_row():
    random_hf_model("granite", "model")
    source, shapes = find_model("model"), []
    teacher = teacher_of(source.arch, open_weights(source)[1], "bf16")
    layer = teacher.model.output_head.layer
    layer.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    with autocast(CPU, "bf16"):
        teacher.logits(padded_batch())
    assert shapes == [(2, 1, 96)]
    assert {x.dtype for x in teacher.model.parameters() if x.ndim == 2} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("finish", "is_understood"),
    [
        (lambda x: 3 * x[..., :40] + torch.arange(40), True),
        (lambda x: x.masked_fill(torch.arange(50) < 9, -torch.inf), True),
        (lambda x: 30 * (x / 7.5).tanh(), True),
        (lambda x: x.log_softmax(-1), False),
        (lambda x: x.clamp(-10, 10), False),
        (lambda x: x * torch.arange(1, 51), False),
    ],
)
def test_what_follows_the_output_layer_is_reproduced_or_refused(finish, is_understood):
    layer, hidden = nn.Linear(8, 50), 9 * torch.randn(1, 4, 8)
    head = measure_output_head(layer, lambda: finish(layer(hidden)).detach())
    assert (head is not None) == is_understood
    if head:
        lazy, _ = head.lazy_logits(lambda: layer(hidden))
        expected = finish(layer(hidden))[0].log_softmax(1).exp()
        torch.testing.assert_close(computed(lazy).softmax(1), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("family", ["nanochat", "gpt2"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(family):
    model = random_model(family, dropout=0.5).eval()
    teacher = teacher_of(model.arch, model.checked_reader(model.weights()))
    tokens, places = torch.randint(CLASSES, (1, 12)), torch.arange(12)[None]
    lazy = teacher.logits({"inputs": tokens, "documents": places // 6, "positions": places % 6})
    alone = logits(model, tokens.view(2, 6)).flatten(0, 1)
    torch.testing.assert_close(computed(lazy), alone[:, :CLASSES], rtol=1e-4, atol=1e-5)
