"""Tests how the retrieval task reads its files, holds out data and draws negatives."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.tasks import retrieval_sources
from pretrainer.tasks.data.dataset import link_groups
from pretrainer.tasks.data.parsers import task_reader
from pretrainer.tasks.data.prepare import prepare_task
from pretrainer.tasks.data.retrieval import NO_PASSAGE, text_id
from pretrainer.tokenization.processor import Processor

from support import shared, write_jsonl

Q, P, N, M = "who saw it", "the heron's nest", 'a "dull" day', "an old, old quarry"
TRIPLET = [(Q, P, [N, M])]


def read(path, **reading):
    """Return each item as (query, positive or None, negatives)."""
    files = locate(Corpus(path=str(path), **reading), "data", "relevant")
    found = []
    for item in task_reader(files, "relevant"):
        query, *passages = item.texts
        positive = None if item.facts["pair"][1] == NO_PASSAGE else passages.pop(0)
        found.append((query, positive, passages))
    return found


def prepared(rows, tokenizer, holds_out=False):
    files = locate(Corpus(path=write_jsonl("rows.jsonl", rows)), "data", "relevant")
    files.holds_out = holds_out
    return prepare_task(files, Processor(tokenizer), "relevant", "cpu")


def titled(text):
    title, _, rest = text.partition(" ")
    return {"docid": "7", "title": title, "text": rest}


@pytest.mark.parametrize(
    "record",
    [
        {"anchor": Q, "positive": P, "negative_1": N, "negative_2": M, "negative_3": None},
        {"query": Q, "pos": [P], "neg": [N, M], "pos_scores": [0.9], "neg_scores": [0.1, 0.2]},
        {"Question": Q, "Context": P, "hard_negatives": [N, M]},
        {"query": Q, "positive_passages": [titled(P)], "negative_passages": [titled(N), titled(M)]},
        {
            "question": Q,
            "answers": ["a heron"],
            "positive_ctxs": [titled(P)],
            "negative_ctxs": [titled(N)],
            "hard_negative_ctxs": [titled(M)],
        },
        {"query": Q, "docs": [N, P, M], "labels": [0, 1, 0]},
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "csv", "numpy.csv"])
def test_the_usual_shapes_read_alike_in_every_format(record, kind):
    path, frame = Path(f"data.{kind}"), pd.DataFrame([record])
    if "json" in kind:
        path.write_text(json.dumps(record))
    elif kind == "parquet":
        frame.to_parquet(path)
    else:  # `datasets` writes lists as NumPy prints them, without commas
        as_arrays = frame.map(lambda x: np.array(x, object) if isinstance(x, list) else x)
        (frame if kind == "csv" else as_arrays).to_csv(path, index=False)
    assert read(path) == TRIPLET


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{Q}\t{P}\n", [(Q, P, [])]),
        (f"{Q}\t{P}\t{N}\t{M}\n", TRIPLET),
        (f"{Q}\t{P}\t1\n{Q}\t{M}\t0\n", [(Q, P, []), (Q, None, [M])]),
    ],
)
def test_a_table_needs_no_header(text, expected):
    Path("data.tsv").write_text(text)
    assert read("data.tsv") == expected


@pytest.mark.parametrize("name", ["label", "score", "is_relevant", "human_label", "is_match"])
@pytest.mark.parametrize(
    ("yes", "no"), [(1, 0), (1.0, -1.0), ("1E+00", "0,0"), (True, False), ("Yes", "No")]
)
def test_a_passage_that_is_labelled_irrelevant_is_a_negative(name, yes, no):
    rows = [{"query": Q, "passage": P, name: yes}, {"query": Q, "passage": N, name: no}]
    assert read(write_jsonl("data.jsonl", rows)) == [(Q, P, []), (Q, None, [N])]


@pytest.mark.parametrize(
    "record",
    [
        {"paragraphs": [{"context": P, "qas": [{"question": Q, "is_impossible": True}]}]},
        {"question": Q, "context": P, "answers": {"text": [], "answer_start": []}},
        {"query": Q, "passages": {"is_selected": [0], "passage_text": [P]}},
    ],
)
def test_a_passage_without_the_answer_is_a_negative(record):
    assert read(write_jsonl("data.jsonl", [record])) == [(Q, None, [P])]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"query": Q, "passage": P, "score": 0.2}, "line 1: the field 'score' holds 0.2"),
        ({"premise": Q, "hypothesis": P, "label": 2}, "the field 'label' holds 2"),
        ({"query": Q, "passage_id": "D17"}, "'passage_id' does not seem to hold text"),
        ({"query": Q, "passage": P, "instruction": M}, "'instruction' holds text that would be"),
        ({"query": Q}, "needs a query and a passage"),
    ],
)
def test_an_unclear_file_is_refused_even_if_broken_records_are_skipped(record, message):
    with pytest.raises(UserError, match=message):
        read(write_jsonl("data.jsonl", [record]), on_error="skip")


def test_ids_are_not_taken_for_texts():
    with pytest.raises(UserError, match="expected a passage's text, not 17"):
        read(write_jsonl("data.jsonl", [{"query": Q, "pos": [17]}]))
    Path("data.tsv").write_text(f"q1\t{Q}\t{P}\n")
    with pytest.raises(UserError, match=r"data.columns=\[query, positive, other2\]"):
        read("data.tsv")


@pytest.mark.parametrize(
    "header", ["Questions,Answers", "Q,A", "問題,答案", "问题,回答", "title,body", "title,text"]
)
def test_the_header_of_a_short_faq_is_recognized(header):
    Path("faq.csv").write_text(f"{header}\n{Q},{P}\n", encoding="utf-8")
    assert read("faq.csv") == [(Q, P, [])]


def test_numeric_ids_and_categories_in_a_table_are_not_taken_for_passages():
    Path("ids.csv").write_text("query,positive\n" + "".join(f"{Q},{n}\n" for n in range(9)))
    with pytest.raises(UserError, match="look like ids"):
        read("ids.csv")
    assert len(read("ids.csv", pair_field="positive")) == 9
    rows = (f"{Q} {n}\t{P} {n}\tOrders and returns\n" for n in range(9))
    Path("faq.tsv").write_text("".join(rows))
    with pytest.raises(UserError, match=r"data.columns=\[query, positive, other2\]"):
        read("faq.tsv")


def test_drcd_reads_with_no_keys():
    pairs = read(shared("data/tasks/drcd/dev.json"))
    assert (len(pairs), len({passage for _, passage, _ in pairs})) == (467, 128)


def test_the_held_out_split_shares_no_query_and_no_passage(word_pieces):
    rows = [{"query": f"q{n}", "pos": [f"p{n // 3}", f"r{n // 6}"]} for n in range(300)]
    corpus = prepared(rows, word_pieces, holds_out=True)
    trained, held_out = (
        {text for n in range(len(part)) for text in part.facts(n)["texts"]}
        for part in (corpus.main, corpus.held_out)
    )
    assert len(corpus.held_out) == 60 and not trained & held_out


def test_a_chain_of_shared_texts_is_one_group_unless_that_is_too_large():
    order = np.random.default_rng(0).permutation(51) + 1
    queries, passages = np.repeat(order[:50], 2), np.repeat(order, 2)[1:-1]
    assert len(set(link_groups(queries, passages, 100))) == 1
    assert (link_groups(queries, passages, 99) == queries).all()


def test_a_pair_knows_its_querys_positives_and_negatives_in_the_whole_file(
    word_pieces, monkeypatch
):
    monkeypatch.setattr(retrieval_sources, "SORTED_AT_ONCE", 7)
    rows = [{"query": f"q{n % 10}", "passage": f"p{n}", "label": int(n < 20)} for n in range(50)]
    pairs = retrieval_sources.TrainingPairs(prepared(rows, word_pieces).main)
    assert len(pairs) == 20
    for n in range(10):
        assert set(pairs.positives[text_id(f"q{n}")]) == {text_id(f"p{n}"), text_id(f"p{n + 10}")}
    draws = [pairs.draw(13, 2, np.random.default_rng(seed)) for seed in range(9)]
    assert {(x[0].content, x[1].content, len(x)) for x in draws} == {("q3", "p13", 4)}
    assert {text.content for x in draws for text in x[2:]} == {"p23", "p33", "p43"}
