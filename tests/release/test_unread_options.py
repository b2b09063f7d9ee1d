"""An option that would change nothing is refused."""

import pytest
import yaml

from freeze_formats import FROZEN
from support import corpus_for, refused, succeed, train, train_args


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("optim.name=adamw optim.momentum=0.9", "optim.momentum: adamw has no use"),
        ("optim.name=adafactor optim.betas=[0.9,0.99]", "optim.betas: adafactor has no use"),
        ("optim.name=adafactor optim.eps=1e-6", "optim.eps: adafactor has no use"),
        ("optim.schedule=cosine optim.decay=0.2", "optim.decay: cosine has no use"),
        ("optim.schedule=constant optim.lr_floor=0.1", "optim.lr_floor: constant has no use"),
        ("validation.min_delta=0.1", "min_delta has no effect without patience"),
        ("objective=classifier objective.soft_alpha=0.2", "goes with soft_targets"),
        ("objective=bart objective.mask_share=0.5", "or set poisson_lambda=null"),
        ("data.media_field=photo", "data.media_field: lm reads only text"),
        ("data.max_seconds=5", "data.max_seconds: lm reads no audio"),
        ("data.train=[{path:~a.txt,folds:~2}]", "Set data.folds instead"),
        ("data.train=[{path:~a.txt,split:~other}]", "files have no split other"),
        ("data.train=[{path:~a.txt,answers:~b.json}]", "`answers` is for cloze"),
    ],
)
def test_an_unused_training_option_is_refused(corpus, keys, expected):
    args = [arg.replace("~", " ") for arg in keys.split()]
    assert expected in refused(*train_args(corpus, "run", "train.steps=2", *args))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("eval model --data a.txt data.shuffle=false", "data.shuffle: this takes only"),
        ("predict model --data a.txt data.folds=2", "data.folds: this takes only"),
        ("tokenizer train out --data a.txt data.workers=2", "data.workers: this takes only"),
        ("vocab build out.txt --data a.txt objective=mlm", "objective: this command takes only"),
        ("eval model --task lines --data a.jsonl task.seed=1", "task.seed: this has no effect"),
        ("eval model --task lines task.questions=2", "task.questions: this has no effect"),
        ("cases lines a.jsonl task.limit=2", "task.limit: this has no effect"),
    ],
)
def test_an_unused_option_of_another_command_is_refused(line, expected):
    assert expected in refused(*line.split())


@pytest.mark.integration
def test_a_run_records_no_value_that_it_never_reads(tmp_path):
    args = ["optim.name=adafactor", "optim.schedule=constant_with_warmup", "optim.warmup=0.5"]
    train(corpus_for("lm"), "run", "train.steps=4", "train.stop_at=3", *args)
    optim = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["optim"]
    assert {optim[key] for key in ("momentum", "betas", "eps", "decay", "lr_floor")} == {"auto"}


def test_beams_need_a_generative_model():
    samples = next(FROZEN.iterdir())
    args = ["predict", samples / "folds", "--data", samples / "sources/reviews.tsv"]
    assert "writes no text" in refused(*args, "--beams", 2)


@pytest.mark.integration
@pytest.mark.parametrize(
    "line",
    [
        "train {0}/converted data.train={0}/sources/story.txt data.seq_len=16",
        "finetune classifier model.path={0}/bert data.train={0}/sources/reviews.tsv",
    ],
)
def test_adafactor_is_not_handed_adamws_defaults(line):
    args = [arg.format(next(FROZEN.iterdir())) for arg in line.split()]
    assert succeed(*args, "optim.name=adafactor", "train.steps=4", "out=run")["finished"]
