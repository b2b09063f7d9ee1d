"""Checksums of files in the cache, verified at a cost that does not grow with the files."""

import json
from collections.abc import Sequence
from pathlib import Path

from pretrainer.core.files import DamagedFile, file_digest, write_text

ALWAYS_HASHED = 2**22  # bytes in all; more are hashed only after the file system saw a change


def _stamps(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def write_seal(seal: Path, files: Sequence[Path]) -> None:
    """Record the SHA-256, size and times of `files`, which lie below the folder of `seal`."""
    entries = {
        file.relative_to(seal.parent).as_posix(): [file_digest(file), *_stamps(file)]
        for file in files
    }
    write_text(seal, json.dumps(entries))


def verify_seal(seal: Path) -> None:
    """Raise `DamagedFile` unless the sealed files are as they were."""
    try:
        entries = {name: (x[0], x[1:]) for name, x in json.loads(seal.read_bytes()).items()}
        small = sum(stamps[0] for _, stamps in entries.values()) <= ALWAYS_HASHED
    except (OSError, ValueError, AttributeError, TypeError, LookupError):
        raise DamagedFile(f"{seal} is damaged.") from None
    current = {}
    for name, (digest, stamps) in entries.items():
        if not (file := seal.parent / name).is_file():
            raise DamagedFile(f"{file} is missing.")
        current[name] = (digest, _stamps(file))
        if (small or current[name][1] != stamps) and file_digest(file) != digest:
            raise DamagedFile(f"{file} is damaged.")
    if current != entries and not small:  # it was copied or touched, and need not be hashed again
        write_text(seal, json.dumps({name: [x, *stamps] for name, (x, stamps) in current.items()}))


def sealed_files(seal: Path) -> list[Path]:
    return [seal.parent / name for name in json.loads(seal.read_bytes())]
