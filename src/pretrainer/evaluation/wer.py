"""The share of words, and of characters, that a model's transcripts get wrong."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import missing_extra
from pretrainer.inference.config import Decoding
from pretrainer.inference.transcribe import transcribe
from pretrainer.objectives.base import Objective
from pretrainer.tokenization.tokenizer import Tokenizer

AT_ONCE = 256


def _spoken(text: str) -> str:
    """Neither case nor punctuation can be heard. An apostrophe is a part of its word."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    kept = (" " if unicodedata.category(x)[0] == "P" and x != "'" else x for x in text)
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", " ", "".join(kept)).split())


def lacking_error_rates(
    metrics: Mapping[str, Any], model: Any, objective: Objective, parts: Sequence[Any]
) -> dict[str, float]:
    """Transcribing is slow, so only a task does it at each validation, and others at the end."""
    if objective.modality != "speech" or "wer" in metrics:
        return {}
    return error_rates(model, objective.tokenizer, parts)


def error_rates(model: Any, tokenizer: Tokenizer, parts: Sequence[Any]) -> dict[str, float]:
    """Decoding is greedy."""
    try:
        import jiwer
    except ImportError:
        raise missing_extra("A word error rate", "audio") from None
    said, heard = list[str](), list[str]()
    with Progress("Transcribing", sum(map(len, parts))) as progress:
        for records in parts:
            own = set(records.items.tolist())
            rows = (row for row in records.catalogue.rows() if row[0] in own)
            while some := list(islice(rows, AT_ONCE)):
                recordings = [records.derived[item] for item, _, _ in some]
                heard += map(_spoken, transcribe(model, tokenizer, recordings, Decoding()))
                said += [_spoken(text) for _, text, _ in some]
                progress.update(len(said))
    return {"wer": float(jiwer.wer(said, heard)), "cer": float(jiwer.cer(said, heard))}
