"""A fine-tuned model's answers for new files."""

import csv
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pretrainer.api import Name, reading_keys
from pretrainer.api.multimodal import Files, perceive
from pretrainer.core.errors import UserError
from pretrainer.core.files import new_file, write_text
from pretrainer.core.spreadsheets import guarded

Answers = list[dict[str, Any]]
Writer = Callable[[Answers, Sequence[str]], str]


def _with_sources(answers: Answers, vectors: Sequence[str]) -> str:
    def cell(value: Any) -> str:
        values = value if isinstance(value, list) else [value]
        return guarded(" ".join(f"{x:.4f}" if isinstance(x, float) else x for x in values))

    columns = ["source", *(["text"] if "text" in answers[0] else ["label", "score"]), *vectors]
    rows = [columns, *([cell(answer[key]) for key in columns] for answer in answers)]
    csv.writer(table := io.StringIO(), "excel-tab", lineterminator="\n").writerows(rows)
    return table.getvalue()


def media_writer(objective: str | None) -> Writer:
    """The objective that a model was trained with may have a file format of its own."""
    from pretrainer.objectives.config import known_objective

    return getattr(known_objective(objective), "predictions_file", _with_sources)


def predict(
    model: Name,
    data: Files,
    *,
    out: Name | None = None,
    logits: bool = False,
    prob: bool = False,
    objective: str | Mapping[str, Any] | None = None,
    seq_len: int | None = None,
    labels: Sequence[str] = (),
    template: str = "{}",
    top_k: int = 5,
    beams: int = 1,
    device: str = "auto",
    trust_remote_code: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Answer for each record, image or recording. `predictions` has them in order.

    `text` has them in the task's format, unless they go to the file `out`; a .npy file gets the
    probabilities. CLIP and ViLT choose among `labels`, each put into `template`. The folds of a
    cross-validation are averaged. `reading` takes keys of `data`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.inference.config import Decoding, Predicting
    from pretrainer.model_io.load.locate import runs_of
    from pretrainer.model_io.load.pretrained import find_model

    reading = reading_keys(reading)
    options = Predicting.parse({"labels": labels, "template": template, "top_k": top_k})
    beams, path = (
        Decoding.parse({"beams": beams}).beams,
        None if out is None else new_file(out, "--out"),
    )
    models = [find_model(name, True, trust_remote_code) for name in runs_of(os.fspath(model))]
    given = {"name": objective} if isinstance(objective, str) else objective or {}
    vectors = [name for name, wanted in (("logits", logits), ("prob", prob)) if wanted]
    if beams > 1 and not (models[0].arch.decoder_layers and "lm" in models[0].arch.head.kinds):
        raise UserError(f"--beams: {models[0].name} writes no text. Remove it.")
    if (saved := models[0]).arch.modality == "text":
        from pretrainer.evaluation.predict import predict_texts

        if labels:
            raise UserError(f"--labels: {saved.name} cannot compare images with texts. Remove it.")
        config = DataConfig.parse(
            {"valid": data, "seq_len": seq_len or "auto", **saved.reading, **reading}, "data."
        )
        each = [predict_texts(own, config, given, vectors, device, beams) for own in models]
        answers, task = each[0]
        if len(each) > 1:
            answers = list(map(task.merged, zip(*(own for own, _ in each), strict=True)))
        write: Writer = task.written
    else:
        if given or seq_len or (vectors and saved.arch.embedding.speech):
            flag = "objective" if given else "seq-len" if seq_len else vectors[0]
            raise UserError(f"--{flag}: this has no effect on {saved.arch.modality}. Remove it.")
        answers = perceive(saved, data, options, beams, device, reading)
        write = media_writer(saved.training.get("objective", {}).get("name"))
    if path is None:
        return {"predictions": answers, "text": write(answers, vectors)}
    if path.suffix == ".npy":
        from pretrainer.evaluation.stacking_features import features, save_features

        if not save_features(list(map(features, answers)), path):
            raise UserError(f"--out: these answers make no matrix for {path}. Name a text file.")
    else:
        write_text(path, write(answers, vectors))
    return {"predictions": answers, "path": str(path)}
