"""The `hub` section."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from pretrainer.core.config import Count, Section
from pretrainer.core.hub import HUB_NAME


def _repository(name: str) -> str:
    if not HUB_NAME.fullmatch(name) or "--" in name or ".." in name:
        raise ValueError(f"{name!r} cannot name a repository. Write OWNER/NAME.")
    return name


class HubConfig(Section):
    repo: Annotated[str, AfterValidator(_repository)] | None = None
    """Upload the finished model to this repository."""
    private: bool = True
    """Hide it."""
    every_save: bool = False
    """Upload at each checkpoint too."""

    @model_validator(mode="after")
    def _has_a_repository(self) -> Self:
        if self.repo is None and (self.every_save or not self.private):
            raise ValueError("name the repository with hub.repo.")
        return self


def _bytes(value: object) -> object:
    found = isinstance(value, str) and re.fullmatch(r"(\d+\.?\d*) ?([kmg]?)b", value.lower())
    return round(float(found[1]) * 1000 ** " kmg".index(found[2] or " ")) if found else value


class Sharding(Section):
    shard_size: Annotated[Count, BeforeValidator(_bytes)] | None = None
