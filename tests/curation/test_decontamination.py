import csv
import json
import random
import re
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pretrainer.core import storage
from pretrainer.core.errors import UserError
from pretrainer.curation.document import Document
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.curation.filters.content_stages import build_decontamination

from support import shared, write_jsonl

ITEM = (
    "Natalia's café sold 48 well-made clips to her friends in April, and then she sold half as "
    "many clips in May."
)
SHORT = "Who wrote the novel Pride and Prejudice?"
CHINESE = "嘉禾二年，孫權封割據遼東的公孫淵為燕王，派太常張彌領兵一萬多人送去金銀財寶。"
OTHER = "Glaciers carve deep valleys while rivers deposit sediment across the fertile plains below."


def build(entry, work="work"):
    return build_decontamination(ContentKeys.parse({"decontaminate": entry}), storage.locate(work))


def details(stage, texts):
    documents = [Document(text, "id", "source") for text in texts]
    stage(documents)
    assert all(x.rule == ("contaminated" if x.detail else None) for x in documents)
    return [x.detail and x.detail.removeprefix("It overlaps ") for x in documents]


def write(name, text, encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:
        file.write(text)
    return name


def write_table(name, rows, encoding="utf-8", **options):
    with open(name, "w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows(rows)


@pytest.mark.parametrize(
    "change",
    [
        str,
        str.upper,
        lambda text: textwrap.fill(text, 7),
        lambda text: re.sub(r"[^\w\s]", "", text),
        lambda text: re.sub(r"[^\w\s]", r" \g<0> ", text),
        lambda text: text.replace("é", "e\u0301").replace("'", "’").replace("ie", "i\xade"),
        lambda text: text.replace("48", "４８").replace("，", ","),
    ],
)
def test_a_copy_is_found_however_it_is_formatted(change):
    chinese_short = "台灣最高的山峰是哪一座？"
    items = [ITEM, SHORT, CHINESE, chinese_short]
    stage = build(write("test.txt", "\n".join(items)))
    texts = [f"{OTHER} {change(item)} {OTHER}" for item in items]
    assert details(stage, [*texts, OTHER, ""]) == [
        *(f"test.txt, line {line}" for line in (1, 2, 3, 4)),
        None,
        None,
    ]


def test_matches_are_those_of_a_plain_search_for_word_ngrams():
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("abcdefgh", k=4)) for _ in range(3000)]
    items = [rng.choices(vocabulary, k=30) for _ in range(50)]
    texts = []
    for size in [40] * 200 + [12_000] * 6:
        words = rng.choices(vocabulary, k=size)
        start, at = rng.randrange(15), min(size, 3990)  # the long texts are cut near that word
        words[at:at] = rng.choice(items)[start : start + rng.randrange(9, 15)]
        texts.append(words)

    def ngrams(words):
        return {tuple(words[i : i + 12]) for i in range(len(words) - 11)}

    known = set().union(*map(ngrams, items))
    stage = build(write("test.txt", "\n\n".join(map(" ".join, items))))
    found = details(stage, map(" ".join, texts))
    assert list(map(bool, found)) == [bool(known & ngrams(words)) for words in texts]
    assert found == [details(stage, [" ".join(words)])[0] for words in texts]
    halves = [" ".join(items[0][:8]), " ".join(items[0][8:16])]
    assert details(stage, halves) == [None, None]


def test_every_format_gives_the_place_of_the_item(tmp_path):
    rows = [["id", "question", "answer"], ["1", OTHER, "no"], ["2", SHORT, 'Jane "A."\nAusten']]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    write_table("a.csv", rows)
    write_table("excel.csv", [["My test"], *rows], "utf-16", delimiter=";")
    write_table("a.tsv", rows[1:], delimiter="\t")
    write("column.csv", f"question\n{OTHER}\n{SHORT.replace('novel', 'novel,')}\n")
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    write_jsonl("chat.jsonl", [{"messages": [{"role": "user", "content": SHORT}]}])
    write_jsonl("tokens.jsonl", [{"tokens": SHORT.split(), "ner_tags": [0] * 7}])
    squad = {"data": [{"paragraphs": [{"context": OTHER, "qas": [{"question": SHORT}]}]}]}
    write("squad.json", json.dumps(squad))
    write("a.conll", "Hi\tO\n\n" + "".join(f"{word}\tO\n" for word in SHORT.split()))
    write("wrapped.txt", f"{OTHER}\r\n\r\n{textwrap.fill(SHORT, 20)}")
    for place in (
        "a.csv, line 3",
        "excel.csv, line 4",
        "a.tsv, line 2",
        "column.csv, line 3",
        "a.parquet, row 2 (question)",
        "chat.jsonl, line 1 (messages[0].content)",
        "tokens.jsonl, line 1 (tokens)",
        "squad.json, line 1, record 1 (paragraphs[0].qas[0].question)",
        "a.conll, line 3",
        "wrapped.txt, line 3",
    ):
        assert details(build(place.partition(",")[0]), [f"Quiz: {SHORT} Guess."]) == [place]


def test_a_long_paragraph_gives_the_line_of_the_match():
    rng = random.Random(0)
    lines = [" ".join("".join(rng.choices("abcdef", k=5)) for _ in range(5)) for _ in range(2000)]
    stage = build(write("book.txt", "\n".join(lines)))
    text = " ".join(" ".join(lines[1500:1503]).split()[1:])
    assert re.fullmatch(r"book.txt, line 150[12]", details(stage, [text])[0])


def test_labels_stock_phrases_and_digits_remove_nothing():
    harmless = [
        "yes",
        "None of the above",
        "Thank you very much for your help.",
        "Is there anything else I can help you with?",
        "Which of the following statements is correct?",
        "請問還有什麼可以幫您的嗎？",
        " ".join(map(str, range(100, 140))),
        " ".join("abcdefghijklmnopqrstuvwxyz"),
        "ha " * 30,
        "for i in range(len(x)): for j in range(i + 1, len(x)):",
    ]
    name = "President of the United States of America"
    template = "Read the passage below with care and then choose the option that fits it best."
    records = [{"text": text} for text in harmless] + [{"question": ITEM, "choices": [name]}]
    records += [{"prompt": f"{template} Item {number}"} for number in range(100, 130)]
    write_jsonl("test.jsonl", records)
    stage = build("test.jsonl")
    assert not any(details(stage, [f"{x} {OTHER}" for x in (*harmless, name, template)]))


def test_a_common_question_matches_only_with_its_answer():
    question = "What is the capital of France?"
    write_jsonl("test.jsonl", [{"question": question, "choices": ["Lyon", "Paris"]}])
    texts = [f"{question} Paris.", f"Q: {question}\nAnswer: Paris", f"{question} Let us see."]
    assert list(map(bool, details(build("test.jsonl"), texts))) == [True, True, False]


def test_a_folder_is_read_whole_and_a_change_is_noticed(tmp_path):
    (tmp_path / "eval").mkdir()
    write("eval/train.txt", ITEM)
    write("eval/test.conll", "".join(f"{word} O\n" for word in SHORT.split()))
    write("eval/labels.txt", "yes\nno")
    first = build("eval")
    assert list(map(bool, details(first, [ITEM, SHORT, OTHER]))) == [True, True, False]
    assert build("eval").fingerprint == first.fingerprint
    write("eval/train.txt", OTHER)
    second = build("eval/t*")
    assert list(map(bool, details(second, [ITEM, SHORT, OTHER]))) == [False, True, True]
    assert second.fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "yes\nno\n", "a.txt has nothing to match"),
        ("a.csv", "", "a.csv has nothing to match"),
        ("a.jsonl", '{"question": "cut', r"a.jsonl, line 1: not JSON.*path: a.jsonl, KEY"),
        ("a.parquet", "text", "a.parquet cannot be read"),
    ],
)
def test_a_useless_file_is_refused(name, content, message):
    with pytest.raises(UserError, match=message):
        build([write("good.txt", ITEM), write(name, content)])


@pytest.mark.integration
def test_the_files_and_the_index_may_be_on_an_object_store(s3):
    s3.pipe_file("bucket/test.txt", ITEM.encode())
    stage = build("s3://bucket/test.txt", "s3://bucket/work")
    assert details(stage, [ITEM, OTHER]) == ["s3://bucket/test.txt, line 1", None]


def test_real_questions_are_found_and_unrelated_articles_stay():
    path = shared("data/tasks/drcd/dev.json")
    paragraphs = [x for y in json.loads(path.read_text("utf-8"))["data"] for x in y["paragraphs"]]
    questions = [x["question"] for paragraph in paragraphs for x in paragraph["qas"]]
    stage = build([path, shared("data/tasks/openbookqa/dev.jsonl")])
    assert sum(map(bool, details(stage, questions))) > 0.95 * len(questions)
    assert not any(details(stage, shared("data/english/valid.txt").read_text("utf-8").split("\n")))
