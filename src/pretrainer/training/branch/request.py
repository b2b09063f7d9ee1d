"""What a `branch` command asks for, and the config that follows from it and from the parent's."""

import os
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pretrainer.core.config import flatten
from pretrainer.core.errors import UserError
from pretrainer.core.overrides import assign
from pretrainer.data.config import DataConfig
from pretrainer.optim.lr_phases import CURVE_KEYS
from pretrainer.training.config import BUDGETS, Config, ConfigSource
from pretrainer.training.load_config import read_settings
from pretrainer.training.planning.scaling_rules import auto_optim
from pretrainer.training.run_dir.manifest import SPEED_KEYS, RunManifest

StepRange = tuple[int, int]

BUDGET_KEYS = tuple(f"train.{name}" for name in BUDGETS)
# `auto` was decided once, for the parent.
_DECIDED = ("optim.", "train.batch_size", "train.precision", "data.seq_len")


def parse_ranges(ranges: str | Sequence[Any]) -> tuple[StepRange, ...]:
    """Return the steps to skip in order. Each range is `FIRST-LAST`, a pair or a single step."""
    if isinstance(ranges, str | int) or (
        len(ranges) == 2 and all(isinstance(x, int) for x in ranges)
    ):
        ranges = [ranges]
    parsed = []
    for item in ranges:
        text = "-".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UserError(
                f"--skip: expected the first and the last step, as in 1200-1300, not {text!r}."
            )
        parsed.append((int(match[1]), int(match[2] or match[1])))
    for (_, end), (start, _) in pairwise(sorted(parsed)):
        if start <= end:
            raise UserError(f"--skip: two ranges have step {start}. Join them.")
    return tuple(sorted(parsed))


def read_keys(source: ConfigSource, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the keys that a config and its overrides set, by their dotted names."""
    settings = read_settings(source, overrides)
    if any(x.startswith("out=") for x in (source, *overrides) if isinstance(x, str)):
        raise UserError("out: a branch's folder is the argument after the checkpoint. Remove out=.")
    settings.pop("out", None)
    for name, key in (("data", "train"), ("data", "valid"), ("validation", "tasks")):
        section = settings.get(name)
        if isinstance(section, dict) and isinstance(section.get(key), dict):
            section[key] = [section[key]]  # one entry replaces the parent's entries too
    return flatten(settings)


def inherited_config(parent: RunManifest) -> dict[str, Any]:
    """Return the parent's resolved config, without what belongs to that run alone."""
    values = Config.parse(parent.config).plain()
    requested = flatten(Config.parse(parent.requested).plain())
    for key in SPEED_KEYS:  # other ranks or another device may need other values
        if requested[key] == "auto":
            assign(values, key, "auto")
    assign(values, "log.profile", None)
    assign(values, "train.take_over", False)
    values["hub"] = {}
    return values


def _mixture(corpora: Any) -> list[tuple[str, float | None]]:
    """Return what identifies the entries of `data.train`, even after they were moved."""
    entries = DataConfig.parse({"train": corpora}, "data.").train or ()
    return [(os.path.basename(x.path.rstrip("/")), x.weight) for x in entries]


def _drop_from_stages(values: dict[str, Any], key: str) -> None:
    for stage in values["stages"] or ():
        stage[key] = None


@dataclass(frozen=True)
class Branch:
    """The arguments of `branch`. Every rank has a copy."""

    checkpoint: str
    out: str
    keys: Mapping[str, Any]  # by their dotted names
    cooldown: int | None = None
    skip: tuple[StepRange, ...] = ()

    def __post_init__(self) -> None:
        if self.cooldown is None:
            return
        if type(self.cooldown) is not int or self.cooldown < 1:
            raise UserError(f"--cooldown: expected a number of steps, not {self.cooldown!r}.")
        for key in BUDGET_KEYS:
            if self.keys.get(key):
                raise UserError(f"{key}: --cooldown sets the length of the branch. Keep one.")
        if str(schedule := self.keys.get("optim.schedule")).startswith("constant"):
            raise UserError(f"optim.schedule: {schedule} never cools down. Remove it.")

    def given(self, step: int) -> dict[str, Any]:
        """Return the keys that the user has set for a branch after `step`."""
        keys = {
            key: value
            for key, value in self.keys.items()
            if not (value == "auto" and key.startswith(_DECIDED))
        }
        if "optim.lr_decay" in keys:
            keys["optim.decay"] = keys.pop("optim.lr_decay")
        if self.cooldown:
            return {"optim.schedule": "linear"} | keys | {"train.steps": step + self.cooldown}
        return keys

    def config(self, inherited: Mapping[str, Any], step: int) -> Config:
        """Apply the keys to the inherited config. Settings that they make obsolete are dropped."""
        given, values = self.given(step), deepcopy(dict(inherited))
        if any(given.get(key) for key in BUDGET_KEYS):
            values["train"] |= dict.fromkeys(BUDGETS)
        if given.get("optim.schedule", values["optim"]["schedule"]) != values["optim"]["schedule"]:
            for key in CURVE_KEYS:
                del values["optim"][key]
            if given["optim.schedule"] == "constant":
                values["optim"]["warmup"] = 0
        objective = given.get("objective", given.get("objective.name"))
        if objective not in (None, values["objective"]["name"]):
            values["objective"] = {}  # so that the error is about its name, and not its options
        corpora = values["data"]["train"]
        # A stage's own value would override the new one.
        if "train.batch_size" in given:
            _drop_from_stages(values, "batch_size")
        if "data.seq_len" in given:
            _drop_from_stages(values, "seq_len")
        if _mixture(given.get("data.train", corpora)) != _mixture(corpora):
            _drop_from_stages(values, "weights")
        # Without this, the records that the parent held out would join its training data, which
        # would then be cut and shuffled anew.
        if given.get("data.valid") and not values["data"]["valid"]:
            values["data"]["keep_split"] = True
        for key, value in (given | {"out": self.out}).items():
            assign(values, key, value)
        return Config.parse(values)


def with_schedule_defaults(config: Config, parent: RunManifest) -> Config:
    """Fill in the keys of a new schedule. Raise if it has no use for one that is set."""
    steps = parent.config["train"]["steps"]
    return config.replace(optim=auto_optim(config.optim, parent.architecture, steps))
