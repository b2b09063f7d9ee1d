"""Joining the other ranks, talking to them from the host, and leaving in order or on a failure."""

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
from pretrainer.core.errors import RESUMES, PretrainerError, UserError, first_line
from pretrainer.core.files import value_digest
from pretrainer.parallel import network
from pretrainer.parallel.comm import Comm
from pretrainer.parallel.hangs import DeviceProgress
from pretrainer.parallel.launchers import RankInfo
from pretrainer.parallel.watchdog import NEVER, Watchdog

LEAST_TO_JOIN = 120.0  # seconds; imports from a shared disk are slow
QUIET_WAIT = 10.0  # seconds after which a rank says that it is waiting for others
_BROKEN = ("gloo", "NCCL", "Connection", "Broken pipe")


class CannotConnect(PretrainerError):
    """The ranks do not reach each other over the network."""


class TooFewOpenFiles(UserError):
    """The limit on open files leaves no room for the sockets between the ranks."""


class GlooComm(Comm):
    """It talks over gloo whatever the device, so that the host never waits for a GPU."""

    def __init__(self, seat: RankInfo, watch: Watchdog | None = None, group: Any = None) -> None:
        """Without a `group` it uses the default one, and opens one more for another thread."""
        self.rank, self.size, self.local_size = seat.rank, seat.size, seat.local_size
        self._group, self._watch = group, watch
        self._other = self if group else GlooComm(seat, None, dist.new_group(None, NEVER, "gloo"))

    def heartbeat(self) -> None:
        if self._watch:
            self._watch.tick()

    def mark_device(self, finished_step: int | None = None) -> None:
        if self._watch and self._watch.device_progress:
            self._watch.device_progress.mark(finished_step)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        self.heartbeat()
        found = torch.zeros(self.size, len(numbers), dtype=torch.int64)
        dist.all_gather(list(found), torch.tensor(numbers, dtype=torch.int64), self._group)
        return found.tolist()

    def all_reduce(self, numbers: Sequence[int]) -> list[int]:
        self.heartbeat()
        dist.all_reduce(totals := torch.tensor(numbers, dtype=torch.int64), group=self._group)
        return totals.tolist()

    def all_gather_object(self, value: Any) -> list[Any]:
        data = json.dumps(value).encode()
        sizes = self.all_reduce([len(data) * (rank == self.rank) for rank in range(self.size)])
        own = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        dist.all_gather(found := [torch.empty_like(own) for _ in sizes], own, self._group)
        return [json.loads(x.numpy().tobytes()) for x in found]

    def broadcast_object(self, make: Callable[[], Any]) -> Any:
        data = json.dumps(make()).encode() if self.is_main else b""
        (size,) = self.all_reduce([len(data)])
        shared = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        dist.broadcast(shared, 0, self._group)
        return json.loads(shared.numpy().tobytes())

    @contextmanager
    def extend_timeout(self, seconds: float = math.inf) -> Iterator[None]:
        assert self._watch is not None
        before = self._watch.patience
        if seconds < before:  # the clock starts when the slowest is here
            self.all_reduce([0])
            self.heartbeat()
        self._watch.patience = seconds
        yield
        self.all_reduce([0])
        self.heartbeat()
        self._watch.patience = before

    def background(self) -> Comm:
        return self._other


def _fresh(store: Any, seat: RankInfo, seconds: float, route: network.Route | None) -> Any:
    """Return a part of the store that is this attempt's alone.

    After a restart, torchrun's store still holds the addresses of dead ranks, and its agents do
    not agree on the number of the attempt. So rank 0 keeps calling a roll of random names, until
    every rank has confirmed one that has its own. Before it confirms, a rank that reaches the
    store over the network leaves the address that it uses.
    """
    name, ranks, deadline = os.urandom(8).hex(), range(seat.size), time.monotonic() + seconds
    store.set(f"name/{seat.rank}", name)
    absent, told = [0], seat.rank > 0
    while time.monotonic() < deadline:
        if not told and deadline - time.monotonic() < seconds - QUIET_WAIT:
            notice(f"Waiting up to {seconds:g} seconds for all {seat.size} ranks to join.")
            told = True
        if not seat.rank:
            names = [store.compare_set(f"name/{rank}", "", "-").decode() for rank in ranks]
            store.set("roll", json.dumps(names))
        roll = json.loads(store.compare_set("roll", "", "[]"))
        if name in roll:
            attempt = dist.PrefixStore(value_digest(roll), store)
            if route and not route.is_loopback:
                attempt.set("store_address", route.remote)
            attempt.set(f"here/{seat.rank}", "")
            if not seat.rank and attempt.check([f"here/{rank}" for rank in ranks]):
                attempt.set("complete", "")
            if attempt.check(["complete"]):
                return attempt
            if deadline - time.monotonic() < 5:
                absent = [rank for rank in ranks if not attempt.check([f"here/{rank}"])]
        time.sleep(0.02 + seat.size / 1000)
    raise CannotConnect(
        f"Rank {', '.join(map(str, absent[:8]))} of {seat.size} did not join within {seconds:g} "
        "seconds. See its log, or set parallel.timeout higher than that."
    )


def _await_store(seat: RankInfo, seconds: float) -> None:
    """Wait until the store listens. PyTorch would retry far past its limit, with C++ traces."""
    started, told = time.monotonic(), seat.local_rank > 0
    while True:
        try:
            socket.create_connection((seat.host, seat.port), timeout=QUIET_WAIT).close()
            return
        except OSError:
            if (waited := time.monotonic() - started) > seconds:
                raise
        if not told and waited > QUIET_WAIT:
            notice(f"Waiting up to {seconds:g} seconds for rank 0 at {seat.host}:{seat.port}.")
            told = True
        time.sleep(0.1)


def _connect(seat: RankInfo, seconds: float, listener: int | None) -> tuple[Any, str | None]:
    """Return the job's store, and the network interface that leads to the other ranks."""
    if seat.size == 1:
        route = network.route_to("127.0.0.1", 1)
        return dist.HashStore(), network.choose_interface(route, None, network.interfaces())
    try:
        address, limit = (seat.host, seat.port), timedelta(seconds=seconds)
        if not seat.hosts_store:
            _await_store(seat, seconds)
        store = dist.TCPStore(
            *address, None, seat.hosts_store, limit, False, master_listen_fd=listener
        )
        route = network.route_to(*address)
        store = _fresh(dist.PrefixStore("pretrainer", store), seat, seconds, route)
        known = store.get("store_address").decode() if store.check(["store_address"]) else None
        return store, network.choose_interface(route, known, network.interfaces())
    except (RuntimeError, OSError) as error:
        raise CannotConnect(
            f"Rank {seat.rank} cannot meet the others at {seat.host}:{seat.port}: "
            f"{first_line(error)}. Check MASTER_ADDR and MASTER_PORT, and the log of rank 0."
        ) from None


def _require_open_files(seat: RankInfo) -> None:
    limit = network.raise_open_file_limit()
    if limit is not None and limit < network.open_files_needed(seat.size):
        raise TooFewOpenFiles(
            f"parallel: {seat.size} ranks need more sockets than the limit of {limit:,} open files "
            f"on rank {seat.rank} allows. {network.open_files_fix(seat.size)}"
        )


def _open_groups(store: Any, seat: RankInfo, device: torch.device, watch: Watchdog) -> GlooComm:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    interface, known = os.environ.get(network.GLOO_INTERFACE), network.interfaces()
    if interface and not known.keys() >= set(interface.split(",")):
        raise CannotConnect(
            f"The machine of rank {seat.rank} has no network interface {interface}. Set "
            f"{network.GLOO_INTERFACE} to one of {', '.join(known)}, or unset it."
        )
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # torch 2.10 keeps no record by default
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    try:
        dist.init_process_group(backend, None, NEVER, seat.size, seat.rank, store)
        world = GlooComm(seat, watch)
    except RuntimeError as error:
        interface = interface or "that its host name resolves to"
        raise watch.explain() or CannotConnect(
            f"Rank {seat.rank} cannot connect to the others through the network interface "
            f"{interface}: {first_line(error)}. {network.INTERFACE_FIX}"
        ) from None
    watch.connected = True
    return world


def placed_by_host(seat: RankInfo, store: Any, host: str) -> RankInfo:
    """Find out which ranks share this machine, where the launcher has not said so."""
    store.set(f"host/{seat.rank}", host)
    hosts = store.multi_get([f"host/{rank}" for rank in range(seat.size)])
    here = [rank for rank, name in enumerate(hosts) if name == host.encode()]
    return replace(seat, local_rank=seat.local_rank or here.index(seat.rank), local_size=len(here))


def _take_device(device: torch.device, seat: RankInfo) -> None:
    if device.type == "mps":
        raise UserError("parallel: MPS trains in one process. Remove it, or set train.device=cpu.")
    if device.type == "cuda":
        count = torch.cuda.device_count()
        bound = count == 1 and "SLURM_PROCID" in os.environ  # each task sees its own GPU alone
        if seat.local_size > count and not bound:
            raise UserError(
                f"parallel: {seat.local_size} ranks run on a machine with {count} GPUs. Start "
                f"{count}, or set train.device=cpu."
            )
        torch.cuda.set_device(seat.local_rank % count)


def _is_broken_connection(error: BaseException | None) -> bool:
    if error is None or isinstance(error, PretrainerError):
        return False
    named = isinstance(error, RuntimeError) and any(word in str(error) for word in _BROKEN)
    return named or isinstance(error, dist.DistError) or _is_broken_connection(error.__cause__)


@contextmanager
def process_group(
    seat: RankInfo,
    device: torch.device,
    timeout: float,
    report: Callable[[PretrainerError], None],
    listener: int | None = None,
    dumps: Path | None = None,
) -> Iterator[Comm]:
    """Work as one of several ranks. Of a failure, exactly one of them tells.

    `report` is called, just before the process is ended, for one that cannot be raised. If the
    job hangs, each rank writes its flight recorder into the folder `dumps`.
    """
    if dist.is_initialized():
        raise UserError("torch.distributed is set up already. Leave that to Pretrainer.")
    _require_open_files(seat)
    store, interface = _connect(seat, max(timeout, LEAST_TO_JOIN), listener)
    if not seat.local_size:
        seat = placed_by_host(seat, store, socket.gethostname())
    watch = Watchdog(dist.PrefixStore("watch", store.clone()), seat, device, timeout, report, dumps)
    watch.start()
    try:
        _take_device(device, seat)
        watch.device_progress = DeviceProgress(device)
        with network.gloo_interface(interface):  # the device mesh opens further groups
            yield (world := _open_groups(store, seat, device, watch))
        world.all_reduce([0])
    except Exception as error:
        if _is_broken_connection(error):
            lost = f"Rank {seat.rank} lost its connection to the others: {first_line(error)}."
            watch.conclude(failure := watch.explain() or PretrainerError(f"{lost} {RESUMES}"))
            raise failure from None
        watch.conclude(error if isinstance(error, PretrainerError) else PretrainerError())
        if not isinstance(error, PretrainerError):
            error.add_note(f"This happened on rank {seat.rank}.")
        raise
    else:
        watch.stop()
        world.all_reduce([0])  # rank 0's store must outlast the others' last beat
    finally:
        watch.stop()
        if seat.size == 1 and dist.is_initialized():  # with peers gone, it could hang
            dist.destroy_process_group()
    if dist.is_initialized():
        dist.destroy_process_group()
