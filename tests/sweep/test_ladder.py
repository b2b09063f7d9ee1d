"""Tests `sweep --ladder` and `plan --fit` with real trials."""

import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from pages import assert_self_contained, figure, read_page, table_rows

import pretrainer
from pretrainer.core.errors import PretrainerError
from pretrainer.training.scaling_law.stored import FILE

from support import command, corpus_for, refused, stories, succeed, thorough

pytestmark = pytest.mark.integration
BUDGETS = [6e7, 1.2e8, 2.4e8]
LADDER = ["--ladder", ",".join(map(str, BUDGETS))]
SMALL = ["train.batch_size=4", "train.precision=fp32", "train.device=cpu"]
TEXT = ["tokenizer.vocab_size=320", "data.seq_len=32"]
QUICK = ["checkpoint.export=false", "validation.every=null"]


class Count(pretrainer.Callback):
    """Counts the trials that start. With a callback, they train in this process."""

    started = 0

    def on_start(self, run):
        self.started += 1


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories")
    for name, texts in (("train", stories(1500)), ("valid", stories(20, seed=1))):
        (folder / f"{name}.txt").write_text("\n".join(texts) + "\n", encoding="utf-8")
    return [*(f"data.{x}={folder / x}.txt" for x in ("train", "valid")), *SMALL, *TEXT, *QUICK]


@pytest.fixture(scope="module")
def ladder(keys, tmp_path_factory):
    out = tmp_path_factory.mktemp("ladder") / "a&b<i>"
    result = pretrainer.sweep(*keys, f"out={out}", ladder=BUDGETS, predict=6e8, callbacks=[Count()])
    return SimpleNamespace(out=out, **result)


def tokenizer_of(run):
    return next(Path(run).glob("checkpoints/*/tokenizer/tokenizer.json")).read_bytes()


def test_each_budget_has_trials_of_several_sizes_and_rates(ladder):
    for budget in ladder.budgets:
        trials = [x for x in ladder.trials if x["budget"] == budget["flops"]]
        assert len({x["settings"]["model.width"] for x in trials}) >= 3
        assert len({x["settings"]["optim.lr"] for x in trials}) >= 4
        assert budget["loss"] == min(x["valid"]["loss"] for x in trials)
        for trial in trials:  # two layers, a gated feed-forward layer and causal attention
            width, tokens = trial["settings"]["model.width"], trial["tokens"]
            inner = 32 * -(-8 * width // 96)
            weights = 2 * (4 * width**2 + 3 * width * inner + 32 * width) + 320 * width
            assert trial["flops"] == 6 * weights * tokens
            assert abs(trial["flops"] - budget["flops"]) <= trial["flops"] / trial["step"] / 2
    assert len({tokenizer_of(x["out"]) for x in ladder.trials}) == 1


def test_the_overrides_give_the_predicted_run(ladder, keys):
    prediction = ladder.prediction
    real = succeed("train", *keys, "out=real", *prediction["overrides"])
    assert (real["parameters"], real["tokens"]) == (prediction["parameters"], prediction["tokens"])
    assert tokenizer_of("real") == tokenizer_of(ladder.best["out"])
    assert real["valid"]["tokens"] == ladder.best["valid"]["tokens"]
    assert real["valid"]["loss"] < ladder.best["loss"]
    assert prediction["loss_range"][0] < real["valid"]["loss"] < prediction["loss_range"][1]


def test_the_page_has_the_curves_and_every_trial(ladder):
    page = read_page(ladder.page)
    assert_self_contained(page)
    for title in ("Loss", "Model size", "Learning rate", "Sizes at equal FLOPs"):
        assert figure(page, title) is not None
    assert {x["run"] for x in ladder.trials} <= {row[0] for row in table_rows(page)}


def test_another_forecast_trains_nothing(ladder, keys):
    shutil.copytree(ladder.out, "copy")
    result = command("sweep", *keys, "out=copy", *LADDER, "--predict", "1e12")
    assert result.status == 0 and "Training " not in result.err
    assert "NOT RELIABLE" in result.out and "4.17k times the ladder's largest" in result.out
    assert all(f"{x['loss']:.4f}" in result.out for x in ladder.budgets)


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["--ladder", "1e8,1e9"], "--ladder: give at least 3"),
        (["--ladder", "1e8,1e9,1e9"], "--ladder: 1e9 is given twice"),
        (["--ladder", "1e8,1e9,1.1e9"], "--ladder: 1e9 and 1.1e9 are too close"),
        (["--ladder", "1e8,1.5e8,2e8"], "--ladder: the largest budget must be"),
        (["--ladder", "1e6,1e8,1e9"], "--ladder: 1e6 FLOPs do not last 10 steps"),
        (["--ladder", "1e8,1e9,1e18"], "--ladder: 1e18 FLOPs are too many"),
        (["--predict", "1e9"], "--predict: a forecast needs"),
        ([*LADDER, "--predict", "1e8"], "--predict: 1e8 is not beyond"),
        ([*LADDER, "--grid", "train.seed=[1,2]"], "--grid"),
        (["train.steps=5", *LADDER], "train.steps"),
        (["model.width=32", *LADDER], "model.width"),
        (["model.size=tiny", *LADDER], "model.size"),
        (["model.heads=7", *LADDER], "model: set model.heads"),
        (["optim.lr=0.01", *LADDER], "optim.lr"),
        (["validation.metric=acc", *LADDER], "validation.metric"),
        (["model.path=base", *LADDER], "model.path"),
        (["train.stop_at=3", *LADDER], "train.stop_at"),
        (["stages=[{until: 0.5, batch_size: 2}, {}]", *LADDER], "stages[0].batch_size"),
        (["objective=ner", "checkpoint.export=true", *LADDER], "objective"),
    ],
)
def test_a_ladder_that_makes_no_sense_is_refused(keys, arguments, key):
    assert refused("sweep", *keys, "out=ladder", *arguments).startswith(key)
    assert not Path("ladder").exists()


def test_plan_gives_the_schedule_without_a_fit():
    plan = succeed("plan", "llama-7b", "--gpu", "h100")
    assert (plan["lr"], plan["schedule"], plan["predicted_loss"]) == (3e-4, "cosine", None)
    assert plan["flops"] == pytest.approx(6 * plan["parameters"] * plan["tokens"], rel=0.1)


def test_plan_repeats_the_forecast_from_the_file_alone(ladder, keys):
    shutil.copy(ladder.fit, "fit.json")
    for given in ([], keys):
        plan = succeed("plan", *given, "--fit", "fit.json", "--gpu", "h100")
        assert plan["prediction"] == ladder.prediction
        assert (plan["lr"], plan["tokens"]) == (
            ladder.prediction["lr"],
            ladder.prediction["tokens"],
        )


def test_plan_says_how_far_a_day_on_a_cluster_is_from_the_ladder(ladder):
    args = ["plan", "--fit", ladder.out, "train.minutes=1440", "--devices", 8, "--gpu", "h100"]
    plan = succeed(*args)
    prediction = plan["prediction"]
    assert plan["seconds"] == pytest.approx(86400, rel=0.3)
    assert prediction["extrapolation"] == pytest.approx(plan["flops"] / BUDGETS[-1])
    assert not prediction["reliable"] and "cannot support" in prediction["warnings"][0]


def test_plan_keeps_given_keys_and_names_what_the_ladder_did_not_try(ladder):
    given = ["model.width=16", "optim.schedule=cosine", "optim.lr=0.0001", "train.steps=40"]
    plan = succeed("plan", "--fit", ladder.out, *given, "--gpu", "h100")
    assert (plan["lr"], plan["schedule"], plan["steps"]) == (1e-4, "cosine", 40)
    assert set(given) <= set(plan["prediction"]["overrides"])
    assert all(key in plan["prediction"]["warnings"][-1] for key in ("optim.schedule", "optim.lr"))


@pytest.mark.parametrize(
    "setting",
    ["objective.name=mlm", "data.train=other.txt", "data.seq_len=64", "tokenizer.vocab_size=512"],
)
def test_plan_refuses_the_fit_of_another_task(ladder, setting):
    assert refused("plan", "--fit", ladder.out, setting).startswith(setting.partition("=")[0])


def test_plan_compares_tokenizers_by_their_content(ladder, tokenizer):
    shutil.copytree(next((ladder.out / "tokenizers").iterdir()), "same")
    assert succeed("plan", "--fit", ladder.out, "tokenizer.path=same", "--gpu", "h100")["lr"]
    tokenizer.save(Path("other"))
    assert refused("plan", "--fit", ladder.out, "tokenizer.path=other").startswith("tokenizer.path")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "Upgrade"), ({"optima": []}, "is damaged"), ({"config": {}}, "is damaged")],
)
def test_a_fit_that_cannot_be_read_is_refused(ladder, change, message):
    Path(FILE).write_text(json.dumps(json.loads(Path(ladder.fit).read_text()) | change))
    assert message in refused("plan", "--fit", ".")
    assert "--fit: there is no" in refused("plan", "--fit", "nowhere")


class Mishap(Count):
    """Fails the second trial, or stops the eighth, of a command."""

    def __init__(self, stops=False):
        self.stops = stops

    def on_step(self, run, step, metrics):
        if self.stops and self.started == 8:
            signal.raise_signal(signal.SIGTERM)
        if not self.stops and self.started == 2:
            raise PretrainerError("The disk is on fire.")


@pytest.mark.thorough
def test_an_interrupted_ladder_resumes_to_the_same_forecast(ladder, keys):
    args = {"ladder": BUDGETS, "predict": 6e8}
    stopped = pretrainer.sweep(*keys, "out=run", **args, callbacks=[Mishap(stops=True)])
    assert not stopped["finished"] and stopped["prediction"] is None
    resumed = pretrainer.sweep(*keys, "out=run", **args, callbacks=[count := Count()])
    assert count.started == len(ladder.trials) - 7
    assert resumed["prediction"]["loss"] == ladder.prediction["loss"]


@pytest.mark.thorough
def test_a_failed_trial_is_reported_and_the_ladder_goes_on(keys):
    result = pretrainer.sweep(*keys, "out=run", ladder=BUDGETS, callbacks=[Mishap()])
    assert [x["error"] for x in result["trials"] if x["error"]] == ["The disk is on fire."]
    assert result["prediction"]["loss"] < result["best"]["loss"]


@pytest.mark.thorough
def test_a_staged_mixture_counts_each_corpus_by_its_share(keys):
    Path("few.txt").write_text("\n".join(stories(60, seed=2)) + "\n", encoding="utf-8")
    mixture = [f"data.train=[{keys[0].partition('=')[2]}, few.txt]", *keys[1:]]
    stages = "stages=[{until: 0.5, weights: [1, 0]}, {weights: [1, 1]}]"
    result = pretrainer.sweep(*mixture, stages, "out=run", ladder=BUDGETS, callbacks=[Count()])
    sources = json.loads(Path(result["fit"]).read_text())["data"]["sources"]
    assert [x["share"] for x in sources] == pytest.approx([0.75, 0.25], abs=0.01)
    assert succeed("plan", "--fit", "run")["prediction"] == result["prediction"]


@pytest.mark.parametrize("objective", thorough("mlm", "t5", "bilm", "vit"))
def test_a_ladder_takes_other_objectives(objective):
    data = [f"data.{x}={corpus_for(objective, n, n)}" for x, n in (("train", 900), ("valid", 30))]
    keys = [f"objective={objective}", *data, *SMALL, *QUICK, *([] if objective == "vit" else TEXT)]
    result = pretrainer.sweep(
        *keys, "out=run", ladder=[1e8, 2e8, 4e8], predict=8e8, callbacks=[Count()]
    )
    prediction = result["prediction"]
    real = succeed("train", *keys, "out=real", *prediction["overrides"])
    assert real["parameters"] == prediction["parameters"]
    assert real["tokens"] == pytest.approx(prediction["tokens"], rel=0.1)
    assert succeed("plan", "--fit", "run")["predicted_loss"] == pytest.approx(prediction["loss"])
