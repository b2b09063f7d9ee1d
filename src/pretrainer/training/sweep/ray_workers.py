"""Runs a sweep's jobs on a Ray cluster. Each is one task, which reserves its cores and GPUs."""

import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrainer.core.console import pluralize
from pretrainer.core.errors import Outage, PretrainerError, UserError, first_line
from pretrainer.core.files import cache_root, temporary_name
from pretrainer.engine.base import MAX_ATTEMPTS
from pretrainer.engine.config import EngineConfig
from pretrainer.engine.ray_cluster import RayEngine
from pretrainer.training.sweep.placement import Machine, Needs, Slot, capacity
from pretrainer.training.sweep.workers import Job, Outcome, Workers, run_job


def _run_task(job: Job, threads: int, folder: str, cache: str, marker: Path) -> Outcome:
    """Run a job, and send it SIGTERM once the file `marker` is gone.

    Cancelling the task instead would not let the sweep wait until the trial has saved.
    """
    if not marker.exists():  # this is Ray's retry of a task that the signal has ended
        return Outcome()
    with suppress(OSError):  # without the sweep's working folder, absolute paths still work
        os.chdir(folder)
    os.environ["PRETRAINER_CACHE"] = cache
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(1):
            if not marker.exists():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        return run_job(job, threads)
    finally:
        has_ended.set()


def _machine(node: dict[str, Any]) -> Machine:
    resources = node["Resources"]
    gpus = tuple(map(str, range(int(resources.get("GPU", 0)))))
    return Machine(int(resources["CPU"]), resources.get("memory", float("inf")), gpus)


def suitable_machines(machines: Sequence[Machine], needs: Needs) -> list[Machine]:
    """Return the nodes that can hold a trial. Raise if there is none, since Ray would wait."""
    gpus = needs.processes if needs.device == "cuda" else 0
    if suitable := [x for x in machines if x.cores >= needs.processes and len(x.gpus) >= gpus]:
        return suitable
    wanted = pluralize(needs.processes, "CPU") + (f" and {pluralize(gpus, 'GPU')}" if gpus else "")
    raise UserError(
        f"engine.ray: a trial needs {wanted} on one node, and no node has that. Add one, or change "
        "train.device or parallel.processes."
    )


def cluster_slot(machines: Sequence[Machine], needs: Needs, count: int) -> Slot:
    """Return the largest equal share with which `count` trials fit on the nodes together."""
    machines = suitable_machines(machines, needs)
    size = needs.processes
    if needs.device == "cuda":  # no GPU may be left without cores
        threads = min(machine.cores // len(machine.gpus) for machine in machines)
        return Slot(max(1, threads), size, machines[0].gpus[:size])  # Ray picks the GPUs
    threads = min(machine.cores for machine in machines) // size
    while threads > 1 and sum(x.cores // (threads * size) for x in machines) < count:
        threads -= 1
    return Slot(threads, size)


class RayWorkers(Workers):
    """Submits each job to Ray. If a trial's node is lost, Ray resumes the trial on another."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self._engine = RayEngine(config)
        self._marker = folder.absolute() / temporary_name("shared")
        self._running: dict[Any, str] = {}  # each task's job name
        self._memory = 0

    def _machines(self) -> list[Machine]:
        if not self._marker.exists():
            self._marker.touch()
            self._engine.require_shared(
                [self._marker, cache_root()],
                "Put `out` and PRETRAINER_CACHE on a disk that all machines share.",
            )
        return [_machine(node) for node in self._engine.nodes]

    def capacity(self, needs: Needs, free_gpus: Sequence[int]) -> int:
        return sum(capacity(x, needs) for x in suitable_machines(self._machines(), needs))

    def slots(self, needs: Needs, free_gpus: Sequence[int], count: int) -> list[Slot]:
        machines = suitable_machines(self._machines(), needs)
        self._memory = int(min(needs.host_bytes, max(machine.memory for machine in machines)))
        return [cluster_slot(machines, needs, count)] * count

    def slot_for_checks(self, needs: Needs, count: int) -> Slot:
        if needs.device == "auto":
            has_gpus = any(machine.gpus for machine in self._machines())
            needs = replace(needs, device="cuda" if has_gpus else "cpu")
        return self.slots(needs, (), count)[0]

    def start(self, job: Job, slot: Slot) -> None:
        import ray

        task = ray.remote(
            num_cpus=slot.threads * slot.processes,
            num_gpus=len(slot.gpus),
            memory=self._memory or None,
            max_retries=MAX_ATTEMPTS - 1,
        )(_run_task)
        arguments = slot.threads, os.getcwd(), str(cache_root().absolute()), self._marker
        reference = task.remote(job._replace(log=job.log.absolute()), *arguments)
        self._running[reference] = job.name

    def _outcome(self, reference: Any) -> Outcome:
        import ray

        try:
            return ray.get(reference)
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
            message = f"Its worker died {MAX_ATTEMPTS} times. Memory may have run out."
            return Outcome(error=PretrainerError(message), died=True)
        except ray.exceptions.RayTaskError as error:
            return Outcome(error=PretrainerError(f"Ray: {first_line(error.cause)}."))
        except ray.exceptions.RayError as error:
            return Outcome(error=Outage(f"Ray: {first_line(error)}. The same command resumes."))

    def collect(self, seconds: float) -> dict[str, Outcome]:
        import ray

        ready, _ = ray.wait(list(self._running), timeout=seconds)
        return {self._running.pop(reference): self._outcome(reference) for reference in ready}

    def stop(self) -> None:
        self._marker.unlink(missing_ok=True)

    def close(self) -> None:
        import ray

        self.stop()
        for reference in self._running:
            with suppress(ray.exceptions.RayError):
                ray.cancel(reference, force=True)
        self._engine.close()
