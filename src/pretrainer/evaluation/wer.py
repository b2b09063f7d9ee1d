"""Word and character error rates of a speech recognition model."""

import re
import unicodedata
from collections.abc import Mapping
from itertools import islice
from typing import Any

from pretrainer.core.console import Progress
from pretrainer.core.errors import missing_extra
from pretrainer.evaluation.by_source import with_sources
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


def with_error_rates(
    metrics: Mapping[str, Any], model: Any, objective: Objective, datasets: Mapping[str, Any]
) -> dict[str, Any]:
    """Add WER and CER to `metrics`, if the objective is on speech and they lack them.

    Transcribing is slow, so only a task does it at every validation. Other objectives get the error
    rates from here, at the end.
    """
    if objective.requirements.modality != "speech" or "wer" in metrics:
        return dict(metrics)
    rates = error_rates(model, objective.tokenizer, datasets)
    by_source = {name: metrics["sources"][name] | x for name, x in rates.get("sources", {}).items()}
    return with_sources({**metrics, **rates}, by_source)


def error_rates(model: Any, tokenizer: Tokenizer, datasets: Mapping[str, Any]) -> dict[str, Any]:
    """Transcribe the datasets greedily, and return the WER and the CER, also for each source."""
    try:
        import jiwer
    except ImportError:
        raise missing_extra("A word error rate", "audio") from None
    references, hypotheses = list[str](), list[str]()

    def rates_from(start: int) -> dict[str, float]:
        texts = references[start:], hypotheses[start:]
        return {"wer": float(jiwer.wer(*texts)), "cer": float(jiwer.cer(*texts))}

    by_source = {}
    with Progress("Transcribing", sum(map(len, datasets.values()))) as progress:
        for name, dataset in datasets.items():
            start = len(references)
            items = set(dataset.items.tolist())
            rows = (row for row in dataset.media_index.rows() if row[0] in items)
            while chunk := list(islice(rows, CHUNK_SIZE)):
                features = [dataset.features[item] for item, _, _ in chunk]
                transcripts = transcribe(model, tokenizer, features, GenerationOptions())
                hypotheses += map(_normalize_transcript, transcripts)
                references += [_normalize_transcript(text) for _, text, _ in chunk]
                progress.update(len(references))
            by_source[name] = rates_from(start)
    return with_sources(rates_from(0), by_source)
