"""Converts TencentPretrain's `dataset.pt` into JSON Lines, without executing anything in it.

The file is a series of pickles. Each is one example, which TencentPretrain calls an instance.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress, notice, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic
from pretrainer.data.readers.pretokenized import Row
from pretrainer.nn.config import IGNORE
from pretrainer.pickles.byte_sources import File
from pretrainer.pickles.cursor import Cursor
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.vm import ImportTracker, PickleMachine
from pretrainer.tokenization.processor import Processor

MEDIA_PROCESSORS = ("vit", "beit", "vilt", "clip", "s2t", "dalle")
MAX_PADDING = 2**20  # tokens


class _BadInstance(Exception):
    """An instance does not have the form that its data processor writes."""


def read_instances(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location of each instance, for error messages, and the instance."""
    location = str(path)
    try:
        cursor = Cursor(File(path))
        number = 0
        with Progress("Importing", cursor.left) as progress:
            while cursor.left:
                number += 1
                location = f"{path}, example {number:,}"
                ledger = ImportTracker(cursor.left)
                machine = PickleMachine(cursor, ledger)
                instance = machine.run()
                if ledger.imports or machine.calls:
                    raise Unreadable(
                        "it holds objects, which no dataset does",
                        "Do not load it. See `pretrainer inspect`.",
                    )
                yield location, instance
                progress.update(cursor.position)
    except Unreadable as error:
        raise UserError(f"{location}: {error}") from None


class _Converter:
    """Turns instances into rows. An instance stores a `sequence` as (ids, amount of padding)."""

    def __init__(self, data_processor: str, processor: Processor) -> None:
        self.data_processor = data_processor
        self.processor = processor
        self.lengths = Counter[str]()  # the longest padded lengths, by the flag that set them
        self.changed_captions = 0

    def _ids(self, values: Any, side: str = "") -> list[int]:
        if not isinstance(values, list | tuple):
            raise _BadInstance
        if any(value is None for value in values):
            raise _BadInstance(
                "it has None for a token, since its vocabulary lacked a special token. Preprocess "
                "the corpus again"
            )
        if not all(type(value) is int and value >= 0 for value in values):
            raise _BadInstance
        size = self.processor.output_vocab_size if side else self.processor.vocab_size
        if (largest := max(values, default=0)) >= size:
            raise _BadInstance(
                f"it has the id {largest:,}, and the vocabulary only {size:,} tokens. Give the "
                f"--{side}vocab_path that made it"
            )
        return list(values)

    def _unpadded(self, sequence: Any, side: str = "") -> list[int]:
        match sequence:
            case (ids, int(padding)) if 0 <= padding < MAX_PADDING:
                ids = self._ids(ids, side)
                self.lengths |= {f"{side}seq_length": len(ids) + padding}
                return ids
        raise _BadInstance

    def _with_segments(self, sequence: Any, first: int, total: int) -> Row:
        """Return a row of `total` tokens, of which the first segment has `first`."""
        ids = self._unpadded(sequence)
        if not 0 < first <= total == len(ids):
            raise _BadInstance
        return {"inputs": ids, "segments": [0] * first + [1] * (total - first)}

    def _with_mlm_labels(self, row: Row, masks: list[Any]) -> Row:
        """Add labels for the instance's static masks. Without any, training draws its own."""
        if len(masks) > 1 or not all(isinstance(x, list) for x in masks):
            raise _BadInstance
        if not (masks and masks[0]):
            return row
        labels = [IGNORE] * len(row["inputs"])
        for entry in masks[0]:
            match entry:
                case (int(position), token) if 0 <= position < len(labels):
                    labels[position] = self._ids([token])[0]
                case _:
                    raise _BadInstance
        return row | {"labels": labels}

    def _classification_row(self, sequence: Any, label: int, lengths: list[int]) -> Row:
        # When TencentPretrain truncates a pair, it keeps the original segment lengths.
        count = len(self._unpadded(sequence))
        row = self._with_segments(sequence, min(lengths[0], count), min(sum(lengths), count))
        return row | {"class": label}

    def _causal_row(self, ids: list[int], start: int) -> Row | None:
        """Return a row whose targets are the tokens from `start` on, or None if it has none."""
        labels = [IGNORE] * (start - 1) + ids[start:]
        return {"inputs": ids[:-1], "labels": labels} if len(ids) > start else None

    def _prefix_lm_row(self, row: Row, targets: Any) -> Row:
        prefix = row["segments"].count(0)
        labels = self._ids(targets)
        if labels[prefix - 1 : -1] != row["inputs"][prefix:]:
            raise _BadInstance
        # The target of a final end token is padding, so that position is dropped.
        end_id = self.processor.input_tokenizer.end_id
        length = len(labels) - 1 if row["inputs"][-1] == end_id else len(labels)
        row = row | {"labels": [IGNORE] * (prefix - 1) + labels[prefix - 1 :]}
        return {name: values[:length] for name, values in row.items()}

    def _caption(self, sequence: Any) -> str:
        """Decode a caption into text that encodes to the same tokens, as far as possible."""
        ids = self._unpadded(sequence)[1:-1]
        tokenizer = self.processor.input_tokenizer
        text = tokenizer.decode(ids)
        unknown = tokenizer.unknown_id
        if unknown is not None and unknown in ids:
            stand_in = next((x for x in "⁇⌧⍰" if tokenizer.encode(x)[-1:] == [unknown]), "")
            text = text.replace(tokenizer.id_to_token(unknown) or "", stand_in)
        if tokenizer.encode(text) != ids:
            self.changed_captions += 1
        return text

    def to_row(self, instance: Any) -> Row | None:
        """Convert an instance. Return None if all of its targets are padding."""
        match self.data_processor, instance:
            case "bert" | "albert", (sequence, *masks, 0 | 1 as label, [int(first), int(total)]):
                row = self._with_segments(sequence, first, total)
                return self._with_mlm_labels(row, masks) | {"class": label}
            case "mlm" | "t5", (sequence, *masks, [int(length)]):
                inputs = self._with_segments(sequence, length, length)["inputs"]
                return self._with_mlm_labels({"inputs": inputs}, masks)
            case "lm" | "llm_pretrain", (sequence, [int()]):
                return self._causal_row(self._unpadded(sequence), 1)
            case "llm_sft", (sequence, [int(first), int()]):
                return self._causal_row(self._unpadded(sequence), max(first, 1))
            case "bilm", (sequence, list(forward), list(backward), [int()]):
                return {
                    "inputs": self._unpadded(sequence),
                    "labels": self._ids(forward),
                    "backward_labels": self._ids(backward),
                }
            case "mt" | "gsg" | "bart", (sequence, (list(), int()) as target, [int()]):
                target_ids = self._unpadded(target, "tgt_")
                return {
                    "inputs": self._unpadded(sequence),
                    "decoder_inputs": target_ids[:-1],
                    "labels": target_ids[1:],
                }
            case "cls", (sequence, int(label), [int()] | [int(), int()] as lengths):
                return self._classification_row(sequence, label, lengths)
            case "cls_mlm", (sequence, *masks, int(label), [int()] | [int(), int()] as lengths):
                row = self._classification_row(sequence, label, lengths)
                return self._with_mlm_labels(row, masks)
            case "prefixlm", (sequence, list(targets), [int(first), int(total)]):
                return self._prefix_lm_row(self._with_segments(sequence, first, total), targets)
            case "vit", (int(label), str(path)):
                return {"label": label, "path": path}
            case "beit", str(path):
                return {"path": path}
            case "vilt" | "clip" | "s2t" | "dalle", (sequence, [int()], str(path)):
                return {"text": self._caption(sequence), "path": path}
        raise _BadInstance


def convert_dataset(
    path: Path, data_processor: str, processor: Processor, out: Path
) -> dict[str, int]:
    """Write the instances to `out`. Return their counts, and the lengths they were made with."""
    converter = _Converter(data_processor, processor)
    records = skipped = 0
    with atomic(out) as temporary, temporary.open("w", encoding="utf-8") as file:
        for location, instance in read_instances(path):
            try:
                row = converter.to_row(instance)
            except _BadInstance as error:
                default = (
                    f"this is no example of {data_processor}. "
                    "Give the --data_processor that made it"
                )
                raise UserError(f"{location}: {str(error) or default}.") from None
            if row:
                records += 1
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
            else:
                skipped += 1
        if not records:
            raise UserError(f"{path} has no example to train on. Preprocess its corpus again.")
    if skipped:
        notice(f"{path}: skipped {skipped:,} example(s) whose targets are all padding.")
    if converter.changed_captions:
        warn(
            f"{converter.changed_captions:,} text(s) of {path} get different tokens when "
            "they are decoded and encoded again."
        )
    lengths = dict(converter.lengths)
    # These sequences have one token more than the flag said, since the last is only a target.
    if data_processor in ("lm", "llm_pretrain"):
        lengths["seq_length"] -= 1
    elif data_processor == "mt":
        lengths["tgt_seq_length"] -= 1
    return {"records": records, "skipped": skipped, **lengths}
