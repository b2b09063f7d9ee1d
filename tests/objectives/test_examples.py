"""Tests each objective's examples, by reading them back as text through `preview`."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from pretrainer.nn.config import IGNORE

from support import (
    TINY,
    command,
    corpus_for,
    examples_of,
    objective_on,
    refused,
    succeed,
    train,
    train_args,
)

WORD_LEVEL = ["tokenizer.kind=space", "tokenizer.vocab_size=5000", "data.valid=held.txt"]


@pytest.fixture(autouse=True)
def _held_out():
    """Write validation data, so that all of a.txt is trained on. It also parses as a table."""
    Path("held.txt").write_text("yes\tOther words. More words.\n")


@pytest.fixture
def documents():
    """Each word names its document and its sentence: d3s2w0."""
    sentences = [
        [" ".join(f"d{d}s{s}w{w}" for w in range(4)) for s in range(10)] for d in range(30)
    ]
    Path("a.txt").write_text("\n\n".join("\n".join(lines) for lines in sentences))
    return sentences


def read(name, count, *args, seq_len=48):
    keys = [f"objective={name}", f"data.seq_len={seq_len}", *WORD_LEVEL, *args]
    examples, tokenizer = examples_of("a.txt", count, *keys)

    def text(ids, side=tokenizer):
        return " ".join("-" if number == IGNORE else side.id_to_token(number) for number in ids)

    return examples, text


def unmasked(example):
    return np.where(
        np.equal(example["labels"], IGNORE), example["inputs"], example["labels"]
    ).tolist()


def halves(example, text):
    whole = re.fullmatch(r"\[CLS\] (.*) \[SEP\] (.*) \[SEP\]", text(unmasked(example)))
    first, second = whole[1].split(), whole[2].split()
    assert example["segments"] == [0] * (len(first) + 2) + [1] * (len(second) + 1)
    return [
        [tuple(map(int, re.findall(r"\d+", word))) for word in half] for half in (first, second)
    ]


def test_bert_pairs_a_text_with_its_continuation_or_with_another_document(documents):
    examples, text = read("bert", 300)
    for example in examples:
        first, second = halves(example, text)
        document, sentence, _ = first[-1]
        assert len({word[0] for word in first}) == len({word[0] for word in second}) == 1
        assert (
            second[0][0] != document
            if example["class"]
            else second[0] == (document, sentence + 1, 0)
        )
    assert np.mean([example["class"] for example in examples]) == pytest.approx(0.5, abs=0.08)
    assert min(len(example["inputs"]) for example in examples if not example["class"]) < 30


@pytest.mark.integration
def test_neither_length_nor_truncation_reveals_berts_class():
    lengths = np.random.default_rng(0).integers(2, 40, (20, 60))
    sentences = [
        [" ".join(f"d{d}s{s}w{w}" for w in range(n)) for s, n in enumerate(row)]
        for d, row in enumerate(lengths)
    ]
    Path("a.txt").write_text("\n\n".join("\n".join(lines) for lines in sentences))
    examples, text = read("bert", 2000, "tokenizer.vocab_size=30000")
    classes = np.array([example["class"] for example in examples])
    full = np.array([len(example["inputs"]) == 48 for example in examples])
    cut = np.array([any(half[0][2] for half in halves(example, text)) for example in examples])
    for group in (full, ~full, cut, ~cut):
        assert group.sum() > 200 and classes[group].mean() == pytest.approx(0.5, abs=0.07)


def test_albert_swaps_adjacent_texts_and_cuts_a_lone_sentence(documents):
    Path("a.txt").write_text(Path("a.txt").read_text() + "\n\nd99s0w0 d99s0w1 d99s0w2")
    examples, text = read("albert", 310)
    for example in examples:
        first, second = halves(example, text)[:: -1 if example["class"] else 1]
        assert first + second == sorted(first + second) and first[0][0] == second[-1][0]
    assert np.mean([example["class"] for example in examples]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("packed", [False, True])
def test_every_mlm_example_has_special_tokens(packed, documents):
    examples, text = read("mlm", 90, f"objective.full_sentences={str(packed).lower()}", seq_len=18)
    rows = [text(unmasked(example)).split() for example in examples]
    assert all((row[0], row[-1]) == ("[CLS]", "[SEP]") for row in rows)
    assert {len(row) for row in rows} == ({18} if packed else {18, 10})
    assert any("[SEP]" in row[:-1] for row in rows) == packed


def test_bilm_has_real_neighbours_at_chunk_boundaries():
    Path("a.txt").write_text("a b c d e")
    examples, text = read("bilm", 2, seq_len=3)
    keys = ("inputs", "labels", "backward_labels")
    assert sorted([text(example[key]) for key in keys] for example in examples) == [
        ["a b c", "b c d", "[CLS] a b"],
        ["d e", "e [SEP]", "c d"],
    ]


def test_lm_can_keep_each_document_to_itself():
    Path("a.txt").write_text("a b c d e\nf")
    examples, text = read("lm", 3, "objective.full_sentences=false", seq_len=4)
    assert sorted(text(x["labels"]) for x in examples) == ["a b c d", "e [SEP]", "f [SEP]"]


def test_prefixlm_scores_exactly_the_target():
    Path("a.txt").write_text("a b\tx y z")
    (example,), text = read("prefixlm", 1)
    assert text(example["inputs"]) == "[CLS] a b [SEP] x y z"
    assert text(example["labels"]) == "- - - x y z [SEP]"
    assert example["segments"] == [0, 0, 0, 0, 1, 1, 1]


def test_mt_truncation_keeps_the_source_eos_and_drops_the_target_eos():
    Path("a.txt").write_text("a b c d e f g\tt u v w x y z")
    (example,), text = read(
        "mt", 1, "objective.target_len=4", "data.long_records=truncate", seq_len=6
    )
    assert text(example["inputs"]) == "a b c d e [SEP]"
    assert (text(example["decoder_inputs"]), text(example["labels"])) == ("[PAD] t u v", "t u v w")


@pytest.mark.integration
def test_mt_can_have_a_tokenizer_for_each_side():
    Path("a.txt").write_text("good morning\t早安\nthe shop is closed\t商店休息了\n" * 20, "utf-8")
    args = ["objective=mt", "tokenizer.kind=space", "target_tokenizer.kind=char"]
    begun = command(*train_args("a.txt", "run", *args, "train.steps=40", "train.stop_at=9"))
    assert begun.status == 0 and "no class for two vocabularies" in begun.err
    train("a.txt", "run", *args, "train.steps=40")
    texts = succeed("generate", "run", "the shop is closed", "good morning", "--beams", 2)["texts"]
    assert texts == ["商店休息了", "早安"]
    assert "Remove it" in refused(*train_args("a.txt", "b", "objective=prefixlm", *args[1:]))
    assert "second tokenizer" in refused("train", "data.train=a.txt", "out=c", "model.path=run")


@pytest.mark.parametrize(
    "args", [[], ["objective.mean_span_length=null"], ["objective.span_masking=true"]]
)
def test_t5s_target_restores_its_source(args, documents):
    examples, text = read("t5", 60, *args)
    lengths = []
    for example in examples:
        source, target = text(example["inputs"][:-1]), text(example["labels"][:-1])
        *spans, last = re.split(r" ?<extra_id_\d+> ?", target)[1:]
        assert re.findall(r"id_(\d+)", target) == list(map(str, range(len(spans) + 1))) and not last
        for number, span in enumerate(spans):
            source = source.replace(f"<extra_id_{number}>", span)
        assert source in [" ".join(lines) for lines in documents]
        lengths += [len(span.split()) for span in spans]
    assert sum(lengths) / (40 * 60) == pytest.approx(0.15, abs=0.02)
    assert args or np.mean(lengths) == 3


def test_packed_t5_fits_its_max_lengths_when_separators_split_spans():
    Path("a.txt").write_text("a b\nc\n" * 400)
    args = ["objective=t5", "objective.full_sentences=true", "data.seq_len=64", *WORD_LEVEL]
    _, objective, source = objective_on("a.txt", *args)
    rng = np.random.default_rng(0)
    examples = [objective.example(source, n % len(source), rng) for n in range(300)]
    widths = objective.max_lengths()
    assert max(len(x["inputs"]) for x in examples) <= widths["inputs"] == 64
    assert max(len(x["decoder_inputs"]) for x in examples) == widths["decoder_inputs"]


def test_t5_never_runs_out_of_sentinels():
    Path("a.txt").write_text(" ".join(f"w{n}" for n in range(2000)))
    args = ["objective.mean_span_length=null", "objective.mask_rate=0.4"]
    (example,), text = read("t5", 1, *args, seq_len=2002)
    assert re.findall(r"id_(\d+)", text(example["labels"])) == list(map(str, range(100)))


@pytest.mark.parametrize(
    ("strategy", "gaps"),
    [("lead", {"p q"}), ("rouge", {"a b c d"}), ("random", {"p q", "a b x", "a b c d", "c d y"})],
)
def test_gsg_chooses_its_gaps(strategy, gaps):
    Path("a.txt").write_text("p q\na b x\na b c d\nc d y")
    args = [f"objective.sentence_selection_strategy={strategy}", "data.documents=file"]
    examples, text = read("gsg", 40, *args)
    assert {text(example["labels"][:-1]) for example in examples} == gaps
    for example in examples:
        filled = text(example["inputs"]).replace("[MASK]", text(example["labels"][:-1]))
        assert filled == "p q a b x a b c d c d y [SEP]"


def test_bart_infills_three_tenths_of_shuffled_sentences(documents):
    examples, text = read("bart", 120)
    sources = [text(example["inputs"][:-1]) for example in examples]
    for example, source in zip(examples, sources, strict=True):
        target, kept = text(example["labels"][:-1]), source.replace("[MASK]", "").split()
        assert target in [" ".join(lines) for lines in documents] and "[MASK] [MASK]" not in source
        assert len(kept) == 28 and set(kept) < set(target.split()) and kept != sorted(kept)
    assert np.mean([12 / source.count("[MASK]") for source in sources]) == pytest.approx(3, abs=0.5)
    assert len(set(sources)) == 120  # each epoch draws anew


def test_cls_truncates_the_longer_text_and_always_ends_with_sep():
    Path("a.txt").write_text("0\ta b c d e f g\tx y\n1\tq r")
    Path("held.txt").write_text("0\tz")
    examples, text = read("cls", 2, seq_len=8)
    assert {x["class"]: text(x["inputs"]) for x in examples} == {
        0: "[CLS] a b c [SEP] x y [SEP]",
        1: "[CLS] q r [SEP]",
    }


def test_preview_shows_targets_classes_and_the_decoder():
    Path("a.txt").write_text("yes\tword\nno\tword")
    args = ["data.train=a.txt", *WORD_LEVEL, "data.seq_len=8", "--count", 1]
    shown = command(
        "preview", "objective=cls_mlm", "objective.mask_share=1", "objective.random_share=0", *args
    ).out
    assert re.search(r"3 tokens, 1 scored, class (yes|no)\n.*\[MASK\]⟧\|.*\ntargets: word\|", shown)
    assert "\ndecoder: ⟦[PAD]⟧| word|" in command("preview", "objective=mt", *args).out


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("One here.\nTwo here.\n" * 40, "have one sentence"),
        ("It is. So it is. " * 90, "one document"),
    ],
)
def test_bert_refuses_a_corpus_without_two_real_documents(content, expected):
    Path("a.txt").write_text(content)
    message = refused(*train_args("a.txt", "run", "objective=bert"))
    assert message.startswith("a.txt") and expected in message and "blank line" in message
    assert refused("prepare", "data.train=a.txt", "objective=bert") == message


@pytest.mark.integration
@pytest.mark.parametrize(("name", "missing"), [("mlm", "mask token"), ("t5", "sentinel tokens")])
def test_a_missing_special_token_is_refused_before_any_data_is_written(
    name, missing, tokenizer, corpus, empty_cache
):
    tokenizer.save(Path("plain"))
    message = refused(*train_args(corpus, "run", f"objective={name}", "tokenizer.path=plain"))
    assert message.startswith("tokenizer.path") and missing in message
    assert not (empty_cache / "tokens").exists()
    succeed("tokenizer", "train", "fit", "--data", corpus, "--objective", name, "--vocab-size", 320)
    assert train(corpus, "run", f"objective={name}", "tokenizer.path=fit", "train.steps=1")[
        "finished"
    ]


@pytest.mark.integration
def test_chinese_words_need_their_extra_before_the_first_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    args = ["objective=mlm", "objective.whole_word_masking=true", "train.steps=1"]
    corpus = corpus_for("mlm")
    assert train(corpus, "english", *args)["finished"]
    corpus.write_text(corpus.read_text("utf-8") + "夜市", "utf-8")
    assert 'pip install "rjieba>=' in refused(*train_args(corpus, "run", *args))


@pytest.mark.integration
def test_a_key_without_effect_gives_an_error_or_a_warning():
    args = ["preview", "objective=mlm", f"data.train={corpus_for('mlm')}"]
    assert "without span_masking=true" in refused(*args, "objective.span_max_length=2")
    assert "data.label_field has no effect" in command(*args, "data.label_field=x").err
    for keys in (["model.encoder=lstm", "model.ffn_width=8"], ["model.share_embedding=false"]):
        assert "has no effect without" in refused(*train_args(corpus_for("lm"), "run", *keys))


@pytest.mark.integration
def test_the_report_counts_truncated_records_and_shows_the_targets():
    args = ["objective=mt", "data.seq_len=8", "data.long_records=truncate", "train.steps=1"]
    result = train(corpus_for("mt"), "run", *args)
    page = Path("run/report.html").read_text("utf-8")
    assert result["truncated"] and f"Records truncated</dt><dd>{result['truncated']}<" in page
    starts = re.findall("Expected: (.+?)<", page)
    assert starts and all(f"\t{x.strip()}" in corpus_for("mt").read_text("utf-8") for x in starts)


@pytest.mark.integration
def test_a_changed_option_does_not_resume():
    args = ["objective=mlm", "train.steps=4", "train.stop_at=2"]
    train(corpus_for("mlm"), "run", *args)
    changed = train_args(corpus_for("mlm"), "run", *args, "objective.mask_rate=0.3")
    assert "objective.mask_rate was [0.3, 0.15] and is 0.3" in refused(*changed)
    assert "Did you mean objective.mask_rate?" in refused(
        "train", *args, *TINY, "objective.mask_rat=1"
    )
