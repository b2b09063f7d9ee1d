"""Chooses the network interface for gloo, and raises the open-file limit for its sockets.

By default, gloo listens on the address that the host name resolves to. In containers, and with
Debian's /etc/hosts, that is a loopback address, which no other machine can reach.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
INTERFACE_FIX = (
    f"Set {GLOO_INTERFACE} and NCCL_SOCKET_IFNAME to an interface that connects the machines, "
    "such as eth0 or ib0 (`ip addr` lists them), and let the firewall pass TCP between them."
)
# Rank 0 has a socket to each other rank in two gloo groups and in up to two groups of the device
# mesh, and its store has two for each rank.
SOCKETS_PER_RANK = 6
OTHER_OPEN_FILES = 256


class Route(NamedTuple):
    """The two ends of a connection from this machine, as IP addresses."""

    local: str
    remote: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.local).is_loopback


def route_to(host: str, port: int) -> Route | None:
    """Return the route that the kernel would use to `host`. The UDP probe sends no packet."""
    with suppress(OSError):
        entries = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        ipv4_first = sorted(entries, key=lambda entry: entry[0] != socket.AF_INET)
        for family, socket_type, _, _, address in ipv4_first:
            with suppress(OSError), socket.socket(family, socket_type) as probe:
                probe.connect(address)
                return Route(probe.getsockname()[0], str(address[0]))
    return None


def interfaces() -> dict[str, list[str]]:
    """Return the IP addresses of each of this machine's network interfaces."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }


def choose_interface(
    route: Route | None, store_address: str | None, addresses: Mapping[str, Sequence[str]]
) -> str | None:
    """Return the interface through which this machine reaches the store's machine.

    On the store's own machine, its name may resolve to loopback. There the answer is the interface
    that has `store_address`, the address by which the other machines reach the store.
    """
    if route is None:
        return None
    address = store_address if route.is_loopback and store_address else route.local
    return next((name for name, assigned in addresses.items() if address in assigned), None)


@contextmanager
def gloo_interface(name: str | None) -> Iterator[None]:
    """Make new gloo groups listen on the interface `name`, unless the user has chosen one."""
    if name is None or os.environ.get(GLOO_INTERFACE):
        yield
        return
    os.environ[GLOO_INTERFACE] = name
    try:
        yield
    finally:
        del os.environ[GLOO_INTERFACE]


def nccl_interfaces(setting: str, names: Sequence[str]) -> list[str]:
    """Return the interfaces among `names` that a value of NCCL_SOCKET_IFNAME allows.

    The value lists prefixes. A leading `^` excludes them, and a leading `=` requires exact names.
    """
    listed = setting.removeprefix("^")
    patterns = tuple(listed.removeprefix("=").split(","))
    if listed.startswith("="):
        matches = [name for name in names if name in patterns]
    else:
        matches = [name for name in names if name.startswith(patterns)]
    return [name for name in names if name not in matches] if setting.startswith("^") else matches


def open_files_needed(ranks: int) -> int:
    return OTHER_OPEN_FILES + SOCKETS_PER_RANK * ranks


def raise_open_file_limit() -> int | None:
    """Raise the soft limit on open files to the hard limit. Return it, or None if unlimited."""
    if sys.platform == "win32":
        return None
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft


def open_files_fix(ranks: int) -> str:
    return (
        f"Raise the hard limit to {open_files_needed(ranks):,} or more: `ulimit -Hn`, "
        "`nofile` in /etc/security/limits.conf, or `--ulimit nofile=` for a container."
    )
