"""Compares the layers that `transformers` lacks with PyTorch's modules or with a formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers.activations import ACT2FN

from pretrainer.models.build import build_initialized
from pretrainer.nn.activations import ACTIVATIONS
from pretrainer.nn.dropout import dropout
from pretrainer.nn.positions import sinusoids
from pretrainer.nn.sequence_batch import SequenceBatch

from support import arch_of, logits, random_model

TOKENS = torch.randint(96, (2, 11), generator=torch.Generator().manual_seed(0))
SEQUENCES = SequenceBatch(TOKENS, torch.tensor([11, 6]))
CELLS = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}


def encoder(**settings):
    return random_model("plain", targets=("cls",), **settings).eval()


def assert_encodes(model, expected):
    torch.testing.assert_close(
        model.encode(SEQUENCES)[SEQUENCES.token_mask],
        expected[SEQUENCES.token_mask],
        rtol=1e-4,
        atol=1e-4,
    )


def stacked(layers, suffix=""):
    return {
        name.replace("l0", f"l{number}{suffix}"): weight
        for number, layer in enumerate(layers)
        for name, weight in layer.named_parameters()
    }


@pytest.mark.parametrize("name", ["gelu", "gelu_fast", "relu", "silu", "linear"])
def test_activations_match_transformers(name):
    inputs = torch.linspace(-5, 5, 101)
    torch.testing.assert_close(ACTIVATIONS[name](inputs), ACT2FN[name](inputs))


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_recurrent_encoders_match_pytorch_on_packed_sequences(name, bidirectional):
    model = encoder(encoder=name, bidirectional=bidirectional, embedding_width=12)
    reference = CELLS[name](
        12, 16 if bidirectional else 32, 2, batch_first=True, bidirectional=bidirectional
    )
    reference.load_state_dict(
        stacked(model.encoder.forwards) | stacked(model.encoder.backwards, "_reverse")
    )
    packed = pack_padded_sequence(model.embedding(SEQUENCES), SEQUENCES.lengths, batch_first=True)
    assert_encodes(model, pad_packed_sequence(reference(packed)[0], batch_first=True)[0])


@pytest.mark.parametrize("name", CELLS)
def test_forward_and_backward_stacks_are_joined_only_after_the_last_layer(name):
    model = encoder(encoder=f"bi{name}")
    ahead, behind = (CELLS[name](32, 16, 2) for _ in range(2))
    ahead.load_state_dict(stacked(model.encoder.forwards))
    behind.load_state_dict(stacked(model.encoder.backwards))
    expected = torch.zeros(2, 11, 32)
    for row, length in enumerate(SEQUENCES.lengths):
        inputs = model.embedding(SEQUENCES)[row, :length]
        expected[row, :length] = torch.cat(
            [ahead(inputs)[0], behind(inputs.flip(0))[0].flip(0)], -1
        )
    assert_encodes(model, expected)


def test_the_gated_cnn_is_a_causal_convolution():
    model = encoder(encoder="gatedcnn", layers=4, kernel_size=3, block_size=2, embedding_width=12)

    def layer(number, inputs):
        block = model.encoder.blocks[number]
        value, gate = (
            F.conv1d(F.pad(inputs, (2, 0)), part.weight.unflatten(1, (3, -1)).mT, part.bias)
            for part in (block.value, block.gate)
        )
        return value * gate.sigmoid()

    first = layer(0, model.embedding(SEQUENCES).mT)
    assert_encodes(model, layer(3, layer(2, layer(1, first)) + first).mT)


@pytest.mark.parametrize("position", ["pre", "post"])
def test_residual_attention_adds_the_previous_layers_scores(position):
    settings = {"residual_attention": True, "mask": "fully_visible", "norm_position": position}
    model = encoder(**settings, layers=3, share_layers=True)
    (block,), hidden, scores = model.encoder.blocks, model.embedding(SEQUENCES), 0
    attention, pre = block.attention, position == "pre"
    for _ in range(3):
        inputs = block.attention_norm(hidden) if pre else hidden
        parts = (attention.query, attention.key, attention.value)
        query, key, value = (x(inputs).unflatten(-1, (4, 8)).transpose(1, 2) for x in parts)
        scores = scores + query @ key.mT / math.sqrt(8)
        weights = scores.masked_fill(~SEQUENCES.token_mask[:, None, None], -math.inf).softmax(-1)
        hidden = hidden + attention.output((weights @ value).transpose(1, 2).flatten(2))
        hidden = hidden if pre else block.attention_norm(hidden)
        hidden = hidden + block.ffn.output(
            F.gelu(block.ffn.up(block.ffn_norm(hidden) if pre else hidden))
        )
        hidden = hidden if pre else block.ffn_norm(hidden)
    assert_encodes(model, model.encoder.norm(hidden))


def test_interleaved_sinusoids_start_at_position_two():
    angles = [(5 + 2) * 10_000 ** (-i / 15) for i in range(16)]
    expected = [wave(angle) for angle in angles for wave in (math.sin, math.cos)]
    torch.testing.assert_close(
        sinusoids(torch.tensor(5), 32, "interleaved"), torch.tensor(expected)
    )


@pytest.mark.parametrize(
    ("mask", "sees"),
    [
        ("fully_visible", lambda query, key: True),
        ("causal", lambda query, key: key <= query),
        ("prefix", lambda query, key: key <= query or key < 4),
    ],
)
def test_each_mask_shows_exactly_its_keys(mask, sees):
    model = encoder(mask=mask, layers=1)
    rows = SequenceBatch(
        TOKENS[:1], torch.tensor([9]), segments=(torch.arange(11) >= 4).long()[None]
    )
    inputs = model.embedding(rows).detach()
    jacobian = torch.autograd.functional.jacobian(lambda x: model.encoder(x, rows), inputs)
    seen = jacobian[0, :9, :, 0].abs().sum((1, 3)) > 0
    assert seen.tolist() == [
        [key < 9 and sees(query, key) for key in range(11)] for query in range(9)
    ]


@pytest.mark.parametrize("tied", [False, True])
def test_a_dual_model_reads_each_text_in_its_own_stream(tied):
    streams = {"tie_streams": True} if tied else {"stream_1": {"encoder": "gru", "pooling": "mean"}}
    model = random_model("bert", targets=("cls",), encoder="dual", **streams).eval()
    first = model.encode(SequenceBatch(TOKENS))[:, 0]
    second = model.encode(SequenceBatch(TOKENS.flip(1)), second=True)
    assert torch.equal(second, model.encode(SequenceBatch(TOKENS.flip(1)))) == tied
    second, head = second[:, 0] if tied else second.mean(1), model.heads["cls"]
    joined = torch.cat([first, second, (first - second).abs(), first * second], -1)
    expected = head.output(head.dense(joined).tanh())
    torch.testing.assert_close(logits(model, TOKENS, pair_inputs=TOKENS.flip(1)), expected)


def test_label_smoothing_shares_its_probability_among_the_other_tokens():
    model, labels = random_model("llama"), TOKENS.flip(1)
    targets = torch.full((2, 11, 96), 0.1 / 95).scatter(2, labels[..., None], 0.9)
    expected = -(targets * logits(model, TOKENS).log_softmax(-1)).sum()
    loss = model({"inputs": TOKENS, "labels": labels}, smoothing=0.1)["lm"].loss
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("family", ["bert", "albert", "modernbert"])
@pytest.mark.parametrize("width", [128, 768])
def test_a_new_masked_lm_initially_attends_to_both_neighbours(family, width):
    model = build_initialized(arch_of(family, 2, width, 96, 40, residual_attention=True), seed=0)
    scores = []
    model.encoder.blocks[0].register_forward_hook(lambda *args: scores.append(args[2][1]))
    model.encode(
        SequenceBatch(torch.randint(96, (8, 40), generator=torch.Generator().manual_seed(0)))
    )
    right, left = scores[0].softmax(-1).mean(0)[:2, 20]
    assert right[21:24].sum() > 0.25 and left[17:20].sum() > 0.25  # at random it would be 0.075


def test_dropout_is_independent_per_element_and_keeps_the_mean():
    torch.manual_seed(0)
    inputs = torch.ones(50_001, 5, requires_grad=True)
    outputs = dropout(inputs, 0.3)
    assert outputs.unique().tolist() == pytest.approx([0, 1 / 0.7], rel=1e-4)
    dropped = (outputs == 0).float()
    torch.testing.assert_close(dropped.mean(0), torch.full((5,), 0.3), rtol=0, atol=0.01)
    torch.testing.assert_close(dropped.T.corrcoef(), torch.eye(5), rtol=0, atol=0.02)
    assert torch.equal(torch.autograd.grad(outputs.sum(), inputs)[0], outputs)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_new_decoder_attends_to_the_matching_source_token(family):
    model = build_initialized(arch_of(family, 2, 128, 500, 32), seed=0)
    tokens = torch.randperm(500, generator=torch.Generator().manual_seed(0))[None, :32]
    cross, seen = model.decoder.blocks[0].cross, []
    cross.register_forward_pre_hook(lambda _, args: seen.extend([args[0], args[1].memory]))
    model({"inputs": tokens.flip(1), "decoder_inputs": tokens}, returns="logits")
    scores = cross.query(seen[0])[0] @ cross.key(seen[1])[0].T
    assert (scores.argmax(1) == torch.arange(32).flip(0)).float().mean() > 0.9
