"""Checksums of cached files. Verifying an unchanged large file does not read it."""

import json
from collections.abc import Sequence
from pathlib import Path

from pretrainer.core.files import DamagedFile, file_digest, write_text
from pretrainer.core.storage import in_parallel

ALWAYS_HASHED = 2**22  # total bytes; larger entries are hashed only if a size or time changed


def _size_and_times(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def write_checksums(checksum_file: Path, files: Sequence[Path]) -> None:
    """Store the SHA-256, size and times of `files`, which are below `checksum_file`'s folder."""
    entries = {}
    for file, digest in zip(files, in_parallel(file_digest, files), strict=True):
        name = file.relative_to(checksum_file.parent).as_posix()
        entries[name] = [digest, *_size_and_times(file)]
    write_text(checksum_file, json.dumps(entries))


def verify_checksums(checksum_file: Path) -> None:
    """Raise `DamagedFile` unless every file in `checksum_file` still has its stored content."""
    try:
        entries = {
            name: (x[0], x[1:]) for name, x in json.loads(checksum_file.read_bytes()).items()
        }
        small = sum(stamps[0] for _, stamps in entries.values()) <= ALWAYS_HASHED
    except (OSError, ValueError, AttributeError, TypeError, LookupError):
        raise DamagedFile(f"{checksum_file} is damaged.") from None
    current = {}
    for name, (digest, stamps) in entries.items():
        file = checksum_file.parent / name
        if not file.is_file():
            raise DamagedFile(f"{file} is missing.")
        current[name] = (digest, _size_and_times(file))
        if (small or current[name][1] != stamps) and file_digest(file) != digest:
            raise DamagedFile(f"{file} is damaged.")
    # The files were copied or touched. Store their new times, so they are hashed only once.
    if current != entries and not small:
        write_text(
            checksum_file, json.dumps({name: [x, *stamps] for name, (x, stamps) in current.items()})
        )


def checksummed_files(checksum_file: Path) -> list[Path]:
    return [checksum_file.parent / name for name in json.loads(checksum_file.read_bytes())]
