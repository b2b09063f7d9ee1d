"""One table per Hugging Face family, for its config and its weights. It serves both directions."""

from pretrainer.models.families import causal, encoders, seq2seq, vision
from pretrainer.models.families.mapping import Family

HF_FAMILIES: dict[str, Family] = causal.TABLES | encoders.TABLES | seq2seq.TABLES | vision.TABLES
