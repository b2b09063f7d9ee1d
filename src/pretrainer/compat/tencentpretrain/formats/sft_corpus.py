"""Tokenizes an `llm_sft` corpus. An example is a prompt and its answer, with no chat template."""

import json
from pathlib import Path

from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.readers.named_fields import ObjectReader
from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer


def write_examples(files: CorpusFiles, tokenizer: Tokenizer, length: int, out: Path) -> None:
    """Write the corpus as pre-tokenized JSON Lines, with labels only for the answers.

    `length` includes the last token, which is a target but not an input.
    """
    kept = skipped = truncated = 0
    with out.open("w", encoding="utf-8") as file:
        for location, record in ObjectReader(files, "conversations").read_records(()):
            fields = record if isinstance(record, dict) else {}
            texts = [fields.get(name) or "" for name in ("instruction", "input", "output")]
            if not all(isinstance(text, str) for text in texts) or not texts[-1]:
                raise UserError(
                    f"{location}: expected the text fields instruction and output, and optionally "
                    "input. Correct it."
                )
            prompt = [tokenizer.start_id, *tokenizer.encode(texts[0] + texts[1])]
            ids = [*prompt, *tokenizer.encode(texts[2]), tokenizer.end_id]
            if len(prompt) >= length:
                skipped += 1
                continue
            if len(ids) > length:
                truncated += 1
                ids = ids[:length]
            kept += 1
            labels = [IGNORE] * (len(prompt) - 1) + ids[len(prompt) :]
            file.write(json.dumps({"inputs": ids[:-1], "labels": labels}) + "\n")
    if not kept:
        raise UserError(
            f"{files.corpus.path}: no answer begins within {length} tokens. Raise --seq_length."
        )
    if skipped or truncated:
        warn(
            f"some records are too long for --seq_length {length}: {skipped:,} skipped "
            f"and {truncated:,} truncated."
        )
