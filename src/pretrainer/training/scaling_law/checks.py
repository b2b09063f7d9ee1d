"""Refuses a ladder that makes no sense, as far as its budgets and its config show it."""

import math
from collections.abc import Iterable
from itertools import pairwise

from pretrainer.core.errors import UserError
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config
from pretrainer.training.scaling_law.stored import MIN_BUDGETS, format_flops

MIN_RATIO = 1.2  # of neighbouring budgets
MIN_SPAN = 3  # the largest budget over the smallest
MAX_FLOPS = 1e30
DEFAULT_REACH = 10  # the predicted budget over the largest, unless `--predict` is given
EXAMPLE = "--ladder 1e11,3e11,1e12"


def _parse_flops(value: object, flag: str) -> float:
    """Parse a budget. It keeps three digits, so that the names of its trials state it exactly."""
    try:
        flops = math.nan if isinstance(value, bool) else float(str(value))
    except ValueError:
        flops = math.nan
    if not 1 <= flops <= MAX_FLOPS:
        raise UserError(
            f"{flag}: {str(value).strip()!r:.40} is not a budget. Write a number of floating-point "
            "operations, as in 3e12, without a unit or separators of thousands."
        )
    return float(f"{flops:.3g}")


def parse_budgets(ladder: object, predict: object) -> tuple[list[float], float]:
    """Return the ladder's budgets in ascending order, and the budget to predict."""
    if ladder is None:
        raise UserError(f"--predict: a forecast needs the budgets to fit, as in {EXAMPLE}.")
    values: Iterable[object]
    if isinstance(ladder, str):
        values = ladder.strip("[] ").replace(",", " ").split()
    else:
        values = ladder if isinstance(ladder, Iterable) else [ladder]
    budgets = sorted(_parse_flops(value, "--ladder") for value in values)
    if len(budgets) < MIN_BUDGETS:
        raise UserError(
            f"--ladder: give at least {MIN_BUDGETS} budgets, so that the fit of the smaller ones "
            f"can be tested on the largest. Separate them by commas, as in {EXAMPLE}."
        )
    for low, high in pairwise(budgets):
        if low == high:
            raise UserError(f"--ladder: {format_flops(low)} is given twice. Remove one.")
        if high < MIN_RATIO * low:
            raise UserError(
                f"--ladder: {format_flops(low)} and {format_flops(high)} are too close to tell "
                f"apart from noise. Make each budget about 3 times the last, as in {EXAMPLE}."
            )
    if budgets[-1] < MIN_SPAN * budgets[0]:
        raise UserError(
            f"--ladder: the largest budget must be at least {MIN_SPAN} times the smallest to show "
            f"a trend. Spread them out, as in {EXAMPLE}."
        )
    target = _parse_flops(DEFAULT_REACH * budgets[-1] if predict is None else predict, "--predict")
    if target <= budgets[-1]:
        raise UserError(
            f"--predict: {format_flops(target)} is not beyond the ladder, which trains at "
            f"{format_flops(budgets[-1])}. Raise it."
        )
    return budgets, target


def _size_keys(config: Config) -> list[str]:
    """Return the keys that fix the model's width."""
    model = config.model
    keys = [] if model.size == "auto" else ["model.size"]
    streams = {"model": model, "model.stream_0": model.stream_0, "model.stream_1": model.stream_1}
    for prefix, stream in streams.items():
        given = stream.given() if stream else {}
        keys += [
            f"{prefix}.{name}" for name in ("width", "ffn_width", "expert_width") if name in given
        ]
    return keys


def require_even_steps(config: Config) -> None:
    """Raise if a stage has a batch size or a length of its own."""
    for index, stage in enumerate(config.stages or ()):
        for key in ("batch_size", "seq_len"):
            if getattr(stage, key):
                raise UserError(
                    f"stages[{index}].{key}: a scaling law is for runs whose steps are all alike. "
                    "Remove it; a stage may change the weights."
                )


def check_config(config: Config) -> None:
    """Raise if the config sets what the ladder searches, or if its runs would not be comparable."""
    name, train = config.objective.name, config.train
    objective = OBJECTIVES[name]
    if config.model.path:
        raise UserError(
            "model.path: a ladder trains new models of many sizes, and a pretrained model has one. "
            "Remove it, or try settings for that model with --grid."
        )
    if objective.is_task:
        raise UserError(
            f"objective: a ladder is for pre-training, and {name} is a task. Use --grid."
        )
    for unit in train.budget:
        raise UserError(
            f"train.{unit}: --ladder gives each trial its budget. Remove it, or override it with "
            f"train.{unit}=null."
        )
    searched = _size_keys(config) + ([] if config.optim.lr == "auto" else ["optim.lr"])
    for key in searched:
        raise UserError(
            f"{key}: the ladder searches the model's size and the learning rate itself. Remove "
            f"it, or override it with {key}=auto."
        )
    endings = {"train.stop_at": train.stop_at, "validation.patience": config.validation.patience}
    for key, value in endings.items():
        if value:
            raise UserError(f"{key}: each trial of a ladder must spend its budget. Remove it.")
    if config.validation.metric not in ("auto", "loss"):
        raise UserError(
            "validation.metric: a ladder fits the loss on all of the validation data. Remove this "
            "key. To fit one source's loss, make that source data.valid."
        )
    require_even_steps(config)
    if objective.requirements.is_contrastive and train.batch_size == "auto":
        raise UserError(
            f"train.batch_size: the loss of {name} depends on the batch size, which would grow "
            "with the budget. Set one for the whole ladder."
        )
    if config.hub.repo:
        raise UserError("hub.repo: a ladder gives a forecast, and no model to upload. Remove it.")
