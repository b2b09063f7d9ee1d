"""Measuring a model."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pretrainer.api import Name, reading_keys
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic, new_file, require_unused, user_path

_FOR_GENERATING = ("cases", "seed", "keys")
_FOR_SCORING = ("template", "batch_size", "limit", "max_new_tokens")


def _refuse_unread(options: Any, keys: Sequence[str], where: str) -> None:
    for key in filter(options.model_fields_set.__contains__, keys):
        raise UserError(f"task.{key}: this has no effect {where}. Remove it.")


def evaluate(
    model: Name,
    data: Name | Sequence[Name] | None = None,
    *,
    seq_len: int | None = None,
    objective: str | Mapping[str, Any] | None = None,
    reference: Name | None = None,
    task: str | Mapping[str, Any] | None = None,
    out: Name | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Score a model on held-out data by its own objective or another, or else on a `task`.

    `reading` takes the keys of `data`, such as `encoding`. `out` is a folder for a task's details.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.evaluation.benchmarks.config import parse_benchmark

    keys = {
        "valid": data,
        "seq_len": "auto" if seq_len is None else seq_len,
        **reading_keys(reading),
    }
    config, chosen = DataConfig.parse(keys, "data."), task and parse_benchmark(task)
    if chosen and (objective or seq_len or reference):
        raise UserError(
            "--task replaces the objective. Remove --objective, --seq-len and --reference."
        )
    if chosen:
        _refuse_unread(chosen[1], ["questions"], "outside `pretrainer cases`")
        _refuse_unread(chosen[1], _FOR_GENERATING if data else (), "on the cases of --data")
    if not chosen and (out or not data):
        raise UserError("--out goes with --task." if out else "--data: name the file to score.")
    if folder := None if out is None else user_path(out):
        require_unused(folder)
    from pretrainer.data.discovery.locate import locate, require_present
    from pretrainer.model_io.load.pretrained import find_model

    for corpus in config.corpora("valid"):  # before a model is fetched
        require_present(corpus, "--data")
    find = partial(find_model, os.fspath(model), True, trust_remote_code)
    if chosen:
        from pretrainer.evaluation.benchmarks.run import run_benchmark

        corpora = [locate(corpus, "--data") for corpus in config.corpora("valid")]
        return run_benchmark(find, *chosen, corpora, device, folder)
    from pretrainer.evaluation.evaluate import evaluate_model

    given = {"name": objective} if isinstance(objective, str) else objective or {}
    other = None if reference is None else os.fspath(reference)
    saved = find()
    return evaluate_model(
        saved, DataConfig.parse(saved.reading | keys, "data."), given, device, other
    )


def write_cases(task: str | Mapping[str, Any], out: Name) -> dict[str, Any]:
    """Generate cases of `lines` or `topics` into a JSON Lines file, to score or to train on."""
    from pretrainer.evaluation.benchmarks.config import parse_benchmark
    from pretrainer.evaluation.benchmarks.longeval_data import SIZES, generate_cases

    (name, options), path, count = parse_benchmark(task, SIZES), new_file(out, "OUT"), 0
    _refuse_unread(options, _FOR_SCORING, "outside `pretrainer eval`")
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
        for count, case in enumerate(generate_cases(name, options), 1):  # noqa: B007
            file.write(json.dumps(case) + "\n")
    return {"path": str(path), "cases": count}
