"""WordPiece, which llama.cpp calls `bert`.

llama.cpp has one fixed pipeline for it. That drops control characters, replaces each character by
the first of its decomposition (NFD), lower-cases it, and splits words as BERT does. It so removes
the accent of `é`, but keeps a mark that is written separately, and loses most of a Korean syllable.
"""

import re

from gguf import TokenType

from pretrainer.model_io.gguf.vocabulary.pipeline import (
    Spec,
    describe,
    replaces,
    steps_of,
    unsupported,
)
from pretrainer.model_io.gguf.vocabulary.table import Vocabulary
from pretrainer.tokenization.backends import CONTROL_CHARACTERS, FINAL_SIGMA
from pretrainer.tokenization.sentencepiece import SPACE

# Most words of these scripts get other ids: those of India and South-East Asia, and Korean.
_MISREAD_SCRIPTS = re.compile("[\u0900-\u109f\u1100-\u11ff\u1780-\u17ff]")
_MAX_MISREAD_SHARE = 0.1
_FIX = "Serve the model with transformers or sentence-transformers."


def _check_pipeline(spec: Spec) -> None:
    normalizers = [
        step
        for step in steps_of(spec.get("normalizer"))
        if not replaces(step, CONTROL_CHARACTERS, "") and not replaces(step, FINAL_SIGMA, "ς")
    ]
    splitters = steps_of(spec.get("pre_tokenizer"))
    types = [step["type"] for step in normalizers + splitters]
    if [name for name in types if name != "Lowercase"] != ["BertNormalizer", "BertPreTokenizer"]:
        raise unsupported(
            f"it prepares text with {describe(normalizers + splitters)}, and llama.cpp has only "
            "BERT's own steps for WordPiece",
            _FIX,
        )
    bert = normalizers[types.index("BertNormalizer")]
    strips_accents = bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"]
    if not (bert["lowercase"] or "Lowercase" in types) or not strips_accents:
        raise unsupported(
            "it keeps capitals or accents, and llama.cpp's WordPiece always removes both",
            "Start from an uncased model, or train one with tokenizer.kind=bert, which is uncased.",
        )
    if not bert["handle_chinese_chars"]:
        raise unsupported("it keeps Chinese characters together, and llama.cpp splits them", _FIX)


def convert_wordpiece(spec: Spec, vocabulary: Vocabulary) -> None:
    """Rewrite the tokens: llama.cpp marks those that start a word, and not those that go on."""
    _check_pipeline(spec)
    prefix = spec["model"]["continuing_subword_prefix"]
    if not prefix:
        raise unsupported("its tokens do not say whether they start a word", _FIX)
    ids = vocabulary.ids_of(TokenType.NORMAL)
    misread = sum(bool(_MISREAD_SCRIPTS.search(vocabulary.tokens[n])) for n in ids)
    if misread > _MAX_MISREAD_SHARE * len(ids):
        raise unsupported(
            f"{misread / len(ids):.0%} of its tokens are in Korean, Thai or an Indian script, "
            "which llama.cpp's WordPiece misreads",
            _FIX,
        )
    for token_id in ids:
        token = vocabulary.tokens[token_id]
        continues = token.startswith(prefix) and token != prefix
        vocabulary.tokens[token_id] = token.removeprefix(prefix) if continues else SPACE + token
        if SPACE in token and continues:  # it would stand for the start of a word
            vocabulary.hide(token_id)
    vocabulary.model = "bert"
    vocabulary.differs_on(
        "Korean, combining marks (as in Hindi and Thai), and words of more than "
        f"{spec['model']['max_input_chars_per_word']} characters"
    )
