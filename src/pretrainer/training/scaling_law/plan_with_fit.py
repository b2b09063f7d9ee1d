"""Implements `plan --fit`: sizes a run by a ladder's fit, and forecasts its loss."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrainer.core.config import flatten
from pretrainer.core.console import muted, warn
from pretrainer.core.errors import UserError
from pretrainer.core.objects import is_same_object
from pretrainer.core.overrides import assign
from pretrainer.core.secrets import without_url_secrets
from pretrainer.models.costs import Workload
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.inputs.tokenizer import named_tokenizers
from pretrainer.training.planning.data_stats import DataStats, ExampleStats, assume_data
from pretrainer.training.planning.estimate import cluster_hardware, estimate_run
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.lm_recipe import plain_recipe
from pretrainer.training.planning.resolved_run import Plan
from pretrainer.training.planning.scaling_rules import given_model_size
from pretrainer.training.planning.sizing import make_plan, with_absolute_paths
from pretrainer.training.scaling_law.checks import require_even_steps
from pretrainer.training.scaling_law.forecast import Forecaster, tokenizer_settings
from pretrainer.training.scaling_law.runs import Run, Runs, Size, plan_anywhere, with_tokens
from pretrainer.training.scaling_law.stored import ScalingLaw, find_law
from pretrainer.training.sweep.shared_data import SECTIONS
from pretrainer.training.sweep.trial import as_text

# These sections say what a loss measures, so a run must share them with the ladder.
FIXED = ("objective", "data", *SECTIONS, "image", "image_tokenizer", "audio")
# These say how a model learns. The run inherits them, and may change them with a warning.
INHERITED = ("model", "optim", "stages")
HARMLESS = ("workers", "trust_remote_code")
MAX_RATIO = 2  # by which a given depth, learning rate or batch may differ without a warning


def _ladder_config(law: ScalingLaw, folder: Path) -> Config:
    """Return the config of the ladder's trials, without the keys of the machine they ran on."""
    config, requested = Config.parse(law.config), Config.parse(law.requested)
    for key in SECTIONS:
        section = getattr(config, key)
        if section and section.path and not getattr(requested, key).path:
            path = folder.absolute() / "tokenizers" / Path(section.path).name
            if path.is_dir():  # the folder may have been moved
                config = config.replace(**{key: section.replace(path=str(path))})
    kept = {name: getattr(config, name) for name in (*FIXED, *INHERITED)}
    learning = ("batch_size", "sampled_softmax", "regularization")
    train = TrainConfig(**{key: getattr(config.train, key) for key in learning})
    return plain_recipe(Config().replace(**kept, train=train))


def _stats(config: Config, law: ScalingLaw) -> DataStats:
    """Describe the ladder's data from what it measured, without opening any of it."""
    facts = law.data
    away = config.replace(
        data=config.data.replace(train=None, valid=None),
        tokenizer=config.tokenizer.replace(vocab_size=facts.vocab_size or "auto", path=None),
    )
    stats = assume_data(away, facts.examples * int(config.data.seq_len))

    def examples_for(candidate: Config) -> ExampleStats:
        assumed = stats.examples_for(candidate)
        return replace(assumed, work=Workload(*facts.work, teacher=assumed.work.teacher))

    return replace(stats, examples_for=examples_for)


def _values(config: Config) -> dict[str, Any]:
    values = with_absolute_paths(config).plain()
    values["objective"] |= config.objective.options().model_dump(mode="json")
    return flatten(without_url_secrets(values))


def _inherit(given: Config, ladder: Config, law: ScalingLaw) -> Config:
    """Return the ladder's config with the keys that are `given`. Raise if the fit cannot follow."""
    if given.model.path:
        raise UserError("model.path: a ladder's fit is for new models. Remove it, or --fit.")
    require_even_steps(given)
    values = _values(given)
    versions = [Config.parse(law.requested), Config.parse(law.config), ladder]
    known = [_values(config) for config in versions]
    known[-1]["tokenizer.vocab_size"] = law.data.vocab_size
    settings = ladder.plain()
    if given.train.budget:  # a batch that was set for the ladder may not suit this budget
        settings["train"]["batch_size"] = "auto"
    for key, value in flatten(given.model_dump(mode="json", exclude_unset=True)).items():
        if key.partition(".")[0] not in FIXED or key.endswith(HARMLESS):
            assign(settings, key, value)
            continue
        value, olds = values[key], [old.get(key) for old in known]
        if value in ("auto", None, *olds) or is_same_object(value, olds[0]):
            continue
        named = named_tokenizers(given.tokenizer) if key == "tokenizer.path" else None
        if not named or named.fingerprints != law.data.tokenizer:
            raise UserError(
                f"{key}: the fit was made with {as_text(olds[-1])}, and says nothing of the loss "
                f"with {as_text(value)}. Remove the key, or run a ladder with it."
            )
    return Config.parse(settings)


def _choose_plan(config: Config, forecaster: Forecaster, hardware: Hardware) -> Plan:
    """Plan the run at the given size, or at the one that is best for the FLOPs it would get."""
    runs = forecaster.runs
    is_sized = given_model_size(config.model)
    if not config.train.budget:
        flops = forecaster.law.predicted_flops
        if not is_sized:
            config = forecaster.best_run(flops).size.set_in(config)
        probe = config.replace(train=config.train.with_steps(1000))
        size = runs.size_of(make_plan(probe, runs.stats, hardware).arch)
        plan = make_plan(with_tokens(config, flops / size.flops_per_token), runs.stats, hardware)
        run = runs.of_plan(plan).nearest_to(flops)
        train = config.train.with_steps(run.steps).replace(batch_size=run.batch_size)
        return make_plan(config.replace(train=train), runs.stats, hardware)
    if is_sized:
        return make_plan(config, runs.stats, hardware)

    def distance(size: Size) -> float:
        candidate = size.set_in(config).replace(stages=None)  # it may be too short for them
        run = runs.of_plan(make_plan(candidate, runs.stats, hardware))
        best = forecaster.curves.flops_per_token(run.flops)
        return abs(math.log(run.size.flops_per_token / best))

    size = min(Runs(config, runs.stats).sizes, key=distance)
    return make_plan(size.set_in(config), runs.stats, hardware)


def _departures(plan: Plan, run: Run, fitted: Run, runs: Runs) -> list[str]:
    """Name the keys in which the planned run learns otherwise than the ladder's trials did."""
    train = runs.config.train.with_steps(run.steps).replace(batch_size=run.batch_size)
    as_fitted = plan_anywhere(run.size.set_in(runs.config).replace(train=train), runs.stats)
    was, now = (
        flatten(x.config.model_dump(mode="json", include=set(INHERITED))) for x in (as_fitted, plan)
    )
    keys = [x for x in now if now[x] != was.get(x) and x not in ("optim.lr", "model.size")]
    usual = runs.sizes[runs.nearest(run.size.flops_per_token)]
    ratios = {
        "model.layers": run.size.arch.layers / usual.arch.layers,
        "optim.lr": run.lr / fitted.lr,
        "train.batch_size": run.batch_size / fitted.batch_size,
    }
    return keys + [key for key, ratio in ratios.items() if not 1 / MAX_RATIO <= ratio <= MAX_RATIO]


def plan_with_fit(given: Config, cluster: Cluster, fit: str) -> dict[str, Any]:
    """Return the result of `plan`, with the `prediction` of the ladder in the folder `fit`."""
    file = find_law(fit)
    law = ScalingLaw.read(file)
    ladder = _ladder_config(law, file.parent)
    config = _inherit(given, ladder, law)
    runs = Runs(ladder, _stats(ladder, law))
    forecaster = Forecaster(law, runs)
    hardware = cluster_hardware(config, cluster, cluster.devices or config.parallel.processes)
    with muted(True):  # `estimate_run` gives the notices of the plan that is chosen
        plan = _choose_plan(config, forecaster, hardware)
    run = runs.of_plan(plan)
    factor = forecaster.curves.lr_factor(run.flops)
    fitted = runs.at(run.size, run.flops).with_lr_times(factor)
    if config.optim.lr == "auto":
        run = run.with_lr_times(factor)
    settings = tokenizer_settings(Config.parse(law.requested), ladder)
    keys = _departures(plan, run, fitted, runs)
    changes = flatten(given.model_dump(mode="json", exclude_unset=True))
    prediction = forecaster.predict(run, settings | {x: changes[x] for x in keys if x in changes})
    if keys:
        prediction["reliable"] = False
        prediction["warnings"].append(
            f"the run differs from the ladder's trials in {', '.join(keys)}. The forecast does "
            "not allow for that."
        )
    config = run.size.set_in(config).replace(
        train=config.train.with_steps(run.steps).replace(batch_size=run.batch_size),
        optim=config.optim.replace(lr=run.lr),
    )
    result = estimate_run(config, cluster, runs.stats)
    for warning in prediction["warnings"]:
        warn(warning)
    return result | {"predicted_loss": prediction["loss"], "prediction": prediction}
