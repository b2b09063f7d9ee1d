"""Turns a sweep's trials into runs: gives each its folder and its tokenizer, and loads its data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.engine.config import EngineConfig
from pretrainer.model_io.config import HubConfig
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.training.config import Config
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.launch import check_before_launch
from pretrainer.training.run_dir.directory import RunDir, read_manifest
from pretrainer.training.run_dir.previous import PreviousRun
from pretrainer.training.sweep import shared_data
from pretrainer.training.sweep.checks import naming
from pretrainer.training.sweep.folder import SweepFolder
from pretrainer.training.sweep.ranking import loss_conditions
from pretrainer.training.sweep.trial import Trial


@dataclass(frozen=True)
class PreparedTrial:
    """A trial with the config that it runs with, and what its folder holds."""

    trial: Trial
    previous: PreviousRun
    result: dict[str, Any] | None  # if an earlier command has finished it
    conditions: dict[str, Any]  # see `loss_conditions`


def _previous_run(folder: Path, is_finished: bool) -> PreviousRun:
    """Find a trial's run. A finished one's checkpoints are not verified, and may be gone."""
    if not (folder / store.RUN).exists():
        return PreviousRun(None, 0, folder)
    run_dir = RunDir(str(folder))
    if is_finished:
        step = max(run_dir.checkpoints.steps(), default=0)
        return PreviousRun(read_manifest(folder), step, run_dir.checkpoints.path(step))
    with run_dir.lock(SINGLE_PROCESS):
        return run_dir.latest()


def prepare_trials(trials: Sequence[Trial], files: SweepFolder) -> list[PreparedTrial]:
    """Tokenize the trials' data, and raise for each mistake that shows without a model."""
    configs, previous_runs, results = {}, {}, {}
    for trial in trials:
        # Only the best trial is uploaded, and the sweep does that itself.
        config = trial.config.replace(out=str(files.path / trial.name), hub=HubConfig())
        with naming(trial):
            check_before_launch(config, config.parallel.processes)
            results[trial.name] = files.stored_result(trial)
            previous = _previous_run(files.path / trial.name, bool(results[trial.name]))
        if previous.resumes and previous.manifest:
            requested = Config.parse(previous.manifest.requested)
            config = previous.pin(shared_data.as_begun(config, requested))
        configs[trial.name], previous_runs[trial.name] = config, previous
    new = {name: config for name, config in configs.items() if not previous_runs[name].resumes}
    # A trial that joins older ones holds out the records that they do.
    version = min(config.data.version for config in configs.values())
    new = {name: x.replace(data=x.data.replace(version=version)) for name, x in new.items()}
    configs |= shared_data.share_tokenizers(new, files.tokenizers)

    prepared, fingerprints = [], {}
    for trial in trials:
        config, previous = configs[trial.name], previous_runs[trial.name]
        with naming(trial):
            data = load_run_data(config, previous, SINGLE_PROCESS)
            conditions = loss_conditions(config, data)
        fingerprints[trial.name] = shared_data.validation_fingerprints(data)
        as_run = replace(trial, config=config.replace(engine=EngineConfig()))
        prepared.append(PreparedTrial(as_run, previous, results[trial.name], conditions))
    shared_data.require_same_validation([entry.trial for entry in prepared], fingerprints)
    return prepared
