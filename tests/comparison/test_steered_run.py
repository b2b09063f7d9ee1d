"""The pages of a real run with stages, sources and a task, and of a branch of it."""

import json
from pathlib import Path

import pytest
from pages import assert_self_contained, figure, read_page, table_rows, text_of, tooltips

from support import stories, succeed, train, write_jsonl


def tick_position(chart, label):
    """Return how far to the right a label of the x axis is."""
    texts = (x for x in chart.iter("text") if x.text == label and x.get("y") == "100%")
    return next(texts).get("x")


def mark_position(chart, label):
    return next(x for x in chart.iter("text") if x.text == label).get("x")


@pytest.mark.integration
def test_the_pages_show_sources_tasks_stages_and_the_branch_point(corpus):
    Path("<b>.txt").write_text("\n".join(stories(120, seed=1)).upper(), encoding="utf-8")
    item = {"question": "The ferry", "choices": ["crosses", "the tide"], "answer": 0}
    write_jsonl("quiz.jsonl", [item, item | {"question": "A heron"}])
    keys = ["train.steps=8", "validation.every=2", "checkpoint.keep_every=6"]
    keys += ["stages=[{until: 0.5, weights: [3, 1]}, {weights: [1, 1], batch_size: 2}]"]
    keys += ["validation.tasks=[{name: choice, data: quiz.jsonl}]", "checkpoint.export=false"]
    parent = train(f"[{corpus}, <b>.txt]", "parent", *keys)
    branch = succeed("branch", "parent/checkpoints/step-6", "branch", "optim.lr=0.001")

    report = read_page("parent/report.html")
    assert_self_contained(report)
    scores = [
        parent["baseline"][x]["sources"]["<b>.txt"]["bits_per_byte"] for x in ("before", "after")
    ]
    rows = table_rows(report)
    row = ["<b>.txt", "bits per byte", "0 to 8", *(f"{x:.4f}" for x in scores)]
    assert [*row, f"{scores[1] / scores[0] - 1:+.1%}"] in rows
    assert ["stages[0]", "stories.txt 75%, <b>.txt 25%", "1 to 4", "4", "32"] in rows
    assert f"{scores[0]:.5g} at 0" in tooltips(figure(report, "<b>.txt: bits per byte"))
    assert "chance" in text_of(figure(report, "quiz.jsonl"))

    report = read_page("branch/report.html")
    assert "A branch of parent at step 6. It changes optim.lr." in text_of(report)
    loss = figure(report, "Loss")
    assert mark_position(loss, "stages[1]") == tick_position(loss, "4")
    assert mark_position(loss, "branch") == tick_position(loss, "6")

    result = succeed("compare", "parent", "branch", "--out", "page.html")
    for row, own in zip(result["runs"], (parent, branch), strict=True):
        shared = ("step", "steps", "tokens", "parameters", "valid", "tasks", "parent")
        assert {key: row[key] for key in shared} == {key: own[key] for key in shared}
    assert list(result["differences"]) == ["optim.lr"] and result["derived"] == []
    assert result["best"] == (
        "parent" if parent["valid"]["loss"] < branch["valid"]["loss"] else "branch"
    )
    assert "parent at step 6" in json.dumps(table_rows(read_page("page.html")))
