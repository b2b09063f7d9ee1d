"""`preprocess`, `pretrain` and `import`."""

from pathlib import Path

from pretrainer.api.checkpoints import export
from pretrainer.api.training import train
from pretrainer.compat.tencentpretrain import instances, runs, vocabulary
from pretrainer.compat.tencentpretrain.datasets import Dataset, open_dataset, write_dataset
from pretrainer.compat.tencentpretrain.importing import import_model, is_ours
from pretrainer.compat.tencentpretrain.launching import Keys, launch_keys
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError, suggest
from pretrainer.core.files import new_file, remove_folder, require_unused, user_path
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.objectives.config import ALIASES, OBJECTIVES, TASKS
from pretrainer.tokenization.tokenizer import Tokenizer


def _data_keys(dataset: Dataset) -> Keys:
    keys: Keys = {"objective": dataset.objective(), **dataset.data_keys()}
    return keys | (
        {} if dataset.processor in ("vit", "beit") else {"data.seq_len": dataset.seq_len}
    )


def preprocess(settings: Settings) -> Keys:
    dataset, result = write_dataset(settings, vocabulary.both_sides(settings))
    sides = {
        "tokenizer": vocabulary.tokenizer_keys(settings),
        "target_tokenizer": vocabulary.target_keys(settings),
    }
    runs.show(
        config := runs.nested(_data_keys(dataset) | {x: keys for x, keys in sides.items() if keys}),
        "prepare",
    )
    return result | {"config": config}


def _tokenizer(settings: Settings) -> Tokenizer:
    base = settings.pretrained_model_path
    if base and is_ours(base) and not vocabulary.tokenizer_keys(settings):
        return find_model(base, False).require_tokenizer()
    return vocabulary.both_sides(settings)


def _publish_steps(settings: Settings, run: Path, every: int, accumulation: int) -> None:
    for kept in sorted((run / "weights").glob("step-*")):
        step = int(kept.name.removeprefix("step-"))
        if step % every == 0 and step < settings.total_steps // accumulation:
            if not (model := run / f"model-step-{step}").exists():
                export(kept, model)
            runs.publish(model, f"{settings.output_model_path}-{step * accumulation}")
        remove_folder(kept)


def pretrain(settings: Settings) -> Keys:
    launch, accumulation = launch_keys(settings)
    dataset = open_dataset(settings, _tokenizer(settings))
    if "seq_length" in settings.typed and settings.seq_length != dataset.settings.seq_length:
        raise settings.refusal(
            "seq_length",
            f"the dataset has {dataset.settings.seq_length}. Remove it, or preprocess again.",
        )
    settings, keys = dataset.settings, _data_keys(dataset)
    heads = OBJECTIVES[name := keys["objective"]["name"]].heads
    if settings.given("target") and set(settings.target) != set(heads):
        about = f"the processor {dataset.processor} trains {' '.join(heads)}."
        if "target" in settings.typed:
            raise settings.refusal("target", about)
        notice(f"Warning: {settings.spelt('target')} is unused, since {about}")
    every = max(1, settings.save_checkpoint_steps // accumulation)
    keys |= runs.model_keys(settings, name) | runs.training_keys(settings) | launch
    keys["train.steps"] = max(1, settings.total_steps // accumulation)
    keys |= {} if settings.gpu_ranks or settings.deepspeed else {"train.device": "cpu"}
    keys["checkpoint"] = {"every": every, "keep_weights": True}

    def start(config: Keys) -> Keys:
        result = train(config)
        if runs.leads():
            _publish_steps(settings, user_path(config["out"]), every, accumulation)
        if not (runs.leads() and result["finished"]):
            return result
        if not (plain := user_path(settings.output_model_path)).exists() or runs.is_spare(plain):
            runs.publish(result["model"], str(plain))
        return result | {"model": runs.publish(result["model"], f"{plain}-{settings.total_steps}")}

    return runs.run(settings, keys, [dataset.corpus["path"]], "train", start, accumulation)


def _holds_examples(path: Path) -> bool:
    """A checkpoint is an archive, or else begins with a number or a dictionary."""
    try:
        return path.is_file() and isinstance(next(instances.instances(path))[1], tuple | str)
    except (UserError, StopIteration):
        return False


def import_file(source: str, out: str, settings: Settings) -> Keys:
    if _holds_examples(user_path(source)):
        path, tokenizer = new_file(out, "OUT"), vocabulary.both_sides(settings)
        return {"path": str(path)} | instances.convert(
            user_path(source), settings.data_processor, tokenizer, path
        )
    if is_ours(source):
        raise UserError(f"{source} is a model folder already, and needs no import.")
    task = ALIASES.get(settings.task, settings.task)
    if task not in (None, *TASKS):
        raise UserError(f"--task: there is no task {task!r}. {suggest(task, TASKS)}")
    require_unused(folder := user_path(out))
    import_model(settings, source, "FILE", folder, task)
    return {"path": str(folder)}
