"""The built-in model families. Each is one `Family` entry in a module of this package.

This module collects the entries and indexes their parts by family name. Config checks import it, so
nothing in this package may import torch.
"""

from pretrainer.models.families import causal, encoders, mixtures, seq2seq, speech, vision
from pretrainer.models.families.mapping import LAYER_NORM_AND_BIASES, Family
from pretrainer.models.families.vision import IMAGE_STREAM

__all__ = [
    "FAMILIES",
    "FAMILY_MODALITIES",
    "FROM_SCRATCH",
    "HF_FAMILIES",
    "IMAGE_STREAM",
    "MIXTURES",
    "NEED_PAD",
]

_ENTRIES = {
    **causal.ENTRIES,
    **mixtures.ENTRIES,
    **encoders.ENTRIES,
    **seq2seq.ENTRIES,
    **vision.ENTRIES,
    **speech.ENTRIES,
    # For recurrent and convolutional encoders, which need no position embeddings.
    "plain": Family(
        LAYER_NORM_AND_BIASES | {"positions": "none", "activation": "gelu", "init": "zero_output"}
    ),
}

FAMILIES = {name: family.preset for name, family in _ENTRIES.items()}
FROM_SCRATCH = {name: family.from_scratch for name, family in _ENTRIES.items()}
HF_FAMILIES = {name: family.hf for name, family in _ENTRIES.items() if family.hf}
FAMILY_MODALITIES = {name: family.modality for name, family in _ENTRIES.items() if family.modality}
MIXTURES = tuple(mixtures.ENTRIES)
NEED_PAD = {name for name, family in _ENTRIES.items() if family.needs_pad_token}
