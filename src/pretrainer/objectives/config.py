"""The `objective` section, and the registry that it chooses from."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, ConfigDict, model_validator

from pretrainer.core.config import Section
from pretrainer.core.registry import Registry

if TYPE_CHECKING:
    from pretrainer.objectives.base import Objective

OBJECTIVES: "Registry[type[Objective]]" = Registry(
    "objective", lm="pretrainer.objectives.lm:LanguageModeling"
)


class ObjectiveConfig(Section):
    """A name, and beside it the options that the objective of that name declares."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, AfterValidator(OBJECTIVES.check)] = "lm"

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    def model_post_init(self, context: Any) -> None:
        if self.model_extra:
            self.options()

    def options(self) -> Section:
        return OBJECTIVES[self.name].Options.parse(self.model_extra or {}, "objective.")
