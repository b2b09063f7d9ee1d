"""The file formats in which tasks write their predictions."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.spreadsheets import escape_formula

# A model's prediction for one record. The key `truth` holds the record's label, if it was read.
Prediction = dict[str, Any]

_BREAKS = re.compile(r"[\t\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def tsv(rows: Iterable[Iterable[Any]]) -> str:
    """Format rows as unquoted TSV. A tab or a line break inside a cell becomes a space."""
    lines = ("\t".join(escape_formula(_BREAKS.sub(" ", str(cell))) for cell in row) for row in rows)
    return "".join(f"{line}\n" for line in lines)


def label_tsv(predictions: Sequence[Prediction], columns: Sequence[str]) -> str:
    """Format the labels as TSV, followed by `columns` of space-separated numbers."""
    rows = [["label", *columns]]
    for prediction in predictions:
        numbers = (" ".join(map(str, prediction[key])) for key in columns)
        rows.append([prediction["label"], *numbers])
    return tsv(rows)


def json_by_id(predictions: Sequence[Prediction], key: str) -> str:
    """Format a JSON object that maps each record's id, or else its index, to the entry `key`."""
    by_id: dict[str, Any] = {}
    for index, prediction in enumerate(predictions):
        name = str(prediction.get("id", index))
        if name in by_id:
            raise UserError(f"{prediction['source']}: the id {name!r} is used twice. Change one.")
        by_id[name] = prediction[key]
    return json.dumps(by_id, indent=2, ensure_ascii=False) + "\n"
