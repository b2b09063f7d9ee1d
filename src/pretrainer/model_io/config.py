"""The `hub` section of the config, and the shard size of an export."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from pretrainer.core.config import Count, Section
from pretrainer.core.hub import HUB_NAME


def _check_repo_name(name: str) -> str:
    if not HUB_NAME.fullmatch(name) or "--" in name or ".." in name:
        raise ValueError(f"{name!r} cannot name a repository. Write OWNER/NAME.")
    return name


class HubConfig(Section):
    repo: Annotated[str, AfterValidator(_check_repo_name)] | None = None
    """The Hub repository, as OWNER/NAME, to upload the finished model to."""
    private: bool = True
    """Make the repository private."""
    every_save: bool = False
    """Also upload the model at each checkpoint."""

    @model_validator(mode="after")
    def _require_repo(self) -> Self:
        if self.repo is None and (self.every_save or not self.private):
            raise ValueError("name the repository with hub.repo.")
        return self


def _parse_bytes(value: object) -> object:
    """Convert a size such as "500MB" to bytes, and return any other value unchanged."""
    match = isinstance(value, str) and re.fullmatch(r"(\d+\.?\d*) ?([kmg]?)b", value.lower())
    if not match:
        return value
    return round(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}[match[2]])


class ShardSizeConfig(Section):
    """Validates the largest size of an exported weight file."""

    shard_size: Annotated[Count, BeforeValidator(_parse_bytes)] | None = None
