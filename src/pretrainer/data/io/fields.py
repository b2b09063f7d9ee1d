"""Chooses the field of a record that holds the text."""

from collections.abc import Sequence

from pretrainer.core.errors import BadRecord, NotData, UserError, excerpt, suggest

TEXT_FIELDS = ("text", "content", "document", "body", "sentence")


def not_a_record(value: object) -> BadRecord:
    problem = f"expected an object with named fields, not {excerpt(repr(value), 40)}. Correct it"
    return BadRecord("not a record", problem)


def find_field(names: Sequence[str], requested: str) -> str | None:
    """Return the name that matches `requested`, ignoring case and surrounding spaces if needed.

    `auto` matches the usual names of a text field.
    """
    if requested in names:
        return requested
    by_folded_name = {name.strip().casefold(): name for name in reversed(names)}
    usual = TEXT_FIELDS if requested == "auto" else (requested.strip().casefold(),)
    return next((by_folded_name[name] for name in usual if name in by_folded_name), None)


def choose_field(
    names: Sequence[str], string_fields: Sequence[str], requested: str, place: str
) -> str:
    """Return the text field as `find_field` does, or the record's only field if it is a string.

    Raise an error that says how to name the field if there is no match.
    """
    if (field := find_field(names, requested)) is not None:
        if names.count(field) > 1:
            raise UserError(f"{place}: two columns are named {field!r}. Rename one.")
        return field
    if requested != "auto":
        raise NotData(
            f"{place}: there is no field {requested!r} (data.text_field). "
            f"{suggest(requested, names)}"
        )
    if len(string_fields) == len(names) == 1:
        return string_fields[0]
    if "input_ids" in names and not string_fields:
        raise NotData(
            f"{place}: the records hold token ids and no text. Set objective=tokenized to train on "
            "input_ids, or pass the texts."
        )
    raise NotData(
        f"{place}: cannot tell which field holds the text among {list(names)[:20]}. "
        "Name it with data.text_field."
    )
