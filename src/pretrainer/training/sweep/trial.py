"""One run of a sweep: its name, its config, and how it ended."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.core.files import value_digest
from pretrainer.core.secrets import without_url_secrets
from pretrainer.training.config import Config
from pretrainer.training.load_config import load_config

MAX_NAME_CHARS = 120  # file systems allow 255 bytes, and temporary files add to a name
MAX_VALUE_CHARS = 32
Status = Literal["finished", "failed", "stopped", "waiting"]


@dataclass(frozen=True)
class Trial:
    """A run in the subfolder `name`. `settings` are the keys that set it apart from the others."""

    name: str
    config: Config
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """A digest of the config, without the keys that only say where the run happens."""
        values = without_url_secrets(self.config.plain())
        return value_digest({x: values[x] for x in values.keys() - {"out", "engine", "hub"}})


@dataclass(frozen=True)
class TrialResult:
    """A trial with what `train` returned for it, or with its error. Neither is set if it waits."""

    trial: Trial
    status: Status = "waiting"
    result: dict[str, Any] | None = None
    error: PretrainerError | None = None

    def row(self) -> dict[str, Any]:
        """Return the trial's entry in a sweep's `trials`."""
        result = self.result or {}
        return {
            "run": self.trial.name,
            "out": self.trial.config.out,
            "settings": without_url_secrets(self.trial.settings),
            "status": self.status,
            "error": str(self.error) if self.error else None,
            **{
                x: result.get(x)
                for x in ("valid", "parameters", "active_parameters", "step", "tokens", "seconds")
            },
        }


class TrialsFailed(PretrainerError):
    """A sweep has no result. The command exits with 2 if every cause is the user's mistake."""

    def __init__(self, headline: str, results: Sequence[TrialResult]) -> None:
        failed = [result for result in results if result.error]
        super().__init__(f"{headline} {failed[0].trial.name}: {failed[0].error}")
        self.trials = [result.row() for result in results]


class _TrialsRefused(TrialsFailed, UserError):
    pass


def failure(headline: str, results: Sequence[TrialResult]) -> TrialsFailed:
    """Return the error for a sweep that its failed trials have left without a result."""
    if all(isinstance(result.error, UserError | None) for result in results):
        return _TrialsRefused(headline, results)
    return TrialsFailed(headline, results)


def require_success(results: Sequence[TrialResult]) -> None:
    """Raise if every trial has failed."""
    if all(result.status == "failed" for result in results):
        raise failure("Every trial failed.", results)


def as_text(value: Any) -> str:
    """Write a value as it would follow `key=` on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def quoted_name(settings: Mapping[str, Any]) -> str:
    """Return `key=value,key=value` with every value in full, and percent-encoded."""
    return ",".join(f"{key}={quote(str(value), safe='')}" for key, value in settings.items())


def _abbreviate(value: Any) -> str:
    """Return the first words and numbers of a value, or the last ones of what may be a path."""
    text = re.sub(r"(?<=\d)[eE]\+?(?=[-\d])", "e", as_text(value))
    if re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) and len(text) <= MAX_VALUE_CHARS:
        return text  # without its sign or its point, it would read as another number
    text = "-".join(re.findall(r"[A-Za-z0-9_.]+", text))
    kept = text[-MAX_VALUE_CHARS:] if isinstance(value, str) else text[:MAX_VALUE_CHARS]
    return kept.strip("-.")


def trial_name(settings: Mapping[str, Any]) -> str:
    """Return a folder name that is safe on any file system, such as `optim.lr=0.01,train.seed=1`.

    Lists, paths and long values are abbreviated, and a digest then keeps the names apart. So it
    does for capital letters, which some file systems do not tell from small ones.
    """
    name = quoted_name(settings)
    if re.fullmatch(r"[a-z0-9_.,=-]*[a-z0-9]", name) and len(name) <= MAX_NAME_CHARS:
        return name
    settings = without_url_secrets(settings)
    short = ",".join(f"{_abbreviate(key)}={_abbreviate(value)}" for key, value in settings.items())
    return f"{short[:MAX_NAME_CHARS]}-{value_digest(settings)[:8]}"


def make_trial(base: Config, settings: Mapping[str, Any], name: str | None = None) -> Trial:
    """Return the trial that has the `base` config with `settings`, which are dotted keys."""
    overrides = [f"{key}={as_text(value)}" for key, value in settings.items()]
    return Trial(name or trial_name(settings), load_config(base, overrides), settings)
