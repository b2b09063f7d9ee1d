"""The `curate` keys for languages and for the rules on quality and repetition."""

from pretrainer.core.config import Auto, Section


class RuleKeys(Section):
    """The keys of the language and quality stages."""

    quality_rules: bool | Auto = "auto"
    """Whether to apply FineWeb-2's rules on language, quality and repetition. `auto` applies them
    under the preset `web`."""
