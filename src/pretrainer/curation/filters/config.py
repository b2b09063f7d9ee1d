"""The `curate` keys for languages and for the rules on quality and repetition."""

import math
from typing import Annotated

from pydantic import Field, field_validator

from pretrainer.core.config import Auto, Location, Section
from pretrainer.core.errors import suggest
from pretrainer.curation.filters.quality_rules import RULES


class RuleKeys(Section):
    """The keys of the language and quality stages."""

    languages: tuple[str, ...] | None = None
    """The only languages to keep, under any preset, as in `[en, zh]`. Spellings such as `eng`,
    `zh-TW` and `cmn_Hani` are accepted, but their region or script is ignored."""
    identify_language: bool = True
    """Whether to label each document with its language. `languages` and the quality rules need the
    labels."""
    language_model: Location | None = None
    """A fastText file that identifies languages, such as GlotLID or `lid.176.bin`. The default is
    py3langid's model."""
    min_language_score: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"
    """Removes documents whose language has a lower probability. `auto` is 0.3 if the quality rules
    are on, and spares the languages in `languages`."""
    quality_rules: bool | Auto = "auto"
    """Whether to apply FineWeb-2's rules on language, quality and repetition. `auto` applies them
    under the preset `web`."""
    rules: dict[str, bool | float] = Field(default_factory=dict)
    """Sets a quality rule's limit for all languages, or turns the rule off, as in
    `{too_few_words: 20, stop_words: false}`."""

    @field_validator("languages", mode="before")
    @classmethod
    def _parse_languages(cls, value: object) -> object:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        if isinstance(value, list | tuple) and not value:
            raise ValueError("an empty list keeps nothing. Leave it out to keep all languages.")
        return value

    @field_validator("rules", mode="before")
    @classmethod
    def _parse_rules(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("expected a mapping, such as {too_few_words: 20, stop_words: false}.")
        return {name: _parse_limit(name, limit) for name, limit in value.items()}


def _parse_limit(name: str, value: object) -> float | bool:
    if name not in RULES:
        raise ValueError(f"{name} is not a quality rule. {suggest(name, RULES)}")
    if value is False:
        return False
    try:
        limit = float(str(value))
    except ValueError:
        limit = math.nan
    if not 0 <= limit < math.inf or (RULES[name].is_share and limit > 1):
        expected = "a share from 0 to 1" if RULES[name].is_share else "a number of 0 or more"
        raise ValueError(f"{name} takes {expected}, or false to turn it off, not {value!r:.200}.")
    return limit
