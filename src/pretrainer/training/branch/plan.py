"""Joins a branch's learning rate and data to its parent's, once the data is prepared."""

import os
from copy import copy
from dataclasses import replace
from typing import Any

from pretrainer.core.config import flatten
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.sampling.timeline import Timeline
from pretrainer.models.requirements import BALANCING_KEYS
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.optim.lr_phases import CURVE_KEYS, LrPhase, continue_lr, rescale_lr
from pretrainer.training.branch.checks import check_steps
from pretrainer.training.branch.request import Branch
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.inputs.corpora import PreparedData, prepare_data
from pretrainer.training.planning.sizing import with_absolute_paths
from pretrainer.training.planning.stages import replan, with_minutes_as_tokens, with_requested_ends
from pretrainer.training.run_dir.ancestor import Ancestor
from pretrainer.training.run_dir.manifest import (
    BRANCH_MAY_CHANGE,
    RunManifest,
    describe_data,
)
from pretrainer.training.state import TrainerState

_TIMELINE_KEYS = {"data.train", "data.seq_len", "stages", "train.batch_size", "train.steps"}
_NAME_IT = "Restore it, or pass it as data.train to train on it as a new corpus."
_SHAPE_KEYS = {"train.steps", *(f"optim.{key}" for key in ("warmup", *CURVE_KEYS))}


def _fingerprints(corpora: list[dict[str, Any]]) -> set[str]:
    return {corpus["fingerprint"] for corpus in corpora}


def _check_data(branch: Branch, config: Config, data: PreparedData, parent: RunManifest) -> None:
    """Refuse data that has changed unasked, and say where a corpus cannot go on."""
    as_parent = config.replace(out=parent.config["out"])
    parent.require_same_teacher(as_parent, data)
    if not any(
        key.startswith(("data.", "stages")) for key in branch.keys.keys() - {"data.workers"}
    ):
        parent.require_same_data(as_parent, data, _NAME_IT)
    now = describe_data(data)
    known = _fingerprints(parent.data["train"] + parent.data["valid"])
    for split in ("train", "valid"):
        is_new = not _fingerprints(now[split]) <= known
        if is_new and OBJECTIVES[config.objective.name].requirements.has_reference:
            raise UserError(
                f"data.{split}: {config.objective.name} scored its data with the reference model "
                "before step 1, and cannot score more. Start a new run with model.path."
            )
    old_paths = {corpus.path for corpus in Config.parse(parent.config).data.corpora("train")}
    for corpus, described in zip(data.train, now["train"], strict=True):
        path = corpus.corpus_files.corpus.path
        is_old = path in old_paths or os.path.abspath(user_path(path)) in old_paths
        if is_old and described["fingerprint"] not in known:
            warn(
                f"{path} gives other training records than in the parent, so it starts from its "
                "beginning, and the model may see some of them again."
            )


def _with_weight(corpus: PreparedCorpus, weight: float | None) -> PreparedCorpus:
    files = copy(corpus.corpus_files)
    files.corpus = files.corpus.replace(weight=weight)
    return replace(corpus, corpus_files=files)


def _parent_data(parent: RunManifest, data: PreparedData) -> PreparedData:
    """Return the parent's mixture: from the branch's corpora if it has them all, or else anew."""
    known = {corpus.summary()["fingerprint"]: corpus for corpus in data.train}
    if _fingerprints(parent.data["train"]) <= known.keys():
        train = [_with_weight(known[x["fingerprint"]], x["weight"]) for x in parent.data["train"]]
        return replace(data, train=train)
    config = Config.parse(parent.config)
    try:
        data = prepare_data(config, data.processor, resumed=True, quiet=True)
        parent.require_same_data(config, data, "")
    except UserError as error:
        raise UserError(
            f"{error} An earlier release trained the parent, so a new mixture needs the parent's "
            "data once more, to find its position in it. If that has moved, first branch with "
            "only the new paths and train.stop_at=1, and then branch from there."
        ) from None
    return data


def _parent_timeline(parent: RunManifest, data: PreparedData) -> Timeline:
    """Return the parent's timeline. A run of release 0.2 or earlier did not store one."""
    if parent.timeline:
        return parent.timeline
    return _parent_data(parent, data).batch_sampler(Config.parse(parent.config)).timeline


def _new_timeline(
    branch: Branch,
    config: Config,
    data: PreparedData,
    parent: RunManifest,
    state: TrainerState,
    changes: set[str],
) -> tuple[Config, Timeline]:
    """Lay out the steps after the checkpoint. Return the config with its budget in steps too."""
    timeline = _parent_timeline(parent, data)
    new_stages = "stages" in changes and "stages" in branch.keys
    if branch.cooldown and config.stages and not new_stages:  # it stays in the stage that it is in
        *earlier, current = config.stages[: (timeline.phase(state.step).stage or 0) + 1]
        config = config.replace(stages=(*earlier, current.replace(until=None)))
        timeline = timeline.replace(phases=tuple(x for x, _ in timeline.spans(state.step)))
    elif new_stages:  # the earlier phases' numbers refer to stages that the branch does not have
        timeline = timeline.replace(phases=tuple(x.replace(stage=None) for x in timeline.phases))
    elif "train.steps" in changes:
        config = with_requested_ends(config, Config.parse(parent.requested))
    config = with_minutes_as_tokens(config, timeline, state)
    return replan(config, data, timeline, state.step, new_stages)


def _balancing(config: Config) -> dict[str, Any]:
    return {key: x for key, x in config.model.given().items() if key in BALANCING_KEYS}


def _resolved_config(config: Config, parent: RunManifest) -> Config:
    """Return the parent's resolved config, with all keys that a branch may change from `config`."""
    resolved = parent.resumed_config(config, same_device=True)
    train_keys = (*BUDGETS, "batch_size", "precision")
    return resolved.replace(
        optim=config.optim,
        model=resolved.model.replace(**_balancing(config)),
        stages=config.stages,
        train=resolved.train.replace(
            take_over=False, **{key: getattr(config.train, key) for key in train_keys}
        ),
        data=resolved.data.replace(seq_len=config.data.seq_len, keep_split=config.data.keep_split),
    )


def _changed_keys(old: Config, new: Config, parent: RunManifest, data: PreparedData) -> set[str]:
    """Return the keys in which the branch's result may differ from its parent's."""
    was, now = flatten(old.plain()), flatten(new.plain())
    prefixes = (*BRANCH_MAY_CHANGE, "validation.")
    keys = {key for key in now if key.startswith(prefixes) and now[key] != was.get(key)}
    if new.train.budget != old.train.budget:
        keys.add("train.steps")
    described = describe_data(data)
    return keys | {f"data.{split}" for split in described if described[split] != parent.data[split]}


def _lr_phases(
    branch: Branch, config: Config, parent: RunManifest, step: int, changes: set[str]
) -> tuple[LrPhase, ...]:
    optim = config.optim.to_settings()
    if not (changes & _SHAPE_KEYS or branch.cooldown):
        if "optim.lr" in changes:
            return rescale_lr(parent.lr_history, step, optim.lr)
        return parent.lr_phases
    given = {key for key in ("lr", "schedule", "decay") if f"optim.{key}" in branch.given(step)}
    if "optim.warmup" in changes and "optim.warmup" in branch.given(step):
        given.add("warmup")
    assert config.train.steps is not None
    return continue_lr(parent.lr_history, step, optim, config.train.steps, given)


def plan_branch(
    branch: Branch,
    config: Config,
    data: PreparedData,
    parent: RunManifest,
    ancestor: Ancestor,
    state: TrainerState,
) -> RunManifest:
    """Return the manifest with which the branch resumes from its parent's checkpoint."""
    _check_data(branch, config, data, parent)
    old, new = Config.parse(ancestor.config), _resolved_config(config, parent)
    step, timeline = state.step, parent.timeline
    changes = _changed_keys(old, new, parent, data)
    if changes & _TIMELINE_KEYS or branch.cooldown:
        new, timeline = _new_timeline(branch, new, data, parent, state, changes)
        check_steps(branch, new, parent, step)
        changes = _changed_keys(old, new, parent, data)  # another budget may give the same steps
    for first, last in reversed(branch.skip):
        timeline = (timeline or _parent_timeline(parent, data)).without_batches(first, last)
        changes.add("skip")
    if changes & {"train.batch_size", "train.precision", "stages"}:
        new = new.replace(train=new.train.replace(micro_batch_size=config.train.micro_batch_size))
    lr_phases = _lr_phases(branch, new, parent, step, changes)
    if lr_phases != parent.lr_phases and not changes:
        changes.add("optim.schedule")
    return parent.replace(
        id=os.urandom(8).hex(),
        requested=without_url_secrets(config.plain()),
        config=without_url_secrets(with_absolute_paths(new).plain()),
        data=describe_data(data),
        architecture=parent.architecture.with_settings(**_balancing(config)),
        timeline=timeline,
        lr_phases=lr_phases,
        ancestors=(*parent.ancestors, ancestor.replace(changes=tuple(sorted(changes)))),
    )
