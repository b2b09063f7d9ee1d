"""Set up a virtual environment in `.venv`, then run the demo or the tests. Needs only Python."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "2.13.0"  # the release that the tests run on
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def succeeds(*argv: object, quiet: bool = False) -> bool:
    return subprocess.run(list(map(str, argv)), cwd=ROOT, capture_output=quiet).returncode == 0


def run_or_exit(*argv: object) -> None:
    if not succeeds(*argv):
        sys.exit(f"This failed: {' '.join(map(str, argv))}")


def oldest_torch() -> str:
    """Return the lowest release of torch that pyproject.toml allows."""
    (lowest,) = re.findall(r'"torch>=(\d+\.\d+)', (ROOT / "pyproject.toml").read_text())
    return f"{lowest}.0"


def install_torch(pip: list[object], version: str = TORCH) -> None:
    """Install torch. With no GPU, prefer the CPU build, since CUDA's takes gigabytes."""
    has_gpu = shutil.which("nvidia-smi") and succeeds("nvidia-smi", quiet=True)
    if sys.platform == "linux" and not has_gpu:
        for source in ([], ["--index-url", CPU_INDEX, "--retries", "1", "--timeout", "20"]):
            if succeeds(*pip, f"torch=={version}+cpu", *source, quiet=True):
                return
        print("No CPU build of torch can be reached, so the larger default build is used.")
    run_or_exit(*pip, f"torch=={version}")


def interpreter(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def set_up(folder: Path, extras: str, torch: str = TORCH) -> Path:
    """Create or update the virtual environment in `folder`, and return its Python."""
    python = interpreter(folder)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    marker = folder / f"installed-{extras or 'base'}"
    if marker.exists() and marker.read_text() == digest:
        return python
    print(f"Installing into {folder}; the first time takes a few minutes.", flush=True)
    if not python.exists() or not succeeds(python, "-m", "pip", "--version", quiet=True):
        run_or_exit(sys.executable, "-m", "venv", folder)
    pip: list[object] = [python, "-m", "pip", "install", "--quiet"]
    if not succeeds(python, "-m", "pip", "show", "torch", quiet=True):
        install_torch(pip, torch)
    run_or_exit(*pip, "--editable", f".[{extras}]" if extras else ".")
    marker.write_text(digest)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["demo", "test", "install"])
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv")
    torch_help = "the release of torch for a new environment, or `oldest`"
    parser.add_argument("--torch", default=TORCH, metavar="VERSION", help=torch_help)
    args, rest = parser.parse_known_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Pretrainer needs Python 3.11 or newer.")
    torch = oldest_torch() if args.torch == "oldest" else args.torch
    python = set_up(args.venv.absolute(), "" if args.task == "demo" else "dev", torch)
    if args.task == "demo":
        run_or_exit(python, "-m", "pretrainer", "train", "demo", *rest)
        print("\nA sample:\n", flush=True)
        sampling = ["--temperature", "0.7", "--top-k", "40"]
        run_or_exit(python, "-m", "pretrainer", "generate", "runs/demo", "A function", *sampling)
    elif args.task == "test":
        workers = min(5, 1 + (os.cpu_count() or 1))  # one spare, since some tests mostly wait
        run_or_exit(python, "-m", "pytest", f"--numprocesses={workers}", "--dist=worksteal", *rest)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
