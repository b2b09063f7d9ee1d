"""Tests the names of validation sources, and their shares of the subset."""

from pathlib import Path

import pytest

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus, DataConfig
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.evaluation.by_source import fair_strides, metric_value
from pretrainer.evaluation.config import lower_is_better
from pretrainer.evaluation.source_names import source_names


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["data/zh.txt", "/srv/corpora/code/"], ["zh.txt", "code"]),
        (["a/wiki/train.txt", "a/news/valid-01.txt"], ["wiki/train.txt", "news/valid-01.txt"]),
        (["web/*.jsonl", "books/test/*"], ["web/*.jsonl", "books/test/*"]),
        (["old/x/zh.txt", "new/x/zh.txt", "en.txt"], ["old/x/zh.txt", "new/x/zh.txt", "en.txt"]),
        (["zh.txt", "./more/zh.txt", "../zh.txt"], ["zh.txt", "more/zh.txt", "zh.txt-2"]),
        ([f"{Path.home()}/train.txt", "~/dev.txt"], ["train.txt", "dev.txt"]),
        (["a/zh.txt", {"path": "b.txt", "name": "zh.txt"}], ["a/zh.txt", "zh.txt"]),
        (["zh", {"path": "b.txt", "name": "zh"}], ["zh-2", "zh"]),
        (["python://0123456789abcdef/rows", "python://fedcba9876543210/rows"], ["rows", "rows-2"]),
        (["hf://datasets/owner/wiki", "a\nb.txt"], ["wiki", "a\\nb.txt"]),
        (
            ["https://me:pass@a.example/train.txt?sig=key", "s3://id:se/cret@bucket/dev.txt"],
            ["a.example/train.txt", "bucket/dev.txt"],
        ),
    ],
)
def test_names_are_short_distinct_and_free_of_credentials(entries, expected):
    corpora = [Corpus.parse(x if isinstance(x, dict) else {"path": x}) for x in entries]
    assert source_names([CorpusFiles(corpus, []) for corpus in corpora]) == expected


@pytest.mark.parametrize("names", [("a", "a"), ("a", ""), ("a", "b\nc")])
def test_unusable_names_are_refused_by_key(names):
    with pytest.raises(UserError, match=r"^data\.valid"):
        DataConfig.parse({"valid": [{"path": "x", "name": name} for name in names]}, "data.")


def test_a_small_source_is_scored_whole_and_leaves_its_share_to_the_others():
    sizes = {"web": 900_000, "poems": 1_000, "code": 45_000}
    assert fair_strides(sizes, 10_000) == {"web": 200, "poems": 1, "code": 10}
    assert fair_strides(sizes, 10_000, minimum=9_000) == {"web": 100, "poems": 1, "code": 5}
    assert fair_strides(sizes, sum(sizes.values())) == dict.fromkeys(sizes, 1)


def test_a_sources_metric_is_found_and_judged_by_its_own_name():
    metrics = {"loss": 1.0, "sources": {"loss.txt": {"loss": 2.0, "acc": 0.5}}}
    assert metric_value(metrics, "sources.loss.txt.acc") == 0.5
    assert lower_is_better("sources.acc.txt.loss") and not lower_is_better("sources.loss.txt.acc")
