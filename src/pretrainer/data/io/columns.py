"""Finds a table's text and label columns, and decides whether its first row is a header."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from pretrainer.core.errors import NotData, UserError, suggest
from pretrainer.data.config import Layout, Reading
from pretrainer.data.io.skip_counter import SkipCounter

# For each layout and config key, the column names to look for, in order of preference.
USUAL_COLUMNS = {
    "pairs": {
        "text_field": "source src input inputs prompt question text_a sentence1 text article "
        "document",
        "pair_field": "target tgt output targets completion response answer text_b sentence2 "
        "summary",
    },
    "labelled": {
        "label_field": "label labels class category gold_label sentiment target y",
        "text_field": "text text_a sentence1 premise question1 question sentence review content "
        "body",
        "pair_field": "text_b sentence2 hypothesis question2 sentence",
    },
}
_LANGUAGES = """ar cs de en es fi fr hi it ja ko nl pl pt ro ru sv th tr vi zh eng deu fra spa zho
arabic chinese dutch english french german italian japanese korean portuguese russian spanish
deutsch englisch 中文 英文"""
_HEADER_WORDS = {"sentence", "text", "translation", "id", *_LANGUAGES.split()}
_NAME = re.compile(r"[^\W\d][\w-]{0,23}")
_SERIAL = re.compile(r"[\w.:/-]*\d[\w.:/-]*", re.ASCII)
MIN_SAMPLE_ROWS = 8  # with fewer rows, statistics about a column are not trusted


class Columns(NamedTuple):
    """The positions of the columns in use."""

    text: int
    pair: int | None = None
    label: int | None = None


def _fold_case(name: str) -> str:
    return name.strip().casefold()


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"[\s-]+", "_", _fold_case(name))


def normalize_name(name: object) -> str:
    """Normalize the name of a field, so that "File Name" becomes `file_name`."""
    return _snake_case(str(name))


def ignored_fields(reading: Reading) -> frozenset[str]:
    """Return the normalized names in `data.ignore_fields`."""
    return frozenset(map(normalize_name, reading.ignore_fields))


def repeats_header(cells: Sequence[object], names: Sequence[str]) -> bool:
    """Return whether a row repeats the header, ignoring case, spaces and hyphens."""
    if len(names) < 2:  # a single word could be a real record, so it must match exactly
        return cells == names
    pairs = zip_longest(cells, names, fillvalue="")
    return all(
        isinstance(cell, str)
        and len(cell) < 2 * len(name) + 9
        and normalize_name(cell) == normalize_name(name)
        for cell, name in pairs
    )


def find_columns(
    names: Sequence[str],
    roles: Mapping[str, str],
    required: Sequence[str],
    reading: Reading,
    place: str,
    skips: SkipCounter,
) -> dict[str, int]:
    """Return the column position for each role, such as `text_field`.

    `roles` maps each role to its usual column names. A column is chosen by the role's config key,
    then by a usual name, and then, for a `required` role, by being the only column left.
    """
    normalized = [normalize_name(name) for name in names]
    positions: dict[str, int] = {}
    for key in roles:
        if (requested := getattr(reading, key, "auto")) != "auto":
            if normalize_name(requested) not in normalized:
                raise UserError(
                    f"{place}: there is no field {requested!r} (data.{key}). "
                    f"{suggest(requested, names)}"
                )
            positions[key] = normalized.index(normalize_name(requested))
    ignored = ignored_fields(reading)
    for key, usual in roles.items():
        matches = [
            normalized.index(x) for x in usual.split() if x in normalized and x not in ignored
        ]
        matches = [i for i in matches if i not in positions.values()]
        if key not in positions and matches:
            positions[key] = matches[0]
    missing = [key for key in required if key not in positions]
    others = [i for i, name in enumerate(normalized) if name and i not in positions.values()]
    others = [i for i in others if normalized[i] not in ignored]
    if len(others) > len(missing):
        others = [i for i in others if normalized[i] not in ("id", "idx", "index", "unnamed:_0")]
    if len(missing) == len(others) and ("label_field" not in roles or len(missing) == 1):
        positions |= dict(zip(missing, others, strict=True))
    elif missing:
        raise NotData(
            f"{place}: cannot tell which of {[name[:30] for name in names[:20]]} to use. "
            f"Name {' and '.join(f'data.{key}' for key in missing)}."
        )
    is_shared = len(set(positions.values())) < len(positions)
    if is_shared or any(normalized.count(normalized[i]) > 1 for i in positions.values()):
        raise UserError(f"{place}: two of the columns in use have one name. Rename one.")
    uses = [
        f"data.{key}={names[positions[key]].strip()}"
        for key in roles
        if key in positions and hasattr(reading, key)
    ]
    unused = [
        name.strip()
        for i, name in enumerate(names)
        if normalized[i] and i not in positions.values()
    ]
    remark = f"read with {' '.join(uses)}"
    if unused:
        remark += f"; unused: {', '.join(unused[:9])}"
    skips.remark(remark)
    return positions


def columns_by_name(
    names: Sequence[str], layout: Layout, reading: Reading, place: str, skips: SkipCounter
) -> Columns:
    """Find the columns of a `pairs` or `labelled` table from their names."""
    required = ["text_field", "pair_field" if layout == "pairs" else "label_field"]
    positions = find_columns(names, USUAL_COLUMNS[layout], required, reading, place, skips)
    return Columns(
        positions["text_field"], positions.get("pair_field"), positions.get("label_field")
    )


def _looks_like_names(row: Sequence[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row)


def _is_usual_name(cell: str, usual: Container[str]) -> bool:
    """Return whether a cell is a usual column name, or names a language as parallel corpora do.

    Inside a phrase, a two-letter code such as `it` or `es` counts as an ordinary word.
    """
    words = re.findall(r"[^\W_]+", cell)
    header_words = [
        word
        for word in _HEADER_WORDS.intersection(words)
        if len(word) > 2 or " " not in cell or not word.isascii()
    ]
    others = [word for word in words if word not in header_words and word not in usual]
    return cell in usual or bool(header_words and len(others) <= 1 and cell[-1].isalnum())


def _has_short_cells(row: Sequence[str]) -> bool:
    return all(len(x.split()) <= 3 and len(x) <= 30 and x.strip()[-1:] not in ".!?。" for x in row)


def _stands_out(
    first: Sequence[str], rest: Sequence[Sequence[str]], layout: Layout, has_usual_name: bool
) -> bool:
    """Return whether the first row differs from the other rows as a header would."""
    if (
        layout == "labelled"
        and rest
        and not first[0].strip().isdigit()
        and all(row[0].strip().isdigit() for row in rest)
    ):
        return True
    if len(rest) < MIN_SAMPLE_ROWS:
        return False
    tests = [_looks_like_names, _has_short_cells] if has_usual_name else [_looks_like_names]
    for test in tests:
        if test(first) and 20 * sum(map(test, rest)) < len(rest):
            return True
    columns = (Counter(column) for column in zip(*rest, strict=False))
    has_class_column = any(20 * list(counts.values()).count(1) < len(rest) for counts in columns)
    return layout == "labelled" and has_class_column and _has_short_cells(first)


def is_header(rows: Sequence[Sequence[str]], layout: Layout, reading: Reading, place: str) -> bool:
    """Return whether the first of `rows` is a header. Raise an error if that is ambiguous."""
    if reading.header != "auto":
        return reading.header
    first, rest = rows[0], [row for row in rows[1:] if row != rows[0]]
    cells = [_fold_case(cell) for cell in first if cell.strip()]
    usual = {name for names in USUAL_COLUMNS[layout].values() for name in names.split()}
    is_usual = [_is_usual_name(cell, usual) for cell in cells]
    recurs = any(a == b for row in rest for a, b in zip(first, row, strict=False))
    if reading.columns and cells == [_fold_case(name) for name in reading.columns]:
        return True
    if not reading.columns and any(
        getattr(reading, key) != "auto" for key in USUAL_COLUMNS[layout]
    ):
        return True
    names_columns = all(is_usual) or bool(
        usual.intersection(cells) and _has_short_cells(cells) and not recurs
    )
    # In a word list, `it` and `question` could be ordinary entries.
    is_word_list = (
        layout == "pairs" and 2 * sum(map(_has_short_cells, rest)) > len(rest) >= MIN_SAMPLE_ROWS
    )
    if names_columns and (usual.issuperset(cells) or not is_word_list):
        return True
    if names_columns or (not recurs and _stands_out(first, rest, layout, any(is_usual))):
        raise UserError(
            f"{place}: it is ambiguous whether {[cell[:30] for cell in first]} is a header. "
            "Set data.header=true or data.header=false."
        )
    return False


def _looks_like_labels(values: Sequence[str]) -> bool:
    """Return whether a column looks like labels: short values that repeat, given enough rows."""
    many = len(values) >= 4 * MIN_SAMPLE_ROWS
    max_words = 6 if many else 3
    short = all(len(value.split()) <= max_words and len(value) <= 60 for value in values)
    return short and (not many or 2 * len(set(values)) <= len(values))


def _suggest_columns(rows: Sequence[Sequence[str]]) -> str:
    """Suggest a value for `data.columns`, for use in an error message.

    The longest column is taken as the text, and the one with the fewest distinct values as the
    label.
    """
    columns = [[row[n] for row in rows if n < len(row)] for n in range(len(rows[0]))]
    text = max(columns, key=lambda cells: sum(map(len, cells)))
    likely = [cells for cells in columns if cells is not text and _looks_like_labels(cells)]
    if not likely:
        return "label, text"
    label = min(likely, key=lambda cells: len(set(cells)))
    return ", ".join(
        "text" if cells is text else "label" if cells is label else f"other{n}"
        for n, cells in enumerate(columns)
    )


def columns_by_position(
    rows: Sequence[Sequence[str]], layout: Layout, place: str, skips: SkipCounter
) -> Columns:
    """Find the columns of a table with no header: source and target, or label and 1 or 2 texts."""
    thirds = [row[2].strip() for row in rows if len(row) > 2]
    if layout == "pairs":
        if len(thirds) == len(rows) and len({len(row) for row in rows}) == 1:
            others = "".join(f", other{n}" for n in range(2, len(rows[0])))
            raise UserError(
                f"{place}: {len(rows[0])} columns where 2 are expected. Name them, as in "
                f"'data.columns=[source, target{others}]'."
            )
        return Columns(0, 1)
    if not _looks_like_labels([row[0] for row in rows]):
        raise UserError(
            f"{place}: the first column, with {rows[0][0][:30]!r}, does not look like labels. "
            f"Name the columns, as in 'data.columns=[{_suggest_columns(rows)}]'."
        )
    if len(thirds) >= MIN_SAMPLE_ROWS and all(map(_SERIAL.fullmatch, thirds)):
        raise UserError(
            f"{place}: the third column, with {thirds[0][:30]!r}, does not look like a second "
            "text. Set 'data.columns=[label, text, other]', or [label, text, text_b] if it is one."
        )
    if thirds:
        skips.remark("the third column is read as a second text; data.columns overrides this")
    return Columns(1, 2, 0)
