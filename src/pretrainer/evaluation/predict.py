"""A stored model's answers for files without labels."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.discovery.locate import for_split, locate
from pretrainer.evaluation.load_objective import SavedObjective
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.objectives.common.data_checks import review_records
from pretrainer.tasks.base import Answer, Task
from pretrainer.tasks.data.prepare import prepare_inputs


def predict_texts(
    saved: PretrainedSource,
    data: DataConfig,
    given: Mapping[str, Any],
    vectors: Sequence[str],
    device: str,
    beams: int,
) -> tuple[list[Answer], Task]:
    """Return one answer for each record, in order. `given` holds keys of `objective`."""
    subject = SavedObjective(saved, data, given, for_task=True)
    task = subject.objective
    assert isinstance(task, Task)
    if data.on_error != "stop":
        raise UserError("data.on_error: `predict` writes a row for every record. Remove this key.")
    for name in set(vectors) - set(task.vectors):
        raise UserError(f"--{name}: the task {subject.name} has none to write. Remove it.")
    corpora = [
        locate(corpus, "--data", task.layout) for corpus in for_split(data.corpora("valid"), "test")
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        parts = []
        for number, located in enumerate(corpora):
            (folder := Path(scratch, str(number))).mkdir()
            parts.append(prepare_inputs(located, task.tokenizer, task.layout, folder))
            parts[-1].announce()
        records = [part.main for part in parts]
        review_records(task, records, "input")
        batch_size = subject.batch_size(records[0], device)

        from pretrainer.evaluation.task_metrics import predictions_for

        placed, answers = subject.placed(device), []
        for part in records:
            with Progress("Predicting", 1) as progress:
                answers += predictions_for(placed, task, part, batch_size, progress, beams)
    return [{key: x for key, x in answer.items() if key != "truth"} for answer in answers], task
