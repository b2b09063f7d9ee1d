"""A fine-tuned model gives our answers in plain `transformers`, from the raw text."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import pretrainer

from support import final_weights, refused, step_lines, succeed, their_model
from task_files import PROMPT, table, task_file, task_words

BRIEFLY = ["train.steps=3", "optim.lr=0.003", "train.precision=fp32", "train.device=cpu"]
TEXTS = ["we saw a moth", "it was dull there then again in the old quarry"]


def tuned(task, base, kind, *extra):
    succeed(*task_words(task, "run", f"model.path={base}", *BRIEFLY, *extra))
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
    kind = "CausalLM" if causal else "" if family == "mpnet" else "MaskedLM"
    if not kind:
        config = transformers.MPNetConfig(
            vocab_size=word_pieces.size, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        transformers.MPNetModel(config).save_pretrained("base")
        word_pieces.save(Path("base"))
    else:
        their_model(family, "base", tokenizer if causal else word_pieces, kind, **sizes)
    return "base"


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "modernbert", "llama", "gpt2", "distilbert", "mpnet", "gpt_neox"]
)
def test_a_classifier_of_pairs(family, word_pieces, tokenizer):
    pairs = task_file("siamese")
    data = [f"data.train={pairs}", "data.valid=null"]
    base = base_of(family, word_pieces, tokenizer)
    model, encode = tuned("classifier", base, "SequenceClassification", *data)
    assert model.config.id2label == {0: "bad", 1: "good"}
    ours = predicted(table("text_a text_b", [TEXTS, TEXTS[:1] * 2]))
    theirs = model(**encode(TEXTS[:1] * 2, TEXTS[::-1], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(torch.tensor([x["logits"] for x in ours]), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_the_pipeline_knows_what_the_logits_mean(task, bert):
    model, encode = tuned(task, bert, "SequenceClassification")
    run = transformers.pipeline("text-classification", model, tokenizer=encode, top_k=None)
    for ours, theirs in zip(predicted(table("text_a", zip(TEXTS))), run(TEXTS), strict=True):
        scores = [x["score"] for x in sorted(theirs, key=lambda x: x["label"])]
        assert ours.get("prob", [ours["label"]]) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("family", ["albert", "modernbert", "gpt2", "distilbert"])
def test_a_tagger(family, word_pieces, tokenizer):
    model, encode = tuned("ner", base_of(family, word_pieces, tokenizer), "TokenClassification")
    inputs = encode(text := "we saw herons in the old quarry", return_tensors="pt")
    best = model(**inputs).logits[0].argmax(-1)
    starts = [text.index(word) for word in text.split()]
    tags = [model.config.id2label[int(best[inputs.char_to_token(x)])] for x in starts]
    assert predicted(text, "inputs.txt")[0]["tags"] == tags


@pytest.mark.parametrize("family", ["bert", "modernbert", "distilbert"])
def test_an_answer_from_a_passage(family, word_pieces, tokenizer):
    base = base_of(family, word_pieces, tokenizer)
    model, encode = tuned("extractive_qa", base, "QuestionAnswering")
    inputs = encode(*TEXTS, return_tensors="pt")
    found, inside = model(**inputs), [n for n, x in enumerate(inputs.sequence_ids()) if x == 1]
    spans = [(a, b) for a in inside for b in inside if a <= b]
    first, last = max(spans, key=lambda x: found.start_logits[0, x[0]] + found.end_logits[0, x[1]])
    answer = TEXTS[1][inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]
    record = json.dumps({"question": TEXTS[0], "context": TEXTS[1]})
    assert predicted(record, "inputs.jsonl")[0]["answer"] == answer


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "distilbert"])
def test_multiple_choice(family, word_pieces, tokenizer):
    model, encode = tuned(
        "multiple_choice", base_of(family, word_pieces, tokenizer), "MultipleChoice"
    )
    inputs = encode(["was it"] * 2, TEXTS, padding=True, return_tensors="pt")
    theirs = model(**{key: x[None] for key, x in inputs.items()}).logits[0].tolist()
    ours = predicted(json.dumps({"question": "was it", "choices": TEXTS}), "inputs.jsonl")
    assert ours[0]["logits"] == pytest.approx(theirs, abs=1e-5)


def test_a_prompt_needs_no_training_and_scores_only_its_answer_words(bert):
    Path("inputs.txt").write_text(TEXTS[0])
    stored = {"template": "[TEXT_A] it was [ANS]", "answer_words": {"good": "fine", "bad": "dull"}}
    Path("prompts.json").write_text(json.dumps({"mood": stored}))
    run = transformers.pipeline("fill-mask", str(bert), targets=["fine", "dull"])
    scores = {x["token_str"]: x["score"] for x in run(f"{TEXTS[0]} it was [MASK]")}
    for keys in (PROMPT, ["objective.prompt_path=prompts.json", "objective.prompt_id=mood"]):
        ours = succeed("predict", bert, "--data", "inputs.txt", "--objective", "prompt", *keys)
        assert ours["predictions"][0]["prob"][0] == pytest.approx(
            scores["fine"] / sum(scores.values())
        )
    words = task_words("prompt", "run", f"model.path={bert}", "objective.answer_words.bad=otters")
    assert "'otters' is not one token" in refused(*words)


def test_simcse_is_the_papers_loss_and_embeds_as_it_was_trained(bert):
    pairs = [line.split("\t") for line in task_file("simcse").read_text().splitlines()[1:5]]
    keys = [
        "model.dropout=0",
        "data.shuffle=false",
        "train.batch_size=4",
        "objective.pooling=first",
    ]
    succeed(*task_words("simcse", "run", f"model.path={bert}", *BRIEFLY, *keys))

    def vectors(folder, texts):
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(
            texts, padding=True, return_tensors="pt"
        )
        return transformers.AutoModel.from_pretrained(folder)(**inputs)[0][:, 0].detach()

    first, second = (vectors(bert, list(side)) for side in zip(*pairs, strict=True))
    logits = torch.cosine_similarity(first[:, None], second, dim=-1) / 0.05
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(4))
    assert step_lines(Path("run"))[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    ours = torch.tensor(pretrainer.embed("run", TEXTS)["embeddings"])
    torch.testing.assert_close(ours, vectors("run/model", TEXTS), atol=1e-4, rtol=0)


def test_soft_targets_mix_two_losses(bert):
    model, encode = tuned("classifier", bert, "SequenceClassification")
    Path("soft.tsv").write_text(
        table("label text_a logits", zip(("good", "bad"), TEXTS, ("0 2", "1 -1"), strict=True))
    )
    keys = ["objective.soft_targets=true", "objective.soft_alpha=0.3", "model.dropout=0"]
    words = task_words(
        "classifier", "soft", "model.path=run", *BRIEFLY, *keys, "train.batch_size=2"
    )
    succeed(*words, "data.train=soft.tsv")
    found = model(**encode(TEXTS, padding=True, return_tensors="pt"), labels=torch.tensor([1, 0]))
    distance = (found.logits - torch.tensor([[0, 2], [1, -1]])).square().mean()
    expected = 0.3 * distance + 0.7 * found.loss
    assert step_lines(Path("soft"))[0]["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert "train.tsv, line 2: objective.soft_targets needs 2 logits" in refused(
        *words, "out=other"
    )


@pytest.mark.parametrize("task", ["classifier", "ner", "siamese", "multi_task", "extractive_qa"])
def test_lora_trains_the_adapters_and_the_new_head_alone(task, bert):
    lora = "model.lora={rank: 2, targets: [query]}"
    succeed(*task_words(task, "run", f"model.path={bert}", lora, *BRIEFLY))
    state = load_file("run/checkpoints/step-3/optimizer.safetensors")
    learnt = {key.partition("/")[0] for key in state if "/" in key}
    assert {"lora_A" in x or "lora_B" in x or x.startswith("heads.") for x in learnt} == {True}
    assert any(name.startswith("heads.") for name in learnt)
    table = next(
        x for key, x in final_weights(Path("run")).items() if "word_emb" in key or "tokens" in key
    )
    assert torch.equal(
        table, load_file(bert / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    )


def test_a_new_head_starts_from_the_stored_pooler(word_pieces):
    stored = their_model("bert", "base", word_pieces, "PreTraining").bert
    stored.save_pretrained("bare")
    word_pieces.save(Path("bare"))
    for base in ("base", "bare"):
        succeed(
            *task_words(
                "classifier", f"{base}-run", f"model.path={base}", "train.steps=1", "optim.lr=1e-12"
            )
        )
        pooler = final_weights(Path(f"{base}-run"))["bert.pooler.dense.weight"]
        torch.testing.assert_close(pooler, stored.pooler.dense.weight.detach())


def test_a_new_regression_head_starts_at_the_mean_score_and_an_old_one_is_kept(bert):
    still = ["train.steps=1", "optim.lr=1e-12"]
    succeed(*task_words("regression", "new", f"model.path={bert}", *still))
    rows, scored = (
        Path(f"regression/{x}.tsv").read_text().splitlines()[1:] for x in ("train", "dev")
    )
    rows = [row for row in rows if row not in scored]  # such copies are not trained on
    new, mean = final_weights(Path("new")), sum(float(x.split()[0]) for x in rows) / len(rows)
    assert new["classifier.bias"].item() == pytest.approx(mean) and mean > 0.5
    assert new["classifier.weight"].std().item() == pytest.approx(0.02, rel=0.4)
    Path("other.tsv").write_text(table("label text_a", [(n + 50, "a cat") for n in range(40)]))
    others = ["data.train=other.tsv", "train.seed=1"]
    succeed(*task_words("regression", "old", "model.path=new", *others, *still))
    torch.testing.assert_close(final_weights(Path("old")), new)


def test_a_new_multi_label_head_starts_at_how_often_each_label_is_given(bert):
    rows = [("pet,wild" if n < 9 else "pet" if n < 89 else "wild", "a cat") for n in range(98)]
    Path("sets.tsv").write_text(table("label text_a", rows))
    still = ["train.steps=1", "optim.lr=1e-12", "data.train=sets.tsv", "data.valid=null"]
    succeed("finetune", "multi_label", f"model.path={bert}", *still, "out=run")
    chances = final_weights(Path("run"))["classifier.bias"].sigmoid()
    assert chances.tolist() == pytest.approx([0.9, 0.19])  # with add-one smoothing


def test_a_new_tagging_head_starts_at_how_often_each_tag_is_given(bert):
    Path("tags.tsv").write_text(table("text_a label", [("we saw a moth", "O O O B-PET")] * 33))
    still = ["train.steps=1", "optim.lr=1e-12", "data.train=tags.tsv", "data.valid=null"]
    succeed("finetune", "ner", f"model.path={bert}", *still, "out=run")
    chances = final_weights(Path("run"))["classifier.bias"].softmax(0)
    assert chances.tolist() == pytest.approx([34 / 134, 100 / 134])  # with add-one smoothing


def test_one_encoder_initialises_both_encoders_of_a_siamese_model(bert):
    keys = ["model.encoder=dual", "model.tie_streams=false", "train.steps=1", "optim.lr=1e-12"]
    succeed(*task_words("siamese", "run", f"model.path={bert}", *keys))
    stored = load_file(bert / "model.safetensors")["bert.embeddings.word_embeddings.weight"]
    for stream in ("", "second."):
        torch.testing.assert_close(
            final_weights(Path("run"))[f"{stream}embedding.tokens.weight"], stored
        )


def test_a_transformers_classifier_is_scored_and_predicts(word_pieces):
    labels = {"id2label": {0: "bad", 1: "good"}, "label2id": {"bad": 0, "good": 1}}
    their_model("distilbert", "run", word_pieces, "SequenceClassification", hidden_dim=48, **labels)
    rows = [line.split("\t") for line in task_file("classifier").read_text().splitlines()[1:]]
    theirs = transformers.pipeline("text-classification", "run")([text for _, text in rows])
    right = sum(x["label"] == label for x, (label, _) in zip(theirs, rows, strict=True))
    assert succeed("eval", "run", "--data", task_file("classifier"))["acc"] == right / len(rows)
    ours = pretrainer.predict("run", task_file("classifier"))["predictions"]
    assert [x["score"] for x in ours] == pytest.approx([x["score"] for x in theirs], abs=1e-5)
