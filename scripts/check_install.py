"""Build the committed package, and use it in a fresh environment outside the checkout.

It needs only Python and git, takes a few minutes, and downloads the dependencies.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from bootstrap import ROOT, install_torch, interpreter

TINY = "model.layers=1 model.width=32 data.seq_len=32 train.batch_size=4 train.steps=4"
DOCS = "data.train=builtin://python-docs"
CHINESE = "preview objective=mlm objective.whole_word_masking=true data.train=chinese.txt"
# Without its extra installed, each command must fail with a message that names the extra.
NEEDS_EXTRA = [
    ("audio", "train objective=s2t data.train=sounds.tsv out=refused"),
    ("chinese", CHINESE),
    ("curate", "curate data.train=chinese.txt out=refused"),
    ("datasets", "prepare data.train=hf://owner/name"),
    ("eval", "eval run --task lm-eval task.tasks=any"),
    ("fp8", f"train {DOCS} out=refused train.fp8=true"),
    ("images", "train objective=vit data.train=pictures out=refused"),
    ("images", "preview objective=clip data.train=pictures.tsv"),
    (
        "metrics",
        f"finetune text2text data.train=pairs.tsv out=refused {TINY} validation.metric=bleu",
    ),
    ("ray", f"prepare {DOCS} engine.ray=auto"),
    ("s3", f"train {DOCS} out=s3://bucket/run"),
    ("s3", "prepare data.train=s3://bucket/corpus.txt"),
    ("tensorboard", f"train {DOCS} out=refused log.tensorboard=true"),
    ("wandb", f"train {DOCS} out=refused log.wandb=project"),
]
# These must be absent, or a command above would go on to contact an online service.
CLIENTS = ("datasets", "lm_eval", "ray", "s3fs", "wandb")
FILES = {
    "chinese.txt": "守塔人点亮了灯。小船都回家了。\n海鸥在墙上睡觉。\n" * 20,
    "pairs.tsv": "text_a\tlabel\n" + "".join(f"boat {n}\tBoot {n}\n" for n in range(40)),
    "sounds.tsv": "a bell\tbell.wav\n",
    "bell.wav": "never decoded",
    "pictures.tsv": "a gull\tpictures/gull/a.png\n",
    "pictures/gull/a.png": "never decoded",
    "pictures/boat/b.png": "never decoded",
}


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"Failed: {problem}")


def run(*argv: object, status: int = 0) -> str:
    """Run a command and return its standard output. It must exit with `status`."""
    line = [str(arg) for arg in argv]
    process = subprocess.run(line, capture_output=True, encoding="utf-8")
    require(process.returncode == status, f"{shlex.join(line)}\n{process.stdout}{process.stderr}")
    return process.stdout


def require_same_files(archive: str, actual: set[str], expected: set[str]) -> None:
    missing, extra = sorted(expected - actual), sorted(actual - expected)
    require(not missing and not extra, f"the {archive} lacks {missing}, and has the extra {extra}")
    print(f"The {archive} holds the {len(actual)} files that it should.", flush=True)


def build(python: Path) -> Path:
    """Build the sdist and from it the wheel, check the files in both, and return the wheel."""
    run("git", "clone", "--quiet", ROOT, "clone")
    tracked = set(run("git", "-C", "clone", "ls-files").splitlines())
    Path("clone/books.txt").write_text("What a user leaves in the checkout stays there.")
    run(python, "-m", "pip", "install", "--target", "tools", "build")
    os.environ["PYTHONPATH"] = os.path.abspath("tools")
    run(python, "-m", "build", "--outdir", "dist", "clone")
    del os.environ["PYTHONPATH"]
    (sdist,), (wheel,) = Path("dist").glob("*.tar.gz"), Path("dist").glob("*.whl")
    with tarfile.open(sdist) as archive:
        actual = {name.partition("/")[2] for name in archive.getnames()}
    expected = {name for name in tracked if not name.startswith(".")}
    require_same_files("sdist", actual - {"PKG-INFO", ".gitignore"}, expected)
    with zipfile.ZipFile(wheel) as archive:
        actual = {f"src/{name}" for name in archive.namelist() if ".dist-info/" not in name}
    require_same_files("wheel", actual, {name for name in tracked if name.startswith("src/")})
    return wheel


def pretrainer(python: Path, line: str, status: int = 0) -> dict:
    argv = [python.with_name("pretrainer"), *shlex.split(line), "--json"]
    return json.loads(run(*argv, status=status))


def check_training(python: Path, out: str) -> None:
    line = f"train demo out={out} {TINY}"
    pretrainer(python, f"{line} train.stop_at=2")
    result = pretrainer(python, line)
    require(result["finished"] and result["resumed_from"] == 2, f"the run gave {result}")
    require(Path(out, "report.html").is_file(), "the run has no report")
    require("text" in pretrainer(python, f"generate {out} 'A function'"), "nothing is generated")
    print("  It trains, resumes, exports and generates.", flush=True)


def check_extras(python: Path) -> None:
    """Check that each missing extra is reported, and that a suggested pip command works."""
    for name in CLIENTS:
        run(python, "-c", f"import {name}", status=1)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    commands = {}
    for extra, line in NEEDS_EXTRA:
        message = pretrainer(python, line, status=2)["error"]
        match = re.search(f"the '{extra}' extra. Run: .* -m pip install (.*)", message)
        require(match and "pretrainer" not in match[1], f"pretrainer {line}\n{message}")
        commands[extra] = shlex.split(match[1])
        print(f"  {message}", flush=True)
    run(python, "-m", "pip", "install", *commands["chinese"])
    require(pretrainer(python, CHINESE)["examples"], "the command did not install its extra")


def check(folder: Path) -> None:
    os.environ.pop("PYTHONPATH", None)
    os.environ |= {"PRETRAINER_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    run(sys.executable, "-m", "venv", folder / "venv")
    python = interpreter(folder / "venv")
    pip: list[object] = [python, "-m", "pip", "install", "--quiet"]
    wheel = build(python)
    install_torch(pip)
    print(f"From {wheel.name}:", flush=True)
    run(*pip, wheel)
    check_training(python, "run")
    check_extras(python)
    print("From a git URL:", flush=True)
    run(python, "-m", "pip", "uninstall", "--yes", "pretrainer")
    run(*pip, f"git+{(folder / 'clone').as_uri()}")
    check_training(python, "from-git")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        try:
            check(Path(temporary))
        finally:
            os.chdir(ROOT)
