"""The `inspect` command, which reports each file's format, tensors and pickle imports."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.conversion.file_info import FileInfo
from pretrainer.conversion.scan import Scan, scan_files
from pretrainer.conversion.sources import Origin, find_origin
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_versioned, user_path
from pretrainer.pickles.verdicts import VERDICTS

ALWAYS_VERIFIED = 128 * 2**20  # bytes; checksums are verified unasked up to this total
_WORST_FIRST = ("code", "unreadable", "unknown", "plain")


def _checksum_status(info: FileInfo, verified: bool) -> str:
    if not info.pickled or not info.pickled.has_checksums:
        return "absent"
    return "verified" if verified and not info.error else "unchecked"


def _describe_file(info: FileInfo, verified: bool) -> dict[str, Any]:
    pickled = info.pickled
    return {
        "format": info.format,
        "bytes": info.source.size if info.source else None,
        "pickle": pickled is not None,
        "verdict": VERDICTS[info.verdict],
        "imports": list(pickled.imports) if pickled else [],
        "imports_complete": pickled.complete if pickled else not info.error,
        "unknown": pickled.imports_with("unknown") if pickled else [],
        "code": pickled.imports_with("code") if pickled else [],
        "checksums": _checksum_status(info, verified),
        "elements": sum(math.prod(tensor.shape) for tensor in info.tensors.values()),
        "tensors": {
            key: {"dtype": tensor.dtype, "shape": list(tensor.shape)}
            for key, tensor in info.tensors.items()
        },
        "ties": pickled.tree.ties if pickled and pickled.tree else {},
        "error": info.error,
    }


def _convert_command(origin: Origin, exclude: Sequence[str]) -> str:
    """Return the `pretrainer convert` command line to suggest for a source that has pickles."""
    local = user_path(origin.name)
    path = PurePath(origin.name) if origin.kind == "hub" else local.absolute()
    stem = path.stem if origin.kind == "file" else local.resolve().name
    source = origin.name if origin.kind == "hub" else str(local)
    out = f"{stem}-safetensors"
    if origin.kind == "folder" and Path.cwd().is_relative_to(local.resolve()):
        out = str(local.resolve().parent / out)
    paths = [f"./{arg}" if arg.startswith("-") else arg for arg in (source, out)]
    options = [f"--exclude={pattern}" for pattern in exclude]
    return shlex.join(["pretrainer", "convert", *paths, *options])


def _describe_run(folder: Path, verified: bool) -> dict[str, Any] | None:
    """Summarise a Pretrainer run or checkpoint. Return None if the folder is neither."""
    try:
        config = store.read_run_json(folder)["config"]
        summary = {"objective": config["objective"]["name"], "steps": config["train"]["steps"]}
        summary["family"] = config["model"]["family"]
    except (UserError, OSError, KeyError, TypeError):
        return None
    checkpoints = store.Checkpoints(folder)
    entries = []
    paths = [folder] if store.is_checkpoint(folder) else map(checkpoints.path, checkpoints.steps())
    for path in paths:
        entry: dict[str, Any] = {"path": str(path), "step": None, "tokens": None, "error": None}
        try:
            state = read_versioned(path / store.STATE, "state", store.VERSION)
            entry |= {key: state.get(key) for key in ("step", "tokens")}
            store.verify(path, checksums=verified)
        except UserError as error:
            entry["error"] = str(error)
        entries.append(entry | {"checksums": "verified" if verified else "unchecked"})
    exported = (folder / "model" / "config.json").is_file()
    return summary | {"checkpoints": entries, "exported": exported}


def _should_verify(scan: Scan, requested: bool) -> bool:
    if scan.origin.kind == "hub":
        if requested:
            raise UserError("--verify reads every byte. Download the model, and name its folder.")
        return False
    sizes = (x.source.size for x in scan.file_infos.values() if x.source and x.tensors)
    return requested or sum(sizes) <= ALWAYS_VERIFIED


def inspect(name: str, verify: bool, exclude: Sequence[str]) -> dict[str, Any]:
    """Describe the file, folder or Hub model `name`, as `pretrainer inspect --json` prints it."""
    origin = find_origin(name, exclude)
    scan = scan_files(origin)
    if not scan.file_infos:
        raise UserError(f"{name} holds no file. Name a checkpoint, or a folder that holds one.")
    verified = _should_verify(scan, verify)
    if verified:
        for info in scan.file_infos.values():
            info.verify()
    files = {name: info for name, info in scan.file_infos.items() if info.format != "other"}
    verdicts = {info.verdict for info in files.values()}
    pickles = sum(info.pickled is not None for info in files.values())
    run = _describe_run(user_path(name), verified) if origin.kind == "folder" else None
    error = scan.error_message()
    if run and not error:
        error = next((x["error"] for x in run["checkpoints"] if x["error"]), None)
    verdicts |= {"unreadable" if error else "plain"}
    return {
        "source": name,
        "verdict": VERDICTS[min(verdicts, key=_WORST_FIRST.index)],
        "pickles": pickles,
        "files": {name: _describe_file(info, verified) for name, info in files.items()},
        "other_files": [name for name in scan.file_infos if name not in files],
        "left_out": origin.left_out,
        "run": run,
        "fix": _convert_command(origin, exclude) if pickles and not error else None,
        "error": error,
    }
