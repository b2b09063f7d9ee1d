"""The scripts of `finetune/` and `inference/`."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.api.evaluation import evaluate
from pretrainer.api.prediction import media_writer, predict
from pretrainer.api.training import finetune
from pretrainer.compat.tencentpretrain import runs
from pretrainer.compat.tencentpretrain.datasets import augmentation_keys
from pretrainer.compat.tencentpretrain.importing import model_folder
from pretrainer.compat.tencentpretrain.launching import Keys, launch_keys
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.config import flatten
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic, user_path, write_text
from pretrainer.model_io.load.locate import runs_of
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.objectives.config import OBJECTIVES


def output_file(settings: Settings, flag: str) -> Path:
    """As in that tool, an earlier one is replaced."""
    path = user_path(settings.needed(flag))
    read = (
        user_path(x)
        for key, x in settings.typed.items()
        if key != flag and key.endswith("_path") and isinstance(x, str)
    )
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or any(path.resolve() == x.resolve() for x in read)
    ):
        raise UserError(
            f"--{flag}: cannot write {path}. Name another file, in a folder that exists."
        )
    return path


def length_for(settings: Settings, longest: int) -> int:
    return (
        settings.seq_length if settings.given("seq_length") else min(settings.seq_length, longest)
    )


def _options(settings: Settings, task: str) -> Keys:
    """Return those of the objective that predicting has too."""
    if task == "prompt":
        return {"prompt_path": settings.prompt_path, "prompt_id": settings.prompt_id}
    if task == "extractive_qa":
        return {"doc_stride": settings.doc_stride}
    return {"target_len": settings.tgt_seq_length} if task == "text2text" else {}


def _training_options(settings: Settings, task: str) -> Keys:
    if task in ("classifier", "ranking") and settings.soft_targets:
        return {"soft_targets": True, "soft_alpha": settings.soft_alpha}
    if task == "multi_task" and settings.soft_targets:
        raise settings.refusal("soft_targets", "only a single classifier takes them. Remove it.")
    if task == "text2text":
        return _options(settings, task) | {"label_smoothing": settings.label_smoothing or 0.0}
    if task == "ner":
        return {"labels": settings.label2id_path, "crf": settings.crf_target}
    if task == "simcse":
        return {"temperature": settings.temperature, "pooling": settings.pooling}
    if task == "speech2text":
        return augmentation_keys(settings) | {"label_smoothing": settings.label_smoothing or 0.0}
    return {"crop": 1.0} if task == "image_classifier" else _options(settings, task)


def _data_keys(settings: Settings, task: str) -> Keys:
    if task == "multi_task":
        return {"data.train": list(settings.dataset_path_list)}
    if settings.train_features_path:
        return {"data.train": settings.train_path, "data.folds": settings.folds_num}
    if task == "cloze":
        return {
            f"data.{part}": [
                {
                    "path": getattr(settings, f"{x}_path"),
                    "answers": getattr(settings, f"{x}_answer_path"),
                }
            ]
            for part, x in (("train", "train"), ("valid", "dev"))
        }
    return {"data.train": settings.train_path, "data.valid": settings.dev_path}


def _fold_name(name: str, fold: int) -> str:
    path = Path(name)
    return str(path.with_name(f"{path.stem}-fold_{fold}{path.suffix}"))


def _finish(settings: Settings, config: Keys, result: Keys) -> Keys:
    if "folds" not in result:
        if "trials" not in result or settings.given("output_model_path"):  # a grid saves none there
            result["model"] = runs.publish(result["model"], settings.output_model_path)
        return result | (
            {"test": evaluate(result["model"], settings.test_path, quoting=False)}
            if settings.test_path
            else {}
        )
    for fold, run in enumerate(runs_of(config["out"])):
        runs.publish(Path(run, "model"), _fold_name(settings.output_model_path, fold))
    with atomic(path := output_file(settings, "train_features_path")) as temporary:
        temporary.write_bytes(Path(result["features"]).read_bytes())
    return result | {"features": str(path)}


def _zero_shot(settings: Settings, task: str) -> Keys:
    model = model_folder(settings, "pretrained_model_path", task)
    options: Keys = {
        "objective": {"name": task} | _options(settings, task),
        "seq_len": length_for(settings, find_model(model).arch.max_positions),
    }
    parts = {"valid": settings.dev_path, "test": settings.test_path}
    return {"finished": True} | {
        name: evaluate(model, path, quoting=False, **options)
        for name, path in parts.items()
        if path
    }


def tune(task: str, settings: Settings, grid: bool = False) -> Keys:
    if not settings.epochs_num:
        return _zero_shot(settings, task)
    if settings.test_path and not user_path(settings.test_path).exists():
        raise UserError(f"--test_path: {settings.test_path} does not exist. Check the path.")
    if settings.train_features_path:
        output_file(settings, "train_features_path")
    launch, accumulation = launch_keys(settings)
    keys: Keys = {"objective": {"name": task} | _training_options(settings, task)} | _data_keys(
        settings, task
    )
    inputs = [
        x
        for key, x in settings.typed.items()
        if key.startswith(("train_", "dev_", "label2id", "prompt_p"))
        and key != "train_features_path"
    ]
    keys |= runs.model_keys(settings, task) | runs.training_keys(settings) | launch
    keys["data.quoting"] = False
    keys["train.epochs"], base = settings.epochs_num, keys.get("model.path")
    if task == "speech2text":
        keys["data.seq_len"] = settings.tgt_seq_length
    elif OBJECTIVES[task].modality == "text":
        keys["data.seq_len"] = length_for(
            settings, find_model(base).arch.max_positions if base else settings.max_seq_length
        )
    if (
        task == "ner"
        and base
        and find_model(base).training.get("objective", {}).get("framed") is False
    ):
        keys["objective"]["framed"] = False
    if task == "simcse":
        keys["validation.every"] = settings.eval_steps
    lists = {
        "train.batch_size": "batch_size",
        "optim.lr": "learning_rate",
        "train.epochs": "epochs_num",
    }
    values = {key: list(getattr(settings, f"{flag}_list")) for key, flag in lists.items() if grid}
    command = shlex.join(["finetune", task, *(f"--grid={key}={x}" for key, x in values.items())])

    def start(config: Keys) -> Keys:
        result = finetune(task, config, grid=values)
        return _finish(settings, config, result) if runs.leads() and result["finished"] else result

    return runs.run(
        settings, keys, [*inputs, *settings.dataset_path_list], command, start, accumulation
    )


def search_grid(settings: Settings) -> Keys:
    return tune("classifier", settings, grid=True)


def _require_labels(settings: Settings, saved: PretrainedSource) -> None:
    arch = saved.arch
    for flag, own in (
        ("labels_num", len(arch.head.labels)),
        ("labels_num_list", arch.head.label_groups),
    ):
        if settings.given(flag) and getattr(settings, flag) != own:
            raise UserError(
                f"--{flag}: the model has {own}. Remove the flag, or name another model."
            )
    if "crf_target" in settings.typed and settings.crf_target != arch.head.crf:
        raise UserError(
            f"--crf_target: the model has {'a' if arch.head.crf else 'no'} CRF. Remove the flag."
        )


def _predictions(settings: Settings, task: str, name: str | None = None) -> Keys:
    saved = find_model(model := model_folder(settings, "load_model_path", task, name))
    _require_labels(settings, saved)
    options: dict[str, Any] = {
        x: True for x in ("logits", "prob") if getattr(settings, f"output_{x}")
    }
    if OBJECTIVES[task].modality == "text":
        own = saved.training.get("objective", {}).get("name")
        objective = {"name": own if (task, own) == ("classifier", "ranking") else task} | _options(
            settings, task
        )
        options |= {
            "objective": objective,
            "seq_len": length_for(settings, saved.arch.max_positions),
        }
    elif task == "speech2text":
        options["beams"] = settings.beam_width
    words = ["pretrainer", "predict", model, "--data", settings.test_path, "data.quoting=false"]
    for key, value in flatten(options).items():
        flag = f"--{key.replace('_', '-')}"
        words.append(
            f"{key}={value}" if "." in key else flag if value is True else f"{flag}={value}"
        )
    notice(f"The same: {shlex.join(words)}")
    result = predict(model, settings.test_path, quoting=False, **options)
    if saved.arch.modality != "text":  # whatever the model was trained as
        result["text"] = media_writer(task)(
            result["predictions"], [x for x in ("logits", "prob") if x in options]
        )
    return result


def infer(task: str, settings: Settings) -> Keys:
    for name in ("world_size", "enable_zero3"):
        if getattr(settings, name) > (name == "world_size"):
            raise settings.refusal(
                name,
                "one process predicts, with the whole model. Remove it, and start no launcher.",
            )
    path, result = output_file(settings, "prediction_path"), _predictions(settings, task)
    write_text(path, result["text"])
    return {"path": str(path), "count": len(result["predictions"])}


def infer_folds(settings: Settings) -> Keys:
    from pretrainer.evaluation.stacking_features import features, save_features

    path = output_file(settings, "test_features_path")
    names = [_fold_name(settings.load_model_path, fold) for fold in range(settings.folds_num)]
    each = [
        list(map(features, _predictions(settings, "classifier", x)["predictions"])) for x in names
    ]
    save_features(np.mean(np.array(each), 0).tolist(), path)
    return {"path": str(path), "count": len(each[0])}
