"""The `parallel` section."""

import os

from pydantic import field_validator

from pretrainer.core.config import Auto, Count, Section
from pretrainer.core.errors import UserError


class ParallelConfig(Section):
    processes: Count = 1
    shard: bool | Auto = "auto"

    @field_validator("processes")
    @classmethod
    def _one_process(cls, processes: int) -> int:
        if processes > 1:
            raise ValueError("this version trains in one process. Set it to 1.")
        return processes


def refuse_launcher() -> None:
    """Under `torchrun`, every rank would train the whole run on its own."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("This version trains in one process. Start it without torchrun.")
