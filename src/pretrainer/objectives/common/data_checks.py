"""The checks on an objective's data that training and scoring share."""

from collections import Counter
from collections.abc import Sequence

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import FEW_LONG, Objective, Source
from pretrainer.objectives.common.pretokenized import taking_examples
from pretrainer.tokenization.tokenizer import Tokenizer


def for_corpora(kind: type[Objective], data: DataConfig) -> type[Objective]:
    """Return the class that takes this data, some of which may be ready-made examples."""
    ready = any(x.format == "examples" for x in [*data.corpora("train"), *data.corpora("valid")])
    return taking_examples(kind) if ready else kind


def translates(kind: type[Objective]) -> bool:
    """Whether a decoder writes a second column, which can then have a tokenizer of its own."""
    return kind.decoder and kind.layout in ("pairs", "rewrites")


def require_one_side(kind: type[Objective], tokenizer: Tokenizer, name: str, place: str) -> None:
    if tokenizer.target is not tokenizer and not translates(kind):
        raise UserError(
            f"{place} has a second tokenizer for translations, which the objective {name} cannot "
            "use. Use the objective mt, or a model with one tokenizer."
        )


def require_examples(source: Source, records: TokenizedDataset, seq_len: int) -> Source:
    if not len(source):
        raise UserError(
            f"{records.name}: no record fits in {seq_len} tokens. Raise data.seq_len, or set "
            "data.long_records=truncate."
        )
    return source


def _require_few_skipped(objective: Objective, records: TokenizedDataset, skipped: int) -> None:
    unasked = objective.data.long_records == "auto" and not objective.truncates
    if objective.keeps_records_whole and unasked and skipped > FEW_LONG * len(records):
        raise UserError(
            f"{records.name}: {skipped:,} of {len(records):,} records are too long for "
            f"data.seq_len={objective.seq_len}. Raise it, or set data.long_records=skip to leave "
            "them out, or data.long_records=truncate to train on their beginnings."
        )


def review_records(
    objective: Objective, parts: Sequence[TokenizedDataset], use: str = "held-out"
) -> Counter[str]:
    """Give the objective's warnings. Return how many records are too long, by their fate."""
    totals: Counter[str] = Counter()
    for records in parts:
        for warning in objective.review(records):
            notice(f"Warning: {warning}")
        totals.update(counts := objective.truncation_counts(records))
        if use == "training":
            _require_few_skipped(objective, records, counts.get("skipped", 0))
        if found := " and ".join(f"{count:,} {fate}" for fate, count in counts.items() if count):
            notice(
                f"Warning: of {len(records):,} {use} records of {records.name}, some are too "
                f"long for data.seq_len={objective.seq_len}: {found}."
            )
    return totals
