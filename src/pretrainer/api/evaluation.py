"""`evaluate` and `write_cases`: scoring a model, and generating benchmark cases."""

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from pretrainer.api import Name, check_reading_keys
from pretrainer.api.objects import Data, Model, takes_objects
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic, require_new_file, require_unused, user_path

_SCORING_KEYS = ("template", "batch_size", "limit", "max_new_tokens")


@takes_objects(data="data", use="validation")
def evaluate(
    model: Model,
    data: Data | None = None,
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
    """Score a model on `data` with an objective, or on the benchmark `task`, and return metrics.

    The default objective is the one that the model was trained with. `reading` takes keys of the
    `data` config section, such as `encoding`. `out` is a folder for a benchmark's details.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.evaluation.benchmarks.config import parse_benchmark, refuse_unused_in_scoring

    keys = {
        "valid": data,
        "seq_len": "auto" if seq_len is None else seq_len,
        **check_reading_keys(reading),
    }
    config = DataConfig.parse(keys, "data.")
    benchmark = parse_benchmark(task) if task else None
    if benchmark and (objective or seq_len or reference):
        raise UserError(
            "--task replaces the objective. Remove --objective, --seq-len and --reference."
        )
    if benchmark:
        refuse_unused_in_scoring(benchmark[1], has_data=bool(data))
    if not benchmark and (out or not data):
        raise UserError("--out goes with --task." if out else "--data: name the file to score.")
    folder = None if out is None else user_path(out)
    if folder:
        require_unused(folder)
    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.saved.sources import require_corpus_present
    from pretrainer.model_io.load.pretrained import find_model

    for corpus in config.corpora("valid"):  # fail before downloading the model
        require_corpus_present(corpus, "--data")
    find = partial(find_model, os.fspath(model), True, trust_remote_code)
    if benchmark:
        from pretrainer.evaluation.benchmarks.dispatch import run_benchmark

        corpora = [locate(corpus, "--data") for corpus in config.corpora("valid")]
        return run_benchmark(find, *benchmark, corpora, device, folder)
    from pretrainer.evaluation.evaluate import evaluate_model

    overrides = {"name": objective} if isinstance(objective, str) else objective or {}
    reference_name = None if reference is None else os.fspath(reference)
    source = find()
    return evaluate_model(
        source,
        DataConfig.parse(source.data_settings | keys, "data."),
        overrides,
        device,
        reference_name,
    )


def write_cases(task: str | Mapping[str, Any], out: Name) -> dict[str, Any]:
    """Write generated `lines` or `topics` cases to a JSON Lines file, for scoring or training."""
    from pretrainer.evaluation.benchmarks.config import parse_benchmark, refuse_unused
    from pretrainer.evaluation.benchmarks.longeval_data import SIZES, generate_cases

    name, options = parse_benchmark(task, SIZES)
    path = require_new_file(out, "OUT")
    count = 0
    refuse_unused(options, _SCORING_KEYS, "outside `pretrainer eval`")
    with atomic(path) as temporary, temporary.open("w", encoding="utf-8", newline="\n") as file:
        for case in generate_cases(name, options):
            file.write(json.dumps(case) + "\n")
            count += 1
    return {"path": str(path), "cases": count}
