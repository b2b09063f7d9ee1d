"""Compares the tasks' metrics with scikit-learn, SciPy, seqeval and SacreBLEU."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import scipy.stats
import seqeval.metrics
import torch
from sklearn import metrics as reference

import pretrainer
from pretrainer.nn.crf import best_paths, path_loss
from pretrainer.tasks import metrics

from support import succeed, tiny
from task_files import table, task_args, task_file

SHORT_RUN = tiny("train.steps=6", "train.batch_size=16")  # so that some answers are wrong


def run_on(task, *extra):
    """Return the held-out metrics, the predictions, and the columns of the held-out file."""
    valid = succeed(*task_args(task, "run", *SHORT_RUN, *extra))["valid"]
    header, *rows = (x.split("\t") for x in task_file(task, "dev", 24).read_text().splitlines())
    predictions = pretrainer.predict("run", task_file(task, "dev", 24))["predictions"]
    return valid, predictions, dict(zip(header, zip(*rows, strict=True), strict=True))


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize("seed", range(4))
def test_classification_metrics_match_scikit_learn(seed):
    rng = random.Random(seed)
    true, predicted = rng.choices("abcd", k=30), rng.choices("abce"[: 1 + seed], k=30)
    actual = metrics.class_scores(predicted, true, "abcde")
    assert actual["acc"] == pytest.approx(reference.accuracy_score(true, predicted))
    assert actual["macro_f1"] == pytest.approx(reference.f1_score(true, predicted, average="macro"))
    assert actual["mcc"] == pytest.approx(reference.matthews_corrcoef(true, predicted))
    assert (
        actual["confusion"]
        == reference.confusion_matrix(predicted, true, labels=[*"abcde"]).tolist()
    )
    report = reference.classification_report(true, predicted, output_dict=True, zero_division=0)
    for label, scores in actual["by_label"].items():
        assert list(scores.values()) == pytest.approx(list(report[label].values()))


def test_correlations_with_ties():
    first, second = np.random.default_rng(0).integers(5, size=(2, 40))
    expected = scipy.stats.spearmanr(first, second)[0], scipy.stats.pearsonr(first, second)[0]
    assert tuple(metrics.correlations(first, second).values()) == pytest.approx(expected)
    assert metrics.correlations([1, 1], [1, 2]) == {"spearman": 0, "pearson": 0}


def test_every_short_sequence_of_tags_has_seqevals_entities():
    tags = ["O", "B-x", "I-x", "I-y", "E-x", "S-x", "B-creative-work"]
    for sequence in map(list, itertools.product(tags, repeat=4)):
        expected = seqeval.metrics.sequence_labeling.get_entities(sequence)
        assert metrics.find_spans(sequence) == [(a, b + 1, kind) for kind, a, b in expected]


@pytest.mark.integration
def test_tagging_metrics_match_seqeval():
    valid, predictions, columns = run_on("ner", "train.steps=2", "data.seq_len=5")
    true, predicted = [x.split() for x in columns["label"]], [x["tags"] for x in predictions]
    assert 0 < valid["f1"] < 1
    for key in ("f1", "precision", "recall"):
        assert valid[key] == pytest.approx(
            getattr(seqeval.metrics, f"{key}_score")(true, predicted)
        )


@pytest.mark.integration
def test_multi_label_metrics_match_scikit_learn():
    valid, predictions, columns = run_on("multi_label", "objective.threshold=0.47")
    true, predicted = (
        [[label in cell for label in "0123"] for cell in cells]
        for cells in (columns["label"], [x["label"] for x in predictions])
    )
    assert 0 < valid["f1"] < 1
    assert valid["acc"] == pytest.approx(reference.accuracy_score(true, predicted))
    for key, mean in (("f1", "micro"), ("macro_f1", "macro")):
        assert valid[key] == pytest.approx(reference.f1_score(true, predicted, average=mean))


@pytest.mark.integration
def test_bleu_matches_sacrebleu(tmp_path):
    rows = [
        (f"{n} otter", f"we saw the otter in the {x}")
        for n in range(9)
        for x in ("attic", "meadow")
    ]
    (path := tmp_path / "long.tsv").write_text(table("text_a label", rows))
    Path("like.tsv").write_text(table("text_a label", [(f"{x} otter", y) for x, y in rows]))
    args = ["finetune", "text2text", "data.train=like.tsv", f"data.valid={path}", "out=run"]
    valid = succeed(*args, *tiny("train.steps=40"))["valid"]
    predicted = [x["label"] for x in pretrainer.predict("run", path)["predictions"]]
    true = [target for _, target in rows]
    assert 0 < valid["bleu"] == pytest.approx(sacrebleu.corpus_bleu(predicted, [true]).score)
    assert valid["exact_match"] == np.mean(np.equal(predicted, true))


def test_mrr_ranks_each_question_once_and_counts_ties_against_the_model():
    from pretrainer.tasks.classifier import Ranking

    task = Ranking.__new__(Ranking)
    task.options = Ranking.Options(labels=("0", "1"))
    rows = [
        ("a", "0", 3),
        ("a", "1", 2),
        ("a", "1", 1),
        ("b", "1", 1),
        ("b", "0", 1),
        ("b", "0", 1),
    ]
    rows += [("c", "0", 5), ("d", "1", -1)]
    answers = [{"group": q, "truth": y, "label": y, "logits": [9, 9 + x]} for q, y, x in rows]
    assert task.compute_metrics(answers)["mrr"] == pytest.approx((1 / 2 + 1 / 3 + 1) / 3)


@pytest.mark.parametrize(
    ("predicted", "references", "expected"),
    [
        ("维生素", ["维生素A"], (0, 6 / 7)),
        ("1998年", ["1999年"], (0, 0.6)),
        ("blue and red", ["red and blue"], (0, 1)),
        ("$5", ["5"], (1, 1)),
        ("水", ["水。"], (1, 1)),
        ("西元1937年", ["1937年7月", "東京"], (0, 5 / 7)),
        ("The Denver Broncos", ["denver broncos!"], (1, 1)),
        ("a b c e", ["c d b"], (0, 2 / 3)),
    ],
)
def test_exact_match_and_f1_of_an_answer(predicted, references, expected):
    assert metrics.answer_scores(predicted, references) == pytest.approx(expected)


def test_the_crf_matches_a_sum_over_every_path():
    torch.manual_seed(0)
    logits, transitions = torch.randn(2, 5, 3), torch.randn(4, 4)
    tags = torch.tensor([[2, 0, 1, 1, -100], [1, 2, -100, -100, -100]])
    loss = 0
    for row, true, best in zip(
        logits, tags, best_paths(logits, tags >= 0, transitions), strict=True
    ):
        true = tuple(true[true >= 0].tolist())
        scores = {
            path: row[range(len(path)), path].sum() + transitions[[3, *path], [*path, 3]].sum()
            for path in itertools.product(range(3), repeat=len(true))
        }
        loss += torch.stack(list(scores.values())).logsumexp(0) - scores[true]
        assert tuple(best[: len(true)].tolist()) == max(scores, key=scores.get)
    torch.testing.assert_close(path_loss(logits, tags, transitions), loss)


def test_bilou_marks_spans_and_parts_of_speech_do_not():
    assert metrics.find_spans(["U-a", "U-a", "B-b", "L-b"]) == [
        (0, 1, "a"),
        (1, 2, "a"),
        (2, 4, "b"),
    ]
    assert metrics.marks_spans(["B", "M", "E", "S"]) and not metrics.marks_spans(["NN", "M", "S"])
