"""Runs the scripts in TencentPretrain's `finetune/` and `inference/` folders."""

import shlex
from pathlib import Path

import numpy as np

from pretrainer.api.evaluation import evaluate
from pretrainer.api.prediction import predict
from pretrainer.api.training import finetune
from pretrainer.compat.tencentpretrain.commands import training_run
from pretrainer.compat.tencentpretrain.commands.script_io import output_file, sequence_length
from pretrainer.compat.tencentpretrain.formats.dataset_file import specaugment_keys
from pretrainer.compat.tencentpretrain.formats.model_import import resolve_model
from pretrainer.compat.tencentpretrain.parallel_keys import launch_keys
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.core.config import flatten
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic, user_path, write_text
from pretrainer.evaluation.predict import media_formatter
from pretrainer.model_io.load.locate import selected_runs
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import OBJECTIVES

_GRID_FLAGS = {
    "train.batch_size": "batch_size_list",
    "optim.lr": "learning_rate_list",
    "train.epochs": "epochs_num_list",
}


def _shared_options(settings: Settings, task: str) -> Keys:
    """Return the task's options that apply to both training and prediction."""
    if task == "prompt":
        return {"prompt_path": settings.prompt_path, "prompt_id": settings.prompt_id}
    if task == "extractive_qa":
        return {"doc_stride": settings.doc_stride}
    return {"target_len": settings.tgt_seq_length} if task == "text2text" else {}


def _training_options(settings: Settings, task: str) -> Keys:
    if task in ("classifier", "ranking") and settings.soft_targets:
        return {"soft_targets": True, "soft_alpha": settings.soft_alpha}
    if task == "multi_task" and settings.soft_targets:
        reason = "only a single classifier takes them. Remove it."
        raise settings.unsupported("soft_targets", reason)
    if task == "ner":
        return {"labels": settings.label2id_path, "crf": settings.crf_target}
    if task == "simcse":
        return {"temperature": settings.temperature, "pooling": settings.pooling}
    if task == "image_classifier":
        return {"crop": 1.0}
    keys = specaugment_keys(settings) if task == "speech2text" else _shared_options(settings, task)
    if task in ("text2text", "speech2text"):
        keys["label_smoothing"] = settings.label_smoothing or 0.0
    return keys


def _data_keys(settings: Settings, task: str) -> Keys:
    if task == "multi_task":
        return {"data.train": list(settings.dataset_path_list)}
    if settings.train_features_path:
        return {"data.train": settings.train_path, "data.folds": settings.folds_num}
    if task == "cloze":
        return {
            "data.train": [{"path": settings.train_path, "answers": settings.train_answer_path}],
            "data.valid": [{"path": settings.dev_path, "answers": settings.dev_answer_path}],
        }
    return {"data.train": settings.train_path, "data.valid": settings.dev_path}


def _fold_name(name: str, fold: int) -> str:
    path = Path(name)
    return str(path.with_name(f"{path.stem}-fold_{fold}{path.suffix}"))


def _write_outputs(settings: Settings, config: Keys, result: Keys) -> Keys:
    """Give a finished run's outputs the script's names, and evaluate on any `--test_path`."""
    if "folds" in result:
        for fold, run in enumerate(selected_runs(config["out"])):
            name = _fold_name(settings.output_model_path, fold)
            training_run.link_output(Path(run, "model"), name)
        path = output_file(settings, "train_features_path")
        with atomic(path) as temporary:
            temporary.write_bytes(Path(result["features"]).read_bytes())
        return result | {"features": str(path)}
    # TencentPretrain's grid search saves no model, so this one does only on request.
    if "trials" not in result or settings.is_set("output_model_path"):
        result["model"] = training_run.link_output(result["model"], settings.output_model_path)
    if settings.test_path:
        result["test"] = evaluate(result["model"], settings.test_path, quoting=False)
    return result


def _evaluate_zero_shot(settings: Settings, task: str) -> Keys:
    model = resolve_model(settings, "pretrained_model_path", task)
    objective = {"name": task} | _shared_options(settings, task)
    seq_len = sequence_length(settings, find_model(model).arch.max_positions)
    result: Keys = {"finished": True}
    for split, path in (("valid", settings.dev_path), ("test", settings.test_path)):
        if path:
            result[split] = evaluate(
                model, path, quoting=False, objective=objective, seq_len=seq_len
            )
    return result


def run_task(task: str, settings: Settings, search: bool = False) -> Keys:
    """Fine-tune for `task`, or only evaluate if `--epochs_num` is 0. `search` tries a grid."""
    if not settings.epochs_num:
        return _evaluate_zero_shot(settings, task)
    if settings.test_path and not user_path(settings.test_path).exists():
        raise UserError(f"--test_path: {settings.test_path} does not exist. Check the path.")
    if settings.train_features_path:
        output_file(settings, "train_features_path")  # fail now, and not after training
    launch, accumulation = launch_keys(settings)
    keys: Keys = {"objective": {"name": task} | _training_options(settings, task)}
    keys |= _data_keys(settings, task)
    keys |= training_run.model_and_tokenizer_keys(settings, task)
    keys |= training_run.optimization_keys(settings) | launch
    keys |= {"data.quoting": False, "train.epochs": settings.epochs_num}
    base = keys.get("model.path")
    if task == "speech2text":
        keys["data.seq_len"] = settings.tgt_seq_length
    elif OBJECTIVES[task].requirements.modality == "text":
        max_positions = find_model(base).arch.max_positions if base else settings.max_seq_length
        keys["data.seq_len"] = sequence_length(settings, max_positions)
    if task == "ner" and base:
        base_objective = find_model(base).training.get("objective", {})
        if base_objective.get("framed") is False:
            keys["objective"]["framed"] = False
    if task == "simcse":
        keys["validation.every"] = settings.eval_steps
    grid = {key: list(getattr(settings, x)) for key, x in _GRID_FLAGS.items()} if search else {}
    command = shlex.join(["finetune", task, *(f"--grid={key}={x}" for key, x in grid.items())])
    inputs = [
        path
        for flag, path in settings.cli_flags.items()
        if flag.startswith(("train_", "dev_", "label2id_path", "prompt_path"))
        and flag != "train_features_path"
    ]
    inputs += settings.dataset_path_list

    def start(config: Keys) -> Keys:
        result = finetune(task, config, grid=grid)
        if training_run.is_main_process() and result["finished"]:
            return _write_outputs(settings, config, result)
        return result

    return training_run.run(settings, keys, inputs, command, start, accumulation)


def search_grid(settings: Settings) -> Keys:
    return run_task("classifier", settings, search=True)


def _check_head_flags(settings: Settings, arch: Architecture) -> None:
    head = arch.head
    for flag, value in (("labels_num", len(head.labels)), ("labels_num_list", head.label_groups)):
        if settings.is_set(flag) and getattr(settings, flag) != value:
            raise UserError(
                f"--{flag}: the model has {value}. Remove the flag, or name another model."
            )
    if "crf_target" in settings.cli_flags and settings.crf_target != head.crf:
        raise UserError(
            f"--crf_target: the model has {'a' if head.crf else 'no'} CRF. Remove the flag."
        )


def _predict_command(model: str, data: str, options: Keys) -> str:
    argv = ["pretrainer", "predict", model, "--data", data, "data.quoting=false"]
    for key, value in flatten(options).items():
        flag = key if "." in key else f"--{key.replace('_', '-')}"
        argv.append(flag if value is True and "." not in key else f"{flag}={value}")
    return shlex.join(argv)


def _predict(settings: Settings, task: str, name: str | None = None) -> Keys:
    """Predict `--test_path` with the model `name`, which defaults to `--load_model_path`."""
    model = resolve_model(settings, "load_model_path", task, name)
    source = find_model(model)
    _check_head_flags(settings, source.arch)
    columns = [column for column in ("logits", "prob") if getattr(settings, f"output_{column}")]
    options: Keys = dict.fromkeys(columns, True)
    if OBJECTIVES[task].requirements.modality == "text":
        # A ranking model has no inference script of its own, and uses the classifier's.
        trained_as = source.training.get("objective", {}).get("name")
        objective = "ranking" if (task, trained_as) == ("classifier", "ranking") else task
        options["objective"] = {"name": objective} | _shared_options(settings, task)
        options["seq_len"] = sequence_length(settings, source.arch.max_positions)
    elif task == "speech2text":
        options["beams"] = settings.beam_width
    notice(f"The same: {_predict_command(model, settings.test_path, options)}")
    result = predict(model, settings.test_path, quoting=False, **options)
    if source.arch.modality != "text":  # use the script's format, however the model was trained
        result["text"] = media_formatter(task)(result["predictions"], columns)
    return result


def infer(task: str, settings: Settings) -> Keys:
    """Write the predictions for `--test_path` to `--prediction_path`."""
    reason = "one process predicts, with the whole model. Remove it, and start no launcher."
    if settings.world_size > 1:
        raise settings.unsupported("world_size", reason)
    if settings.enable_zero3:
        raise settings.unsupported("enable_zero3", reason)
    path = output_file(settings, "prediction_path")
    result = _predict(settings, task)
    write_text(path, result["text"])
    return {"path": str(path), "count": len(result["predictions"])}


def infer_folds(settings: Settings) -> Keys:
    """Average the predictions of the cross-validation models, and save them as features."""
    from pretrainer.evaluation.stacking_features import save_features, stacking_features

    path = output_file(settings, "test_features_path")
    per_fold = []
    for fold in range(settings.folds_num):
        result = _predict(settings, "classifier", _fold_name(settings.load_model_path, fold))
        per_fold.append(list(map(stacking_features, result["predictions"])))
    save_features(np.mean(np.array(per_fold), 0).tolist(), path)
    return {"path": str(path), "count": len(per_fold[0])}
