"""Builds the stages for language, repetition and quality."""

from importlib.util import find_spec

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError, missing_extra
from pretrainer.curation.document import Stage
from pretrainer.curation.filters.config import RuleKeys
from pretrainer.curation.filters.language import LanguageStage
from pretrainer.curation.filters.quality import QualityStage


def build_web_stages(keys: RuleKeys, is_web: bool) -> list[Stage]:
    """Return the stages that `keys` ask for, in order. `is_web` decides each `auto`."""
    has_rules = value_or(keys.quality_rules, is_web)
    if keys.rules and not has_rules:
        raise UserError(
            "curate.rules has no effect, since the quality rules are off. Set "
            "curate.quality_rules=true, or leave it out."
        )
    if not keys.identify_language:
        _check_labels_unneeded(keys, has_rules)
        return []
    language = LanguageStage(keys, removes_unknown=has_rules)
    if not has_rules:
        return [language]
    if not find_spec("rjieba"):
        raise missing_extra("Applying the quality rules", "curate")
    return [language, QualityStage(keys.rules, language.wanted)]


def _check_labels_unneeded(keys: RuleKeys, has_rules: bool) -> None:
    needs_labels = {
        "quality_rules": has_rules,
        "languages": keys.languages,
        "language_model": keys.language_model,
        "min_language_score": keys.min_language_score != "auto",
    }
    for key, is_set in needs_labels.items():
        if is_set:
            raise UserError(
                f"curate.{key} needs each document's language. Leave out "
                "curate.identify_language=false."
            )
