"""The result of `inspect`."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.conversion.file_info import Finding
from pretrainer.conversion.scan import Survey, survey
from pretrainer.conversion.sources import Origin, find_origin
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record, user_path
from pretrainer.pickles.verdicts import VERDICTS

ALWAYS_VERIFIED = 128 * 2**20  # reading this much is not felt
_ORDER = ("code", "unreadable", "unknown", "plain")


def _checksums(finding: Finding, verified: bool) -> str:
    if not finding.pickled or not finding.pickled.has_checksums:
        return "absent"
    return "verified" if verified and not finding.error else "unchecked"


def _file(finding: Finding, verified: bool) -> dict[str, Any]:
    pickled = finding.pickled
    return {
        "format": finding.format,
        "bytes": finding.source.size if finding.source else None,
        "pickle": pickled is not None,
        "verdict": VERDICTS[finding.verdict],
        "imports": list(pickled.imports) if pickled else [],
        "imports_complete": pickled.complete if pickled else not finding.error,
        "unknown": pickled.named("unknown") if pickled else [],
        "code": pickled.named("code") if pickled else [],
        "checksums": _checksums(finding, verified),
        "elements": sum(math.prod(listed.shape) for listed in finding.tensors.values()),
        "tensors": {
            key: {"dtype": listed.dtype, "shape": list(listed.shape)}
            for key, listed in finding.tensors.items()
        },
        "ties": pickled.tree.ties if pickled and pickled.tree else {},
        "error": finding.error,
    }


def _fix(origin: Origin, exclude: Sequence[str]) -> str:
    local = user_path(origin.name)
    path = PurePath(origin.name) if origin.kind == "hub" else local.absolute()
    stem = path.stem if origin.kind == "file" else local.resolve().name
    source, out = origin.name if origin.kind == "hub" else str(local), f"{stem}-safetensors"
    if origin.kind == "folder" and Path.cwd().is_relative_to(local.resolve()):
        out = str(local.resolve().parent / out)
    words = [f"./{word}" if word.startswith("-") else word for word in (source, out)]
    return shlex.join(["pretrainer", "convert", *words, *(f"--exclude={x}" for x in exclude)])


def _run(folder: Path, verified: bool) -> dict[str, Any] | None:
    """Summarise a run or a checkpoint of ours."""
    try:
        config = store.stored_run(folder)["config"]
        facts = {"objective": config["objective"]["name"], "steps": config["train"]["steps"]}
        facts["family"] = config["model"]["family"]
    except (UserError, OSError, KeyError, TypeError):
        return None
    checkpoints, saved = store.Checkpoints(folder), []
    paths = [folder] if store.is_checkpoint(folder) else map(checkpoints.path, checkpoints.steps())
    for path in paths:
        entry: dict[str, Any] = {"path": str(path), "step": None, "tokens": None, "error": None}
        try:
            state = read_record(path / store.STATE, "state", store.VERSION)
            entry |= {key: state.get(key) for key in ("step", "tokens")}
            store.verify(path, checksums=verified)
        except UserError as error:
            entry["error"] = str(error)
        saved.append(entry | {"checksums": "verified" if verified else "unchecked"})
    return facts | {"checkpoints": saved, "exported": (folder / "model" / "config.json").is_file()}


def _verifies(found: Survey, asked: bool) -> bool:
    if found.origin.kind == "hub":
        if asked:
            raise UserError("--verify reads every byte. Download the model, and name its folder.")
        return False
    held = (x.source.size for x in found.findings.values() if x.source and x.tensors)
    return asked or sum(held) <= ALWAYS_VERIFIED


def inspect(name: str, verify: bool, exclude: Sequence[str]) -> dict[str, Any]:
    found = survey(origin := find_origin(name, exclude))
    if not found.findings:
        raise UserError(f"{name} holds no file. Name a checkpoint, or a folder that holds one.")
    if verified := _verifies(found, verify):
        for finding in found.findings.values():
            finding.verify()
    files = {name: x for name, x in found.findings.items() if x.format != "other"}
    verdicts = {finding.verdict for finding in files.values()}
    pickles = sum(finding.pickled is not None for finding in files.values())
    run = _run(user_path(name), verified) if origin.kind == "folder" else None
    damage = (x["error"] for x in run["checkpoints"] if x["error"]) if run else iter(())
    error = found.complaint() or next(damage, None)
    verdicts |= {"unreadable" if error else "plain"}
    return {
        "source": name,
        "verdict": VERDICTS[min(verdicts, key=_ORDER.index)],
        "pickles": pickles,
        "files": {name: _file(finding, verified) for name, finding in files.items()},
        "other_files": [name for name in found.findings if name not in files],
        "left_out": origin.left_out,
        "run": run,
        "fix": _fix(origin, exclude) if pickles and not error else None,
        "error": error,
    }
