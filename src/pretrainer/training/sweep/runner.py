"""Runs a sweep's trials: prepares their data once, checks them all, and trains them side by side.

Each trial is an ordinary run in a subfolder. The sweep adds no training state of its own, so a
trial may as well be resumed with `train`.
"""

import multiprocessing
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from pretrainer.core.console import notice, pluralize, warn
from pretrainer.core.errors import UserError
from pretrainer.core.secrets import without_url_secrets
from pretrainer.training import preflight
from pretrainer.training.callbacks.base import Callback
from pretrainer.training.config import Config
from pretrainer.training.launch import launch
from pretrainer.training.sweep import monitor
from pretrainer.training.sweep.checks import TrialPlan, plan_trials
from pretrainer.training.sweep.folder import CHECKS, SweepFolder
from pretrainer.training.sweep.placement import Needs, Slot, is_timed
from pretrainer.training.sweep.preparation import PreparedTrial, prepare_trials
from pretrainer.training.sweep.ranking import MetricCheck
from pretrainer.training.sweep.scheduler import POLL_SECONDS, QueuedTrial, Scheduler
from pretrainer.training.sweep.shared_data import share_tokenizers
from pretrainer.training.sweep.trial import Trial, TrialResult
from pretrainer.training.sweep.workers import InThisProcess, Job, Processes, Workers
from pretrainer.training.user_code import UserCode, callbacks_need_main, main_is_script


def _call_with(code: UserCode, function: Callable[[], Any]) -> Any:
    code.register()
    return function()


def _needs(trials: Sequence[Trial], plans: Sequence[TrialPlan] = ()) -> Needs:
    """Return what suffices for each trial. Without `plans`, the device may still be `auto`."""
    devices = {plan.device for plan in plans} or {x.config.train.device for x in trials}
    return Needs(
        next(device for device in ("cuda", "auto", "mps", "cpu") if device in devices),
        max(trial.config.parallel.processes for trial in trials),
        max((plan.host_bytes for plan in plans), default=0),
        any(is_timed(trial.config) for trial in trials),
    )


class Sweep:
    """Runs trials in a locked folder. `open_sweep` makes one."""

    def __init__(self, base: Config, callbacks: Sequence[Callback], files: SweepFolder) -> None:
        self.base, self.files, self.folder = base, files, files.path
        self.interrupted = False  # whether a signal has stopped the trials
        self.conditions: dict[str, dict[str, Any]] = {}  # each trial's `loss_conditions`
        self._callbacks = callbacks
        self._warnings = monitor.Warnings()

    def share_tokenizer(self, config: Config) -> Config:
        """Return `config` with the sweep's tokenizer, which is trained for it if there is none."""
        return share_tokenizers({"": config}, self.files.tokenizers)[""]

    def record(self, rows: Sequence[Mapping[str, Any]], chosen: Sequence[str], **more: Any) -> None:
        """Store the sweep's result. As a model, the folder then stands for the runs in `chosen`."""
        self.files.update(trials=rows, chosen=chosen, **more)

    def _open_workers(self, code: UserCode) -> Workers:
        engine = self.base.engine
        if engine.ray:
            if "__main__" in code.imports:
                raise UserError(
                    "engine.ray: the nodes cannot import the classes of a script or a notebook. "
                    "Define them in a module that is installed there, or remove engine.ray."
                )
            from pretrainer.training.sweep.ray_workers import RayWorkers

            return RayWorkers(engine, self.folder)
        if multiprocessing.current_process().daemon:  # it may not start processes
            return InThisProcess()
        has_own_code = any(not name.startswith("pretrainer.") for name in code.imports)
        if (self._callbacks or has_own_code) and engine.trials in ("auto", 1):
            return InThisProcess()
        if "__main__" in code.imports and not main_is_script():
            raise UserError(
                "engine.trials: other processes cannot import the classes of a notebook or an "
                "interactive session. Define them in a module, or remove engine.trials."
            )
        needs_main = callbacks_need_main(self._callbacks, "engine.trials")
        return Processes(needs_main or "__main__" in code.imports)

    def _job(self, name: str, function: Callable[[], Any], workers: Workers, code: UserCode) -> Job:
        if not workers.shows_output:
            function = partial(_call_with, code, function)
        return Job(name, function, self.files.log(name))

    def _wait_for(self, job: Job, workers: Workers, slot: Slot) -> Any:
        """Run a job that is not a trial. Return its value, or raise its error."""
        if workers.shows_output:
            with monitor.without_repeats():
                return job.function()
        self._warnings.follow(job.log)
        workers.start(job, slot)
        while not (outcomes := workers.collect(POLL_SECONDS)):
            pass
        self._warnings.repeat(job.log)
        if error := outcomes[job.name].error:
            raise error
        return outcomes[job.name].value

    def call(self, function: Callable[[], Any], trials: Sequence[Trial]) -> Any:
        """Return the result of `function`, which is called where `trials` would train."""
        code = UserCode.used_by([trial.config for trial in trials])
        with closing(self._open_workers(code)) as workers:
            job = self._job(CHECKS, function, workers, code)
            return self._wait_for(job, workers, workers.slot_for_checks(_needs(trials), 1))

    def _slots(self, workers: Workers, needs: Needs, gpus: Sequence[int], count: int) -> list[Slot]:
        engine = self.base.engine
        capacity = workers.capacity(needs, gpus)
        if engine.trials == "auto" or workers.shows_output:
            count = min(count, capacity, count if engine.workers == "auto" else engine.workers)
        else:
            count = min(count, engine.trials)
        if needs.is_timed and count > capacity:
            warn(
                "the budget is in minutes, and trials that share a device slow one another "
                "unequally. Remove engine.trials, or give the budget as train.tokens."
            )
        return workers.slots(needs, gpus, count)

    def _train(
        self, prepared: Sequence[PreparedTrial], so_far: Mapping[str, TrialResult]
    ) -> Generator[TrialResult, None, None]:
        """Check the trials, train them, and yield each result as it comes."""
        trials = [entry.trial for entry in prepared]
        code = UserCode.used_by([trial.config for trial in trials])
        # A resumed sweep divides the machine as before, since rounding depends on the threads.
        count = max(len(trials), self.files.content.get("started_with", 0))
        with closing(self._open_workers(code)) as workers:
            notice(f"Checking {pluralize(len(trials), 'trial')}")
            check = partial(plan_trials, trials, [entry.previous for entry in prepared])
            slot = workers.slot_for_checks(_needs(trials), count)
            plans, gpus = self._wait_for(self._job(CHECKS, check, workers, code), workers, slot)
            slots = self._slots(workers, _needs(trials, plans), gpus, count)[: len(trials)]
            self.files.is_in_use = True
            self.files.update(
                config=without_url_secrets(self.base.plain()),
                trials=[result.row() for result in so_far.values()],
                started_with=count,
            )

            how = f"{len(slots)} at a time, with {slots[0]} each"
            if workers.shows_output:
                how = "one after another in this process"
            logs = self.files.log(CHECKS).parent
            notice(f"Training {pluralize(len(trials), 'trial')}, {how}. The logs are in {logs}")
            queue = []
            for trial, plan in zip(trials, plans, strict=True):
                checks = [] if trial.config.validation.metric == "auto" else [MetricCheck()]
                train = partial(launch, trial.config, [*checks, *self._callbacks])
                job = self._job(trial.name, train, workers, code)
                queue.append(QueuedTrial(trial, job, self.folder / trial.name, plan.steps))
            scheduler = Scheduler(workers, slots, self._warnings)
            with closing(scheduler.run(queue)) as results:
                yield from results
        self.interrupted = scheduler.interrupted
        if not self.interrupted:
            self.files.update(started_with=0)

    def run(
        self, trials: Sequence[Trial], after_data: Callable[[], None] | None = None
    ) -> list[TrialResult]:
        """Train the trials that have not finished yet, and return the results of all, in order.

        A mistake in any config is raised before the first trial starts. What goes wrong later is
        that trial's `error`. `after_data` is called once `conditions` is filled in.
        """
        with monitor.without_repeats():
            prepared = prepare_trials(trials, self.files)
        self.conditions |= {entry.trial.name: entry.conditions for entry in prepared}
        if after_data:
            after_data()
        results = {
            x.trial.name: TrialResult(x.trial, "finished" if x.result else "waiting", x.result)
            for x in prepared
        }
        unfinished = [entry for entry in prepared if not entry.result]
        if skipped := len(prepared) - len(unfinished):
            notice(f"{skipped} of {pluralize(len(prepared), 'trial')} finished earlier.")
        if unfinished and not self.interrupted:
            as_given = {trial.name: trial for trial in trials}
            with closing(self._train(unfinished, results)) as endings:
                for ended in endings:
                    results[ended.trial.name] = ended
                    if ended.status == "finished" and ended.result:
                        self.files.store_result(as_given[ended.trial.name], ended.result)
                    self.files.update(trials=[result.row() for result in results.values()])
        return list(results.values())


@contextmanager
def open_sweep(
    base: Config, callbacks: Sequence[Callback] = (), varied: Sequence[str] = ()
) -> Iterator[Sweep]:
    """Lock `base.out` for a sweep. `varied` are the keys that its trials set.

    Raise if the folder holds a sweep whose base config differs in any other key.
    """
    preflight.require_callbacks(callbacks)
    files = SweepFolder(str(base.out))
    with files.lock(base, varied):
        yield Sweep(base, callbacks, files)
