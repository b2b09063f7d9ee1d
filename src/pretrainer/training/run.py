"""One training run, from its config to the exported model. Start reading here."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from pretrainer.core.cache_usage import forget_run, keep_for_run, releases_cache
from pretrainer.parallel.comm import SINGLE_PROCESS, Comm
from pretrainer.training.branch.request import Branch
from pretrainer.training.branch.start import branch_start
from pretrainer.training.branch.summary import print_origin
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.objects import keep_objects
from pretrainer.training.planning import parallel_checks
from pretrainer.training.run_dir.directory import RunDir


@releases_cache()
def train_rank(
    config: Config,
    comm: Comm = SINGLE_PROCESS,
    callbacks: Sequence[Callback] = (),
    branch: Branch | None = None,
) -> dict[str, Any]:
    """Start or resume the run in `config.out`, and return its result. Every rank calls this.

    With `branch`, a new run starts from another run's checkpoint.
    """
    run_dir = RunDir(str(config.out))
    out = str(run_dir.home if run_dir.remote else run_dir.home.resolve())
    with run_dir.lock(comm), ExitStack() as starting:
        with comm.extend_timeout():
            previous = run_dir.latest(comm)
            if start := starting.enter_context(branch_start(branch, previous, run_dir, comm)):
                config, previous = start.borrow(config, previous)
            parallel_checks.check_config(config, comm.size, new=not previous.resumes)
            config = previous.pin(config)
            data = load_run_data(config, previous, comm, may_differ=bool(start and branch))
            if start:
                previous = start.plan(config, data, previous)
        previous = previous.restart_if_unsaved(config, data)

        # These import torch, which takes seconds. Mistakes in the config or the data fail above.
        from pretrainer.training import build, finish
        from pretrainer.training.calibrate import calibrate
        from pretrainer.training.planning.resolve import resolve_run, with_auto_cuda_graphs
        from pretrainer.training.report.banner import print_banner

        with build.device_context(config, previous):
            with comm.extend_timeout():
                run, sampler = resolve_run(config, data, previous, comm)
                if not callbacks:  # a graph would not see their changes to the model
                    run = with_auto_cuda_graphs(run)
                components = build.build_components(run, sampler, data, run_dir, previous, comm)
                run = calibrate(run, config, components)
                print_banner(run, components.parallel_model.num_parameters, sampler, data)
                manifest = previous.next_manifest(config, run, data, run_dir.home)
                manifest = manifest.replace(parameters=components.parallel_model.num_parameters)
                print_origin(manifest, previous.step)
                build.prepare_run_dir(run, components, run_dir, manifest)
                if comm.is_main:
                    keep_for_run(out)
                    if not run_dir.remote:
                        keep_objects(manifest.config, run_dir.path)
                if start:
                    manifest = start.commit(manifest, components.state)
            with ExitStack() as cleanup:
                trainer = build.build_trainer(
                    run, components, run_dir, manifest, callbacks, cleanup
                )
                outcome = trainer.fit()
            result = finish.finish_run(trainer, outcome, components, run_dir, manifest, callbacks)
        if comm.is_main and outcome.finished:
            forget_run(out)
        for callback in callbacks:
            callback.on_end(trainer.context, result)
        return result
