"""Translates the `TrainingArguments` of a `transformers` Trainer run to config keys."""

import math
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.config import flatten, value_or
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.overrides import assign
from pretrainer.core.storage import is_remote
from pretrainer.optim.config import DECAY_RULES
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.training.config import Config
from pretrainer.training.hf_trainer.checkpoint import TrainerRun, is_trainer_run

_SCHEDULES = {"cosine_with_min_lr": "cosine"}
_SCHEDULE_OPTIONS = {"min_lr_rate": "lr_floor", "num_cycles": "cycles", "power": "power"}
_LENGTH_ARGUMENTS = ("model_max_length", "max_seq_length", "max_length", "block_size")
_UNSUPPORTED = ("neftune_noise_alpha", "group_by_length", "optim_args", "label_smoothing_factor")


def _schedule_keys(arguments: dict[str, Any], steps: int, lost: list[str]) -> dict[str, Any]:
    name = arguments.get("lr_scheduler_type")
    name = _SCHEDULES.get(str(name), name)
    options = dict(arguments.get("lr_scheduler_kwargs") or {})
    if name not in SCHEDULES.names():
        what = f"the schedule {name}" if name else "the schedule"
        lost.append(f"{what}; set optim.schedule")
        return {}
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    warmup = warmup if warmup >= 1 else math.ceil(steps * warmup)
    keys = {"schedule": name, "warmup": 0.0 if name == "constant" else min(1, warmup / steps)}
    if "min_lr" in options:
        options["min_lr_rate"] = options.pop("min_lr") / arguments["learning_rate"]
    for option, key in _SCHEDULE_OPTIONS.items():
        if option in options:
            keys[key] = options.pop(option)
    lost += [f"the schedule's {key}" for key in options]
    return keys


def _weight_decay_keys(run: TrainerRun, lost: list[str]) -> dict[str, Any]:
    """Infer which weights decay from the optimizer's groups, as the Trainer's versions differ."""
    decays = {name: group["weight_decay"] for group, names in run.groups for name in names}
    if not any(decays.values()):
        return {"decayed": "matrices_and_tables"} if not decays else {"weight_decay": 0}
    shapes = run.shapes
    mismatches = {
        rule: sum(test(x, len(shapes[x])) != bool(decay) for x, decay in decays.items())
        for rule, test in DECAY_RULES.items()
    }
    best = min(mismatches, key=mismatches.__getitem__)
    if mismatches[best]:
        lost.append(f"the weight decay of {mismatches[best]} weights, which fits no optim.decayed")
    return {"decayed": best, "weight_decay": max(decays.values())}


def _optimizer_keys(run: TrainerRun, lost: list[str]) -> dict[str, Any]:
    arguments = run.arguments
    group = run.groups[0][0] if run.groups else {}
    name = "adafactor" if arguments.get("adafactor") else str(arguments.get("optim", "adamw"))
    keys = {
        "name": "adafactor" if name == "adafactor" else "adamw",
        "lr": arguments.get("learning_rate", group.get("initial_lr")),
        "weight_decay": arguments.get("weight_decay"),
        "betas": group.get("betas")
        or [arguments.get("adam_beta1", 0.9), arguments.get("adam_beta2", 0.999)],
        "eps": arguments.get("adam_epsilon", group.get("eps")),
        "correct_bias": group.get("correct_bias", True if name == "adamw_hf" else None),
    }
    if "adamw" not in name and name != "adafactor":
        lost.append(f"the optimizer {name}, for which AdamW stands in")
    if not run.states:
        lost.append(
            "the optimizer's moments, which start from zero (they are missing, one rank's, not "
            "AdamW's, or not for every weight)"
        )
    keys = {key: value for key, value in keys.items() if value is not None} | _weight_decay_keys(
        run, lost
    )
    return keys | {"clip": arguments.get("max_grad_norm", 1.0) or None}


def translate_arguments(run: TrainerRun) -> tuple[dict[str, Any], list[str]]:
    """Return the run's settings as dotted config keys, and a list of what cannot be recovered."""
    arguments = run.arguments
    lost = []
    if not arguments:
        lost.append("its arguments, since training_args.bin is missing")
    steps = run.state.get("max_steps") or arguments.get("max_steps", -1)
    optim = _optimizer_keys(run, lost) | _schedule_keys(arguments, max(steps, 1), lost)
    keys = {f"optim.{key}": value for key, value in optim.items()}
    if steps > 0:
        keys["train.steps"] = steps
    if per_device := arguments.get("per_device_train_batch_size"):
        devices = run.ranks * max(1, arguments.get("_n_gpu", 1))
        accumulation = arguments.get("gradient_accumulation_steps", 1)
        keys["train.batch_size"] = per_device * accumulation * devices
    if "seed" in arguments:
        keys["train.seed"] = arguments["seed"]
    if arguments and not (arguments.get("bf16") or arguments.get("fp16")):
        keys["train.precision"] = "fp32"
    if arguments.get("gradient_checkpointing"):
        keys["train.activation_checkpointing"] = True
    if arguments.get("save_strategy") == "steps" and arguments.get("save_steps", 0) >= 1:
        keys["checkpoint.every"] = int(arguments["save_steps"])
    if length := next((arguments[key] for key in _LENGTH_ARGUMENTS if arguments.get(key)), None):
        keys["data.seq_len"] = length
    else:
        lost.append("the length of its examples; set data.seq_len")
    lost += [f"{key}={arguments[key]}" for key in _UNSUPPORTED if arguments.get(key)]
    return keys, [*lost, "the order of its data and its random states, so dropout draws anew"]


def merge_trainer_arguments(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return the settings of the Trainer run at `model.path`, overridden by the user's."""
    folder = user_path(str(config.model.path))
    if not is_trainer_run(folder):
        if config.out and is_remote(config.out):
            return settings  # this may be a resume, which does not need the Trainer's checkpoint
        if config.out and ((run := user_path(config.out)) / store.RUN).is_file():
            return _merge(_stored_trainer_keys(run), settings, config)
        raise UserError(
            f"train.take_over: {folder} has no trainer_state.json. Name a checkpoint-N folder of "
            "the Trainer; `pretrainer convert` makes one of a model on the Hub."
        )
    keys = translate_arguments(TrainerRun(folder))[0]
    if not (config.train.budget or keys.get("train.steps")):
        raise UserError(f"train.take_over: {folder} does not give its length. Set train.steps.")
    return _merge(keys, settings, config)


def _stored_trainer_keys(run: Path) -> dict[str, Any]:
    """Return the keys that a run may have taken from a Trainer checkpoint that is now gone."""
    requested = flatten(store.read_run_json(run)["requested"])
    taken = (
        "optim.",
        "data.seq_len",
        "train.steps",
        "train.batch_size",
        "train.seed",
        "train.precision",
    )
    return {key: value for key, value in requested.items() if key.startswith(taken)}


def _merge(keys: dict[str, Any], settings: dict[str, Any], config: Config) -> dict[str, Any]:
    if config.train.budget:
        keys.pop("train.steps", None)
    if config.optim.name not in ("auto", "adamw"):
        keys.pop("optim.correct_bias", None)
    if value_or(config.optim.name, keys.get("optim.name")) == "adafactor":
        keys = {key: x for key, x in keys.items() if key not in ("optim.betas", "optim.eps")}
    keys = {"optim.spike_threshold": None} | keys  # the Trainer applies every finite step
    merged: dict[str, Any] = {}
    user_settings = [(key, value) for key, value in settings.items() if value not in ({}, None)]
    for key, value in [*keys.items(), *user_settings]:
        assign(merged, key, value)
    return merged
