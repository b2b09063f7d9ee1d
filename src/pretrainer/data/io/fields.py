"""Records with named fields, and the choice of the one that holds the text."""

from collections.abc import Sequence

from pretrainer.core.errors import BadRecord, NotData, UserError, suggest

TEXT_FIELDS = ("text", "content", "document", "body", "sentence")


def not_a_record(value: object) -> BadRecord:
    problem = f"expected an object with named fields, not {value!r:.40}. Correct it"
    return BadRecord("not a record", problem)


def find_field(names: Sequence[str], wanted: str) -> str | None:
    """Return the name that `data.text_field` means, ignoring case and spaces if need be."""
    if wanted in names:
        return wanted
    plain = {name.strip().casefold(): name for name in reversed(names)}
    usual = TEXT_FIELDS if wanted == "auto" else (wanted.strip().casefold(),)
    return next((plain[name] for name in usual if name in plain), None)


def choose_field(names: Sequence[str], textual: Sequence[str], wanted: str, place: str) -> str:
    """Like `find_field`, but the only field that holds text will do, and failure is explained."""
    if (found := find_field(names, wanted)) is not None:
        if names.count(found) > 1:
            raise UserError(f"{place}: two columns are named {found!r}. Rename one.")
        return found
    if wanted != "auto":
        raise NotData(
            f"{place}: there is no field {wanted!r} (data.text_field). {suggest(wanted, names)}"
        )
    if len(textual) == len(names) == 1:
        return textual[0]
    raise NotData(
        f"{place}: cannot tell which field holds the text among {list(names)[:20]}. "
        "Name it with data.text_field."
    )
