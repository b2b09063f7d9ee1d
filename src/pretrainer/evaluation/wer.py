"""Word and character error rates of a speech recognition model."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import missing_extra
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.transcribe import transcribe
from pretrainer.objectives.base import Objective
from pretrainer.tokenization.tokenizer import Tokenizer

CHUNK_SIZE = 256


def _normalize_transcript(text: str) -> str:
    """Remove case and punctuation, which cannot be heard. Keep apostrophes inside words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    kept = (" " if unicodedata.category(char)[0] == "P" and char != "'" else char for char in text)
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", " ", "".join(kept)).split())


def missing_error_rates(
    metrics: Mapping[str, Any], model: Any, objective: Objective, datasets: Sequence[Any]
) -> dict[str, float]:
    """Return WER and CER if the objective is on speech and `metrics` lacks them.

    Transcribing is slow, so only a task does it at every validation. Other objectives get the error
    rates from here, at the end.
    """
    if objective.requirements.modality != "speech" or "wer" in metrics:
        return {}
    return error_rates(model, objective.tokenizer, datasets)


def error_rates(model: Any, tokenizer: Tokenizer, datasets: Sequence[Any]) -> dict[str, float]:
    """Transcribe the datasets greedily, and return the WER and the CER."""
    try:
        import jiwer
    except ImportError:
        raise missing_extra("A word error rate", "audio") from None
    references, hypotheses = list[str](), list[str]()
    with Progress("Transcribing", sum(map(len, datasets))) as progress:
        for dataset in datasets:
            items = set(dataset.items.tolist())
            rows = (row for row in dataset.media_index.rows() if row[0] in items)
            while chunk := list(islice(rows, CHUNK_SIZE)):
                features = [dataset.features[item] for item, _, _ in chunk]
                transcripts = transcribe(model, tokenizer, features, GenerationOptions())
                hypotheses += map(_normalize_transcript, transcripts)
                references += [_normalize_transcript(text) for _, text, _ in chunk]
                progress.update(len(references))
    return {
        "wer": float(jiwer.wer(references, hypotheses)),
        "cer": float(jiwer.cer(references, hypotheses)),
    }
