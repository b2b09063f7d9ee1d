"""`pretrainer predict`: a saved model's predictions for unlabelled files, and writing them."""

import csv
import io
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.core.files import write_text
from pretrainer.core.spreadsheets import escape_formula
from pretrainer.data.config import DataConfig
from pretrainer.data.discovery.locate import locate, with_split
from pretrainer.evaluation.load_objective import SavedObjective
from pretrainer.evaluation.stacking_features import save_features, stacking_features
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.objectives.common.data_checks import check_datasets
from pretrainer.objectives.config import find_objective
from pretrainer.tasks.base import Task
from pretrainer.tasks.data.prepare import prepare_inputs
from pretrainer.tasks.prediction_files import Prediction

Formatter = Callable[[Sequence[Prediction], Sequence[str]], str]


@dataclass(frozen=True)
class PredictRequest:
    """The checked arguments of `predict`."""

    data: Mapping[str, Any]  # `data.*` keys, with the input files under `valid`
    overrides: Mapping[str, Any]  # `objective.*` keys
    columns: Sequence[str]  # the optional columns to write: `logits` and `prob`
    beams: int
    device: str
    out: Path | None


def predict_files(
    models: Sequence[PretrainedSource],
    request: PredictRequest,
    predict_media: Callable[[], list[Prediction]],
) -> dict[str, Any]:
    """Return the `predictions`, with their formatted `text` or the `path` they were written to.

    Several `models` are the folds of a cross-validation, and are averaged. `predict_media` is
    called instead of a task if the model reads images or audio.
    """
    if models[0].arch.modality == "text":
        by_model, tasks = zip(*(_predict_texts(source, request) for source in models), strict=True)
        predictions = by_model[0]
        if len(models) > 1:
            predictions = list(map(tasks[0].average_predictions, zip(*by_model, strict=True)))
        formatter: Formatter = tasks[0].format_predictions
    else:
        predictions = predict_media()
        formatter = media_formatter(models[0].training.get("objective", {}).get("name"))

    path = request.out
    if path is None:
        return {"predictions": predictions, "text": formatter(predictions, request.columns)}
    if path.suffix != ".npy":
        write_text(path, formatter(predictions, request.columns))
    elif not save_features(list(map(stacking_features, predictions)), path):
        raise UserError(f"--out: these answers make no matrix for {path}. Name a text file.")
    return {"predictions": predictions, "path": str(path)}


def _predict_texts(
    source: PretrainedSource, request: PredictRequest
) -> tuple[list[Prediction], Task]:
    """Return one prediction for each record, in order, and the task that made them."""
    data = DataConfig.parse(request.data, "data.")
    saved_objective = SavedObjective(source, data, request.overrides, for_task=True)
    task = saved_objective.objective
    assert isinstance(task, Task)
    if data.on_error != "stop":
        raise UserError("data.on_error: `predict` writes a row for every record. Remove this key.")
    for name in request.columns:
        if name not in task.optional_columns:
            raise UserError(
                f"--{name}: the task {saved_objective.name} has none to write. Remove it."
            )
    corpora = [
        locate(corpus, "--data", task.layout)
        for corpus in with_split(data.corpora("valid"), "test")
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        datasets = []
        for number, corpus_files in enumerate(corpora):
            folder = Path(scratch, str(number))
            folder.mkdir()
            prepared = prepare_inputs(corpus_files, task.processor, task.layout, folder)
            prepared.print_summary()
            datasets.append(prepared.main)
        check_datasets(task, datasets, "input")
        batch_size = saved_objective.batch_size(datasets[0], request.device)

        from pretrainer.evaluation.task_metrics import predict_dataset

        model = saved_objective.load_model(request.device)
        predictions = []
        for dataset in datasets:
            with Progress("Predicting", 1) as progress:
                predictions += predict_dataset(
                    model, task, dataset, batch_size, progress, request.beams
                )
    for prediction in predictions:
        prediction.pop("truth", None)
    return predictions, task


def media_formatter(objective: str | None) -> Formatter:
    """Return the formatter of an image or audio task, or the general one for other objectives."""
    return getattr(find_objective(objective), "predictions_file", _format_with_sources)


def _format_with_sources(predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
    """Format a TSV table with each input's name, and its transcript or its label and score."""

    def cell(value: Any) -> str:
        items = value if isinstance(value, list) else [value]
        return escape_formula(
            " ".join(f"{item:.4f}" if isinstance(item, float) else item for item in items)
        )

    main_columns = ["text"] if "text" in predictions[0] else ["label", "score"]
    header = ["source", *main_columns, *columns]
    table = io.StringIO()
    writer = csv.writer(table, "excel-tab", lineterminator="\n")
    writer.writerow(header)
    writer.writerows([cell(prediction[key]) for key in header] for prediction in predictions)
    return table.getvalue()
