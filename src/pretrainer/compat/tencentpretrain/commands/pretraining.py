"""Runs the `preprocess` and `pretrain` scripts, and Pretrainer's own `import` command."""

from pathlib import Path

from pretrainer.api.checkpoints import export
from pretrainer.api.training import train
from pretrainer.compat.tencentpretrain import tokenizer_keys
from pretrainer.compat.tencentpretrain.commands import training_run
from pretrainer.compat.tencentpretrain.formats import dataset_file, pickled_dataset
from pretrainer.compat.tencentpretrain.formats.model_import import import_model, is_model_folder
from pretrainer.compat.tencentpretrain.parallel_keys import launch_keys
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.compat.tencentpretrain.tokenizer_keys import load_dataset_tokenizers
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import remove_folder, require_new_file, require_unused, user_path
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.objectives.config import ALIASES, OBJECTIVES, TASKS
from pretrainer.tokenization.processor import Processor


def _dataset_keys(dataset: dataset_file.DatasetSpec) -> Keys:
    keys = dataset.config_keys()
    if dataset.processor not in ("vit", "beit"):
        keys["data.seq_len"] = dataset.seq_len
    return keys


def preprocess(settings: Settings) -> Keys:
    """Write `--dataset_path`, and print the equivalent config for `pretrainer prepare`."""
    dataset, result = dataset_file.write_dataset(settings, load_dataset_tokenizers(settings))
    keys = _dataset_keys(dataset)
    if section := tokenizer_keys.tokenizer_section(settings):
        keys["tokenizer"] = section
    if section := tokenizer_keys.target_tokenizer_section(settings):
        keys["target_tokenizer"] = section
    config = training_run.unflatten(keys)
    training_run.print_config(config, "prepare")
    return result | {"config": config}


def _training_processor(settings: Settings) -> Processor:
    base = settings.pretrained_model_path
    if base and is_model_folder(base) and not tokenizer_keys.tokenizer_section(settings):
        return find_model(base, False).require_processor()
    return load_dataset_tokenizers(settings)


def _export_saved_steps(settings: Settings, run: Path, every: int, accumulation: int) -> None:
    """Turn the weights saved during the run into model folders named `OUTPUT-STEP`."""
    for weights in sorted((run / "weights").glob("step-*")):
        step = int(weights.name.removeprefix("step-"))
        if step % every == 0 and step < settings.total_steps // accumulation:
            if not (model := run / f"model-step-{step}").exists():
                export(weights, model)
            training_run.link_output(model, f"{settings.output_model_path}-{step * accumulation}")
        remove_folder(weights)


def pretrain(settings: Settings) -> Keys:
    """Run `pretrain.py`. Its step counts are in batches, and Pretrainer's in optimizer steps."""
    launch, accumulation = launch_keys(settings)
    dataset = dataset_file.open_dataset(settings, _training_processor(settings))
    if "seq_length" in settings.cli_flags and settings.seq_length != dataset.settings.seq_length:
        reason = f"the dataset has {dataset.settings.seq_length}. Remove it, or preprocess again."
        raise settings.unsupported("seq_length", reason)
    settings = dataset.settings
    keys = _dataset_keys(dataset)
    objective = keys["objective"]["name"]
    heads = OBJECTIVES[objective].heads
    if settings.is_set("target") and set(settings.target) != set(heads):
        reason = f"the processor {dataset.processor} trains {' '.join(heads)}."
        if "target" in settings.cli_flags:
            raise settings.unsupported("target", reason)
        warn(f"{settings.describe('target')} is unused, since {reason}")
    every = max(1, settings.save_checkpoint_steps // accumulation)
    keys |= training_run.model_and_tokenizer_keys(settings, objective)
    keys |= training_run.optimization_keys(settings) | launch
    keys["train.steps"] = max(1, settings.total_steps // accumulation)
    if not (settings.gpu_ranks or settings.deepspeed):
        keys["train.device"] = "cpu"
    keys["checkpoint"] = {"every": every, "keep_weights": True}

    def start(config: Keys) -> Keys:
        result = train(config)
        if not training_run.is_main_process():
            return result
        _export_saved_steps(settings, user_path(config["out"]), every, accumulation)
        if not result["finished"]:
            return result
        output = user_path(settings.output_model_path)
        if not output.exists() or training_run.is_linked_output(output):
            training_run.link_output(result["model"], str(output))
        final = training_run.link_output(result["model"], f"{output}-{settings.total_steps}")
        return result | {"model": final}

    return training_run.run(settings, keys, [dataset.corpus["path"]], "train", start, accumulation)


def _is_pickled_dataset(path: Path) -> bool:
    """Tell a dataset from a checkpoint, which is a zip archive or starts with a number or dict."""
    if not path.is_file():
        return False
    try:
        return isinstance(next(pickled_dataset.read_instances(path))[1], tuple | str)
    except (UserError, StopIteration):
        return False


def import_file(source: str, out: str, settings: Settings) -> Keys:
    """Convert a checkpoint into a model folder, or a `dataset.pt` into JSON Lines."""
    if _is_pickled_dataset(file := user_path(source)):
        path = require_new_file(out, "OUT")
        processor = load_dataset_tokenizers(settings)
        summary = pickled_dataset.convert_dataset(file, settings.data_processor, processor, path)
        return {"path": str(path)} | summary
    if is_model_folder(source):
        raise UserError(f"{source} is a model folder already, and needs no import.")
    task = ALIASES.get(settings.task, settings.task)
    if task not in (None, *TASKS):
        raise UserError(f"--task: there is no task {task!r}. {suggest(task, TASKS)}")
    folder = user_path(out)
    require_unused(folder)
    import_model(settings, source, "FILE", folder, task)
    return {"path": str(folder)}
