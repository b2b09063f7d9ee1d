"""The `engine` section of the config."""

import re
from typing import Annotated

from pydantic import AfterValidator

from pretrainer.core.config import Auto, Count, Section


def _check_address(address: str) -> str:
    # Ray would answer other values, such as `local`, by starting a cluster with open ports.
    match = re.fullmatch(r"(ray://)?([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address)
    if address != "auto" and not (match and 0 < int(match[3]) < 2**16):
        raise ValueError(
            f"{address!r} is not the address of a running cluster. Give HOST:PORT, as `ray start "
            "--head` prints it, or auto. To use only this machine, remove the key."
        )
    return address


class EngineConfig(Section):
    """Where data tasks and the trials of a sweep run."""

    workers: Count | Auto = "auto"
    """The number of tasks that run at once, each on one core. `auto` uses every core of this
    machine, as far as its memory allows, or of the Ray cluster."""
    trials: Count | Auto = "auto"
    """The number of [a sweep's trials](sweeps.md#trials-side-by-side) that train at once.
    `auto` fills the free GPUs or cores, as far as memory allows."""
    ray: Annotated[str, AfterValidator(_check_address)] | None = None
    """The [Ray cluster](cluster.md) to join: `HOST:PORT`, or `auto` for the one that this machine
    belongs to. Needs the `ray` extra."""
