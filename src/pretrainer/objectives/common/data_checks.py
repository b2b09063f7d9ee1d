"""Checks on an objective's data, shared by training and evaluation."""

from collections import Counter
from collections.abc import Sequence

from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.common.lengths import MAX_SKIPPED_SHARE
from pretrainer.objectives.common.pretokenized import with_pretokenized_input
from pretrainer.tokenization.processor import Processor


def objective_class_for(objective_class: type[Objective], data: DataConfig) -> type[Objective]:
    """Return the objective's class, extended to read pretokenized examples if a corpus has them."""
    corpora = [*data.corpora("train"), *data.corpora("valid")]
    pretokenized = any(corpus.format == "examples" for corpus in corpora)
    return with_pretokenized_input(objective_class) if pretokenized else objective_class


def accepts_target_tokenizer(objective_class: type[Objective]) -> bool:
    """Return whether a decoder generates a second column, which may have its own tokenizer."""
    return objective_class.decoder and objective_class.layout in ("pairs", "rewrites")


def require_one_tokenizer(
    objective_class: type[Objective], processor: Processor, name: str, origin: str
) -> None:
    """Refuse a separate target tokenizer if the objective cannot use one."""
    if processor.target_tokenizer and not accepts_target_tokenizer(objective_class):
        raise UserError(
            f"{origin} has a second tokenizer for translations, which the objective {name} cannot "
            "use. Use the objective mt, or a model with one tokenizer."
        )


def require_examples(source: Source, dataset: TokenizedDataset, seq_len: int) -> Source:
    """Return `source`, or raise an error if every record was too long."""
    if not len(source):
        raise UserError(
            f"{dataset.name}: no record fits in {seq_len} tokens. Raise data.seq_len, or set "
            "data.long_records=truncate."
        )
    return source


def _require_few_skipped(objective: Objective, dataset: TokenizedDataset, skipped: int) -> None:
    skips_by_default = (
        objective.data.long_records == "auto" and not objective.truncates_long_records
    )
    if (
        objective.requirements.keeps_records_whole
        and skips_by_default
        and skipped > MAX_SKIPPED_SHARE * len(dataset)
    ):
        raise UserError(
            f"{dataset.name}: {skipped:,} of {len(dataset):,} records are too long for "
            f"data.seq_len={objective.seq_len}. Raise it, or set data.long_records=skip to leave "
            "them out, or data.long_records=truncate to train on their beginnings."
        )


def check_datasets(
    objective: Objective, datasets: Sequence[TokenizedDataset], use: str = "validation"
) -> Counter[str]:
    """Print the objective's warnings, and return its truncation counts summed over the datasets.

    If `use` is "training", skipping many records is an error unless the user asked for it.
    """
    totals: Counter[str] = Counter()
    for dataset in datasets:
        for warning in objective.data_warnings(dataset):
            warn(f"{warning}")
        counts = objective.truncation_counts(dataset)
        totals.update(counts)
        if use == "training":
            _require_few_skipped(objective, dataset, counts.get("skipped", 0))
        summary = " and ".join(f"{count:,} {action}" for action, count in counts.items() if count)
        if summary:
            warn(
                f"of {len(dataset):,} {use} records of {dataset.name}, some are too "
                f"long for data.seq_len={objective.seq_len}: {summary}."
            )
    return totals
