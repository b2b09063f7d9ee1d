"""What every script that trains has in common: its config, its run folder and its outputs."""

import json
import os
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path

import yaml

from pretrainer.checkpoint import store
from pretrainer.compat.tencentpretrain import model_settings, vocabulary
from pretrainer.compat.tencentpretrain.importing import files_digest, is_ours, model_folder
from pretrainer.compat.tencentpretrain.launching import Keys
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.config import flatten
from pretrainer.core.console import muted, notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import remove_folder, user_path, value_digest
from pretrainer.core.overrides import assign
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.training_metadata import METADATA_FILE
from pretrainer.objectives.base import Objective
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.parallel.launchers import find_rank_info
from pretrainer.training.load_config import load_config
from pretrainer.training.run_dir.manifest import MAY_CHANGE


def leads() -> bool:
    seat = find_rank_info()
    return not (seat and seat.rank)


def _loaded_keys(settings: Settings, task: str | None) -> Keys:
    keys: Keys = {
        "model.path": model_folder(settings, "pretrained_model_path", task),
        "model.dropout": settings.dropout,
    }
    if task == "siamese" and settings.encoder == "dual":
        keys |= {"model.encoder": "dual", "model.tie_streams": settings.tie_weights}
    if settings.given("mask") and settings.encoder == "transformer":
        keys["model.mask"] = settings.mask
    if settings.use_lora:
        options = {
            "rank": settings.lora_r,
            "alpha": settings.lora_alpha,
            "dropout": settings.lora_dropout,
        }
        keys["model.lora"] = options | {"targets": ["query", "value"]}
    # An import has this tokenizer already.
    respelt = any(map(settings.given, ("tokenizer", "do_lower_case", "special_tokens_path")))
    if respelt and is_ours(settings.pretrained_model_path) and not vocabulary.target_keys(settings):
        keys["tokenizer"] = vocabulary.tokenizer_keys(settings) or {}
    return keys


def _new_keys(settings: Settings, objective: str) -> Keys:
    kind = OBJECTIVES[objective]
    if settings.use_lora:
        raise settings.refusal(
            "use_lora", "it would freeze random weights. Give --pretrained_model_path."
        )
    if settings.decoder and kind.is_task and not kind.decoder:
        settings = settings.overridden({"decoder": None})
    keys: Keys = {
        "model": model_settings.model_keys(
            settings.overridden({"target": ["mlm"] * ("mlm" in kind.heads)})
        )
    }
    if not {"lm", "mlm", "bilm"} & set(kind.heads):
        keys["model"] = {
            x: value
            for x, value in keys["model"].items()
            if x not in ("tie_embeddings", "head_bias")
        }
    if kind.modality != "images":
        vocabulary.load(settings)  # which says what is missing
        keys["tokenizer"] = vocabulary.tokenizer_keys(settings)
    if objective == "mt" and vocabulary.target_keys(settings):
        keys["target_tokenizer"] = vocabulary.target_keys(settings)
    return keys


def media_keys(settings: Settings, kind: type[Objective], loaded: bool) -> Keys:
    """A `loaded` model brings its own preprocessing."""
    keys: Keys = {}
    if kind.modality == "speech":
        keys["data.max_seconds"] = min(
            3600, settings.max_audio_frames / 100 + 0.015
        )  # a window is 25 ms
        keys |= {} if loaded else {"audio": model_settings.audio_keys(settings)}
    elif (kind.modality != "text" or kind.needs_image_tokenizer) and not loaded:
        keys["image"] = model_settings.image_keys(settings)
    if kind.needs_image_tokenizer and settings.vqgan_model_path:
        keys["image_tokenizer.path"] = settings.vqgan_model_path
    elif (
        kind.needs_image_tokenizer
        and not loaded
        and (codes := settings.image_tokenizer.get("image_vocab_size"))
    ):
        keys["image_tokenizer.vocab_size"] = codes
    return keys


def model_keys(settings: Settings, objective: str) -> Keys:
    """Return the model with all that it reads by."""
    kind = OBJECTIVES[objective]
    loaded = settings.pretrained_model_path
    keys = (
        _loaded_keys(settings, objective if kind.is_task else None)
        if loaded
        else _new_keys(settings, objective)
    )
    if "cls" in kind.heads and settings.given("pooling"):
        keys["model.pooling"] = settings.pooling
    return keys | media_keys(settings, kind, bool(loaded))


def training_keys(settings: Settings) -> Keys:
    schedule = settings.scheduler
    optim = {"name": settings.optimizer, "lr": settings.learning_rate, "schedule": schedule}
    optim |= {"warmup": settings.warmup} if schedule != "constant" else {}
    if schedule == "tri_stage":
        optim["decay"] = settings.decay if settings.given("decay") else settings.lr_decay
    optim |= {"correct_bias": False} if settings.optimizer == "adamw" else {}
    optim |= {"weight_decay": 0.0 if settings.use_lora else 0.01, "decayed": "matrices_and_tables"}
    keys: Keys = {"optim": optim, "train.seed": settings.seed}
    if settings.use_adv and settings.adv_type == "fgm":
        keys["train.adversarial"] = {"name": "fgm", "epsilon": settings.fgm_epsilon}
    elif settings.use_adv:
        steps = {
            "epsilon": settings.pgd_epsilon,
            "alpha": settings.pgd_alpha,
            "steps": settings.pgd_k,
        }
        keys["train.adversarial"] = {"name": "pgd"} | steps
    return keys


def nested(keys: Keys) -> Keys:
    config: Keys = {}
    for key, value in json.loads(json.dumps(keys)).items():
        assign(config, key, value)
    return config


def show(config: Keys, command: str) -> None:
    if leads():
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)
        print(f"# The same, as a FILE.yaml for `pretrainer {command}`\n{text}", flush=True)


def _run_folder(settings: Settings, config: Keys, inputs: Iterable[str]) -> Keys:
    """The same line and files resume, and any other start a run of their own."""
    paths = [user_path(name) for name in inputs]
    if base := config["model"].get("path"):
        paths += find_model(base).folder.glob("*.safetensors")
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    fixed = {
        key: x
        for key, x in flatten(config).items()
        if not key.startswith((*MAY_CHANGE, "model.path", "data.version", "data.long_records"))
    }
    name = value_digest(fixed, files_digest(*filter(Path.is_file, files)))[:8]
    out, resumed = f"{settings.output_model_path}.runs/{name}", settings.resume_from_checkpoint
    if resumed and (user_path(resumed) / "config.yaml").is_file():
        return {"out": resumed, "train.extend": True}
    if resumed and not (
        (user_path(resumed) / METADATA_FILE).is_file() and store.Checkpoints(user_path(out)).steps()
    ):
        raise settings.refusal(
            "resume_from_checkpoint",
            f"name a run in {settings.output_model_path}.runs. DeepSpeed's optimizer is not read; "
            "--pretrained_model_path takes its weights.",
        )
    return {"out": out}


def _metrics(config: Keys) -> list[str]:
    files = sorted(user_path(config["out"]).rglob("metrics.jsonl"))
    return [line for file in files for line in file.read_text(encoding="utf-8").split("\n")[:-1]]


def _write_log(settings: Settings, lines: Iterable[str], accumulation: int) -> None:
    with user_path(settings.log_path).open("a", encoding="utf-8") as log:
        for line in lines:
            found = json.loads(line)
            if (
                "loss" not in found
                or found["step"] * accumulation % settings.report_steps < accumulation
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
    """Show the config, and `start` it unless this is a dry run. It reads the files `inputs`."""
    config = nested({"out": None} | keys | _run_folder(settings, nested(keys), inputs))
    load_config(config)
    logs = (
        settings.log_path
        and settings.log_file_level != "ERROR"
        and settings.report_steps
        and leads()
    )
    if logs and not user_path(settings.log_path).parent.is_dir():
        raise UserError(
            f"--log_path: cannot write {settings.log_path}. Name a file in a folder that exists."
        )
    quiet, dry = settings.log_level == "ERROR", settings.dry_run
    settings.report_unused()
    show(config, command)
    if dry:
        return {"config": config}
    earlier = set(_metrics(config) if logs else ())
    try:
        with muted(quiet):
            result = start(config)
    finally:
        if logs:
            _write_log(settings, (x for x in _metrics(config) if x not in earlier), accumulation)
    return result and result | {"config": config}


def is_spare(path: Path) -> bool:
    """Say whether this is an output of ours, each of whose files its run holds too."""
    files = [file for file in path.rglob("*") if not file.is_dir()]
    linked = all(file.lstat().st_nlink > 1 for file in files)
    return linked and (path / METADATA_FILE).is_file() and not path.is_symlink()


def make_room(path: Path) -> Path:
    """What has this name is set aside, and never lost."""
    if is_spare(path):
        remove_folder(path)
    elif os.path.lexists(path):
        aside = next(x for n in count(1) if not os.path.lexists(x := f"{path}.old-{n}"))
        notice(f"Keeping the earlier {path} as {path.rename(aside)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def publish(model: str | Path, name: str) -> str:
    """Give a run's model the name that the script would give its file."""
    return str(store.link_weights(Path(model), make_room(user_path(name))))
