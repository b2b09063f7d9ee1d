"""Names the values of a tuple that was passed from Python, such as `(text, label)`."""

from collections.abc import Iterable, Iterator
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.objects import is_reference
from pretrainer.data.config import Corpus, Layout

_TEXTS_AND_LABEL = [("text", "label"), ("text_a", "text_b", "label")]
# For each layout, the names for each length that a tuple may have.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    **dict.fromkeys(("labelled", "classes", "class_sets", "scores"), _TEXTS_AND_LABEL),
    "pairs": [("source", "target")],
    "rewrites": [("source", "target")],
    "similar": [("text_a", "text_b"), ("text_a", "text_b", "label")],
    "rankings": [("text_a", "text_b", "label")],
    "relevant": [("query", "positive"), ("query", "positive", "negative")],
    "tags": [("tokens", "tags")],
    "conversations": [("prompt", "completion")],
    "preferences": [("prompt", "chosen", "rejected")],
}


def with_field_names(
    records: Iterable[tuple[str, Any]], corpus: Corpus, layout: Layout
) -> Iterator[tuple[str, Any]]:
    """Turn each (place, list) of a stored object into (place, dict). `data.columns` overrides."""
    if not is_reference(corpus.path):
        yield from records
        return
    choices = [corpus.columns] if corpus.columns else _NAMES.get(layout, [])
    names_by_length = {len(names): names for names in choices}
    for place, record in records:
        if isinstance(record, list):
            if len(record) not in names_by_length:
                expected = " or ".join(f"({', '.join(names)})" for names in choices) or "a dict"
                raise UserError(
                    f"{place}: expected {expected}, not {len(record)} values. Name them with "
                    "data.columns. To mix several lists, write [{'path': first}, {'path': second}]."
                )
            record = dict(zip(names_by_length[len(record)], record, strict=True))
        yield place, record
