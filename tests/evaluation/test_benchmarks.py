"""The benchmarks of `eval`: retrieval, multiple choice, question answering and `lm-eval`."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from pretrainer.evaluation.benchmarks.answer_matching import character_f1
from pretrainer.evaluation.benchmarks.evaluated_model import EvaluatedModel

from support import command, random_hf_model, refused, shared, succeed, write_jsonl

CHOICES = [
    {
        "question": f"Who {does} it?",
        "choices": ["My aunt", "A heron", "The night clerk"],
        "answer": n % 3,
    }
    for n, does in enumerate(["mends", "paints", "counts", "forgets", "follows", "crosses"])
]


def read_jsonl(path):
    return list(map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()))


@pytest.fixture
def model(tokenizer):
    return random_hf_model("llama", "base", tokenizer, max_position_embeddings=256)


@pytest.fixture
def fake_replies(monkeypatch):
    """Replace generation by a function of each prompt's text."""

    def use(reply):
        def replies(self, prompts, _):
            return [reply(self.tokenizer.decode(ids)) for ids in prompts]

        monkeypatch.setattr(EvaluatedModel, "replies", replies)

    return use


@pytest.mark.parametrize("keys", ["LRT-NL", "similar", "numbers", "letters", "uuid"])
def test_generated_lines_are_reproducible_unique_and_spread(keys):
    for name in ("a.jsonl", "b.jsonl"):
        succeed(
            "cases", "lines", name, "task.sizes=[10, 1400]", "task.cases=5", f"task.keys={keys}"
        )
    assert Path("a.jsonl").read_bytes() == Path("b.jsonl").read_bytes()
    for case in read_jsonl("a.jsonl"):
        lines = re.findall(r"line (\S+): REGISTER_CONTENT is <(\d+)>", case["prompt"])
        (key, index), size = case["random_idx"], case["num_lines"]
        assert len(dict(lines)) == size and lines[index] == (key, str(case["expected_number"]))
        assert 5 * index // size == case["test_id"]


def test_lines_are_scored_by_length_and_depth_with_a_heat_map(model, fake_replies):
    def early_only(prompt):
        values = dict(re.findall(r"line (\S+): REGISTER_CONTENT is <(\d+)>", prompt)[:8])
        key = re.search(r"in line (\S+):\s*$", prompt)[1]
        return f"Line 7 has {values[key]}." if key in values else ""

    fake_replies(early_only)
    succeed("cases", "lines", "all.jsonl", "task.sizes=5,20", "task.cases=10")
    Path("longeval/lines/testcases").mkdir(parents=True)
    Path("longeval/lines/5_response.txt").write_text("Label: 1\n")
    for size in (5, 20):
        cases = [x | {"messages": None} for x in read_jsonl("all.jsonl") if x["num_lines"] == size]
        write_jsonl(f"longeval/lines/testcases/{size}_lines.jsonl", cases)
    args = ["eval", "base", "--task", "lines"]
    result = succeed(*args, "--data", "longeval", "--out", "found")
    assert [(row["size"], row["acc"]) for row in result["by_size"]] == [(5, 1.0), (20, 0.4)]
    assert [x["acc"] for x in result["by_size"][1]["by_depth"].values()] == [1, 1, 0, 0, 0]
    assert succeed(*args, "task.sizes=5,20", "task.cases=10") | {"path": "found"} == result
    labels = [x.text for x in ElementTree.parse("found/heat-map.svg").iter() if x.text]
    assert (labels.count("100%"), labels.count("0%"), len(read_jsonl("found/items.jsonl"))) == (
        7,
        3,
        20,
    )
    assert "40%" in command(*args, "--data", "longeval", "task.sizes=20").out
    few = succeed(*args, "task.sizes=20", "task.limit=5")
    assert [x["count"] for x in few["by_depth"].values()] == [1] * 5
    assert "only the sizes [5, 20]" in refused(*args, "--data", "longeval", "task.sizes=7")


def test_topics_match_loosely_but_listing_them_all_is_wrong(model, fake_replies):
    topics = ["The role of art in society", "Keeping bees"]
    data = write_jsonl("2_topics.jsonl", [{"prompt": "First?", "topics": topics, "test_id": 0}])
    for reply, right in {
        "Well, it was: the Role of Art in Society.": 1,
        "Bees": 0,
        str(topics): 0,
    }.items():
        fake_replies(lambda prompt, reply=reply: reply)
        assert succeed("eval", "base", "--task", "topics", "--data", data)["acc"] == right

    def follower(prompt):
        names = re.findall(r"next topic is (.*)\.", prompt)
        before = re.search(r"after (.*)\? Give", prompt)
        return names[names.index(before[1]) + 1 if before else 0]

    fake_replies(follower)
    result = succeed("eval", "base", "--task", "topics", "task.sizes=5", "task.cases=5")
    assert result["acc"] == 1 and len(result["by_depth"]) == 5


def test_skipping_an_unanswerable_question_keeps_its_neighbours(model, fake_replies):
    fake_replies(lambda prompt: "tide")
    qas = [{"question": "What?", "answers": [{"text": "tide"}] * n} for n in (1, 0, 1)]
    squad = {"data": [{"paragraphs": [{"context": "The tide.", "qas": qas}]}]}
    Path("squad.json").write_text(json.dumps(squad))
    args = ["eval", "base", "--task", "qa", "--data", "squad.json"]
    assert "paragraph 1, question 2: the question has no answer" in refused(*args)
    assert succeed(*args, "data.on_error=skip")["count"] == 2


def test_the_thinking_block_is_empty_and_is_not_scored_with_a_choice(model, fake_replies):
    turns = "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}(hm) {% endif %}"
    ends = "{{ m.content }}{{ eos_token }}{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    Path("thinks.jinja").write_text(turns + ends)
    fake_replies(lambda prompt: prompt.rpartition(":")[2])
    data = write_jsonl("qa.jsonl", [{"question": "Who?", "answer": "hm"}])
    args = ["--task", "qa", "--data", data, "task.template=thinks.jinja"]
    assert succeed("eval", "base", *args)["exact_match"] == 1


def test_a_long_prompt_is_never_cut(model, tokenizer):
    args = ["--task", "lines", "task.sizes=12", "task.cases=2", "task.max_new_tokens=5"]
    assert "256 positions" in command("eval", "base", *args, "--out", "found").err
    succeed("cases", "lines", "a.jsonl", "task.sizes=12", "task.cases=2")
    for case, line in zip(read_jsonl("a.jsonl"), read_jsonl("found/items.jsonl"), strict=True):
        ids = torch.tensor([tokenizer.encode(case["prompt"] + "\n")])
        generated = model.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        assert (
            line["tokens"] > 256 and line["reply"] == tokenizer.decode(generated.tolist()).strip()
        )
    random_hf_model("gpt2", "short", tokenizer)
    assert "64 positions" in refused("eval", "short", *args)


@pytest.mark.integration
def test_choices_agree_with_lm_eval_on_a_local_task(model):
    data = str(Path(write_jsonl("who.jsonl", CHOICES)).absolute())
    task = {
        "task": "who",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}, "cache_dir": str(Path("sets").absolute())},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    Path("tasks").mkdir()
    Path("tasks/who.yaml").write_text(json.dumps(task))
    native = succeed("eval", "base", "--task", "choice", "--data", data, "--out", "found")
    args = ["eval", "base", "--task", "lm-eval", "task.include_path=tasks", "task.tasks=who"]
    harness = succeed(*args)["results"]["who"]
    assert (native["acc"], native["acc_norm"]) == pytest.approx(
        (harness["acc"], harness["acc_norm"])
    )

    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    succeed("export", "base", "out")
    manager = TaskManager(include_path="tasks", include_defaults=False)
    reference = simple_evaluate("hf", "pretrained=out", ["who"], device="cpu", task_manager=manager)
    for sample, line in zip(
        reference["samples"]["who"], read_jsonl("found/items.jsonl"), strict=True
    ):
        expected = [total for total, _ in sample["filtered_resps"]]
        assert line["log_likelihoods"] == pytest.approx(expected, rel=1e-4)


def test_common_multiple_choice_formats_are_read(model):
    texts, question = CHOICES[1]["choices"], CHOICES[1]["question"]
    labelled = [{"text": text, "label": str(n)} for n, text in enumerate(texts, 1)]
    forms = [
        CHOICES[1],
        {"question": {"stem": question, "choices": labelled}, "answerKey": "2"},
        {
            "question_stem": question,
            "choices": {"text": texts, "label": [*"ABC"]},
            "answerKey": "B",
        },
        {"question": question, **dict(zip("ABC", texts, strict=True)), "answer": "b"},
        {"question": question, "options": texts, "answer": "A heron"},
    ]
    args = ["eval", "base", "--task", "choice", "--data", write_jsonl("a.jsonl", forms)]
    succeed(*args, "--out", "found", "task.style=letters")
    lines = read_jsonl("found/items.jsonl")
    assert all(x["answer"] == 1 for x in lines)
    assert all(x["log_likelihoods"] == pytest.approx(lines[0]["log_likelihoods"]) for x in lines)
    write_jsonl("a.jsonl", [CHOICES[0], CHOICES[0] | {"answer": "E"}])
    assert "a.jsonl, line 2: the answer 'E' is none of the choices" in refused(*args)
    write_jsonl("a.jsonl", [{"question": "1 + 0?", "choices": ["1", "2"], "answer": "1"}])
    assert "may mean two choices" in refused(*args)


def test_echoing_the_passage_is_no_exact_match(model, fake_replies):
    record = {
        "paragraph": "玉山高 3952 公尺。",
        "question": "玉山多高？",
        "references": ["3952 公尺"],
    }
    args = ["eval", "base", "--task", "qa", "--data", write_jsonl("a.jsonl", [record])]
    fake_replies(lambda prompt: prompt)
    assert succeed(*args) == pytest.approx({"exact_match": 0, "f1": 0.8, "contains": 1, "count": 1})
    fake_replies(lambda prompt: "３９５２公尺。\n問題：")
    assert succeed(*args)["exact_match"] == 1
    fake_replies(lambda prompt: "")
    assert succeed(*args)["f1"] == 0
    assert character_f1("the Harbour!", "harbor") == pytest.approx(2 * 6 / 13)


@pytest.mark.integration
def test_real_task_files_are_read_whole(model, fake_replies):
    fake_replies(lambda prompt: "")
    drcd, books = shared("data/tasks/drcd/dev.json"), shared("data/tasks/openbookqa/dev.jsonl")
    assert succeed("eval", "base", "--task", "qa", "--data", drcd)["count"] == 467
    result = succeed("eval", "base", "--task", "choice", "--data", books)
    assert (result["count"], result["chance"]) == (500, 0.25)


def test_a_wrong_task_is_refused_before_the_model_is_fetched():
    assert "Did you mean lines?" in refused("eval", "nowhere/at/all", "--task", "line")
    assert "task.size: unknown key" in refused("eval", "x", "--task", "lines", "task.size=3")
    assert "--data" in refused("eval", "nowhere/at/all", "--task", "qa")
    assert "--data" in refused("eval", "nowhere/at/all")
