"""What a run has fixed about itself, and whether a config and its data may continue it."""

import json
from typing import Any, Self

from pydantic import field_validator

from pretrainer.core.config import Section, flatten
from pretrainer.core.errors import UserError
from pretrainer.core.hub import split_revision
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.config import Reading
from pretrainer.models.architecture import Architecture
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.inputs.corpora import PreparedData

# Where and how files are read may change too: the tokens that result are compared instead.
MAY_CHANGE = (
    *("out", "checkpoint.", "parallel.", "log.", "validation.", "hub."),
    "model.trust_remote_code",
    *("tokenizer.trust_remote_code", "target_tokenizer.trust_remote_code"),
    *("train.stop_at", "train.extend", "train.device", "train.deterministic", "train.compile"),
    *("train.micro_batch_size", "train.activation_checkpointing"),
    *(f"data.{key}" for key in ("train", "valid", "workers", *Reading.model_fields)),
)
_FIX = "Undo the change, or name a new `out` to start another run."


def describe_data(inputs: PreparedData) -> dict[str, list[dict[str, Any]]]:
    return {
        part: [
            {"weight": prepared.located.corpus.weight}
            | {key: prepared.summary()[key] for key in ("fingerprint", "records", "tokens")}
            for prepared in getattr(inputs, part)
        ]
        for part in ("train", "valid")
    }


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class RunManifest(Section):
    """Stored as run.json, in the run folder and in each checkpoint."""

    id: str
    requested: dict[str, Any]  # the config as it was given
    config: dict[str, Any]  # resolved
    architecture: Architecture
    data: dict[str, list[dict[str, Any]]]
    device: str
    matmul: str
    native: bool = False
    checkpointed: bool = False
    base_step: int | None = None  # of the model that it began from, if that is one of ours

    @field_validator("requested", "config")
    @classmethod
    def _without_credentials(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_url_secrets(values)

    def same_budget(self, config: Config) -> bool:
        known = (Config.parse(self.requested), Config.parse(self.config))
        return config.train.budget in [other.train.budget for other in known]

    def differences(self, config: Config) -> list[str]:
        """Describe each key that would change the result. A key may be as given or as resolved."""
        # Parsed again, so that keys added by later versions appear with their defaults.
        requested, resolved = (
            flatten(Config.parse(c).plain()) for c in (self.requested, self.config)
        )
        if resolved["data.version"] == 1 and not requested["data.isolate_documents"]:
            requested["data.isolate_documents"] = "auto"  # it was stored as its default of then
        now, found = flatten(without_url_secrets(config.plain())), []
        if resolved["data.version"] == 1:  # which always truncates
            requested["data.long_records"] = "truncate"
        for key in sorted(now.keys() | requested.keys()):
            free = key.startswith(MAY_CHANGE) or key in (f"train.{name}" for name in BUDGETS)
            if not free and now.get(key) not in (requested.get(key), resolved.get(key)):
                found.append(f"{key} was {_shown(resolved.get(key))} and is {_shown(now.get(key))}")
        if not config.train.extend and not self.same_budget(config):
            was, wanted = (
                next((f"train.{key}={value:.15g}" for key, value in budget.items()), "the default")
                for budget in (Config.parse(self.requested).train.budget, config.train.budget)
            )
            found.append(f"the budget was {was} and is {wanted} (train.extend=true allows this)")
        return found

    def with_own_rules(self, config: Config) -> Config:
        """Return `config` with the version of the data rules that this run began under."""
        return config.replace(data=config.data.replace(version=self.config["data"]["version"]))

    def with_own_base(self, config: Config) -> Config:
        """Return `config` with its model from the Hub at the commit that this run began from."""
        path = self.config["model"]["path"]
        if (
            path
            and split_revision(path)[1]
            and config.model.path == self.requested["model"]["path"]
        ):
            return config.replace(model=config.model.replace(path=path))
        return config

    def require_config(self, config: Config) -> None:
        if found := self.differences(config):
            raise UserError(
                f"{config.out} holds a run with another config: {'; '.join(found)}. {_FIX}"
            )

    def _changed_reading(self, config: Config) -> list[str]:
        was, now = Config.parse(self.config).data.reading(), config.data.reading()
        changed = [key for key in now if was[key] != now[key]]
        return [f"data.{key} was {_shown(was[key])} and is {_shown(now[key])}" for key in changed]

    def require_data(self, config: Config, inputs: PreparedData) -> None:
        now = describe_data(inputs)
        for part in ("valid", "train"):
            if len(now[part]) != len(self.data[part]):
                raise UserError(
                    f"data.{part}: the run in {config.out} had {len(self.data[part])} entries "
                    f"here, not {len(now[part])}. {_FIX}"
                )
            for prepared, old, new in zip(
                getattr(inputs, part), self.data[part], now[part], strict=True
            ):
                name = prepared.located.corpus.path
                if old["weight"] != new["weight"]:
                    raise UserError(
                        f"data.{part}: the weight of {name} was {_shown(old['weight'])} and is "
                        f"{_shown(new['weight'])}. {_FIX}"
                    )
                if old != new and (keys := self._changed_reading(config)):
                    raise UserError(
                        f"{'; '.join(keys)}, so {name} gives other records than when the run in "
                        f"{config.out} began. {_FIX}"
                    )
                if old != new:
                    raise UserError(
                        f"data.{part}: the text of {name} has changed since the run in "
                        f"{config.out} began ({old['records']:,} records and "
                        f"{old['tokens']:,} tokens then, "
                        f"{new['records']:,} and {new['tokens']:,} now). {_FIX}"
                    )

    @property
    def device_name(self) -> str:
        """The kind of device that the run last trained on, without its layout."""
        return self.device.partition("; ")[0]

    def continued(self, config: Config, same_device: bool) -> Config:
        """Return the resolved config with the keys that may change taken from `config`."""
        old = Config.parse(self.config)
        speed = ("compile", "micro_batch_size", "activation_checkpointing")
        free = ("stop_at", "extend", "device", "deterministic", *speed)
        given = {key: getattr(config.train, key) for key in free}
        changes = {
            k: v for k, v in given.items() if not (same_device and k in speed and v == "auto")
        }
        sections = ("out", "checkpoint", "parallel", "log", "validation", "hub")
        return old.replace(
            train=old.train.replace(**changes),
            model=old.model.replace(trust_remote_code=config.model.trust_remote_code),
            data=config.data.replace(
                seq_len=old.data.seq_len, isolate_documents=old.data.isolate_documents
            ),
            **{key: getattr(config, key) for key in sections},
        )

    def with_config(self, resolved: Config) -> Self:
        """`stop_at` and `extend` belong to one command, not to the run."""
        lasting = resolved.replace(train=resolved.train.replace(stop_at=None, extend=False))
        return self.replace(config=without_url_secrets(lasting.plain()))
