"""The steps that all training scripts share: building the config, running it and naming outputs."""

import json
import os
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path

import yaml

from pretrainer.checkpoint import store
from pretrainer.compat.tencentpretrain import model_keys, tokenizer_keys
from pretrainer.compat.tencentpretrain.formats.model_import import (
    files_digest,
    is_model_folder,
    resolve_model,
)
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.core.config import flatten
from pretrainer.core.console import muted, notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import remove_folder, user_path, value_digest
from pretrainer.core.overrides import assign
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.training_metadata import METADATA_FILE
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.launchers import find_rank_info
from pretrainer.training.load_config import load_config
from pretrainer.training.run_dir.manifest import MAY_CHANGE


def is_main_process() -> bool:
    rank_info = find_rank_info()
    return rank_info is None or rank_info.rank == 0


def _pretrained_model_keys(settings: Settings, task: str | None) -> Keys:
    keys: Keys = {
        "model.path": resolve_model(settings, "pretrained_model_path", task),
        "model.dropout": settings.dropout,
    }
    if task == "siamese" and settings.encoder == "dual":
        keys |= {"model.encoder": "dual", "model.tie_streams": settings.tie_weights}
    if settings.is_set("mask") and settings.encoder == "transformer":
        keys["model.mask"] = settings.mask
    if settings.use_lora:
        keys["model.lora"] = {
            "rank": settings.lora_r,
            "alpha": settings.lora_alpha,
            "dropout": settings.lora_dropout,
            "targets": ["query", "value"],
        }
    # An imported checkpoint already has the tokenizer that these flags describe.
    if (
        any(map(settings.is_set, ("tokenizer", "do_lower_case", "special_tokens_path")))
        and is_model_folder(settings.pretrained_model_path)
        and not tokenizer_keys.target_tokenizer_section(settings)
    ):
        keys["tokenizer"] = tokenizer_keys.tokenizer_section(settings) or {}
    return keys


def _new_model_keys(settings: Settings, objective_name: str) -> Keys:
    objective = OBJECTIVES[objective_name]
    if settings.use_lora:
        reason = "it would freeze random weights. Give --pretrained_model_path."
        raise settings.unsupported("use_lora", reason)
    if settings.decoder and objective.is_task and not objective.decoder:
        settings = settings.with_overrides({"decoder": None})
    target = ["mlm"] if "mlm" in objective.heads else []
    model = model_keys.model_section(settings.with_overrides({"target": target}))
    if not {"lm", "mlm", "bilm"} & set(objective.heads):
        model.pop("tie_embeddings", None)
        model.pop("head_bias", None)
    keys: Keys = {"model": model}
    if objective.requirements.modality != "images":
        tokenizer_keys.load_tokenizer(settings)  # raises an error that names any missing flag
        keys["tokenizer"] = tokenizer_keys.tokenizer_section(settings)
    if objective_name == "mt" and (section := tokenizer_keys.target_tokenizer_section(settings)):
        keys["target_tokenizer"] = section
    return keys


def model_and_tokenizer_keys(settings: Settings, objective_name: str) -> Keys:
    """Return the config keys for the model, its tokenizer, and any image or audio processing."""
    objective = OBJECTIVES[objective_name]
    pretrained = bool(settings.pretrained_model_path)
    if pretrained:
        keys = _pretrained_model_keys(settings, objective_name if objective.is_task else None)
    else:
        keys = _new_model_keys(settings, objective_name)
    if "cls" in objective.heads and settings.is_set("pooling"):
        keys["model.pooling"] = settings.pooling
    return keys | model_keys.media_keys(settings, objective, pretrained)


def optimization_keys(settings: Settings) -> Keys:
    """Return the config keys for the optimizer, the schedule, the seed and adversarial training."""
    schedule = settings.scheduler
    optim = {"name": settings.optimizer, "lr": settings.learning_rate, "schedule": schedule}
    if schedule != "constant":
        optim["warmup"] = settings.warmup
    if schedule == "tri_stage":
        optim["decay"] = settings.decay if settings.is_set("decay") else settings.lr_decay
    if settings.optimizer == "adamw":
        optim["correct_bias"] = False
    optim |= {"weight_decay": 0.0 if settings.use_lora else 0.01, "decayed": "matrices_and_tables"}
    keys: Keys = {"optim": optim, "train.seed": settings.seed}
    if settings.use_adv and settings.adv_type == "fgm":
        keys["train.adversarial"] = {"name": "fgm", "epsilon": settings.fgm_epsilon}
    elif settings.use_adv:
        keys["train.adversarial"] = {
            "name": "pgd",
            "epsilon": settings.pgd_epsilon,
            "alpha": settings.pgd_alpha,
            "steps": settings.pgd_k,
        }
    return keys


def unflatten(keys: Keys) -> Keys:
    """Turn dotted keys into a nested config of plain JSON values."""
    config: Keys = {}
    for key, value in json.loads(json.dumps(keys)).items():
        assign(config, key, value)
    return config


def print_config(config: Keys, command: str) -> None:
    if is_main_process():
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)
        print(f"# The same, as a FILE.yaml for `pretrainer {command}`\n{text}", flush=True)


def _run_folder_keys(settings: Settings, config: Keys, inputs: Iterable[str]) -> Keys:
    """Name the run folder by a hash of the config and the input files.

    Repeating a command therefore resumes its run, and any other command starts a new one.
    """
    paths = [user_path(name) for name in inputs]
    if base := config["model"].get("path"):
        paths += find_model(base).folder.glob("*.safetensors")
    files: list[Path] = []
    for path in paths:
        files += sorted(path.iterdir()) if path.is_dir() else [path]
    unhashed = (*MAY_CHANGE, "model.path", "data.version", "data.long_records")
    fixed = {key: value for key, value in flatten(config).items() if not key.startswith(unhashed)}
    name = value_digest(fixed, files_digest(*filter(Path.is_file, files)))[:8]
    out = f"{settings.output_model_path}.runs/{name}"
    if resumed := settings.resume_from_checkpoint:
        if (user_path(resumed) / "config.yaml").is_file():
            return {"out": resumed, "train.extend": True}
        is_export = (user_path(resumed) / METADATA_FILE).is_file()
        if not (is_export and store.Checkpoints(user_path(out)).steps()):
            raise settings.unsupported(
                "resume_from_checkpoint",
                f"name a run in {settings.output_model_path}.runs. DeepSpeed's optimizer state is "
                "not read, but --pretrained_model_path takes its weights.",
            )
    return {"out": out}


def _read_metric_lines(config: Keys) -> list[str]:
    files = sorted(user_path(config["out"]).rglob("metrics.jsonl"))
    return [line for file in files for line in file.read_text(encoding="utf-8").split("\n")[:-1]]


def _append_to_log(settings: Settings, lines: Iterable[str], accumulation: int) -> None:
    """Append metrics to `--log_path`, with one training loss every `--report_steps` batches."""
    with user_path(settings.log_path).open("a", encoding="utf-8") as log:
        for line in lines:
            metrics = json.loads(line)
            if (
                "loss" not in metrics
                or metrics["step"] * accumulation % settings.report_steps < accumulation
            ):
                log.write(f"{line}\n")


def run(
    settings: Settings,
    keys: Keys,
    inputs: Iterable[str],
    command: str,
    start: Callable[[Keys], Keys],
    accumulation: int = 1,
) -> Keys:
    """Build and print a run's config and, unless this is a dry run, call `start` with it.

    `inputs` are the files that the run reads, and `command` is the equivalent Pretrainer command.
    """
    config = unflatten({"out": None} | keys | _run_folder_keys(settings, unflatten(keys), inputs))
    load_config(config)
    wants_log = settings.log_path and settings.log_file_level != "ERROR" and settings.report_steps
    writes_log = wants_log and is_main_process()
    if writes_log and not user_path(settings.log_path).parent.is_dir():
        raise UserError(
            f"--log_path: cannot write {settings.log_path}. Name a file in a folder that exists."
        )
    # These are read first, so that they do not count as unused.
    quiet = settings.log_level == "ERROR"
    dry_run = settings.dry_run
    settings.warn_unused()
    print_config(config, command)
    if dry_run:
        return {"config": config}
    earlier = set(_read_metric_lines(config) if writes_log else ())
    try:
        with muted(quiet):
            result = start(config)
    finally:
        if writes_log:
            new_lines = [line for line in _read_metric_lines(config) if line not in earlier]
            _append_to_log(settings, new_lines, accumulation)
    return result | {"config": config} if result else result  # only the main rank has a result


def is_linked_output(path: Path) -> bool:
    """Return whether `path` is an exported model of hard links only, which is safe to delete."""
    files = [file for file in path.rglob("*") if not file.is_dir()]
    linked = all(file.lstat().st_nlink > 1 for file in files)
    return linked and (path / METADATA_FILE).is_file() and not path.is_symlink()


def vacate(path: Path) -> Path:
    """Free `path` for an output. Anything there that has no other copy becomes `NAME.old-N`."""
    if is_linked_output(path):
        remove_folder(path)
    elif os.path.lexists(path):
        backups = (f"{path}.old-{number}" for number in count(1))
        backup = path.rename(next(name for name in backups if not os.path.lexists(name)))
        notice(f"Keeping the earlier {path} as {backup}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def link_output(model: str | Path, name: str) -> str:
    """Hard-link a run's model folder to the `name` that TencentPretrain would give its file."""
    return str(store.link_weights(Path(model), vacate(user_path(name))))
