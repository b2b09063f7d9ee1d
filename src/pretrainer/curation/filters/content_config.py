"""The `curate` keys for masking, decontamination and the quality classifier."""

from pretrainer.core.config import Auto, Section


class ContentKeys(Section):
    """The keys of the stages that mask, decontaminate and classify."""

    mask: bool | Auto = "auto"
    """Whether to mask personal data and keys. `auto` masks them under the preset `web`."""
