"""The corpus of `llm_sft` as ready-made examples: a prompt and its answer, with no template."""

import json
from pathlib import Path

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer


def write_examples(located: CorpusFiles, tokenizer: Tokenizer, length: int, out: Path) -> None:
    """Only the answer is scored. `length` counts the last token too."""
    tokenizer.require(["eos"], "llm_sft")
    kept = skipped = cut = 0
    with out.open("w", encoding="utf-8") as file:
        for place, record in ObjectReader(located, "conversations").objects(()):
            parts = (
                [record.get(x) or "" for x in ("instruction", "input", "output")]
                if isinstance(record, dict)
                else [None]
            )
            if not all(isinstance(part, str) for part in parts) or not parts[-1]:
                raise UserError(
                    f"{place}: expected the texts instruction and output, and perhaps input. "
                    "Correct it."
                )
            prompt = [tokenizer.start_id, *tokenizer.encode(f"{parts[0]}{parts[1]}")]
            whole = [*prompt, *tokenizer.encode(str(parts[2])), tokenizer.end_id]
            if len(prompt) >= length:
                skipped += 1
                continue
            row, kept, cut = whole[:length], kept + 1, cut + (len(whole) > length)
            labels = [IGNORE] * (len(prompt) - 1) + row[len(prompt) :]
            file.write(json.dumps({"inputs": row[:-1], "labels": labels}) + "\n")
    if not kept:
        raise UserError(
            f"{located.corpus.path}: no answer begins within {length} tokens. Raise --seq_length."
        )
    if skipped or cut:
        notice(
            f"Warning: some records are too long for --seq_length {length}: {skipped:,} skipped "
            f"and {cut:,} truncated."
        )
