"""Which columns of a table hold its texts and its label, and whether its first row names them."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from pretrainer.core.errors import NotData, UserError, suggest
from pretrainer.data.config import Layout, Reading
from pretrainer.data.io.skip_counter import SkipCounter

USUAL = {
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
MIN_TO_JUDGE = 8  # rows


class Columns(NamedTuple):
    text: int
    pair: int | None = None
    label: int | None = None


def _plain(name: str) -> str:
    return name.strip().casefold()


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"[\s-]+", "_", _plain(name))


def field_name(name: object) -> str:
    """Spell "File Name" as a program would."""
    return _snake_case(str(name))


def ignored_fields(reading: Reading) -> frozenset[str]:
    return frozenset(map(field_name, reading.ignore_fields))


def same_names(cells: Sequence[object], names: Sequence[str]) -> bool:
    """Whether a row repeats the header, perhaps as another program spells it."""
    if len(names) < 2:  # a lone word may well be a record
        return cells == names
    pairs = zip_longest(cells, names, fillvalue="")
    return all(
        isinstance(x, str) and len(x) < 2 * len(name) + 9 and field_name(x) == field_name(name)
        for x, name in pairs
    )


def named_columns(
    names: Sequence[str],
    roles: Mapping[str, str],
    needed: Sequence[str],
    reading: Reading,
    place: str,
    tally: SkipCounter,
) -> dict[str, int]:
    """Find each role's column: by its key of `data`, by a usual name, or as the one left over."""
    plain, found = [field_name(name) for name in names], {}
    for key in roles:
        if (wanted := getattr(reading, key, "auto")) != "auto":
            if field_name(wanted) not in plain:
                raise UserError(
                    f"{place}: there is no field {wanted!r} (data.{key}). {suggest(wanted, names)}"
                )
            found[key] = plain.index(field_name(wanted))
    ignored = ignored_fields(reading)
    for key, usual in roles.items():
        free = [plain.index(x) for x in usual.split() if x in plain and x not in ignored]
        if key not in found and (free := [n for n in free if n not in found.values()]):
            found[key] = free[0]
    missing = [key for key in needed if key not in found]
    others = [n for n, name in enumerate(plain) if name and n not in found.values()]
    others = [n for n in others if plain[n] not in ignored]
    if len(others) > len(missing):
        others = [n for n in others if plain[n] not in ("id", "idx", "index", "unnamed:_0")]
    if len(missing) == len(others) and ("label_field" not in roles or len(missing) == 1):
        found |= dict(zip(missing, others, strict=True))
    elif missing:
        raise NotData(
            f"{place}: cannot tell which of {[name[:30] for name in names[:20]]} to use. "
            f"Name {' and '.join(f'data.{key}' for key in missing)}."
        )
    if len(set(found.values())) < len(found) or any(
        plain.count(plain[n]) > 1 for n in found.values()
    ):
        raise UserError(f"{place}: two of the columns in use have one name. Rename one.")
    uses = [
        f"data.{key}={names[found[key]].strip()}"
        for key in roles
        if key in found and hasattr(reading, key)
    ]
    unused = [name.strip() for n, name in enumerate(names) if plain[n] and n not in found.values()]
    tally.remark(
        f"read with {' '.join(uses)}" + f"; unused: {', '.join(unused[:9])}" * bool(unused)
    )
    return found


def by_name(
    names: Sequence[str], layout: Layout, reading: Reading, place: str, tally: SkipCounter
) -> Columns:
    needed = ["text_field", "pair_field" if layout == "pairs" else "label_field"]
    found = named_columns(names, USUAL[layout], needed, reading, place, tally)
    return Columns(found["text_field"], found.get("pair_field"), found.get("label_field"))


def _name_like(row: Sequence[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row)


def _usual_name(cell: str, usual: Container[str]) -> bool:
    """In a phrase, `it` or `es` is a word and not a language."""
    words = re.findall(r"[^\W_]+", cell)
    found = [
        x
        for x in _HEADER_WORDS.intersection(words)
        if len(x) > 2 or " " not in cell or not x.isascii()
    ]
    others = [x for x in words if x not in found and x not in usual]
    return cell in usual or bool(found and len(others) <= 1 and cell[-1].isalnum())


def _brief(row: Sequence[str]) -> bool:
    return all(len(x.split()) <= 3 and len(x) <= 30 and x.strip()[-1:] not in ".!?。" for x in row)


def _stands_out(
    first: Sequence[str], rest: Sequence[Sequence[str]], layout: Layout, named: bool
) -> bool:
    """Whether a first row is unlike the rest in the way that a header would be."""
    if (
        layout == "labelled"
        and rest
        and not first[0].strip().isdigit()
        and all(row[0].strip().isdigit() for row in rest)
    ):
        return True
    if len(rest) < MIN_TO_JUDGE:
        return False
    for test in (_name_like, *[_brief] * named):
        if test(first) and 20 * sum(map(test, rest)) < len(rest):
            return True
    columns = (Counter(column) for column in zip(*rest, strict=False))
    classes = any(20 * list(counts.values()).count(1) < len(rest) for counts in columns)
    return layout == "labelled" and classes and _brief(first)


def is_header(rows: Sequence[Sequence[str]], layout: Layout, reading: Reading, place: str) -> bool:
    """Judge the first of some rows, or refuse if it could be either."""
    if reading.header != "auto":
        return reading.header
    first, rest = rows[0], [row for row in rows[1:] if row != rows[0]]
    plain = [_plain(cell) for cell in first if cell.strip()]
    usual = {name for names in USUAL[layout].values() for name in names.split()}
    known = [_usual_name(cell, usual) for cell in plain]
    recurs = any(a == b for row in rest for a, b in zip(first, row, strict=False))
    if reading.columns and plain == [_plain(name) for name in reading.columns]:
        return True
    if not reading.columns and any(getattr(reading, key) != "auto" for key in USUAL[layout]):
        return True
    named = all(known) or bool(usual.intersection(plain) and _brief(plain) and not recurs)
    # In a list of words, `it` and `question` may be entries.
    glossary = layout == "pairs" and 2 * sum(map(_brief, rest)) > len(rest) >= MIN_TO_JUDGE
    if named and (usual.issuperset(plain) or not glossary):
        return True
    if named or (not recurs and _stands_out(first, rest, layout, any(known))):
        raise UserError(
            f"{place}: it is ambiguous whether {[cell[:30] for cell in first]} is a header. "
            "Set data.header=true or data.header=false."
        )
    return False


def _label_like(values: Sequence[str]) -> bool:
    """Labels are short and, given enough rows, they repeat."""
    many = len(values) >= 4 * MIN_TO_JUDGE
    short = all(len(value.split()) <= 3 + 3 * many and len(value) <= 60 for value in values)
    return short and (not many or 2 * len(set(values)) <= len(values))


def _suggestion(rows: Sequence[Sequence[str]]) -> str:
    """Take the longest column for the text, and the one with the fewest values for the label."""
    columns = [[row[n] for row in rows if n < len(row)] for n in range(len(rows[0]))]
    text = max(columns, key=lambda cells: sum(map(len, cells)))
    likely = [cells for cells in columns if cells is not text and _label_like(cells)]
    if not likely:
        return "label, text"
    label = min(likely, key=lambda cells: len(set(cells)))
    return ", ".join(
        "text" if cells is text else "label" if cells is label else f"other{n}"
        for n, cells in enumerate(columns)
    )


def by_position(
    rows: Sequence[Sequence[str]], layout: Layout, place: str, tally: SkipCounter
) -> Columns:
    """A table without names holds a source and a target, or a label and one or two texts."""
    thirds = [row[2].strip() for row in rows if len(row) > 2]
    if layout == "pairs":
        if len(thirds) == len(rows) and len({len(row) for row in rows}) == 1:
            others = "".join(f", other{n}" for n in range(2, len(rows[0])))
            raise UserError(
                f"{place}: {len(rows[0])} columns where 2 are expected. Name them, as in "
                f"'data.columns=[source, target{others}]'."
            )
        return Columns(0, 1)
    if not _label_like([row[0] for row in rows]):
        raise UserError(
            f"{place}: the first column, with {rows[0][0][:30]!r}, does not look like labels. "
            f"Name the columns, as in 'data.columns=[{_suggestion(rows)}]'."
        )
    if len(thirds) >= MIN_TO_JUDGE and all(map(_SERIAL.fullmatch, thirds)):
        raise UserError(
            f"{place}: the third column, with {thirds[0][:30]!r}, does not look like a second "
            "text. Set 'data.columns=[label, text, other]', or [label, text, text_b] if it is one."
        )
    if thirds:
        tally.remark("the third column is read as a second text; data.columns overrides this")
    return Columns(1, 2, 0)
