"""Finds the config keys in which runs differ, leaving out those that cannot change a result."""

import json
from collections.abc import Sequence
from typing import Any

from pretrainer.core.config import flatten
from pretrainer.data.config import Reading
from pretrainer.training.comparison.stored_runs import StoredRun
from pretrainer.training.config import BUDGETS, Config
from pretrainer.training.report.events import format_ranges
from pretrainer.training.run_dir.manifest import RunManifest

Values = dict[str, Any]

# The prefixes of the keys that say only where and how often a run stores or reports things.
_BOOKKEEPING = (
    *("out", "log.", "hub.", "engine.", "checkpoint.", "validation.", "data.workers"),
    *("parallel.timeout", "train.stop_at", "train.extend"),
)
_CHOOSE_THE_STEP = (
    *("checkpoint.keep_best", "validation.metric", "validation.patience", "validation.min_delta"),
)
# These say how files become tokens, so they do not matter if the tokens are the same.
_TOKENIZING = ("tokenizer.", "target_tokenizer", *(f"data.{key}" for key in Reading.model_fields))


def _matters(key: str) -> bool:
    if key.endswith("trust_remote_code"):
        return False
    return key in _CHOOSE_THE_STEP or not key.startswith(_BOOKKEEPING)


def _skipped_batches(manifest: RunManifest) -> str | None:
    return format_ranges(x for ancestor in manifest.ancestors for x in ancestor.skip) or None


def _resolved(manifest: RunManifest) -> Values:
    """Return the values that a run trained with. None means that a key does not apply."""
    values = flatten(manifest.config)
    arch = manifest.architecture
    # A model key that was left unset has the family's value, which the architecture records.
    for name, value in ({} if arch.hf_model else arch.model_dump(mode="json")).items():
        if values.get(f"model.{name}", "") in (None, "auto") and not isinstance(value, dict):
            values[f"model.{name}"] = value
    for key, value in values.items():
        if key.startswith("optim.") and value == "auto":
            values[key] = None
    values["--skip"] = _skipped_batches(manifest)
    values["device"] = manifest.device
    values["tokens in data.train"] = sum(corpus["tokens"] for corpus in manifest.data["train"])
    return values


def _are_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)


def _same_corpora(manifests: Sequence[RunManifest], split: str) -> bool:
    """Return whether the runs had the same tokens and weights, wherever their files were."""
    return _are_equal([manifest.data[split] for manifest in manifests])


def _was_set_differently(key: str, requested: Sequence[Values], defaults: Values) -> bool:
    keys = [f"train.{name}" for name in BUDGETS] if key == "train.steps" else [key]
    return not _are_equal([[run.get(x, defaults.get(x)) for x in keys] for run in requested])


def find_differences(runs: Sequence[StoredRun]) -> tuple[dict[str, list[Any]], list[str]]:
    """Return each differing key's value in every run, and the keys that nobody set differently.

    Those keys, such as a learning rate that `auto` has derived from the width, come last.
    """
    manifests = [run.manifest for run in runs if run.manifest]
    defaults = flatten(Config.parse({}).plain())
    requested = [flatten(x.requested) | {"--skip": _skipped_batches(x)} for x in manifests]
    resolved = list(map(_resolved, manifests))
    same_data = {f"data.{split}": _same_corpora(manifests, split) for split in ("train", "valid")}
    chosen: list[str] = []
    derived: list[str] = []
    for key in dict.fromkeys(key for values in resolved for key in values):
        if not _matters(key) or same_data.get(key):
            continue
        if all(same_data.values()) and key.startswith(_TOKENIZING):
            continue
        was_set = _was_set_differently(key, requested, defaults)
        # A run lacks the keys of other objectives and of later releases. That alone is no news.
        if not _are_equal([values.get(key) for values in resolved if was_set or key in values]):
            (chosen if was_set else derived).append(key)
    # A trial that never began has only the settings that its sweep gave it.
    remaining = iter(resolved)
    rows = [next(remaining) if x.manifest else flatten(x.trial.get("settings", {})) for x in runs]
    for run, row in zip(runs, rows, strict=True):
        chosen += [key for key in row if not run.manifest and key not in chosen]
    derived = [key for key in derived if key not in chosen]
    return {key: [row.get(key) for row in rows] for key in (*chosen, *derived)}, derived


def format_value(value: Any, nested: bool = False) -> str:
    """Write a config value much as on the command line. A corpus with no options is its path."""
    if isinstance(value, dict):
        given = {key: inner for key, inner in value.items() if inner is not None}
        if list(given) == ["path"]:
            return str(given["path"])
        return "{" + ", ".join(f"{key}: {format_value(x, True)}" for key, x in given.items()) + "}"
    if isinstance(value, list):
        text = ", ".join(format_value(inner, True) for inner in value)
        return text if len(value) == 1 and not nested else f"[{text}]"
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) and value == value.strip() != "" else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def format_values(values: Sequence[Any]) -> list[str]:
    """Format one key's values, in full if rounding would make two of them look alike."""
    texts = [format_value(value) for value in values]
    exact = [_as_json(value) for value in values]
    return texts if len(set(texts)) == len(set(exact)) else exact
