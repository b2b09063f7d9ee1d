"""What a branch records in its run.json about the run that it came from."""

from typing import Any

from pydantic import field_validator

from pretrainer.core.config import Section
from pretrainer.core.secrets import without_url_secrets


class Ancestor(Section):
    """A run that was branched from, and what its branch changed."""

    id: str
    run: str  # its folder, or the checkpoint's if that had been copied out of the run
    checkpoint: str
    step: int
    changes: tuple[str, ...] = ()  # the keys in which the branch's result may differ
    skip: tuple[tuple[int, int], ...] = ()  # the first and last step of each range left out
    config: dict[str, Any]  # what the branch inherited, before its own keys

    @property
    def changes_training(self) -> bool:
        """Whether the branch differs in more than the way it validates."""
        return any(not key.startswith("validation.") for key in self.changes)

    @field_validator("run", "checkpoint", "config")
    @classmethod
    def _without_credentials(cls, value: Any) -> Any:
        return without_url_secrets(value)
