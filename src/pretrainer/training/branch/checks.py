"""Refuses a branch that makes no sense, as far as its keys and the parent's records show it."""

import shlex
from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.data.saved.sources import require_corpus_present, saved_at
from pretrainer.models.requirements import require_experts_for_keys
from pretrainer.optim.lr_phases import MIN_COOLDOWN_LR, lr_reached
from pretrainer.training.branch.request import Branch, inherited_config, with_schedule_defaults
from pretrainer.training.config import Config
from pretrainer.training.run_dir.manifest import RunManifest, branch_may_change
from pretrainer.training.stages import check_weight_counts, require_readable_lengths


def _check_fixed_keys(branch: Branch, config: Config, parent: RunManifest) -> None:
    changes = parent.replace(config=inherited_config(parent)).changed_keys(config)
    fixed = [change for key, change in changes.items() if not branch_may_change(key)]
    if config.data.version != (version := parent.config["data"]["version"]):
        fixed.append(f"data.version was {version} and is {config.data.version}")
    if fixed:
        raise UserError(
            f"{'; '.join(fixed)}. A branch keeps its parent's model, tokenizer, objective, kind of "
            "optimizer and data order. To change those, start a new run from the weights, with "
            f"`pretrainer train model.path={shlex.quote(branch.checkpoint)} ...`."
        )
    balancing = {key: x for key, x in config.model.given().items() if f"model.{key}" in changes}
    require_experts_for_keys(balancing, parent.architecture)
    if config.train.precision == "fp16" != parent.config["train"]["precision"]:
        raise UserError("train.precision: the checkpoint has no loss scale for fp16. Use bf16.")
    if config.hub.repo and config.hub.repo == parent.config["hub"]["repo"]:
        raise UserError(f"hub.repo: {config.hub.repo} has the parent's model. Name another.")
    if config.data.train is None:
        raise UserError("data.train: a branch needs training data. Name a corpus, or remove it.")
    if parent.config["data"]["valid"] and not (config.data.valid or config.data.keep_split):
        raise UserError(
            "data.valid: the parent held out no slice of data.train, so any slice may have been "
            "trained on. Name other validation data, or remove this key."
        )


def _check_budget(branch: Branch, config: Config, state: Mapping[str, Any]) -> None:
    train, step = config.train, state["step"]
    if not train.budget:
        raise UserError("train.steps: a branch needs a budget. Give one, or remove this key.")
    spent = {"steps": step, "tokens": state["tokens"], "minutes": state["seconds"] / 60}
    ((unit, budget),) = train.budget.items()
    if budget > spent.get(unit, 0):
        return
    if f"train.{unit}" not in branch.keys:
        raise UserError(
            f"train.steps: the parent's budget ends at this checkpoint, step {step}. Give a larger "
            f"one, which counts from step 0, such as train.steps={2 * step}."
        )
    taken, total = f"{spent[unit]:,}", f"{spent[unit] + budget}"
    if unit == "minutes":
        taken, total = f"{spent[unit]:.5g}", f"{spent[unit] + budget:.5g}"
    raise UserError(
        f"train.{unit}: the budget counts from step 0, and the checkpoint has had {taken} {unit}. "
        f"For {budget:,.15g} more {unit}, write train.{unit}={total}."
    )


def check_steps(branch: Branch, config: Config, parent: RunManifest, step: int) -> None:
    """Check what depends on the branch's number of steps, if `config` has that."""
    steps = config.train.steps
    if branch.skip and branch.skip[0][0] <= step:
        raise UserError(
            f"--skip: the checkpoint of step {step} has already trained on step "
            f"{branch.skip[0][0]}. Name an earlier checkpoint, or later steps."
        )
    if steps is None:
        return
    skipped = 0  # each gap brings the later batches forward
    for first, last in branch.skip:
        if first - skipped > steps:
            raise UserError(f"--skip: the branch ends at step {steps}, before it gets to {first}.")
        skipped += last - first + 1
    warmup = config.optim.to_settings().warmup
    if warmup != parent.config["optim"]["warmup"] and round(warmup * steps) >= steps - step:
        raise UserError(
            f"optim.warmup: it is a share of all {steps} steps, so {warmup:g} would last for the "
            f"whole branch, which has {steps - step}. Lower it."
        )


def check_inputs(branch: Branch, config: Config, parent: RunManifest) -> None:
    """Refuse the mistakes in the data's keys that show before a large checkpoint is copied."""
    named = {f"data.{split}": config.data.corpora(split) for split in ("train", "valid")}
    for index, task in enumerate(config.validation.tasks or ()):
        named[f"validation.tasks.{index}.data"] = list(task.data or ())
    for key, corpora in named.items():
        for corpus in corpora:
            require_corpus_present(corpus, key)
    train = named["data.train"]
    if config.stages and not any(saved_at(x.path) for x in train):  # which may hold several
        check_weight_counts(config, len(train))
    if parent.timeline and branch.keys.keys() & {"data.seq_len", "stages"}:
        require_readable_lengths(config, parent.timeline)


def checked_config(branch: Branch, parent: RunManifest, state: Mapping[str, Any]) -> Config:
    """Return the config of a new branch from the checkpoint whose state.json has `state`."""
    step = state["step"]
    config = branch.config(inherited_config(parent), step)
    _check_fixed_keys(branch, config, parent)
    _check_budget(branch, config, state)
    config = with_schedule_defaults(config, parent)
    check_steps(branch, config, parent, step)
    reached, peak = lr_reached(parent.lr_history, step), parent.config["optim"]["lr"]
    if (
        branch.cooldown
        and reached < MIN_COOLDOWN_LR * peak
        and "optim.lr" not in branch.given(step)
    ):
        raise UserError(
            f"--cooldown: the learning rate at step {step} is only {reached:.2g}, of a peak of "
            f"{peak:g}, so nothing is left to cool down. Name another checkpoint, or set optim.lr."
        )
    return config
