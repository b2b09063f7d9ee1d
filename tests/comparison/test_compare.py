"""`compare` on copies of one trained run, whose stored files are edited to stand for others."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pages import assert_self_contained, figure, read_page, table_rows, text_of, tooltips
from rich.cells import cell_len

import pretrainer

from support import command, refused, step_lines, succeed

pytestmark = pytest.mark.integration
FROZEN = Path(__file__).parents[1] / "frozen"


def edit_json(path, changes):
    content = json.loads(path.read_text())
    for key, value in changes.items():
        *parents, name = key.split(".")
        inner = content
        for parent in parents:
            inner = inner[parent]
        inner[name] = value
    path.write_text(json.dumps(content))


@pytest.fixture
def copy(trained):
    """Return a function that copies the run with other keys, stored fields and final scores."""

    def make(name, keys=None, stored=None, **scores):
        folder = Path(name)
        (folder / "model").mkdir(parents=True)
        for file in ("run.json", "metrics.jsonl", "model/pretrainer.json"):
            shutil.copy(trained / file, folder / file)
        keys = {f"{x}.{key}": v for key, v in (keys or {}).items() for x in ("requested", "config")}
        edit_json(folder / "run.json", keys | (stored or {}) | {"config.out": name})
        scores = {f"training.valid.{metric}": value for metric, value in scores.items()}
        edit_json(folder / "model/pretrainer.json", scores)
        return name

    return make


def field(result, name):
    return [run[name] for run in result["runs"]]


def cut_log(run, step, ending=""):
    path = Path(run, "metrics.jsonl")
    lines = [x for x in path.read_text().splitlines(True) if json.loads(x)["step"] <= step]
    path.write_text("".join(lines) + ending)
    shutil.rmtree(Path(run, "model"))


def test_runs_are_ranked_and_only_real_differences_are_listed(copy, trained):
    lr = json.loads((trained / "run.json").read_text())["config"]["optim"]["lr"]
    noise = {"log.tensorboard": True, "checkpoint.every": 7, "model.dropout": 0.0, "optim.lr": lr}
    noise["data.train"] = [{"path": "/moved/stories.txt"}]
    copy("a", loss=2.0), copy("b", noise | {"train.seed": 1}, loss=1.0)
    copy("c", stored={"config.optim.lr": 0.5}, loss=3.0)
    result = succeed("compare", "a", "b", "c", "./a/")
    assert result == pretrainer.compare(["a", Path("b")], "c")
    assert field(result, "rank") == [2, 1, 3] and result["best"] == "b"
    assert result["differences"] == {"train.seed": [0, 1, 0], "optim.lr": [lr, lr, 0.5]}
    assert result["derived"] == [] and result["page"] is None
    assert pretrainer.compare("a", "c")["derived"] == ["optim.lr"]
    last = step_lines(trained)[-1]
    assert all(result["runs"][0][key] == last[key] for key in ("step", "tokens", "seconds"))
    assert sorted(path.name for path in Path().iterdir()) == ["a", "b", "c"]


OTHER_TOKENS = {"validation.tokens": "other"}


@pytest.mark.parametrize(
    ("keys", "stored", "reason"),
    [
        ({"data.seq_len": 64}, {}, "another data.seq_len"),
        ({"objective": {"name": "mine"}}, {}, "another objective"),
        ({}, OTHER_TOKENS | {"validation.text": "other"}, "other validation data"),
        ({}, OTHER_TOKENS | {"validation.lossless": False}, "a tokenizer that loses"),
    ],
)
def test_scores_that_measure_different_things_are_not_ranked(copy, keys, stored, reason):
    result = succeed("compare", copy("a"), copy("b", keys, stored, loss=0.1))
    assert field(result, "group") == ["A", "B"] and field(result, "rank") == [None, None]
    assert result["best"] is None and reason in result["notes"][0]


def test_only_the_options_that_validation_uses_divide_runs(copy):
    options = [{"mask_rate": 0.15}, {"mask_rate": 0.15, "full_sentences": True}, {"mask_rate": 0.3}]
    runs = [copy(f"r{n}", {"objective": {"name": "mlm", **x}}) for n, x in enumerate(options)]
    assert field(succeed("compare", *runs), "group") == ["A", "A", "B"]


def test_bits_per_byte_rank_across_tokenizers_and_accuracy_ranks_a_task(copy):
    copy("a", loss=1.0, bits_per_byte=2.0), copy("b", {}, OTHER_TOKENS, loss=2.0, bits_per_byte=1.0)
    assert succeed("compare", "a", "b")["best"] == "b"
    assert "loss" not in command("compare", "a", "b").out.splitlines()[0]
    task = {"objective": {"name": "classifier"}, "validation.metric": "acc"}
    copy("c", task, loss=1.0, acc=0.7), copy("d", task, OTHER_TOKENS, loss=2.0, acc=0.8)
    assert succeed("compare", "c", "d")["best"] == "d"


def test_runs_that_are_training_diverged_or_damaged(copy):
    cut_log(copy("training"), 50, '{"step": 51, "loss": 2.')
    nan = {"loss": None, "grad_norm": None, "seconds": 9, "skipped": True}
    ending = [json.dumps({"step": step, "tokens": 128 * step} | nan) + "\n" for step in (21, 22)]
    cut_log(copy("diverged"), 20, "".join(ending))
    cut_log(copy("damaged"), 20, '\0\0\0\n[]\n{"step": 21, "loss": 1}\n')
    cut_log(copy("starting"), -1)
    runs = ["training", "diverged", "damaged", "starting", copy("done"), copy("also")]
    result = succeed("compare", *runs, "--out", "page.html")
    assert field(result, "status")[:4] == ["unfinished", "diverged", "unfinished", "unfinished"]
    assert field(result, "step") == [50, 22, 20, 0, 150, 150]
    assert field(result, "valid_step")[0] == 45
    assert field(result, "rank") == [None] * 4 + [1, 1]
    assert [x for x in result["notes"] if "damaged line" in x] == [
        "damaged: left out 3 damaged lines of its log."
    ]
    marks = tooltips(figure(read_page("page.html"), "Gradient norm"))
    assert "diverged: step 21 was skipped: not finite (loss not finite)" in marks


@pytest.mark.parametrize("content", [None, b"", b"\0" * 99, b"step,loss", b'{"step": 1}\r{"step"'])
def test_a_log_without_a_readable_step_is_pointed_out(copy, content):
    log = Path(copy("lost"), "metrics.jsonl")
    log.unlink()
    if content is not None:
        log.write_bytes(content)
    notes = " ".join(pretrainer.compare("lost")["notes"])
    assert "lost has trained further than it shows: its metrics.jsonl has no readable" in notes
    assert ("1 damaged line" in notes) == bool(content)


def test_a_run_shows_the_best_step_that_it_exported(copy):
    edit_json(Path(copy("a", loss=0.1234), "model/pretrainer.json"), {"training.step": 90})
    header, row = command("compare", "a").out.splitlines()[:2]
    assert row.split()[2] == "0.1234" and row[: header.index("at step") + 7].endswith(" 90")


def test_a_sweep_stands_for_its_trials_including_failed_ones(copy):
    copy("sweep/optim.lr=1", {"optim.lr": 1}), copy("sweep/optim.lr=2", {"optim.lr": 2})
    Path("sweep/logs").mkdir()
    trials = [{"run": f"optim.lr={x}", "settings": {"optim.lr": x}} for x in (2, 1, 3)]
    trials[2] |= {"status": "failed", "error": "Out of memory."}
    search = {"format": "pretrainer-search", "version": 1, "chosen": [], "trials": trials}
    Path("sweep/search.json").write_text(json.dumps(search))
    result = succeed("compare", "sweep", "--out", "page.html")
    assert field(result, "status") == ["finished", "finished", "failed"]
    assert result["differences"] == {"optim.lr": [2, 1, 3]}
    assert "optim.lr=3 failed: Out of memory." in result["notes"]
    assert field(succeed("compare", "."), "name") == field(result, "name")


def test_released_runs_open(copy):
    result = succeed("compare", *sorted(FROZEN.glob("0.[12].0")), copy("new"), "--out", "page.html")
    runs = {run["name"]: run for run in result["runs"]}
    assert runs["0.1.0/run"]["status"] == "unfinished" and runs["0.1.0/run"]["step"] == 3
    first, second = runs["0.1.0/folds/fold-0"], runs["0.1.0/folds/fold-1"]
    assert first["valid"]["acc"] == 0.5 and first["group"] != second["group"]


def test_a_key_that_an_older_release_lacks_is_no_difference(copy):
    path = Path(copy("old"), "run.json")
    manifest = json.loads(path.read_text())
    del manifest["config"]["train"]["fp8"], manifest["requested"]["train"]["fp8"]
    del manifest["validation"], manifest["parameters"]
    path.write_text(json.dumps(manifest))
    result = succeed("compare", "old", copy("new"))
    assert result["differences"] == {} and field(result, "rank") == [1, 1]
    assert succeed("compare", "old", copy("fp8", {"train.fp8": True}))["differences"] == {
        "train.fp8": [None, True]
    }


def test_text_stays_text_and_paths_and_credentials_stay_private(copy):
    name = "<script>\x1b[2J中文"
    secret = "https://user:hunter2@example.com/private/model?token=hunter2"
    copy(f"a/{name}", {"model.path": "/home/someone/x/base", "objective.<i>": "<b>\x1b[2J"})
    copy(f"b/{name}", {"model.path": "/home/someone/y/base"})
    copy("c", {"model.path": secret})
    printed = command("compare", "a", "b", "c", "--out", "page.html").out
    page = read_page("page.html")
    assert_self_contained(page)
    for text in (printed, text_of(page)):
        assert "a/<script>\\x1b[2J中文" in text and "x/base" in text and "<b>" in text
        assert not any(x in text for x in ("\x1b", "hunter2", "someone", "example.com"))
    assert "hunter2" not in json.dumps(succeed("compare", "a", "c"))


def test_twenty_runs_fit_a_terminal_and_a_small_page(copy, monkeypatch):
    for n in range(20):
        copy(f"runs/{'很長的名字' * 8}{n:02}", {"optim.lr": 0.01 + n * 1e-9}, loss=3 - n / 10)
    monkeypatch.setenv("COLUMNS", "60")
    printed = command("compare", "runs", "--out", "page.html").out
    assert max(map(cell_len, printed.splitlines())) <= 60 and "0.010000019" in printed
    page = read_page("page.html")
    assert Path("page.html").stat().st_size < 600_000
    assert [row[1] for row in table_rows(page)[1:21]] == [str(20 - n) for n in range(20)]
    lines = [x for x in figure(page, "Loss").iter("g") if "series" in x.get("class")]
    looks = {
        (x.get("class").split()[-1], x.find("svg/path").get("stroke-dasharray")) for x in lines
    }
    assert len(looks) == 20


def test_out_replaces_only_its_own_page(copy, trained):
    copy("a"), copy("b")
    for runs in (["a"], ["a", "b"]):
        succeed("compare", *runs, "--out", "page.html")
    assert "2 runs" in text_of(read_page("page.html").find(".//h1"))
    shutil.copy(trained / "report.html", "report.html")
    assert "is not a page of `compare`" in refused("compare", "a", "b", "--out", "report.html")
    assert Path("report.html").read_bytes() == (trained / "report.html").read_bytes()
    assert "ends in .html" in refused("compare", "a", "--out", "a/run.json")
    assert "folder that exists" in refused("compare", "a", "--out", "none/page.html")


def test_what_is_no_run_is_refused_by_name(copy, trained):
    copy("runs/small")
    assert "Did you mean runs/small?" in refused("compare", "runs/smal", "--out", "page.html")
    for part in ("model", "checkpoints/step-150", "metrics.jsonl"):
        assert f"Name {trained}." in refused("compare", trained / part)
    Path("empty").mkdir()
    assert "empty is not a run's folder" in refused("compare", "runs", "empty")
    edit_json(Path(copy("keyless"), "run.json"), {"config.train": {}})
    assert "run.json lacks train.steps" in refused("compare", "keyless")
    Path("runs/small/run.json").write_text("{")
    assert "run.json is not valid JSON" in refused("compare", "runs")
    assert not Path("page.html").exists()
    with pytest.raises(pretrainer.UserError, match="folders of runs"):
        pretrainer.compare({"model": "runs/small"})


def test_runs_on_an_object_store(copy, s3):
    s3.put(copy("a", loss=1.0), "bucket/runs/remote", recursive=True)
    result = succeed("compare", "s3://bucket/runs", copy("local", loss=2.0))
    assert result["best"] == "remote" and field(result, "step") == [150, 150]
    assert "does not exist" in refused("compare", "s3://bucket/none")


def test_comparing_does_not_import_torch(copy):
    code = (
        "import sys; from pretrainer.cli.main import main; "
        "sys.exit(main(['compare', 'a', 'b', '--out', 'page.html']) or 'torch' in sys.modules)"
    )
    copy("a"), copy("b")
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120, capture_output=True)
