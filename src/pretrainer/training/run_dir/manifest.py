"""A run's manifest, run.json, and the checks that a config and its data may resume the run."""

import json
import shlex
from typing import Any

from pydantic import field_validator

from pretrainer.core.config import Section, flatten
from pretrainer.core.errors import UserError
from pretrainer.core.hub import split_revision
from pretrainer.core.objects import is_reference, is_same_object
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.config import Reading
from pretrainer.data.sampling.timeline import Timeline
from pretrainer.models.architecture import Architecture
from pretrainer.optim.lr_phases import LrPhase
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.inputs.validation_digests import ValidationDigests
from pretrainer.training.run_dir.ancestor import Ancestor
from pretrainer.training.stages import describe_change

# The prefixes of the keys that may change on a resume. Where and how files are read may change
# too, since the resulting tokens are compared instead.
MAY_CHANGE = (
    *("out", "checkpoint.", "parallel.", "log.", "validation.", "hub.", "engine."),
    "model.trust_remote_code",
    "optim.spike_threshold",
    "objective.teacher",  # whose fingerprint is compared instead
    *("tokenizer.trust_remote_code", "target_tokenizer.trust_remote_code"),
    *("train.stop_at", "train.extend", "train.device", "train.deterministic", "train.compile"),
    *("train.micro_batch_size", "train.activation_checkpointing", "train.fp8", "train.cuda_graphs"),
    *(f"data.{key}" for key in ("train", "valid", "workers", *Reading.model_fields)),
)
# The prefixes of the further keys that a branch may change, and the exceptions among them.
BRANCH_MAY_CHANGE = (
    *("optim.", "stages", "train.batch_size", "train.precision", "data.seq_len", "data.keep_split"),
    *("model.load_balancing", "model.router_z_loss"),
)
_DECIDE_OPTIMIZER_STATE = ("optim.name", "optim.correct_bias")
# Left at `auto`, these keep the run's values on the same device, so that rounding is unchanged.
SPEED_KEYS = (
    *("train.compile", "train.micro_batch_size", "train.activation_checkpointing"),
    *("parallel.keep_gathered", "parallel.defer_reduce"),
)
_CHANGED = "is an object that has changed"
_CHANGED_MODEL = (
    "is a model with other weights or another config (seed any random weights, or resume with "
    "`train OUT`)"
)
_FIX = "Undo the change, or name a new `out` to start another run."


def branch_may_change(key: str) -> bool:
    return key.startswith(BRANCH_MAY_CHANGE) and key not in _DECIDE_OPTIMIZER_STATE


def _fix_or_branch(config: Config) -> str:
    command = f"pretrainer branch {shlex.quote(str(config.out))} NEW_OUT KEY=VALUE"
    return f"{_FIX} To train on with the change, use `{command}`."


def describe_data(data: PreparedData) -> dict[str, list[dict[str, Any]]]:
    """Return each corpus's weight, fingerprint and size, which a resume must reproduce.

    A teacher gives the targets, so its fingerprint is among them.
    """
    teachers = {"teacher": [{"fingerprint": data.teacher.fingerprint}]} if data.teacher else {}
    return teachers | {
        split: [
            {"weight": corpus.corpus_files.corpus.weight}
            | {key: corpus.summary()[key] for key in ("fingerprint", "records", "tokens")}
            for corpus in getattr(data, split)
        ]
        for split in ("train", "valid")
    }


def _format_budget(budget: dict[str, float]) -> str:
    return ", ".join(f"train.{key}={value:.15g}" for key, value in budget.items()) or "the default"


def _format(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class RunManifest(Section):
    """A run's config, model and data. It is run.json, in the run folder and in each checkpoint."""

    id: str
    requested: dict[str, Any]  # the config as it was given
    config: dict[str, Any]  # the config with the run's choices filled in
    architecture: Architecture
    data: dict[str, list[dict[str, Any]]]
    device: str
    matmul: str
    parameters: int | None = None
    validation: ValidationDigests | None = None
    native: bool = False
    checkpointed: bool = False
    base_step: int | None = None  # the training step of `model.path`, if Pretrainer trained it
    timeline: Timeline | None = None  # without one, the config's settings hold for every step
    lr_phases: tuple[LrPhase, ...] = ()  # empty unless an extension or a branch changed the curve
    ancestors: tuple[Ancestor, ...] = ()  # of a branch, oldest first

    @field_validator("requested", "config")
    @classmethod
    def _without_credentials(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_url_secrets(values)

    @property
    def parent(self) -> Ancestor | None:
        """The run that this one is a branch of."""
        return self.ancestors[-1] if self.ancestors else None

    @property
    def lr_history(self) -> tuple[LrPhase, ...]:
        """The phases of the learning rate. A run that was never changed has one."""
        config = Config.parse(self.config)
        assert config.train.steps is not None
        whole_run = LrPhase.whole_run(config.optim.to_settings(), config.train.steps)
        return self.lr_phases or (whole_run,)

    def same_budget(self, config: Config) -> bool:
        """Return whether `config` has the run's budget, as it was requested or in steps."""
        known = (Config.parse(self.requested), Config.parse(self.config))
        return config.train.budget in [other.train.budget for other in known]

    def changed_keys(self, config: Config) -> dict[str, str]:
        """Say how each key that affects the result has changed, apart from the budget.

        A key is unchanged if it is as requested or as resolved.
        """
        # The stored configs are parsed again, so that keys added since appear with their defaults.
        requested = flatten(Config.parse(self.requested).plain())
        resolved = flatten(Config.parse(self.config).plain())
        if resolved["data.version"] == 1 and not requested["data.isolate_documents"]:
            requested["data.isolate_documents"] = "auto"  # False was the default in that release
        if resolved["data.version"] == 1:  # which always truncates
            requested["data.long_records"] = "truncate"
        now = flatten(without_url_secrets(config.plain()))
        changes = {}
        for key in sorted(now.keys() | requested.keys()):
            if key.startswith(MAY_CHANGE) or key in (f"train.{name}" for name in BUDGETS):
                continue
            if is_same_object(now.get(key), resolved.get(key)):
                continue
            if is_reference(now.get(key)) and is_reference(resolved.get(key)):
                changes[key] = f"{key} {_CHANGED_MODEL if key == 'model.path' else _CHANGED}"
            elif key == "stages" and now[key] not in (requested[key], resolved[key]):
                changes[key] = describe_change(now[key], requested[key], resolved[key])
            elif now.get(key) not in (requested.get(key), resolved.get(key)):
                old, new = _format(resolved.get(key)), _format(now.get(key))
                changes[key] = f"{key} was {old} and is {new}"
        return changes

    def differences(self, config: Config) -> list[str]:
        """Describe each change that keeps `config` from resuming the run."""
        changes = list(self.changed_keys(config).values())
        if not config.train.extend and not self.same_budget(config):
            old = _format_budget(Config.parse(self.requested).train.budget)
            new = _format_budget(config.train.budget)
            changes.append(f"the budget was {old} and is {new} (train.extend=true allows this)")
        return changes

    def pin_base_model(self, config: Config) -> Config:
        """Return `config` with its Hub models pinned to the commits that this run began with."""
        teacher = self.config["objective"].get("teacher")
        name = config.objective.teacher_name
        if (
            name
            and name == self.requested["objective"].get("teacher")
            and split_revision(teacher)[1]
        ):
            config = config.replace(objective=config.objective.with_teacher(teacher))
        path = self.config["model"]["path"]
        is_pinned = path and split_revision(path)[1]
        if is_pinned and config.model.path == self.requested["model"]["path"]:
            return config.replace(model=config.model.replace(path=path))
        return config

    def require_same_config(self, config: Config) -> None:
        if changes := self.differences(config):
            can_branch = all(map(branch_may_change, self.changed_keys(config)))
            fix = _fix_or_branch(config) if can_branch else _FIX
            if self.parent and not can_branch:  # every `auto` would differ from a branch's values
                changes = [*changes[:3], "and more"] if len(changes) > 3 else changes
                resume = f"pretrainer train {shlex.quote(str(config.out))}"
                fix = f"It is a branch, which `{resume}` resumes. {fix}"
            raise UserError(
                f"{config.out} holds a run with another config: {'; '.join(changes)}. {fix}"
            )

    def _changed_reading(self, config: Config) -> list[str]:
        was, now = Config.parse(self.config).data.reading(), config.data.reading()
        changed = [key for key in now if was[key] != now[key]]
        return [f"data.{key} was {_format(was[key])} and is {_format(now[key])}" for key in changed]

    def require_same_teacher(self, config: Config, data: PreparedData) -> None:
        if describe_data(data).get("teacher") != self.data.get("teacher"):
            raise UserError(
                f"objective.teacher: {config.objective.teacher_name} has other weights or another "
                f"config than the teacher that the run in {config.out} began with. Name that one, "
                "or a new `out` to start another run."
            )

    def require_same_data(self, config: Config, data: PreparedData, fix: str | None = None) -> None:
        self.require_same_teacher(config, data)
        now = describe_data(data)
        fix = _fix_or_branch(config) if fix is None else fix
        for split in ("valid", "train"):
            if len(now[split]) != len(self.data[split]):
                raise UserError(
                    f"data.{split}: the run in {config.out} had {len(self.data[split])} entries "
                    f"here, not {len(now[split])}. {fix}"
                )
            for corpus, old, new in zip(
                getattr(data, split), self.data[split], now[split], strict=True
            ):
                name = corpus.corpus_files.corpus.path
                if old["weight"] != new["weight"]:
                    raise UserError(
                        f"data.{split}: the weight of {name} was {_format(old['weight'])} and is "
                        f"{_format(new['weight'])}. {fix}"
                    )
                if old != new and (keys := self._changed_reading(config)):
                    raise UserError(
                        f"{'; '.join(keys)}, so {name} gives other records than when the run in "
                        f"{config.out} began. {fix}"
                    )
                if old != new:
                    raise UserError(
                        f"data.{split}: the text of {name} has changed since the run in "
                        f"{config.out} began ({old['records']:,} records and "
                        f"{old['tokens']:,} tokens then, "
                        f"{new['records']:,} and {new['tokens']:,} now). {fix}"
                    )

    @property
    def device_name(self) -> str:
        """The kind of device that the run last trained on, without the parallel layout."""
        return self.device.partition("; ")[0]

    def resumed_config(self, config: Config, same_device: bool) -> Config:
        """Return the run's resolved config, with the keys in `MAY_CHANGE` taken from `config`."""
        resumed = Config.parse(self.config)
        same_speed = same_device and resumed.train.fp8 == config.train.fp8
        for name, section in config:
            # The tokenizers come from the checkpoint.
            if name in ("train", "model", "data", "parallel", "optim"):
                changes = {
                    key: value
                    for key, value in section
                    if f"{name}.{key}".startswith(MAY_CHANGE)
                    and not (same_speed and f"{name}.{key}" in SPEED_KEYS and value == "auto")
                }
                resumed = resumed.replace(**{name: getattr(resumed, name).replace(**changes)})
            elif name == "objective" and section.teacher_name:
                resumed = resumed.replace(
                    objective=resumed.objective.with_teacher(section.teacher_name)
                )
            elif name in MAY_CHANGE or f"{name}." in MAY_CHANGE:
                resumed = resumed.replace(**{name: section})
        return resumed
