"""Runs `Trainer.fit` on a tiny model, without the export and the report of a whole command."""

from contextlib import ExitStack
from dataclasses import dataclass

from pretrainer.core.console import muted
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.training import build
from pretrainer.training.calibrate import calibrate
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.resolve import resolve_run
from pretrainer.training.run_dir.directory import RunDir

from support import tiny


@dataclass
class Fitted:
    first_step: int  # the first step that this call took
    weights: dict


def fit(corpus, out, *overrides, callbacks=()):
    """Start or resume a run in `out`, which gets its checkpoints and its metrics.jsonl."""
    config = load_config(None, [f"data.train={corpus}", f"out={out}", *tiny(*overrides)])
    run_dir, comm = RunDir(config.out), SINGLE_PROCESS
    with muted(True), run_dir.lock(comm), ExitStack() as cleanup:
        previous = run_dir.latest()
        data = load_run_data(config, previous, comm)
        cleanup.enter_context(build.device_context(config, previous))
        run, sampler = resolve_run(config, data, previous, comm)
        components = build.build_components(run, sampler, data, run_dir, previous, comm)
        run = calibrate(run, config, components)
        manifest = previous.next_manifest(config, run, data, run_dir.home)
        trainer = build.build_trainer(run, components, run_dir, manifest, callbacks, cleanup)
        run_dir.write(manifest)
        trainer.fit()
    return Fitted(previous.step + 1, trainer.model.weights())
