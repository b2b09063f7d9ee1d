"""Import and export of encoders, encoder-decoders and BLOOM, compared with `transformers`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights, open_weights
from pretrainer.model_io.save.export import export_model
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.train import TEMPLATE_ROLES, train_tokenizer

from support import (
    ENCODERS,
    SEQ2SEQ,
    command,
    corpus_for,
    hub_model,
    logits,
    losses,
    random_model,
    stories,
    succeed,
    thorough,
    train,
    train_args,
)

TOKENS = torch.randint(8, 96, (2, 20), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([20, 13])
NOT_PADDING = torch.arange(20) < LENGTHS[:, None]
BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 40,
}
T5 = {
    "d_model": 32,
    "d_kv": 6,
    "d_ff": 40,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 4,
}
BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1} | {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in (("attention_heads", 4), ("ffn_dim", 40))
}
MODERN = BERT | {
    "local_attention": 8,
    **{f"{x}_token_id": 1 for x in ("pad", "bos", "eos", "cls", "sep")},
}


@pytest.fixture(scope="module")
def tokenizer_with_cls():
    return train_tokenizer(stories(50), "bpe", 300, ["mask", *TEMPLATE_ROLES])


def load_reference(folder):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    return model.eval(), report


@torch.no_grad()
def assert_same_logits(native, reference, head=None, tolerance=2e-4):
    arch, given, more = native.arch, {}, {"inputs.lengths": LENGTHS}
    if arch.decoder_layers:
        given["decoder_input_ids"] = more["decoder_inputs"] = TOKENS.flip(0)
    if arch.embedding.segments > 1:
        given["token_type_ids"] = more["segments"] = (TOKENS > 50).long()
    outputs = reference(input_ids=TOKENS, attention_mask=NOT_PADDING.long(), **given)
    actual, expected = (
        logits(native.eval(), TOKENS, head, **more),
        outputs[1 if head == "sp" else 0],
    )
    if actual.ndim == 3:
        actual, expected = actual[NOT_PADDING], expected[NOT_PADDING]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in ["bloom", *ENCODERS, *SEQ2SEQ]],
        *[(family, {"targets": ("cls",)}) for family in ENCODERS],
        *[
            (family, {"tie_embeddings": False})
            for family in ("bert", "roberta", "modernbert", "t5")
        ],
        ("bert", {"targets": ("mlm", "sp")}),
        ("albert", {"targets": ("mlm", "sp"), "embedding_width": 16}),
        ("bloom", {"heads": 6, "width": 36}),
        ("bart", {"decoder_layers": 1, "dropout": 0.1}),
    ],
    ids=str,
)
@pytest.mark.integration
def test_an_export_matches_transformers_and_imports_back_unchanged(
    family, settings, tokenizer_with_cls
):
    model = random_model(family, vocab_size=300, **settings)
    assert export_model(model, Processor(tokenizer_with_cls), Path("out"), {}) is not None
    reference, report = load_reference("out")
    assert not any(report.values())
    for head in model.arch.head.kinds:
        assert_same_logits(model, reference, head)
    back = load_weights(find_model("out"))
    assert back.arch == model.arch
    torch.testing.assert_close(back.weights(), model.weights(), rtol=0, atol=0)
    meta_model, read = open_weights(replace(find_model("out"), checked=False))  # block by block
    assert (
        export_model(meta_model, Processor(tokenizer_with_cls), Path("again"), {}, read=read) < 1e-4
    )
    assert all(weight.is_meta for weight in meta_model.weights().values())
    assert (
        Path("again/model.safetensors").read_bytes() == Path("out/model.safetensors").read_bytes()
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(f"{x}ForMaskedLM", BERT) for x in ("Bert", "Roberta", "XLMRoberta", "Albert")],
        *[(f"{x}ForSequenceClassification", BERT) for x in ("Bert", "Roberta", "Albert")],
        ("BertForPreTraining", BERT | {"hidden_act": "relu"}),
        ("AlbertForPreTraining", BERT | {"embedding_size": 16}),
        ("ModernBertForMaskedLM", MODERN),
        ("ModernBertForSequenceClassification", MODERN),
        ("T5ForConditionalGeneration", T5 | {"relative_attention_num_buckets": 8}),
        (
            "T5ForConditionalGeneration",
            T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        ),
        ("BartForConditionalGeneration", BART),
        ("PegasusForConditionalGeneration", BART | {"scale_embedding": True}),
        ("BloomForCausalLM", {"hidden_size": 36, "n_head": 6}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_imported_model_matches_transformers(name, settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    reference = model_class(model_class.config_class(vocab_size=96, **settings)).eval()
    for parameter in reference.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    reference.save_pretrained("hf_model")
    native = load_weights(find_model("hf_model"))
    for head in native.arch.head.kinds:
        assert_same_logits(native, reference, head)
    assert len(native.arch.head.kinds) == (2 if "PreTraining" in name else 1)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[("mlm", "ModernBertForMaskedLM"), ("bert", "BertForPreTraining")],
        *[("albert", "AlbertForPreTraining"), ("t5", "T5ForConditionalGeneration")],
        *[("bart", "BartForConditionalGeneration"), ("gsg", "PegasusForConditionalGeneration")],
        *[("cls", "ModernBertForSequenceClassification")],
    ],
)
def test_defaults_load_in_transformers_and_the_cards_example_runs(name, expected, capsys):
    train(corpus_for(name), "run", f"objective={name}", "train.steps=3")
    model, report = load_reference("run/model")
    assert type(model).__name__ == expected and not any(report.values())
    card = Path("run/model/README.md").read_text()
    exec(
        re.search(r"```python\n(.*?)```", card, re.S)[1].replace("path/to/this/folder", "run/model")
    )
    assert capsys.readouterr().out


@pytest.mark.integration
def test_bert_without_segments_has_no_transformers_class():
    args = ["objective=mlm", "model.family=bert", "model.segments=0", "train.steps=1"]
    result = command(*train_args(corpus_for("mlm"), "run", *args))
    assert result.status == 0 and "no class for bert without segments" in result.err


@pytest.mark.integration
def test_a_model_without_a_transformers_class_warns_and_loads_natively():
    args = ["model.family=bert", "model.residual_attention=true", "objective=mlm", "train.steps=3"]
    result = command("train", f"data.train={corpus_for('mlm')}", "out=run", *args)
    assert "no class for bert with this model.residual_attention" in result.err
    native, stored = (load_weights(find_model(x)) for x in ("run/model", "run/checkpoints/step-3"))
    assert torch.equal(logits(native, TOKENS), logits(stored, TOKENS))
    with pytest.raises(ValueError, match="model_type"):
        transformers.AutoModel.from_pretrained("run/model")


@pytest.mark.integration
def test_a_new_objective_keeps_the_body_and_gets_a_new_head():
    train(corpus_for("bert"), "base", "objective=bert", "train.steps=20")
    args = [f"data.train={corpus_for('cls')}", "model.path=base", "objective=cls", "out=run"]
    log = command("train", *args, "train.steps=1", "optim.lr=1e-9").err
    assert "no cls head" in log and "The mlm head of" in log and "The sp head of" in log
    before, after = (load_reference(f"{run}/model")[0].bert.state_dict() for run in ("base", "run"))
    torch.testing.assert_close(after, before)


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        *thorough("google-bert/bert-base-uncased", "FacebookAI/roberta-base"),
        *thorough("openai-community/gpt2", "google/flan-t5-small"),
    ],
)
def test_real_weights_survive_import_and_export(name):
    folder = hub_model(name)
    reference = load_reference(folder)[0]
    assert_same_logits(load_weights(find_model(name)), reference, tolerance=2e-3)
    succeed("export", name, "out")
    back, report = load_reference("out")
    assert not report["missing_keys"]
    given = {"decoder_input_ids": TOKENS} if reference.config.is_encoder_decoder else {}
    with torch.no_grad():
        torch.testing.assert_close(back(TOKENS, **given)[0], reference(TOKENS, **given)[0])
    texts = stories(2)
    native, original = (transformers.AutoTokenizer.from_pretrained(x) for x in ("out", folder))
    assert native(*texts)["input_ids"] == original(*texts)["input_ids"]


@pytest.mark.thorough
def test_real_t5_starts_training_at_the_loss_that_transformers_gives(corpus):
    name = "google-t5/t5-small"
    reference = load_reference(hub_model(name))[0]
    args = [f"data.train={corpus}", f"model.path={name}", "objective=t5", "model.dropout=0"]
    args += ["train.batch_size=1", "train.steps=1", "train.precision=fp32"]
    (example,) = succeed("preview", *args, "--count", 1)["examples"]
    succeed("train", *args, "out=run")
    inputs, labels = (torch.tensor([example[key]]) for key in ("inputs", "labels"))
    assert labels[0, 0] == 32099  # T5's sentinel ids count down
    assert losses(Path("run")) == pytest.approx(
        [reference(inputs, labels=labels).loss.item()], 1e-4
    )


@pytest.mark.integration
@pytest.mark.parametrize("family", ["t5", "bart", *thorough("t5-v1_1", "pegasus")])
def test_seq2seq_eval_loss_matches_transformers(family):
    train(corpus_for("mt"), "run", "objective=mt", f"model.family={family}", "train.steps=20")
    Path("one.tsv").write_text("A heron counts the tide\ttide the counts heron A")
    source, target = Path("one.tsv").read_text().split("\t")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    loss = load_reference("run/model")[0](
        **tokenizer(source, text_target=target, return_tensors="pt")
    ).loss
    assert succeed("eval", "run", "--data", "one.tsv")["loss"] == pytest.approx(loss.item(), 1e-4)
    assert succeed("export", "run", "half", "--dtype", "bf16")["logit_difference"] < 1e-3


@pytest.mark.integration
@pytest.mark.parametrize("tied", [False, True])
def test_pretrained_embeddings_of_the_usual_scale_train_at_the_base_lr(tied, tokenizer_with_cls):
    config = transformers.BertConfig(vocab_size=300, tie_word_embeddings=tied, **BERT)
    (base := transformers.BertForMaskedLM(config)).save_pretrained("base")
    tokenizer_with_cls.save(Path("base"))
    args = [f"data.train={corpus_for('cls')}", "model.path=base", "out=run", "train.steps=2"]
    assert "Set objective=mlm" in command("train", *args).err
    succeed("train", *args, "objective=cls", "optim.lr=1e-4")
    before, after = (
        x.get_input_embeddings().weight for x in (base, load_reference("run/model")[0])
    )
    assert 2e-5 < (after - before).abs().max().item() < 2.1e-4
