"""Runs a Ray cluster of two nodes on loopback: python ray_nodes.py

It prints the address, removes the second node when it reads a line, and stops at the end of its
input. `loopback_environment` must be in effect.
"""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


def loopback_environment(home):
    """Return the variables that keep Ray on this machine, and prepare its home folder."""
    # Without this file, a head node asks the metadata services of three clouds where it runs, even
    # if usage statistics are off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_memory_monitor_refresh_ms": "0",
    }


@contextmanager
def running_cluster(monkeypatch):
    """Yield the cluster's address and its process."""
    with tempfile.TemporaryDirectory() as short:  # the path of a socket has a limited length
        for name, value in loopback_environment(Path(short)).items():
            monkeypatch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__], cwd=short, **pipes) as process:
            line = next(line for line in process.stdout if line.startswith("address "))
            yield line.split()[1], process


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
    head = node | {"include_dashboard": False, "no_monitor": True}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    second = cluster.add_node(**node)
    print(f"address {cluster.address}", flush=True)
    if sys.stdin.readline():
        cluster.remove_node(second, allow_graceful=False)
        sys.stdin.read()
    cluster.shutdown()
