"""Replaces the Python objects in a value of `data.train` with references to their stored copies."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from itertools import islice
from typing import Any, Literal

from pretrainer.core.errors import UserError, excerpt, suggest
from pretrainer.core.objects import has_columns, is_dataset_dict, is_instance
from pretrainer.data.config import Corpus
from pretrainer.data.io.record_filter import SPLIT_NAMES
from pretrainer.data.objects import lists
from pretrainer.data.objects.records import dataframe_rows, write_records
from pretrainer.data.objects.store import ObjectWriter

# Which splits of a `DatasetDict` are read. With None, the user must pick one.
Use = Literal["train", "validation"] | None
_AS_TEXTS = "For texts, write [{'text': text} for text in texts]."


def _is_arrow_table(value: Any) -> bool:
    if is_instance(value, "datasets", "Dataset"):
        return value.format["type"] != "custom"  # a transform's results are Python objects
    tables = ("pyarrow", "Table", "RecordBatch"), ("polars", "DataFrame")
    return any(is_instance(value, *table) for table in tables)


def _is_collection(value: object) -> bool:
    """Return whether a value may hold rows, as opposed to being a name, a mapping or a scalar."""
    if isinstance(value, str | bytes | Corpus | Mapping):
        return is_dataset_dict(value)
    is_lazy_frame = is_instance(value, "polars", "LazyFrame")
    is_map_style = is_instance(value, "torch.utils.data", "Dataset")
    return isinstance(value, Iterable) or _is_arrow_table(value) or is_map_style or is_lazy_frame


def _rows_of(value: Any, place: str) -> Iterable[Any]:
    """Return the rows of a collection that is not an Arrow table. Refuse a stream or a set."""
    if is_instance(value, "pandas", "DataFrame"):
        return dataframe_rows(value, place)
    if isinstance(value, Set):
        raise UserError(
            f"{place} has no fixed order, which a resume needs. Pass sorted(...) of it."
        )
    if not isinstance(value, Sized) or is_instance(value, "torch.utils.data", "DataLoader"):
        raise UserError(
            f"{place} is a stream, and training reads its rows in any order. Pass list(...) of its "
            "rows or, if they do not fit in memory, a datasets.Dataset.from_generator(...)."
        )
    if not isinstance(value, Iterable):  # a map-style PyTorch dataset
        return (value[row] for row in range(len(value)))  # type: ignore[index]
    first = [x[0] if isinstance(x, tuple | list) and x else x for x in islice(value, 100)]
    if first and all(map(lists.is_file_name, first)):
        raise UserError(
            f"{place} holds file names, such as {str(first[0])!r}. To read the files, pass a plain "
            f"list of them, or records such as {{'image': name, 'label': label}}. {_AS_TEXTS}"
        )
    return value


def _choose_splits(value: Any, use: Use, split: str | None, place: str) -> dict[str, Any]:
    """Return the rows to store, by their split. A test split is read only if `split` names it."""
    if not is_dataset_dict(value):
        return {"train": value}
    by_role = {
        role: next((value[name] for name in (role, *names) if name in value), None)
        for role, names in SPLIT_NAMES.items()
    }
    chosen = value.get(split, by_role.get(split or use or ""))
    if chosen is None:
        wanted = f"has no {split or use} split" if split or use else "has several splits"
        hint = suggest(split or "", value, f"It has {', '.join(map(str, value)) or 'none'}.")
        raise UserError(f"{place} {wanted}. {hint} Pass the one to read, as in dataset['NAME'].")
    if use == "train" and split in (None, "train") and by_role["validation"] is not None:
        return {"train": chosen, "validation": by_role["validation"]}
    return {"train": chosen}


def _store(value: Any, key: str, use: Use, split: str | None = None, suffix: str = "") -> str:
    """Store a collection of rows, and return its reference."""
    kind = type(value).__name__
    splits = _choose_splits(value, use, split, f"{key}: the {kind}")
    with ObjectWriter() as writer:
        for name, rows in splits.items():
            place = f"{key}: the {kind}" + (f"'s {name} split" if len(splits) > 1 else "")
            if _is_arrow_table(rows):
                from pretrainer.data.objects.tables import add_table

                add_table(writer, rows, name, place)
            else:
                write_records(_rows_of(rows, place), writer.folder, name, place)
        if is_instance(first := splits["train"], "datasets", "Dataset"):
            # A dataset from local files has its format's name here, and one from the Hub its own.
            is_named = first.info.dataset_name not in (None, first.info.builder_name)
            kind = first.info.dataset_name if is_named else kind
        return writer.store(kind.replace(".", "_") + suffix)


def _names_corpora(items: Sequence[Any], key: str, must_exist: bool) -> bool:
    """Return whether a list's items are corpora, and not rows. Raise if that is unclear."""

    def is_corpus(item: Any) -> bool:
        if isinstance(item, Mapping) and not is_dataset_dict(item):
            return lists.is_entry(item, len(items))
        is_stream = _is_collection(item) and not isinstance(item, Sized)
        is_series = is_instance(item, "pandas", "Series")
        return isinstance(item, os.PathLike | Corpus) or has_columns(item) or is_stream or is_series

    strings = [item for item in items if isinstance(item, str)]
    others = (item for item in items if not isinstance(item, str))
    # The list is taken for rows as soon as one of them shows it, since it may be very long.
    verdicts = [is_corpus(item) for item in islice(others, 1000)]
    has_corpus = any(verdicts) and (len(items) <= lists.MAX_SHORT_LIST or all(verdicts))
    if not strings:
        return has_corpus or not items
    kind = lists.classify_strings(strings)
    if kind == "paths" or (kind == "texts" and not has_corpus):
        return kind == "paths"
    if kind == "unclear" and (has_corpus or not must_exist) and "://" not in " ".join(strings):
        return True  # a missing path is reported when it is read
    doubtful = next((x for x in strings if lists.classify_strings([x]) != "paths"), strings[0])
    raise UserError(
        f"{key}: cannot tell whether this list holds paths or texts. If {excerpt(doubtful, 60)!r} "
        f"is a path, it does not exist. {_AS_TEXTS}"
    )


def _store_entry(entry: Any, key: str, use: Use, suffix: str = "") -> Any:
    """Store the object of one corpus, which is the entry itself or its `path`."""
    if _is_collection(entry):
        entry = {"path": entry}
    if not isinstance(entry, Mapping):
        return entry
    if "path" not in entry and entry and all(map(_is_collection, entry.values())):
        raise UserError(
            f"{key}: a plain dict describes one corpus, as in {{'path': ..., 'weight': 2}}. Pass "
            "columns as a DataFrame or a datasets.Dataset, and splits as data.train and data.valid."
        )
    if not _is_collection(value := entry.get("path")):
        return entry
    if isinstance(value, list | tuple) and value and _names_corpora(value, key, True):
        raise UserError(f"{key}: an entry's path is one corpus. Give each one an entry of its own.")
    entry = dict(entry)
    split = entry.pop("split", None) if is_dataset_dict(value) else None
    return entry | {"path": _store(value, key, use, split, suffix)}


def store_corpora(value: Any, key: str, use: Use, must_exist: bool = True) -> Any:
    """Return a value of `data.train`, or of a similar key, with a reference for each object in it.

    A value that only names files is returned as it is. `must_exist` is false where the files may
    be absent, as they may for `plan`. `key` names the value in errors.
    """
    if isinstance(value, list | tuple) and _names_corpora(value, key, must_exist):
        # `multi_task` names its tasks after the corpora, so each needs a name of its own.
        entries = [_store_entry(x, key, use, f"-{number}") for number, x in enumerate(value, 1)]
        return tuple(entries) if isinstance(value, tuple) else entries
    return _store(value, key, use) if _is_collection(value) else _store_entry(value, key, use)


def store_data_section(data: Mapping[str, Any], must_exist: bool = True) -> dict[str, Any]:
    """Return the settings of the `data` section, with a reference for each object in them."""
    uses: dict[str, Use] = {"train": "train", "valid": "validation"}
    return {
        key: store_corpora(value, f"data.{key}", uses[key], must_exist) if key in uses else value
        for key, value in data.items()
    }
