"""Makes a tokenizer lower-case its text, as sentence-transformers does with `do_lower_case`."""

import tokenizers
from tokenizers import normalizers

from pretrainer.tokenization.tokenizer import Tokenizer


def with_lowercase(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer that lower-cases text first: this one, if it already does."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode())
    steps = [] if backend.normalizer is None else [backend.normalizer]
    if steps and "A" not in steps[0].normalize_str("A"):
        return tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    lowered = Tokenizer(tokenizer.files | {"tokenizer.json": backend.to_str().encode()})
    # A model's own tokenizer class would build its normalizer anew, without this step.
    return lowered.with_settings(tokenizer_class="PreTrainedTokenizerFast")
