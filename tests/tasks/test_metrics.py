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
from task_files import table, task_file, task_words

BARELY = tiny("train.steps=6", "train.batch_size=16")  # so that some answers are wrong


def run_on(task, *extra):
    """Return the held-out metrics, the predictions, and the columns of the held-out file."""
    valid = succeed(*task_words(task, "run", *BARELY, *extra))["valid"]
    header, *rows = (x.split("\t") for x in task_file(task, "dev", 24).read_text().splitlines())
    found = pretrainer.predict("run", task_file(task, "dev", 24))["predictions"]
    return valid, found, dict(zip(header, zip(*rows, strict=True), strict=True))


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize("seed", range(4))
def test_classes_as_scikit_learn_scores_them(seed):
    rng = random.Random(seed)
    true, given = rng.choices("abcd", k=30), rng.choices("abce"[: 1 + seed], k=30)
    ours = metrics.class_scores(given, true, "abcde")
    assert ours["acc"] == pytest.approx(reference.accuracy_score(true, given))
    assert ours["macro_f1"] == pytest.approx(reference.f1_score(true, given, average="macro"))
    assert ours["mcc"] == pytest.approx(reference.matthews_corrcoef(true, given))
    assert ours["confusion"] == reference.confusion_matrix(given, true, labels=[*"abcde"]).tolist()
    report = reference.classification_report(true, given, output_dict=True, zero_division=0)
    for label, scores in ours["by_label"].items():
        assert list(scores.values()) == pytest.approx(list(report[label].values()))


def test_correlations_with_ties():
    first, second = np.random.default_rng(0).integers(5, size=(2, 40))
    theirs = scipy.stats.spearmanr(first, second)[0], scipy.stats.pearsonr(first, second)[0]
    assert tuple(metrics.correlations(first, second).values()) == pytest.approx(theirs)
    assert metrics.correlations([1, 1], [1, 2]) == {"spearman": 0, "pearson": 0}


def test_every_short_sequence_of_tags_has_seqevals_entities():
    tags = ["O", "B-x", "I-x", "I-y", "E-x", "S-x", "B-creative-work"]
    for sequence in map(list, itertools.product(tags, repeat=4)):
        theirs = seqeval.metrics.sequence_labeling.get_entities(sequence)
        assert metrics.find_spans(sequence) == [(a, b + 1, kind) for kind, a, b in theirs]


def test_a_tagger_is_scored_as_seqeval_scores_its_predictions():
    valid, found, columns = run_on("ner", "train.steps=2", "data.seq_len=5")
    true, given = [x.split() for x in columns["label"]], [x["tags"] for x in found]
    assert 0 < valid["f1"] < 1
    for key in ("f1", "precision", "recall"):
        assert valid[key] == pytest.approx(getattr(seqeval.metrics, f"{key}_score")(true, given))


def test_sets_of_labels_as_scikit_learn_scores_them():
    valid, found, columns = run_on("multi_label", "objective.threshold=0.47")
    true, given = (
        [[label in cell for label in "0123"] for cell in cells]
        for cells in (columns["label"], [x["label"] for x in found])
    )
    assert 0 < valid["f1"] < 1
    assert valid["acc"] == pytest.approx(reference.accuracy_score(true, given))
    for key, mean in (("f1", "micro"), ("macro_f1", "macro")):
        assert valid[key] == pytest.approx(reference.f1_score(true, given, average=mean))


def test_generated_texts_as_sacrebleu_scores_them(tmp_path):
    rows = [
        (f"{n} otter", f"we saw the otter in the {x}")
        for n in range(9)
        for x in ("attic", "meadow")
    ]
    (path := tmp_path / "long.tsv").write_text(table("text_a label", rows))
    Path("like.tsv").write_text(table("text_a label", [(f"{x} otter", y) for x, y in rows]))
    words = ["finetune", "text2text", "data.train=like.tsv", f"data.valid={path}", "out=run"]
    valid = succeed(*words, *tiny("train.steps=40"))["valid"]
    given = [x["label"] for x in pretrainer.predict("run", path)["predictions"]]
    true = [target for _, target in rows]
    assert 0 < valid["bleu"] == pytest.approx(sacrebleu.corpus_bleu(given, [true]).score)
    assert valid["exact_match"] == np.mean(np.equal(given, true))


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
    ("given", "references", "expected"),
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
def test_an_answer_against_its_references(given, references, expected):
    assert metrics.answer_scores(given, references) == pytest.approx(expected)


def test_the_crf_against_a_sum_over_every_path():
    torch.manual_seed(0)
    logits, moves = torch.randn(2, 5, 3), torch.randn(4, 4)
    tags = torch.tensor([[2, 0, 1, 1, -100], [1, 2, -100, -100, -100]])
    loss = 0
    for row, true, best in zip(logits, tags, best_paths(logits, tags >= 0, moves), strict=True):
        true = tuple(true[true >= 0].tolist())
        scores = {
            path: row[range(len(path)), path].sum() + moves[[3, *path], [*path, 3]].sum()
            for path in itertools.product(range(3), repeat=len(true))
        }
        loss += torch.stack(list(scores.values())).logsumexp(0) - scores[true]
        assert tuple(best[: len(true)].tolist()) == max(scores, key=scores.get)
    torch.testing.assert_close(path_loss(logits, tags, moves), loss)


def test_bilou_marks_spans_and_parts_of_speech_do_not():
    assert metrics.find_spans(["U-a", "U-a", "B-b", "L-b"]) == [
        (0, 1, "a"),
        (1, 2, "a"),
        (2, 4, "b"),
    ]
    assert metrics.marks_spans(["B", "M", "E", "S"]) and not metrics.marks_spans(["NN", "M", "S"])
