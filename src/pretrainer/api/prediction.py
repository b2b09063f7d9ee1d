"""`predict`: running a fine-tuned model on new files."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pretrainer.api import Name, check_reading_keys
from pretrainer.api.multimodal import predict_media
from pretrainer.api.objects import Model, takes_objects
from pretrainer.core.errors import UserError
from pretrainer.core.files import require_new_file


@takes_objects(data="data")
def predict(
    model: Model,
    data: Any,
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
    """Predict for each record, image or audio file in `data`.

    The result has the `predictions` in input order, and as `text` in the task's file format. With
    `out`, the text is written to that file instead; a .npy file gets the probabilities. CLIP and
    ViLT choose among `labels`, each inserted into `template`. The folds of a cross-validation are
    averaged. `reading` takes keys of the `data` config section.
    """
    from pretrainer.evaluation.predict import PredictRequest, predict_files
    from pretrainer.inference.config import GenerationOptions, PredictOptions
    from pretrainer.model_io.load.locate import selected_runs
    from pretrainer.model_io.load.pretrained import find_model

    reading = check_reading_keys(reading)
    options = PredictOptions.parse({"labels": labels, "template": template, "top_k": top_k})
    beams = GenerationOptions.parse({"beams": beams}).beams
    path = None if out is None else require_new_file(out, "--out")
    models = [find_model(name, True, trust_remote_code) for name in selected_runs(os.fspath(model))]
    overrides = {"name": objective} if isinstance(objective, str) else objective or {}
    columns = [name for name, requested in (("logits", logits), ("prob", prob)) if requested]

    source = models[0]
    arch = source.arch
    if beams > 1 and not (arch.decoder_layers and "lm" in arch.head.kinds):
        raise UserError(f"--beams: {source.name} writes no text. Remove it.")
    if arch.modality == "text":
        if labels:
            raise UserError(f"--labels: {source.name} cannot compare images with texts. Remove it.")
    elif overrides or seq_len or (columns and arch.embedding.speech):
        flag = "objective" if overrides else "seq-len" if seq_len else columns[0]
        raise UserError(f"--{flag}: this has no effect on {arch.modality}. Remove it.")

    data_keys = {"valid": data, "seq_len": seq_len or "auto", **source.data_settings, **reading}
    request = PredictRequest(data_keys, overrides, columns, beams, device, path)
    predict_fn = partial(predict_media, source, data, options, beams, device, reading)
    return predict_files(models, request, predict_fn)
