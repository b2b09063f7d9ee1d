"""Describe the source tree, and build the environment in which the cases run."""

import hashlib
import importlib.util
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MAX_WORKERS = 16


def _git(*arguments: str) -> str | None:
    """Return the output of a git command, or None without git or a repository."""
    if not (ROOT / ".git").exists():
        return None
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder in ("src", "benchmarks", "tests"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            digest.update(path.relative_to(ROOT).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def describe_source(packed: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the commit, and a digest of the Python files.

    A copy without `.git` takes the commit that `pack` recorded, if the files are still the same.
    """
    digest = _source_digest()
    commit = _git("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")
    if commit is None and packed.get("source_digest") == digest:
        commit = packed["commit"]
    return {"commit": commit, "source_digest": digest}


def tree_bytes() -> int:
    """Return the size of the files that git does not ignore, or without git, of the source."""
    listing = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing is None:
        paths = [
            path for name in ("src", "benchmarks", "tests") for path in (ROOT / name).rglob("*")
        ]
    else:
        paths = [ROOT / name for name in listing.split("\0")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_workers() -> int:
    return max(1, min(MAX_WORKERS, usable_cores() // 2))


def _torch_has_bytecode() -> bool:
    spec = importlib.util.find_spec("torch")
    return spec is not None and spec.cached is not None and Path(spec.cached).exists()


def for_cases(packages: list[Path], scratch: Path, device: str, one_gpu: bool) -> dict[str, str]:
    """Return the variables of a case's process, which runs this tree's source, offline."""
    env = dict(os.environ)
    path = [str(folder) for folder in (ROOT / "src", ROOT / "benchmarks", *packages)]
    if env.get("PYTHONPATH"):
        path.append(env["PYTHONPATH"])
    env |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    for name in ("PRETRAINER_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        env.setdefault(name, str(scratch / name.lower()))
    if not _torch_has_bytecode():
        # In a read-only image, every case would otherwise compile torch's source again.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
    if device == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    elif one_gpu:  # the Trainer would use every GPU that it sees
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return env
