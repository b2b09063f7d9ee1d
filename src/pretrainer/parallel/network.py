"""Choosing the network interface that gloo listens on, and making room for its sockets.

Left alone, gloo listens on whatever the host name resolves to. In containers, and with Debian's
/etc/hosts, that is a loopback address, which no other machine can reach.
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
    """Ask the kernel how it would reach `host`. Connecting a UDP socket sends nothing."""
    with suppress(OSError):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        for family, kind, _, _, address in sorted(found, key=lambda x: x[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as probe:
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
    wanted = store_address if route.is_loopback and store_address else route.local
    return next((name for name, own in addresses.items() if wanted in own), None)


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
    """Return the interfaces that NCCL_SOCKET_IFNAME allows.

    It lists prefixes. A leading `^` excludes them, and a leading `=` makes them whole names.
    """
    excludes, listed = setting.startswith("^"), setting.removeprefix("^")
    parts = tuple(listed.removeprefix("=").split(","))
    exact = listed.startswith("=")
    return [x for x in names if (x in parts if exact else x.startswith(parts)) != excludes]


def open_files_needed(ranks: int) -> int:
    return OTHER_OPEN_FILES + SOCKETS_PER_RANK * ranks


def raise_open_file_limit() -> int | None:
    """Raise the soft limit on open files to the hard limit, and return it if there is one."""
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
