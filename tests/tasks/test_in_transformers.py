"""Tests that a fine-tuned model gives the same predictions in `transformers`, from raw text."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import pretrainer

from support import final_weights, random_hf_model, refused, step_lines, succeed
from task_files import PROMPT, table, task_args, task_file

pytestmark = pytest.mark.integration

SHORT_RUN = ["train.steps=3", "optim.lr=0.003", "train.precision=fp32", "train.device=cpu"]
TEXTS = ["we saw a moth", "it was dull there then again in the old quarry"]


def tuned(task, base, kind, *extra):
    succeed(*task_args(task, "run", f"model.path={base}", *SHORT_RUN, *extra))
    model, loading = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        "run/model", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained("run/model")


def predicted(text, name="inputs.tsv", **options):
    Path(name).write_text(text)
    return pretrainer.predict("run", name, **options)["predictions"]


def base_of(family, word_pieces, tokenizer):
    causal = family in ("llama", "gpt2", "gpt_neox")
    sizes = {"distilbert": {"hidden_dim": 48}, "roberta": {"type_vocab_size": 1}}.get(family, {})
    if family == "mpnet":
        config = transformers.MPNetConfig(
            vocab_size=word_pieces.size, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        transformers.MPNetModel(config).save_pretrained("base")
        word_pieces.save(Path("base"))
    elif causal:
        random_hf_model(family, "base", tokenizer, "CausalLM", **sizes)
    else:
        random_hf_model(family, "base", word_pieces, "MaskedLM", **sizes)
    return "base"


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "modernbert", "llama", "gpt2", "distilbert", "mpnet", "gpt_neox"]
)
def test_pair_classification_matches_transformers(family, word_pieces, tokenizer):
    pairs = task_file("siamese")
    data = [f"data.train={pairs}", "data.valid=null"]
    base = base_of(family, word_pieces, tokenizer)
    model, encode = tuned("classifier", base, "SequenceClassification", *data)
    assert model.config.id2label == {0: "bad", 1: "good"}
    actual = predicted(table("text_a text_b", [TEXTS, TEXTS[:1] * 2]))
    expected = model(**encode(TEXTS[:1] * 2, TEXTS[::-1], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(
        torch.tensor([x["logits"] for x in actual]), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_the_pipeline_applies_the_right_activation_to_the_logits(task, bert):
    model, encode = tuned(task, bert, "SequenceClassification")
    run = transformers.pipeline("text-classification", model, tokenizer=encode, top_k=None)
    for actual, expected in zip(predicted(table("text_a", zip(TEXTS))), run(TEXTS), strict=True):
        scores = [x["score"] for x in sorted(expected, key=lambda x: x["label"])]
        assert actual.get("prob", [actual["label"]]) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("family", ["albert", "modernbert", "gpt2", "distilbert"])
def test_tagging_matches_transformers(family, word_pieces, tokenizer):
    model, encode = tuned("ner", base_of(family, word_pieces, tokenizer), "TokenClassification")
    inputs = encode(text := "we saw herons in the old quarry", return_tensors="pt")
    best = model(**inputs).logits[0].argmax(-1)
    starts = [text.index(word) for word in text.split()]
    tags = [model.config.id2label[int(best[inputs.char_to_token(x)])] for x in starts]
    assert predicted(text, "inputs.txt")[0]["tags"] == tags


@pytest.mark.parametrize("family", ["bert", "modernbert", "distilbert"])
def test_extractive_qa_matches_transformers(family, word_pieces, tokenizer):
    base = base_of(family, word_pieces, tokenizer)
    model, encode = tuned("extractive_qa", base, "QuestionAnswering")
    inputs = encode(*TEXTS, return_tensors="pt")
    output, inside = model(**inputs), [n for n, x in enumerate(inputs.sequence_ids()) if x == 1]
    spans = [(a, b) for a in inside for b in inside if a <= b]
    first, last = max(
        spans, key=lambda x: output.start_logits[0, x[0]] + output.end_logits[0, x[1]]
    )
    answer = TEXTS[1][inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]
    record = json.dumps({"question": TEXTS[0], "context": TEXTS[1]})
    assert predicted(record, "inputs.jsonl")[0]["answer"] == answer


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "distilbert"])
def test_multiple_choice_matches_transformers(family, word_pieces, tokenizer):
    model, encode = tuned(
        "multiple_choice", base_of(family, word_pieces, tokenizer), "MultipleChoice"
    )
    inputs = encode(["was it"] * 2, TEXTS, padding=True, return_tensors="pt")
    expected = model(**{key: x[None] for key, x in inputs.items()}).logits[0].tolist()
    actual = predicted(json.dumps({"question": "was it", "choices": TEXTS}), "inputs.jsonl")
    assert actual[0]["logits"] == pytest.approx(expected, abs=1e-5)


def test_a_prompt_needs_no_training_and_scores_only_its_answer_words(bert):
    Path("inputs.txt").write_text(TEXTS[0])
    stored = {"template": "[TEXT_A] it was [ANS]", "answer_words": {"good": "fine", "bad": "dull"}}
    Path("prompts.json").write_text(json.dumps({"mood": stored}))
    run = transformers.pipeline("fill-mask", str(bert), targets=["fine", "dull"])
    scores = {x["token_str"]: x["score"] for x in run(f"{TEXTS[0]} it was [MASK]")}
    for keys in (PROMPT, ["objective.prompt_path=prompts.json", "objective.prompt_id=mood"]):
        actual = succeed("predict", bert, "--data", "inputs.txt", "--objective", "prompt", *keys)
        assert actual["predictions"][0]["prob"][0] == pytest.approx(
            scores["fine"] / sum(scores.values())
        )
    args = task_args("prompt", "run", f"model.path={bert}", "objective.answer_words.bad=otters")
    assert "'otters' is not one token" in refused(*args)


def test_simcse_uses_the_published_loss_and_embed_uses_the_same_pooling(bert):
    pairs = [line.split("\t") for line in task_file("simcse").read_text().splitlines()[1:5]]
    keys = [
        "model.dropout=0",
        "data.shuffle=false",
        "train.batch_size=4",
        "objective.pooling=first",
    ]
    succeed(*task_args("simcse", "run", f"model.path={bert}", *SHORT_RUN, *keys))

    def vectors(folder, texts):
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(
            texts, padding=True, return_tensors="pt"
        )
        return transformers.AutoModel.from_pretrained(folder)(**inputs)[0][:, 0].detach()

    first, second = (vectors(bert, list(side)) for side in zip(*pairs, strict=True))
    logits = torch.cosine_similarity(first[:, None], second, dim=-1) / 0.05
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(4))
    assert step_lines(Path("run"))[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    actual = torch.tensor(pretrainer.embed("run", TEXTS)["embeddings"])
    expected = torch.nn.functional.normalize(vectors("run/model", TEXTS))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_soft_targets_mix_two_losses(bert):
    model, encode = tuned("classifier", bert, "SequenceClassification")
    Path("soft.tsv").write_text(
        table("label text_a logits", zip(("good", "bad"), TEXTS, ("0 2", "1 -1"), strict=True))
    )
    keys = ["objective.soft_targets=true", "objective.soft_alpha=0.3", "model.dropout=0"]
    args = task_args(
        "classifier", "soft", "model.path=run", *SHORT_RUN, *keys, "train.batch_size=2"
    )
    succeed(*args, "data.train=soft.tsv")
    output = model(**encode(TEXTS, padding=True, return_tensors="pt"), labels=torch.tensor([1, 0]))
    distance = (output.logits - torch.tensor([[0, 2], [1, -1]])).square().mean()
    expected = 0.3 * distance + 0.7 * output.loss
    assert step_lines(Path("soft"))[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert "train.tsv, line 2: objective.soft_targets needs 2 logits" in refused(*args, "out=other")


@pytest.mark.parametrize("task", ["classifier", "ner", "siamese", "multi_task", "extractive_qa"])
def test_lora_trains_the_adapters_and_the_new_head_alone(task, bert):
    lora = "model.lora={rank: 2, targets: [query]}"
    succeed(*task_args(task, "run", f"model.path={bert}", lora, *SHORT_RUN))
    state = load_file("run/checkpoints/step-3/optimizer.safetensors")
    trained_names = {key.partition("/")[0] for key in state if "/" in key}
    assert {"lora_A" in x or "lora_B" in x or x.startswith("heads.") for x in trained_names} == {
        True
    }
    assert any(name.startswith("heads.") for name in trained_names)
    embeddings = next(
        x for key, x in final_weights(Path("run")).items() if "word_emb" in key or "tokens" in key
    )
    assert torch.equal(
        embeddings, load_file(bert / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    )


def test_a_new_head_starts_from_the_stored_pooler(word_pieces):
    stored = random_hf_model("bert", "base", word_pieces, "PreTraining").bert
    stored.save_pretrained("bare")
    word_pieces.save(Path("bare"))
    for base in ("base", "bare"):
        succeed(
            *task_args(
                "classifier", f"{base}-run", f"model.path={base}", "train.steps=1", "optim.lr=1e-12"
            )
        )
        pooler = final_weights(Path(f"{base}-run"))["bert.pooler.dense.weight"]
        torch.testing.assert_close(pooler, stored.pooler.dense.weight.detach())


def test_a_new_regression_head_starts_at_the_mean_score_and_an_old_one_is_kept(bert):
    no_learning = ["train.steps=1", "optim.lr=1e-12"]
    succeed(*task_args("regression", "new", f"model.path={bert}", *no_learning))
    rows, scored = (
        Path(f"regression/{x}.tsv").read_text().splitlines()[1:] for x in ("train", "dev")
    )
    rows = [row for row in rows if row not in scored]  # such copies are not trained on
    new, mean = final_weights(Path("new")), sum(float(x.split()[0]) for x in rows) / len(rows)
    assert new["classifier.bias"].item() == pytest.approx(mean) and mean > 0.5
    assert new["classifier.weight"].std().item() == pytest.approx(0.02, rel=0.4)
    Path("other.tsv").write_text(table("label text_a", [(n + 50, "a cat") for n in range(40)]))
    others = ["data.train=other.tsv", "train.seed=1"]
    succeed(*task_args("regression", "old", "model.path=new", *others, *no_learning))
    torch.testing.assert_close(final_weights(Path("old")), new)


def test_a_new_multi_label_head_starts_at_the_label_frequencies(bert):
    rows = [("pet,wild" if n < 9 else "pet" if n < 89 else "wild", "a cat") for n in range(98)]
    Path("sets.tsv").write_text(table("label text_a", rows))
    no_learning = ["train.steps=1", "optim.lr=1e-12", "data.train=sets.tsv", "data.valid=null"]
    succeed("finetune", "multi_label", f"model.path={bert}", *no_learning, "out=run")
    probabilities = final_weights(Path("run"))["classifier.bias"].sigmoid()
    assert probabilities.tolist() == pytest.approx([0.9, 0.19])  # with add-one smoothing


def test_a_new_tagging_head_starts_at_the_tag_frequencies(bert):
    Path("tags.tsv").write_text(table("text_a label", [("we saw a moth", "O O O B-PET")] * 33))
    no_learning = ["train.steps=1", "optim.lr=1e-12", "data.train=tags.tsv", "data.valid=null"]
    succeed("finetune", "ner", f"model.path={bert}", *no_learning, "out=run")
    probabilities = final_weights(Path("run"))["classifier.bias"].softmax(0)
    assert probabilities.tolist() == pytest.approx([34 / 134, 100 / 134])  # with add-one smoothing


def test_one_encoder_initialises_both_encoders_of_a_siamese_model(bert):
    keys = ["model.encoder=dual", "model.tie_streams=false", "train.steps=1", "optim.lr=1e-12"]
    succeed(*task_args("siamese", "run", f"model.path={bert}", *keys))
    stored = load_file(bert / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    for stream in ("", "second."):
        torch.testing.assert_close(
            final_weights(Path("run"))[f"{stream}embedding.tokens.weight"], stored
        )


def test_a_transformers_classifier_is_scored_and_predicts(word_pieces):
    labels = {"id2label": {0: "bad", 1: "good"}, "label2id": {"bad": 0, "good": 1}}
    random_hf_model(
        "distilbert", "run", word_pieces, "SequenceClassification", hidden_dim=48, **labels
    )
    rows = [line.split("\t") for line in task_file("classifier").read_text().splitlines()[1:]]
    expected = transformers.pipeline("text-classification", "run")([text for _, text in rows])
    right = sum(x["label"] == label for x, (label, _) in zip(expected, rows, strict=True))
    assert succeed("eval", "run", "--data", task_file("classifier"))["acc"] == right / len(rows)
    actual = pretrainer.predict("run", task_file("classifier"))["predictions"]
    assert [x["score"] for x in actual] == pytest.approx([x["score"] for x in expected], abs=1e-5)
