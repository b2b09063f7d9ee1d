"""The `convert` command. Every file is read back and checked before the output folder appears."""

import os
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import safetensors
from zlib_ng.zlib_ng import crc32

from pretrainer.conversion.output_plan import Output, OutputPlan, plan_outputs
from pretrainer.conversion.scan import Scan, scan_files
from pretrainer.conversion.sources import Origin, find_origin
from pretrainer.core.console import Progress, byte_size, notice, one_line
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.core.files import fsync, new_folder, require_unused, user_path
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.data import CHUNK_BYTES
from pretrainer.pickles.limits import Unreadable, quoted
from pretrainer.pickles.verdicts import VERDICTS

NUM_WRITERS = 4  # checksums, reads and writes release the GIL


class _Writer:
    """Writes the files of an output plan into a folder, on several threads."""

    def __init__(self, plan: OutputPlan, folder: Path) -> None:
        self.plan = plan
        self.folder = folder
        self.written = dict.fromkeys(plan.outputs, 0)
        self.stopped = threading.Event()

    def write(self, name: str) -> None:
        output = self.plan.outputs[name]
        path = self.folder / name
        crc = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                for chunk in output.content():
                    if self.stopped.is_set():
                        return
                    crc = crc32(chunk, crc)
                    self.written[name] += file.write(chunk)
        except Unreadable as error:
            raise UserError(
                f"{self.plan.scan.origin.display_path(output.source)}: {error}"
            ) from None
        if not _reads_back(path, output, crc):
            raise PretrainerError(f"{name} does not read back as it was written. Check the disk.")
        fsync(path)  # while the other writers work

    def write_all(self) -> None:
        outputs = self.plan.outputs
        total = sum(output.size for output in outputs.values())
        with ThreadPoolExecutor(NUM_WRITERS) as pool, Progress("Converting", total) as progress:
            try:
                largest_first = sorted(outputs, key=lambda name: -outputs[name].size)
                pending = {pool.submit(self.write, name) for name in largest_first}
                while pending:
                    done, pending = wait(pending, 0.5, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    written = sum(self.written.values())
                    progress.update(written, byte_size(written))
            finally:
                self.stopped.set()
                pool.shutdown(cancel_futures=True)


def _reads_back(path: Path, output: Output, expected: int) -> bool:
    """Return whether a written file has the expected CRC and, in safetensors, the right tensors."""
    crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            crc = crc32(chunk, crc)
    if crc != expected or output.tensors is None:
        return crc == expected
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            parts = {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118
            actual = {key: (t.get_dtype(), tuple(t.get_shape())) for key, t in parts.items()}
    except safetensors.SafetensorError:
        return False
    return actual == {key: (t.dtype.stored_as, t.stored_shape) for key, t in output.tensors.items()}


def _scan_readable(origin: Origin) -> Scan:
    scan = scan_files(origin)
    if not scan.file_infos:
        raise UserError(f"{origin.name} holds no file. Name a checkpoint, or its folder.")
    incomplete = any(scan.file_infos[name].format in ("missing", "index") for name in scan.failed)
    can_exclude = not incomplete and origin.kind != "file"
    scan.require_readable("Or leave it out: --exclude." if can_exclude else "")
    return scan


def _scan_local(origin: Origin) -> Scan:
    """Scan the files, downloading a Hub model only once a remote scan has found it readable."""
    scan = _scan_readable(origin)
    if origin.kind != "hub":
        return scan
    from pretrainer.conversion.hub import RemoteFile

    sources = {name: file for name, file in origin.files.items() if isinstance(file, RemoteFile)}
    notice(f"Downloading {byte_size(sum(file.size for file in sources.values()))} of {origin.name}")
    files: dict[str, Source | Unreadable] = {
        name: source.download() for name, source in sources.items()
    }
    return _scan_readable(Origin(origin.name, "folder", files, origin.left_out))


def _notes(scan: Scan) -> list[str]:
    notes = []
    if scan.origin.left_out:
        notes.append(f"Left out: {', '.join(scan.origin.left_out)}.")
    pickles = {name: info.pickled for name, info in scan.file_infos.items() if info.pickled}
    if not pickles:
        notes.append(f"{scan.origin.name} holds no pickle, so this is a plain copy.")
    for name, pickled in pickles.items():
        if code := pickled.imports_with("code"):
            notes.append(
                f"{name} {VERDICTS['code']} ({', '.join(code[:3])}). Nothing was run, and the copy "
                "only records the calls. Distrust the other files from this source."
            )
        if pickled.format == "zip" and not pickled.has_checksums:
            notes.append(f"{name} was saved without checksums, so its bytes are unchecked.")
        renamed = pickled.tree.renamed if pickled.tree else {}
        for key, path in list(renamed.items())[:5]:
            notes.append(f"{name}: {quoted(path)} cannot be a key, so one became {quoted(key)}.")
    return notes


def _require_disk_space(plan: OutputPlan, out: Path) -> None:
    needed = sum(output.size for output in plan.outputs.values())
    free = shutil.disk_usage(out if out.exists() else out.absolute().parent).free
    if needed > free:
        raise UserError(
            f"{out} needs {byte_size(needed)}, and its disk has {byte_size(free)} free. "
            "Free some space, or name a folder on another disk."
        )


def convert(name: str, out: Path, exclude: Sequence[str]) -> dict[str, Any]:
    """Copy the file, folder or Hub model `name` to `out`, with pickles as safetensors and JSON."""
    origin = find_origin(name, exclude)
    source_path = Path(os.path.realpath(user_path(name)))
    if origin.kind == "folder" and Path(os.path.realpath(out)).is_relative_to(source_path):
        raise UserError(f"{out} is inside {name}, which is never changed. Name a folder beside it.")
    # `require_unused` creates the parents of `out`, which a bad source should not leave behind.
    # So it runs early only if `out` exists already, or to fail before a download.
    if out.exists() or origin.kind == "hub":
        require_unused(out)
    scan = _scan_local(origin)
    plan = plan_outputs(scan)
    require_unused(out)
    _require_disk_space(plan, out)
    with new_folder(out) as folder:
        _Writer(plan, folder).write_all()
        for info in scan.file_infos.values():
            info.verify()  # checks the entries that writing the tensors did not read
        scan.require_readable()
    notes = [*_notes(scan), *plan.notes]
    for note in notes:
        notice(one_line(note))
    files: dict[str, list[str]] = {name: [] for name in scan.file_infos}
    for written, output in plan.outputs.items():
        files[output.source].append(written)
    return {
        "path": str(out),
        "files": files,
        "pickles": sum(info.pickled is not None for info in scan.file_infos.values()),
        "tensors": sum(len(output.tensors or ()) for output in plan.outputs.values()),
        "bytes": sum(output.size for output in plan.outputs.values()),
        "notes": notes,
    }
