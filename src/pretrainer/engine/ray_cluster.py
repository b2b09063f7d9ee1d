"""Runs tasks on a Ray cluster that the user has started. Ray schedules and retries them."""

import logging
import socket
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import notice, pluralize
from pretrainer.core.errors import Outage, PretrainerError, UserError, first_line, missing_extra
from pretrainer.core.version import __version__
from pretrainer.engine.base import MAX_ATTEMPTS, Engine, WorkerDied
from pretrainer.engine.config import EngineConfig
from pretrainer.engine.process_pool import ONE_THREAD, run_muted

CONNECT_SECONDS = 10
MAX_SUBMITTED = 10_000  # unfinished tasks; each takes memory in the driver


def _require_listening(address: str) -> None:
    """Fail at once if nothing listens at `address`, where Ray would keep trying for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"engine.ray: no cluster answers at {address} ({error.strerror or error}). Start one "
            "with `ray start --head`, and give the address that it prints."
        ) from None


def _describe_node(paths: Sequence[Path]) -> tuple[str, list[str]]:
    """Return this node's version of Pretrainer, and what is wrong with any of `paths` here."""
    problems = []
    for path in paths:
        try:
            if not storage.exists(path):
                problems.append(f"does not see {path}")
        except (OSError, PretrainerError) as error:
            problems.append(f"cannot read {path} ({first_line(error)})")
    return __version__, problems


class RayEngine(Engine):
    """Submits each task to Ray Core, where it takes one CPU."""

    def __init__(self, config: EngineConfig) -> None:
        try:
            import ray
        except ImportError:
            raise missing_extra("engine.ray", "ray") from None
        self._ray = ray
        self._address = str(config.ray)
        self._max_running = MAX_SUBMITTED if config.workers == "auto" else config.workers
        self._owns_connection = False

    @cached_property
    def nodes(self) -> list[dict[str, Any]]:
        """Join the cluster, and return its nodes that can run tasks."""
        ray = self._ray
        if not ray.is_initialized():  # otherwise the user's program has joined it already
            if self._address != "auto":
                _require_listening(self._address)
            try:
                ray.init(address=self._address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, RuntimeError, ValueError) as error:
                reason = first_line(error).partition(". ")[0]
                fix = "Run this where `ray start` has run, with the same Python and Ray"
                if "InvalidAuthToken" in reason:
                    fix = "Set RAY_AUTH_MODE=token, and copy ~/.ray/auth_token from the head node"
                raise UserError(
                    f"engine.ray: cannot join {self._address}: {reason}. {fix}."
                ) from None
            self._owns_connection = True
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        cores = int(sum(node["Resources"]["CPU"] for node in nodes))
        notice(f"Ray: {pluralize(len(nodes), 'node')} with {pluralize(cores, 'CPU')}")
        return nodes

    def require_shared(self, paths: Sequence[Path], fix: str) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes, own_version = self.nodes, __version__
        describe = self._ray.remote(num_cpus=0)(_describe_node)
        paths = [path if storage.is_remote(path) else path.absolute() for path in paths]
        answers = [
            describe.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            ).remote(paths)
            for node in nodes
        ]
        for node, answer in zip(nodes, answers, strict=True):
            where = f"engine.ray: the node {node['NodeManagerAddress']}"
            install = f"Install Pretrainer {own_version} there, with the same extras."
            try:
                version, problems = self._ray.get(answer)
            except self._ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                raise UserError(f"{where} cannot run tasks: {reason}. {install}") from None
            if version != own_version:
                raise UserError(f"{where} has Pretrainer {version}. {install}")
            if problems:
                raise UserError(f"{where} {problems[0]}. {fix}")

    def _result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayTaskError as error:
            if isinstance(error.cause, PretrainerError | OSError):
                raise error.cause from None
            raise
        except errors.WorkerCrashedError:
            return WorkerDied()
        except errors.RayError as error:
            raise Outage(f"Ray: {first_line(error)}. The same command resumes.") from None

    def _run(
        self, function: Callable[[Any], Any], tasks: Sequence[Any], isolated: bool
    ) -> Generator[Any, None, None]:
        if not tasks:
            return
        self.nodes  # noqa: B018
        ray = self._ray
        run = ray.remote(
            num_cpus=1, max_retries=MAX_ATTEMPTS - 1, runtime_env={"env_vars": ONE_THREAD}
        )(run_muted)
        shared = ray.put(function)  # its arguments may be large, such as a tokenizer
        waiting = iter(tasks)
        in_order: deque[Any] = deque()
        running: list[Any] = []
        try:
            while True:
                for task in islice(waiting, self._max_running - len(running)):
                    running.append(run.remote(shared, task))
                    in_order.append(running[-1])
                if not running:
                    return
                # Waiting takes time in proportion to the list, so a long one is cut by more.
                _, running = ray.wait(running, num_returns=1 + len(running) // 1000)
                unfinished = set(running)
                while in_order and in_order[0] not in unfinished:
                    yield self._result(in_order.popleft())
        finally:
            for reference in running:
                with suppress(ray.exceptions.RayError):
                    ray.cancel(reference, force=True)

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()
