"""Reads the input texts of a script, and checks the path of its output."""

from collections.abc import Sequence
from pathlib import Path

from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.data.readers.documents import read_all_lines
from pretrainer.model_io.load.pretrained import PretrainedSource


def output_file(settings: Settings, flag: str) -> Path:
    """Return the output path in `flag`. It may name an existing file, but none of the inputs."""
    path = user_path(settings.require(flag))
    inputs = (
        user_path(value).resolve()
        for key, value in settings.cli_flags.items()
        if key != flag and key.endswith("_path") and isinstance(value, str)
    )
    if path.is_dir() or not path.parent.is_dir() or path.resolve() in inputs:
        raise UserError(
            f"--{flag}: cannot write {path}. Name another file, in a folder that exists."
        )
    return path


def read_lines(settings: Settings, flag: str = "test_path") -> list[str]:
    """Return the stripped, non-empty lines of the file in `flag`."""
    lines = [x.strip() for x in read_all_lines(settings.require(flag), f"--{flag}") if x.strip()]
    if not lines:
        raise UserError(f"--{flag}: {getattr(settings, flag)} is empty. Give it a line of text.")
    return lines


def sequence_length(settings: Settings, max_positions: int) -> int:
    """Return `--seq_length`. Its default is capped at `max_positions`, but a given value is not."""
    length = settings.seq_length
    return length if settings.is_set("seq_length") else min(length, max_positions)


def truncate_texts(settings: Settings, source: PretrainedSource, texts: Sequence[str]) -> list[str]:
    """Truncate each text so that it fits in `--seq_length` with two special tokens."""
    tokenizer = source.require_tokenizer()
    limit = max(1, sequence_length(settings, source.arch.max_positions) - 2)
    overflows = [tokenizer.encode_with_offsets(text)[1][limit:] for text in texts]
    if count := sum(map(bool, overflows)):
        warn(f"{count:,} text(s) exceed --seq_length {limit + 2} and are cut there.")
    return [
        text[: spans[0][0]] if spans else text for text, spans in zip(texts, overflows, strict=True)
    ]
