"""A Trainer run's arguments as our keys, and what they leave unsaid."""

import math
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.config import flatten, value_or
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.core.overrides import assign
from pretrainer.optim.config import DECAYED
from pretrainer.optim.schedules import SCHEDULES
from pretrainer.training.config import Config
from pretrainer.training.hf_trainer.checkpoint import TrainerRun, is_trainer_run

_SCHEDULES = {"cosine_with_min_lr": "cosine"}
_LENGTHS = ("model_max_length", "max_seq_length", "max_length", "block_size")
_UNSUPPORTED = ("neftune_noise_alpha", "group_by_length", "optim_args", "label_smoothing_factor")


def _schedule(given: dict[str, Any], steps: int, lost: list[str]) -> dict[str, Any]:
    name = given.get("lr_scheduler_type")
    name, options = _SCHEDULES.get(str(name), name), dict(given.get("lr_scheduler_kwargs") or {})
    if name not in SCHEDULES.names():
        lost.append(f"the schedule{f' {name}' * bool(name)}; set optim.schedule")
        return {}
    warmup = given.get("warmup_steps") or given.get("warmup_ratio") or 0
    warmup = warmup if warmup >= 1 else math.ceil(steps * warmup)
    keys = {"schedule": name, "warmup": min(1, warmup / steps) * (name != "constant")}
    if "min_lr" in options:
        options["min_lr_rate"] = options.pop("min_lr") / given["learning_rate"]
    for theirs, ours in {
        "min_lr_rate": "lr_floor",
        "num_cycles": "cycles",
        "power": "power",
    }.items():
        if theirs in options:
            keys[ours] = options.pop(theirs)
    lost += [f"the schedule's {key}" for key in options]
    return keys


def _decay(run: TrainerRun, lost: list[str]) -> dict[str, Any]:
    """Which weights decay depends on the Trainer's version, so go by its optimizer's groups."""
    rates = {name: group["weight_decay"] for group, names in run.groups for name in names}
    if not any(rates.values()):
        return {"decayed": "matrices_and_tables"} if not rates else {"weight_decay": 0}
    shapes = run.weights.shapes
    misses = {
        rule: sum(test(x, len(shapes[x])) != bool(rate) for x, rate in rates.items())
        for rule, test in DECAYED.items()
    }
    if misses[best := min(misses, key=misses.__getitem__)]:
        lost.append(f"the weight decay of {misses[best]} weights, which fits no optim.decayed")
    return {"decayed": best, "weight_decay": max(rates.values())}


def _optimizer(run: TrainerRun, lost: list[str]) -> dict[str, Any]:
    given, group = run.arguments, run.groups[0][0] if run.groups else {}
    name = "adafactor" if given.get("adafactor") else str(given.get("optim", "adamw"))
    keys = {
        "name": "adafactor" if name == "adafactor" else "adamw",
        "lr": given.get("learning_rate", group.get("initial_lr")),
        "weight_decay": given.get("weight_decay"),
        "betas": group.get("betas")
        or [given.get("adam_beta1", 0.9), given.get("adam_beta2", 0.999)],
        "eps": given.get("adam_epsilon", group.get("eps")),
        "correct_bias": group.get("correct_bias", True if name == "adamw_hf" else None),
    }
    if "adamw" not in name and name != "adafactor":
        lost.append(f"the optimizer {name}, for which AdamW stands in")
    if not run.states:
        lost.append(
            "the optimizer's moments, which start from zero (they are missing, one rank's, not "
            "AdamW's, or not for every weight)"
        )
    keys = {key: value for key, value in keys.items() if value is not None} | _decay(run, lost)
    return keys | {"clip": given.get("max_grad_norm", 1.0) or None}


def translated(run: TrainerRun) -> tuple[dict[str, Any], list[str]]:
    """Return dotted keys, and each thing that could not be recovered."""
    given, lost = run.arguments, list[str]()
    if not given:
        lost.append("its arguments, since training_args.bin is missing")
    steps = run.state.get("max_steps") or given.get("max_steps", -1)
    optim = _optimizer(run, lost) | _schedule(given, max(steps, 1), lost)
    keys = {f"optim.{key}": value for key, value in optim.items()}
    keys |= {"train.steps": steps} if steps > 0 else {}
    if each := given.get("per_device_train_batch_size"):
        devices = run.ranks * max(1, given.get("_n_gpu", 1))
        keys["train.batch_size"] = each * given.get("gradient_accumulation_steps", 1) * devices
    if "seed" in given:
        keys["train.seed"] = given["seed"]
    if given and not (given.get("bf16") or given.get("fp16")):
        keys["train.precision"] = "fp32"
    if given.get("gradient_checkpointing"):
        keys["train.activation_checkpointing"] = True
    if given.get("save_strategy") == "steps" and given.get("save_steps", 0) >= 1:
        keys["checkpoint.every"] = int(given["save_steps"])
    if length := next((given[key] for key in _LENGTHS if given.get(key)), None):
        keys["data.seq_len"] = length
    else:
        lost.append("the length of its examples; set data.seq_len")
    lost += [f"{key}={given[key]}" for key in _UNSUPPORTED if given.get(key)]
    return keys, [*lost, "the order of its data and its random states, so dropout draws anew"]


def over_the_trainers(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """Lay the user's keys over those of the run that is taken over."""
    if not is_trainer_run(folder := user_path(str(config.model.path))):
        if config.out and "://" in config.out:
            return settings  # a resume has no need of it
        if config.out and ((run := user_path(config.out)) / store.RUN).is_file():
            return _laid_over(_taken_before(run), settings, config)
        raise UserError(
            f"train.take_over: {folder} has no trainer_state.json. Name a checkpoint-N folder of "
            "the Trainer; `pretrainer convert` makes one of a model on the Hub."
        )
    keys = translated(TrainerRun(folder))[0]
    if not (config.train.budget or keys.get("train.steps")):
        raise UserError(f"train.take_over: {folder} does not give its length. Set train.steps.")
    return _laid_over(keys, settings, config)


def _taken_before(run: Path) -> dict[str, Any]:
    """Return the keys that a run may have from a Trainer's checkpoint which is gone."""
    requested = flatten(store.stored_run(run)["requested"])
    taken = (
        "optim.",
        "data.seq_len",
        "train.steps",
        "train.batch_size",
        "train.seed",
        "train.precision",
    )
    return {key: value for key, value in requested.items() if key.startswith(taken)}


def _laid_over(keys: dict[str, Any], settings: dict[str, Any], config: Config) -> dict[str, Any]:
    if config.train.budget:
        keys.pop("train.steps", None)
    if config.optim.name not in ("auto", "adamw"):
        keys.pop("optim.correct_bias", None)
    if value_or(config.optim.name, keys.get("optim.name")) == "adafactor":
        keys = {key: x for key, x in keys.items() if key not in ("optim.betas", "optim.eps")}
    merged: dict[str, Any] = {}
    for key, value in [*keys.items(), *(x for x in settings.items() if x[1] not in ({}, None))]:
        assign(merged, key, value)
    return merged
