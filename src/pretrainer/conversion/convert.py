"""Writing a conversion, and reading it back before it appears."""

import os
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import safetensors
from zlib_ng.zlib_ng import crc32

from pretrainer.conversion.output_plan import Blueprint, Output, draw_up
from pretrainer.conversion.scan import Survey, survey
from pretrainer.conversion.sources import Origin, find_origin
from pretrainer.core.console import Progress, byte_size, notice, one_line
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.core.files import new_folder, require_unused, sync, user_path
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.data import PIECE
from pretrainer.pickles.limits import Unreadable, quoted
from pretrainer.pickles.verdicts import VERDICTS

WRITERS = 4  # checksums, reads and writes release the interpreter's lock


class _Writer:
    def __init__(self, blueprint: Blueprint, folder: Path) -> None:
        self.blueprint, self.folder = blueprint, folder
        self.written = dict.fromkeys(blueprint.outputs, 0)
        self.stopped = threading.Event()

    def write(self, name: str) -> None:
        output, path, crc = self.blueprint.outputs[name], self.folder / name, 0
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                for piece in output.content():
                    if self.stopped.is_set():
                        return
                    crc = crc32(piece, crc)
                    self.written[name] += file.write(piece)
        except Unreadable as error:
            raise UserError(
                f"{self.blueprint.survey.origin.place(output.source)}: {error}"
            ) from None
        if not _reads_back(path, output, crc):
            raise PretrainerError(f"{name} does not read back as it was written. Check the disk.")
        sync(path)  # while the other writers work

    def write_all(self) -> None:
        outputs = self.blueprint.outputs
        total = sum(output.size for output in outputs.values())
        with ThreadPoolExecutor(WRITERS) as pool, Progress("Converting", total) as progress:
            try:
                largest_first = sorted(outputs, key=lambda name: -outputs[name].size)
                pending = {pool.submit(self.write, name) for name in largest_first}
                while pending:
                    done, pending = wait(pending, 0.5, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    progress.update(written := sum(self.written.values()), byte_size(written))
            finally:
                self.stopped.set()
                pool.shutdown(cancel_futures=True)


def _reads_back(path: Path, output: Output, expected: int) -> bool:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while piece := file.read(PIECE):
            crc = crc32(piece, crc)
    if crc != expected or output.tensors is None:
        return crc == expected
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            parts = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
            found = {key: (x.get_dtype(), tuple(x.get_shape())) for key, x in parts.items()}
    except safetensors.SafetensorError:
        return False
    return found == {key: (x.dtype.stored_as, x.stored_shape) for key, x in output.tensors.items()}


def _readable(origin: Origin) -> Survey:
    found = survey(origin)
    if not found.findings:
        raise UserError(f"{origin.name} holds no file. Name a checkpoint, or its folder.")
    whole = any(found.findings[name].format in ("missing", "index") for name in found.failed)
    found.require_readable("" if whole or origin.kind == "file" else "Or leave it out: --exclude.")
    return found


def _local(origin: Origin) -> Survey:
    """What is wrong with a model on the Hub is found before it is downloaded."""
    found = _readable(origin)
    if origin.kind != "hub":
        return found
    from pretrainer.conversion.hub import RemoteFile

    sources = {name: x for name, x in origin.files.items() if isinstance(x, RemoteFile)}
    notice(f"Downloading {byte_size(sum(x.size for x in sources.values()))} of {origin.name}")
    files: dict[str, Source | Unreadable] = {
        name: source.downloaded() for name, source in sources.items()
    }
    return _readable(Origin(origin.name, "folder", files, origin.left_out))


def _remarks(found: Survey) -> list[str]:
    notes = [f"Left out: {', '.join(found.origin.left_out)}."] * bool(found.origin.left_out)
    pickles = {name: x.pickled for name, x in found.findings.items() if x.pickled}
    if not pickles:
        notes.append(f"{found.origin.name} holds no pickle, so this is a plain copy.")
    for name, pickled in pickles.items():
        if code := pickled.named("code"):
            notes.append(
                f"{name} {VERDICTS['code']} ({', '.join(code[:3])}). Nothing was run, and the copy "
                "only records the calls. Distrust the other files from this source."
            )
        if pickled.format == "zip" and not pickled.has_checksums:
            notes.append(f"{name} was saved without checksums, so its bytes are unchecked.")
        for key, wanted in list(pickled.tree.renamed.items() if pickled.tree else ())[:5]:
            notes.append(f"{name}: {quoted(wanted)} cannot be a key, so one became {quoted(key)}.")
    return notes


def _require_room(blueprint: Blueprint, out: Path) -> None:
    needed = sum(output.size for output in blueprint.outputs.values())
    free = shutil.disk_usage(out if out.exists() else out.absolute().parent).free
    if needed > free:
        raise UserError(
            f"{out} needs {byte_size(needed)}, and its disk has {byte_size(free)} free. "
            "Free some space, or name a folder on another disk."
        )


def convert(name: str, out: Path, exclude: Sequence[str]) -> dict[str, Any]:
    origin = find_origin(name, exclude)
    home = Path(os.path.realpath(user_path(name)))
    if origin.kind == "folder" and Path(os.path.realpath(out)).is_relative_to(home):
        raise UserError(f"{out} is inside {name}, which is never changed. Name a folder beside it.")
    if out.exists() or origin.kind == "hub":  # else a bad source would leave OUT's new parents
        require_unused(out)
    found = _local(origin)
    blueprint = draw_up(found)
    require_unused(out)
    _require_room(blueprint, out)
    with new_folder(out) as folder:
        _Writer(blueprint, folder).write_all()
        for finding in found.findings.values():
            finding.verify()  # whatever no tensor has read
        found.require_readable()
    notes = [*_remarks(found), *blueprint.notes]
    for note in notes:
        notice(one_line(note))
    files: dict[str, list[str]] = {name: [] for name in found.findings}
    for written, output in blueprint.outputs.items():
        files[output.source].append(written)
    return {
        "path": str(out),
        "files": files,
        "pickles": sum(x.pickled is not None for x in found.findings.values()),
        "tensors": sum(len(output.tensors or ()) for output in blueprint.outputs.values()),
        "bytes": sum(output.size for output in blueprint.outputs.values()),
        "notes": notes,
    }
