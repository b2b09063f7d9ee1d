"""Model options combine freely. A combination that leaks labels or cannot work is refused."""

import random
from pathlib import Path
from typing import get_args

import pytest
import torch

from pretrainer import UserError
from pretrainer.data.sampling.collate import collate
from pretrainer.models.build import build_initialized
from pretrainer.models.compose import compose
from pretrainer.models.config import ModelConfig
from pretrainer.models.families import FAMILIES, FAMILY_MODALITIES
from pretrainer.models.requirements import ModelRequirements
from pretrainer.nn.config import PREDICTIONS, Activation, Encoder, Kernels
from pretrainer.parallel.device import to_device

from support import (
    arch_of,
    assert_same_run,
    corpus_for,
    losses,
    randomized,
    refused,
    thorough,
    train,
    train_args,
)

SWITCHES = (
    *("embedding_norm", "scale_embeddings", "qk_norm", "attention_scale", "attention_bias"),
    *("residual_attention", "gated", "ffn_bias", "share_layers", "bidirectional"),
    *("share_embedding", "tie_embeddings", "head_bias"),
)
CHOICES = dict.fromkeys(SWITCHES, (False, True)) | {
    "family": [name for name in FAMILIES if name not in FAMILY_MODALITIES],
    "encoder": get_args(Encoder),
    "activation": get_args(Activation),
    "mask": ["causal", "fully_visible", "prefix"],
    "norm": ["normal", "t5", "rms", "plain_rms"],
    "norm_position": ["pre", "post"],
    "positions": [
        "none",
        "learned",
        "sinusoidal",
        "relative",
        "rotary",
        "alibi",
        ["learned", "alibi"],
    ],
    "pooling": ["first", "last", "mean", "max"],
    "embedding_width": [8],
    "head_width": [6],
    "kv_heads": [1],
    "segments": [0, 2],
}
REQUIREMENTS = {
    "lm": {"mask": "causal"},
    "bilm": {"heads": ("bilm",), "encoder": "bilstm"},
    "bert": {"heads": ("mlm", "sp"), "family": "bert", "mask": "fully_visible"},
    "cls_mlm": {"heads": ("mlm", "cls"), "family": "modernbert", "labels": ("a", "b")},
    "mt": {"decoder": True, "family": "t5", "mask": "fully_visible"},
}


def accepted_models(name, count):
    rng = random.Random(0)
    for _ in range(100_000):
        keys = {key: rng.choice(CHOICES[key]) for key in rng.sample(sorted(CHOICES), 6)}
        encoder = keys.get("encoder", REQUIREMENTS[name].get("encoder", "transformer"))
        attends = encoder == "transformer" or "decoder" in REQUIREMENTS[name]
        try:
            config = ModelConfig.parse(keys | {"heads": 2 if attends else "auto"})
            arch = compose(config, ModelRequirements(name, 40, 12, **REQUIREMENTS[name]), 2, 16)
        except UserError:
            continue
        yield keys, randomized(build_initialized(arch, 0))
        count -= 1
        if not count:
            return
    pytest.fail(f"{count} too few combinations are accepted")


def example(length, decoder):
    rows = torch.randint(40, (4, length), generator=torch.Generator().manual_seed(length)).numpy()
    arrays = {"inputs": rows[0], "labels": rows[1], "backward_labels": rows[2], "class": length % 2}
    if decoder:
        return arrays | {"inputs": rows[0, 2:], "decoder_inputs": rows[3]}
    return arrays | {"segments": rows[3] * 0}


@pytest.mark.integration
@pytest.mark.parametrize("count", [15, *thorough(40)])
@pytest.mark.parametrize("name", REQUIREMENTS)
def test_every_accepted_model_ignores_padding_uses_every_weight_and_leaks_no_labels(name, count):
    cpu, decoder = torch.device("cpu"), name == "mt"
    examples = [example(length, decoder) for length in (12, 5, 8)]
    batch = to_device(collate(examples), cpu)
    for keys, model in accepted_models(name, count):
        alone = [model(to_device(collate([x]), cpu)) for x in examples]
        model.set_kernels(Kernels(attention="eager", loss="chunked", recompute=True))
        together = model(batch)
        for head, score in together.items():
            expected = sum(scores[head].loss for scores in alone)
            torch.testing.assert_close(score.loss, expected, rtol=1e-4, atol=1e-4, msg=str(keys))
        sum(score.loss for score in together.values()).backward()
        assert [key for key, p in model.named_parameters() if p.grad is None] == [], keys
        read = "decoder_inputs" if decoder else "inputs"
        changed = batch | {
            read: batch[read].index_put(
                (torch.tensor(0), torch.tensor(6)), (batch[read][0, 6] + 1) % 40
            )
        }
        before, after = (model(x, returns="logits") for x in (batch, changed))
        for head in before.keys() & {*PREDICTIONS["lm"], *PREDICTIONS["bilm"]}:
            blind = slice(7, None) if head == "backward" else slice(6)
            assert torch.equal(before[head][0, blind], after[head][0, blind]), keys


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("lm", "model.mask=fully_visible", "model.mask: under fully_visible, lm would see its own"),
        ("lm", "model.mask=prefix", "would see its own targets"),
        ("lm", "model.encoder=bilstm", "see its own targets"),
        ("lm", "model.encoder=gru model.bidirectional=true", "see its own targets"),
        ("prefixlm", "model.mask=fully_visible", "Set model.mask=causal_with_prefix"),
        ("bilm", "model.encoder=transformer", "Set model.encoder to bilstm"),
        ("bilm", "model.encoder=lstm model.bidirectional=true", "from the second layer on"),
        ("bilm", "model.tie_embeddings=true", "model.embedding_width=16"),
        ("bert", "model.mask=causal", "cannot see the second text"),
        ("cls", "model.family=gpt2 model.pooling=first", "first token misses"),
        ("cls", "model.mask=prefix model.pooling=first", "first token misses"),
        ("cls", "model.encoder=dual", "compares two texts"),
        ("mlm", "model.encoder=dual", "which mlm does not give"),
        ("mlm", "model.decoder_layers=2", "mlm trains no decoder"),
        ("t5", "model.decoder_layers=0", "t5 needs a decoder"),
        ("lm", "model.encoder=lstm model.positions=rotary", "act inside attention"),
        ("lm", "model.encoder=gru model.heads=2", "model.heads: this has no effect"),
        ("lm", "model.kernel_size=3", "no effect without model.encoder=gatedcnn"),
        ("lm", "model.encoder=lstm data.isolate_documents=true", "carries its state"),
        ("lm", "model.mask=casual", "Did you mean causal?"),
    ],
)
def test_refusals_give_their_reason(name, args, expected):
    assert expected in refused(
        *train_args(corpus_for(name), "run", f"objective={name}", *args.split())
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    "args",
    [
        *(f"lm model.encoder={name}" for name in ("lstm", "gatedcnn")),
        *thorough("lm model.encoder=rnn", "lm model.encoder=gru"),
        *thorough("mlm model.encoder=gru model.bidirectional=true"),
        "mt model.encoder=bilstm",
        "cls model.encoder=dual model.stream_1.encoder=gatedcnn model.positions=alibi",
        "bilm model.encoder=bigru train.precision=bf16",
        "t5 train.precision=bf16 optim.name=adafactor",
    ],
)
def test_other_encoders_and_precisions_learn_and_resume(args):
    name, *args = args.split()
    corpus, args = corpus_for(name), [f"objective={name}", *args, "train.steps=40"]
    if "model.encoder=dual" in args:
        corpus.write_text(corpus.read_text().replace(": ", "\t"))
    train(corpus, "straight", *args)
    assert sum(losses(Path("straight"))[-8:]) < 0.9 * sum(losses(Path("straight"))[:8])
    train(corpus, "resumed", *args, "train.stop_at=30")
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, True),
        ("llama", {"mask": "causal_with_prefix"}, False),
        ("llama", {"targets": ("cls",)}, False),
        ("llama", {"encoder": "lstm", "mask": "fully_visible"}, True),  # an LSTM has no mask
        ("llama", {"encoder": "lstm", "bidirectional": True}, False),
        ("bert", {}, False),
        ("t5", {"mask": "causal"}, False),
    ],
)
def test_which_models_are_causal_language_models(family, changes, expected):
    assert arch_of(family, 2, 64, 96, 32).with_settings(**changes).is_causal_lm is expected
