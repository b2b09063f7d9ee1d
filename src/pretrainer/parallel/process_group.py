"""Rendezvous, host-side collectives over gloo, and the setup and teardown of process groups."""

import json
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pretrainer.core.console import notice
from pretrainer.core.errors import RESUME_HINT, PretrainerError, UserError, first_line
from pretrainer.core.files import value_digest
from pretrainer.parallel import network
from pretrainer.parallel.comm import Comm, may_exit_early
from pretrainer.parallel.hangs import DeviceProgress
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.watchdog import NEVER, Watchdog

MIN_JOIN_SECONDS = 120.0  # imports from a shared disk are slow
QUIET_SECONDS = 10.0  # how long a rank waits for the others before it logs that it is waiting
_NETWORK_ERROR_WORDS = ("gloo", "NCCL", "Connection", "Broken pipe")


class CannotConnect(PretrainerError):
    """The ranks cannot reach each other over the network."""


class TooFewOpenFiles(UserError):
    """The limit on open files leaves no room for the sockets between the ranks."""


class GlooComm(Comm):
    """Host-side collectives over gloo. They never use NCCL, so the host never waits for a GPU."""

    def __init__(
        self, rank_info: RankInfo, watchdog: Watchdog | None = None, group: Any = None
    ) -> None:
        """Use `group`, or else the default group plus a new one for a background thread."""
        self.rank, self.size, self.local_size = rank_info.rank, rank_info.size, rank_info.local_size
        self._rank_info = rank_info
        self.closed = False
        self._group = group
        self._watchdog = watchdog
        self._background = self
        if not group:
            self._background = GlooComm(rank_info, None, dist.new_group(None, NEVER, "gloo"))

    def heartbeat(self) -> None:
        if self._watchdog:
            self._watchdog.note_progress()

    def mark_device(self, finished_step: int | None = None) -> None:
        if self._watchdog and self._watchdog.device_progress:
            self._watchdog.device_progress.mark(finished_step)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        self.heartbeat()
        gathered = torch.zeros(self.size, len(numbers), dtype=torch.int64)
        dist.all_gather(list(gathered), torch.tensor(numbers, dtype=torch.int64), self._group)
        return gathered.tolist()

    def all_reduce(self, numbers: Sequence[int]) -> list[int]:
        self.heartbeat()
        totals = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def all_gather_object(self, value: Any) -> list[Any]:
        data = json.dumps(value).encode()
        sizes = self.all_reduce(
            [len(data) if rank == self.rank else 0 for rank in range(self.size)]
        )
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        gathered = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(gathered, padded, self._group)
        return [json.loads(tensor.numpy().tobytes()) for tensor in gathered]

    def broadcast_object(self, make: Callable[[], Any]) -> Any:
        data = json.dumps(make()).encode() if self.is_main else b""
        (size,) = self.all_reduce([len(data)])
        shared = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        dist.broadcast(shared, 0, self._group)
        return json.loads(shared.numpy().tobytes())

    @contextmanager
    def extend_timeout(self, seconds: float = math.inf) -> Iterator[None]:
        assert self._watchdog is not None
        previous = self._watchdog.extra_timeout
        if seconds < previous:  # start the shorter timeout only once the slowest rank is here
            self.all_reduce([0])
            self.heartbeat()
        self._watchdog.extra_timeout = seconds
        yield
        self.all_reduce([0])
        self.heartbeat()
        self._watchdog.extra_timeout = previous

    def close(self) -> None:
        """Wait for all ranks, stop the watchdog, and destroy every process group."""
        assert self._watchdog is not None
        self.all_reduce([0])
        self._watchdog.stop()
        self.all_reduce([0])  # rank 0's store must outlive every last heartbeat
        self.closed = True
        dist.destroy_process_group()

    def disband(self, willing: bool) -> bool:
        assert self._watchdog is not None
        # A torchrun agent exits five minutes after its last rank. If it hosts the rendezvous, the
        # agent on another machine then fails, and kills rank 0.
        has_other_agents = self._rank_info.dies_with_parent and self.local_size < self.size
        objects = not willing or not may_exit_early() or has_other_agents
        if self.size == 1 or self.all_reduce([objects]) != [0]:
            return False
        self.close()
        self._watchdog.watch_only_parent()
        return True

    def background(self) -> Comm:
        return self._background


def _rendezvous(
    store: Any, rank_info: RankInfo, seconds: float, route: network.Route | None
) -> Any:
    """Wait for all ranks, and return a `PrefixStore` that no earlier attempt of the job has used.

    After a restart, torchrun's store still holds the addresses of dead ranks, and its agents
    disagree on the restart count. So each rank posts a random name, and rank 0 keeps publishing the
    list of names until every rank has confirmed a list with its own name. The list's hash is the
    prefix. Before it confirms, a rank on another machine records the store's address as it sees it.
    """
    name = os.urandom(8).hex()
    ranks = range(rank_info.size)
    is_main = rank_info.rank == 0
    deadline = time.monotonic() + seconds
    store.set(f"name/{rank_info.rank}", name)
    absent = [0]
    should_log = is_main
    while time.monotonic() < deadline:
        if should_log and deadline - time.monotonic() < seconds - QUIET_SECONDS:
            notice(f"Waiting up to {seconds:g} seconds for all {rank_info.size} ranks to join.")
            should_log = False
        if is_main:
            names = [store.compare_set(f"name/{rank}", "", "-").decode() for rank in ranks]
            store.set("roll", json.dumps(names))
        published = json.loads(store.compare_set("roll", "", "[]"))
        if name in published:
            attempt = dist.PrefixStore(value_digest(published), store)
            if route and not route.is_loopback:
                attempt.set("store_address", route.remote)
            attempt.set(f"here/{rank_info.rank}", "")
            if is_main and attempt.check([f"here/{rank}" for rank in ranks]):
                attempt.set("complete", "")
            if attempt.check(["complete"]):
                return attempt
            if deadline - time.monotonic() < 5:
                absent = [rank for rank in ranks if not attempt.check([f"here/{rank}"])]
        time.sleep(0.02 + rank_info.size / 1000)
    raise CannotConnect(
        f"Rank {', '.join(map(str, absent[:8]))} of {rank_info.size} did not join within "
        f"{seconds:g} seconds. See its log, or set parallel.timeout higher than that."
    )


def _await_store(rank_info: RankInfo, seconds: float) -> None:
    """Wait for the store to listen. PyTorch would retry far past its timeout, with C++ traces."""
    host, port = rank_info.host, rank_info.port
    started = time.monotonic()
    should_log = rank_info.local_rank == 0
    while True:
        try:
            socket.create_connection((host, port), timeout=QUIET_SECONDS).close()
            return
        except OSError:
            waited = time.monotonic() - started
            if waited > seconds:
                raise
        if should_log and waited > QUIET_SECONDS:
            notice(f"Waiting up to {seconds:g} seconds for rank 0 at {host}:{port}.")
            should_log = False
        time.sleep(0.1)


def _connect(rank_info: RankInfo, seconds: float, listener: int | None) -> tuple[Any, str | None]:
    """Return the job's store, and the network interface that leads to the other ranks."""
    if rank_info.size == 1:
        route = network.route_to("127.0.0.1", 1)
        return dist.HashStore(), network.choose_interface(route, None, network.interfaces())
    host, port = rank_info.host, rank_info.port
    try:
        timeout = timedelta(seconds=seconds)
        if not rank_info.hosts_store:
            _await_store(rank_info, seconds)
        store = dist.TCPStore(
            host, port, None, rank_info.hosts_store, timeout, False, master_listen_fd=listener
        )
        route = network.route_to(host, port)
        store = _rendezvous(dist.PrefixStore("pretrainer", store), rank_info, seconds, route)
        address = store.get("store_address").decode() if store.check(["store_address"]) else None
        return store, network.choose_interface(route, address, network.interfaces())
    except (RuntimeError, OSError) as error:
        raise CannotConnect(
            f"Rank {rank_info.rank} cannot meet the others at {host}:{port}: "
            f"{first_line(error)}. Check MASTER_ADDR and MASTER_PORT, and the log of rank 0."
        ) from None


def _require_open_files(rank_info: RankInfo) -> None:
    limit = network.raise_open_file_limit()
    if limit is not None and limit < network.open_files_needed(rank_info.size):
        raise TooFewOpenFiles(
            f"parallel: {rank_info.size} ranks need more sockets than the limit of {limit:,} open "
            f"files on rank {rank_info.rank} allows. {network.open_files_fix(rank_info.size)}"
        )


def _open_groups(
    store: Any, rank_info: RankInfo, device: torch.device, watchdog: Watchdog
) -> GlooComm:
    """Initialize the default process group, with NCCL for CUDA tensors and gloo for the rest."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    interface = os.environ.get(network.GLOO_INTERFACE)
    available = network.interfaces()
    if interface and not available.keys() >= set(interface.split(",")):
        raise CannotConnect(
            f"The machine of rank {rank_info.rank} has no network interface {interface}. Set "
            f"{network.GLOO_INTERFACE} to one of {', '.join(available)}, or unset it."
        )
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # torch 2.10 records nothing by default
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    try:
        dist.init_process_group(backend, None, NEVER, rank_info.size, rank_info.rank, store)
        comm = GlooComm(rank_info, watchdog)
    except RuntimeError as error:
        interface = interface or "that its host name resolves to"
        raise watchdog.find_dead_rank() or CannotConnect(
            f"Rank {rank_info.rank} cannot connect to the others through the network interface "
            f"{interface}: {first_line(error)}. {network.INTERFACE_FIX}"
        ) from None
    watchdog.connected = True
    return comm


def infer_local_ranks(rank_info: RankInfo, store: Any, host: str) -> RankInfo:
    """Fill in the local rank and size by comparing host names, if the launcher gave none."""
    store.set(f"host/{rank_info.rank}", host)
    hosts = store.multi_get([f"host/{rank}" for rank in range(rank_info.size)])
    local_ranks = [rank for rank, name in enumerate(hosts) if name == host.encode()]
    local_rank = rank_info.local_rank or local_ranks.index(rank_info.rank)
    return replace(rank_info, local_rank=local_rank, local_size=len(local_ranks))


def _select_device(device: torch.device, rank_info: RankInfo) -> None:
    """Make this rank's GPU the current device, after checking that every rank has one."""
    if device.type == "mps":
        raise UserError("parallel: MPS trains in one process. Remove it, or set train.device=cpu.")
    if device.type == "cuda":
        count = torch.cuda.device_count()
        bound = count == 1 and "SLURM_PROCID" in os.environ  # each task sees only its own GPU
        if rank_info.local_size > count and not bound:
            raise UserError(
                f"parallel: {rank_info.local_size} ranks run on a machine with {count} GPUs. "
                f"Start {count}, or set train.device=cpu."
            )
        torch.cuda.set_device(rank_info.local_rank % count)


def _is_broken_connection(error: BaseException | None) -> bool:
    if error is None or isinstance(error, PretrainerError):
        return False
    if isinstance(error, RuntimeError) and any(word in str(error) for word in _NETWORK_ERROR_WORDS):
        return True
    return isinstance(error, dist.DistError) or _is_broken_connection(error.__cause__)


@contextmanager
def process_group(
    rank_info: RankInfo,
    device: torch.device,
    timeout: float,
    report: Callable[[PretrainerError], None],
    listener: int | None = None,
    dump_folder: Path | None = None,
) -> Iterator[Comm]:
    """Join the job, start the watchdog, and yield this rank's `Comm`.

    If the job fails, exactly one rank reports the error and the others exit silently. The
    watchdog's thread cannot raise an error, so it passes it to `report` just before it ends the
    process. If the job hangs, each rank writes its flight recorder to `dump_folder`. `listener` is
    an already listening socket for the store.
    """
    if dist.is_initialized():
        raise UserError("torch.distributed is set up already. Leave that to Pretrainer.")
    _require_open_files(rank_info)
    store, interface = _connect(rank_info, max(timeout, MIN_JOIN_SECONDS), listener)
    if not rank_info.local_size:
        rank_info = infer_local_ranks(rank_info, store, socket.gethostname())
    watchdog_store = dist.PrefixStore("watch", store.clone())
    watchdog = Watchdog(watchdog_store, rank_info, device, timeout, report, dump_folder)
    watchdog.start()
    comm = None
    try:
        _select_device(device, rank_info)
        watchdog.device_progress = DeviceProgress(device)
        with network.gloo_interface(interface):  # the device mesh opens further groups
            comm = _open_groups(store, rank_info, device, watchdog)
            yield comm
        if not comm.closed:
            comm.close()
    except Exception as error:
        if comm and comm.closed:  # no other rank is left to report a failure, or to cause one
            raise
        if _is_broken_connection(error):
            lost = f"Rank {rank_info.rank} lost its connection to the others: {first_line(error)}."
            failure = watchdog.find_dead_rank() or PretrainerError(f"{lost} {RESUME_HINT}")
            watchdog.claim_report(failure)
            raise failure from None
        watchdog.claim_report(error if isinstance(error, PretrainerError) else PretrainerError())
        if not isinstance(error, PretrainerError):
            error.add_note(f"This happened on rank {rank_info.rank}.")
        raise
    finally:
        watchdog.stop()
        if rank_info.size == 1 and dist.is_initialized():  # with dead peers, this could hang
            dist.destroy_process_group()
