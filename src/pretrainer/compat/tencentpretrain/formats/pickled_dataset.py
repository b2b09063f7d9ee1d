"""That tool's `dataset.pt`, pickles back to back, as JSON Lines. Nothing in it is executed."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrainer.core.console import Progress, notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic
from pretrainer.data.readers.pretokenized import Row
from pretrainer.nn.config import IGNORE
from pretrainer.pickles.byte_sources import File
from pretrainer.pickles.cursor import Cursor
from pretrainer.pickles.limits import Unreadable
from pretrainer.pickles.vm import Ledger, Machine
from pretrainer.tokenization.tokenizer import Tokenizer

ON_MEDIA = ("vit", "beit", "vilt", "clip", "s2t", "dalle")
LONGEST = 2**20  # tokens


class _Misfit(Exception):
    pass


def instances(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each example with its place."""
    place = str(path)
    try:
        cursor, number = Cursor(File(path)), 0
        with Progress("Importing", cursor.left) as progress:
            while cursor.left:
                place = f"{path}, example {(number := number + 1):,}"
                machine = Machine(cursor, ledger := Ledger(cursor.left))
                value = machine.run()
                if ledger.imports or machine.records:
                    raise Unreadable(
                        "it holds objects, which no dataset does",
                        "Do not load it. See `pretrainer inspect`.",
                    )
                yield place, value
                progress.update(cursor.position)
    except Unreadable as error:
        raise UserError(f"{place}: {error}") from None


class _Converter:
    def __init__(self, processor: str, tokenizer: Tokenizer) -> None:
        self.processor, self.tokenizer = processor, tokenizer
        self.lengths = Counter[str]()  # with padding, as the flags of its preprocessing gave them
        self.respelt = 0

    def _ids(self, values: Any, target: bool = False) -> list[int]:
        if not isinstance(values, list | tuple):
            raise _Misfit
        if any(value is None for value in values):
            raise _Misfit(
                "it has None for a token, since its vocabulary lacked a special one. Preprocess "
                "the corpus again"
            )
        if not all(type(value) is int and value >= 0 for value in values):
            raise _Misfit
        size, side = (self.tokenizer.target if target else self.tokenizer).size, "tgt_" * target
        if (largest := max(values, default=0)) >= size:
            raise _Misfit(
                f"it has the id {largest:,}, and the vocabulary only {size:,} tokens. Give the "
                f"--{side}vocab_path that made it"
            )
        return list(values)

    def _sequence(self, pair: Any, target: bool = False) -> list[int]:
        match pair:
            case (ids, int(padding)) if 0 <= padding < LONGEST:
                ids = self._ids(ids, target)
                self.lengths |= {f"{'tgt_' * target}seq_length": len(ids) + padding}
                return ids
        raise _Misfit

    def _text(self, pair: Any, first: int, end: int) -> Row:
        """The first segment has `first` tokens, and both have `end`."""
        if not 0 < first <= end == len(ids := self._sequence(pair)):
            raise _Misfit
        return {"inputs": ids, "segments": [0] * first + [1] * (end - first)}

    def _masked(self, row: Row, masks: list[Any]) -> Row:
        """Without any, they are drawn in training."""
        labels = [IGNORE] * len(row["inputs"])
        if len(masks) > 1 or not all(isinstance(x, list) for x in masks):
            raise _Misfit
        for entry in masks[0] if masks else ():
            match entry:
                case (int(place), token) if 0 <= place < len(labels):
                    labels[place] = self._ids([token])[0]
                case _:
                    raise _Misfit
        return row | {"labels": labels} if masks and masks[0] else row

    def _classified(self, pair: Any, label: int, lengths: list[int]) -> Row:
        """It does not shorten the lengths of a pair that it cuts."""
        count = len(self._sequence(pair))
        return self._text(pair, min(lengths[0], count), min(sum(lengths), count)) | {"class": label}

    def _causal(self, ids: list[int], first: int) -> Row | None:
        """Tokens from `first` on are scored."""
        labels = [IGNORE] * (first - 1) + ids[first:]
        return {"inputs": ids[:-1], "labels": labels} if len(ids) > first else None

    def _prefixed(self, row: Row, targets: Any) -> Row:
        first, labels = row["segments"].count(0), self._ids(targets)
        if labels[first - 1 : -1] != row["inputs"][first:]:
            raise _Misfit
        closed = row["inputs"][-1] == self.tokenizer.end_id  # and then padding is its target
        row = row | {"labels": [IGNORE] * (first - 1) + labels[first - 1 :]}
        return {name: values[: len(labels) - closed] for name, values in row.items()}

    def _spelt(self, pair: Any) -> str:
        """Return a caption as text that gives the same tokens."""
        tokenizer, ids = self.tokenizer, self._sequence(pair)[1:-1]
        text, unknown = tokenizer.decode(ids), tokenizer.unknown_id
        if unknown is not None and unknown in ids:
            strange = next((x for x in "⁇⌧⍰" if tokenizer.encode(x)[-1:] == [unknown]), "")
            text = text.replace(tokenizer.token(unknown) or "", strange)
        self.respelt += tokenizer.encode(text) != ids
        return text

    def row(self, instance: Any) -> Row | None:
        match self.processor, instance:
            case "bert" | "albert", (pair, *masks, 0 | 1 as label, [int(first), int(end)]):
                return self._masked(self._text(pair, first, end), masks) | {"class": label}
            case "mlm" | "t5", (pair, *masks, [int(length)]):
                return self._masked({"inputs": self._text(pair, length, length)["inputs"]}, masks)
            case "lm" | "llm_pretrain", (pair, [int()]):
                return self._causal(self._sequence(pair), 1)
            case "llm_sft", (pair, [int(first), int()]):
                return self._causal(self._sequence(pair), max(first, 1))
            case "bilm", (pair, list(ahead), list(behind), [int()]):
                return {
                    "inputs": self._sequence(pair),
                    "labels": self._ids(ahead),
                    "backward_labels": self._ids(behind),
                }
            case "mt" | "gsg" | "bart", (pair, (list(), int()) as target, [int()]):
                written = self._sequence(target, True)
                return {
                    "inputs": self._sequence(pair),
                    "decoder_inputs": written[:-1],
                    "labels": written[1:],
                }
            case "cls" | "cls_mlm", (
                pair,
                *masks,
                int(label),
                [int()] | [int(), int()] as lengths,
            ) if self.processor != "cls" or not masks:
                return self._masked(self._classified(pair, label, lengths), masks)
            case "prefixlm", (pair, list(targets), [int(first), int(end)]):
                return self._prefixed(self._text(pair, first, end), targets)
            case "vit", (int(label), str(path)):
                return {"label": label, "path": path}
            case "beit", str(path):
                return {"path": path}
            case "vilt" | "clip" | "s2t" | "dalle", (pair, [int()], str(path)):
                return {"text": self._spelt(pair), "path": path}
        raise _Misfit


def convert(path: Path, processor: str, tokenizer: Tokenizer, out: Path) -> dict[str, int]:
    """Return the number of `records`, and the `seq_length` and `tgt_seq_length` that they had."""
    converter, counts = _Converter(processor, tokenizer), Counter[str]()
    with atomic(out) as temporary, temporary.open("w", encoding="utf-8") as file:
        for place, instance in instances(path):
            try:
                row = converter.row(instance)
            except _Misfit as fault:
                usual = f"this is no example of {processor}. Give the --data_processor that made it"
                raise UserError(f"{place}: {[*fault.args, usual][0]}.") from None
            counts["records" if row else "skipped"] += 1
            file.write(json.dumps(row, separators=(",", ":")) + "\n" if row else "")
        if not counts["records"]:
            raise UserError(f"{path} has no example to train on. Preprocess its corpus again.")
    if counts["skipped"]:
        notice(f"{path}: skipped {counts['skipped']:,} example(s) that score only padding.")
    if converter.respelt:
        notice(
            f"Warning: {converter.respelt:,} text(s) of {path} split otherwise once they are spelt "
            "out."
        )
    lengths = dict(converter.lengths)
    for name in {
        "lm": ["seq_length"],
        "llm_pretrain": ["seq_length"],
        "mt": ["tgt_seq_length"],
    }.get(processor, ()):
        lengths[name] -= 1  # the last token is only a target
    return {"records": counts["records"], "skipped": counts["skipped"], **lengths}
