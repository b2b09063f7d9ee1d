"""Parsing configs from YAML, the command line and Python, and the errors for invalid ones."""

import typing

import pytest

from pretrainer import Config, UserError
from pretrainer.core.config import flatten
from pretrainer.training.load_config import load_config

from support import command, refused

DEFAULTS = flatten(Config().plain())


def load(*args):
    return load_config(None, ["data.train=a.txt", *args])


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    elif typing.get_origin(annotation) is not dict:
        for argument in typing.get_args(annotation):
            yield from literals(argument)


CHOICES = [
    (f"{name}.{key}", choice)
    for name, section in Config.model_fields.items()
    for key, field in getattr(section.annotation, "model_fields", {}).items()
    for choice in literals(field.annotation)
    if choice != "auto"
] + [("optim.schedule", "cosine"), ("objective", "lm")]


@pytest.mark.parametrize("key", [key for key in DEFAULTS if key != "objective.name"])
def test_every_misspelt_key_is_refused_with_the_right_one(key):
    message = refused("train", "data.train=a.txt", f"{key}{key[-1]}=1")
    assert f"{key}{key[-1]}: unknown key. Did you mean {key}?" in message


@pytest.mark.parametrize(("key", "choice"), CHOICES)
def test_every_misspelt_choice_is_refused_with_the_right_one(key, choice):
    message = refused("train", "data.train=a.txt", f"{key}={choice}{choice[-1]}")
    assert key in message and f"Did you mean {choice}?" in message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("steps=5", "Did you mean train.steps or"),
        ("train.seq_len=5", "Did you mean data.seq_len?"),
        ("objective.maks=1", "objective.maks: unknown key"),
        ("train.steps=0", "train.steps: expected greater than 0"),
        ("train.steps=true", "train.steps: expected a whole number"),
        ("train.steps=1.5", "train.steps: expected a valid integer"),
        ("train.batch_size=many", "a valid integer or 'auto', not 'many'"),
        ("optim.lr=nan", "optim.lr: expected a finite number"),
        (
            "optim.decay=20%",
            "optim.decay: expected a number, not a percentage. For 20%, write 0.2.",
        ),
        ("data.train[0].weight=2", "data.train is a list. Set all of it, as in 'data.train=["),
        ("train=5", "train: expected a mapping"),
        ("data.encoding=utf-9", "data.encoding: there is no encoding"),
        ("data.train=[{path: a, wieght: 2}]", "Did you mean data.train.0.weight?"),
        ("data.train=[{path: a, weight: 2}, b]", "a weight to every entry or to none"),
        ("data.train=[]", "data.train: the list is empty"),
        ("model={width: 100, heads: 3}", "a divisor of model.width=100"),
        ("train={steps: 1, epochs: 1}", "train.steps and train.epochs"),
        ("parallel.processes=0", "parallel.processes"),
        ("stray", "Write key=value"),
    ],
)
def test_a_wrong_value_names_its_key(override, expected):
    assert expected in refused("train", "data.train=a.txt", "out=run", override)


def test_yaml_overrides_and_python_build_the_same_config(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "objective: lm\ndata:\n  train: a.txt\ntokenizer:\noptim: {lr: 1e-3}\ntrain.tokens: 2.5M\n"
    )
    python = Config(data={"train": "a.txt"}, optim={"lr": 0.001}, train={"tokens": 2_500_000})
    assert load_config("a.yaml") == load("optim.lr=1e-3", "train.tokens=2.5e6") == python
    assert Config.parse(python.plain()) == python


@pytest.mark.parametrize("name", ["2026_01", "010", "no", "1e3", "a: b", "x #1", "2026-12-25"])
def test_names_stay_as_typed(name, tmp_path):
    assert load(f"out={name}").out == name
    if " " not in name:
        (tmp_path / "a.yaml").write_text(f"out: {name}\ndata: {{train: a}}")
        assert load_config("a.yaml").out == name


def test_a_budget_on_the_command_line_replaces_the_budget_in_the_file():
    assert load_config("demo", ["train.steps=7"]).train.budget == {"steps": 7}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_with_windows_encodings_and_line_ends_is_read(encoding, tmp_path):
    (tmp_path / "a.yaml").write_bytes("data:\r\n  train: 書.txt\r\n".encode(encoding))
    assert load_config("a.yaml").data.train[0].path == "書.txt"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n  steps: 1\ntrain:\n  seed: 2\n", "line 3: train is given twice"),
        ("data:\n\ttrain: a\n", "line 2"),
        ("out: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("just some prose", "write data.train="),
    ],
)
def test_bad_yaml_names_its_line(text, expected, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=expected):
        load_config("a.yaml")


def test_no_setting_is_silently_dropped_by_a_later_one():
    args = ["train", "data.train=a.txt", "out=run"]
    assert "optim: expected a mapping" in refused(*args, "optim=adamw", "optim.lr=1e-3")
    assert "only the last data.train counts" in command(*args, "data.train=b.txt").err


def test_ambiguous_counts_and_paths_are_parsed_or_refused():
    assert load_config(None, ["data.train=a", "train.tokens=1,000"]).train.tokens == 1000
    assert load_config(None, ["data.train=a", "out=[run]"]).out == "[run]"
    wrong = {"train.tokens=10.000": "Write 10000", "train.tokens=1e30": "too large"}
    for override, message in (wrong | {"out=caf\udce9": "is not UTF-8"}).items():
        with pytest.raises(UserError, match=message):
            load_config(None, ["data.train=a", override])


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("learning_rate=1e-4", "Use optim.lr"),
        ("train.gradient_accumulation_steps=4", "Use train.batch_size"),
        ("optim.warmup=500", "a fraction"),
        ("optim.clip=0", "null"),
        ("optim.schedule=cosine_with_min_lr", "optim.lr_floor"),
    ],
)
def test_a_setting_of_the_hf_trainer_is_answered_with_its_equivalent(override, advice):
    with pytest.raises(UserError, match=advice):
        load_config(None, [override], data=False)
