"""One table per Hugging Face family, for its config and its weights. It serves both directions."""

from pretrainer.hf.families import causal, encoders, seq2seq, vision
from pretrainer.hf.families.table import Family

HF_FAMILIES: dict[str, Family] = causal.TABLES | encoders.TABLES | seq2seq.TABLES | vision.TABLES
