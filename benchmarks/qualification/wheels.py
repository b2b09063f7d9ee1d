"""Pack the wheels that an offline node lacks, and install them there."""

import json
import platform
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from email.parser import BytesParser
from pathlib import Path
from typing import Any, NamedTuple

from qualification.environment import ROOT, describe_source

FOLDER = ROOT / ".wheels"
MANIFEST = "target.json"
USUALLY_INSTALLED = Path(__file__).with_name("installed.txt")
EXTRAS = ("audio", "fp8", "images", "metrics")  # all of which the GPU tests use
TOOLS = ("accelerate", "pytest")  # for the Trainer and the tests
TORCHTITAN = "0.2.2"  # the newest release that runs on PyTorch 2.11
# The peers, the most valuable first. One that cannot be packed is left out.
PEERS = (f"torchtitan=={TORCHTITAN}", "liger-kernel", "cut-cross-entropy")
# torchtitan's other requirements serve its own data loader, its logging and other models.
NEEDED_OF = {"torchtitan": ("torchdata", "tyro")}
PURE_PYTHON = ("torchao",)  # float8 training uses none of its compiled kernels
NEWEST_GLIBC = 28  # manylinux_2_28 is what PyTorch's own wheels need


class Target(NamedTuple):
    python: str  # such as "3.12"
    machine: str  # such as "x86_64"


class CannotPack(Exception):
    """A requirement cannot be downloaded, contradicts another, or is too large."""


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read_names(listing: Path) -> set[str]:
    """Return the package names in a file of one package a line, with or without its version."""
    names = re.findall(r"^[A-Za-z0-9][\w.-]*", listing.read_text(encoding="utf-8"), re.MULTILINE)
    return {canonical(name) for name in names}


def _project_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [*project["dependencies"], *TOOLS]
    for extra in EXTRAS:
        requirements += project["optional-dependencies"][extra]
    return requirements


def _download(requirement: str, folder: Path, python: str, machine: str) -> Path:
    """Download the wheel of one requirement, without its dependencies, and return its path."""
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in range(NEWEST_GLIBC, 4, -1)]
    platforms.append(f"manylinux2014_{machine}")
    if requirement.startswith(PURE_PYTHON):
        platforms = ["any"]
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        command = [sys.executable, "-m", "pip", "download", requirement, "--dest", staging]
        command += ["--no-deps", "--only-binary=:all:", "--implementation=cp"]
        command += [f"--python-version={python}", *(f"--platform={tag}" for tag in platforms)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            error = done.stderr.strip().rpartition("\n")[2]
            raise CannotPack(f"pip cannot download {requirement} for Python {python}: {error}")
        (wheel,) = Path(staging).glob("*.whl")
        return wheel.replace(folder / wheel.name)


def _dependencies(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (x for x in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", x))
        return BytesParser().parsebytes(archive.read(name)).get_all("Requires-Dist", [])


def _add(
    wanted: list[str], packed: dict[str, Path], folder: Path, target: Target, installed: set[str]
) -> None:
    """Download `wanted` and what they need into `packed`, beyond it and `installed`.

    pip cannot be told what another machine has already, so this follows the dependencies itself.
    """
    from packaging.requirements import Requirement

    markers = {
        "python_version": target.python,
        "python_full_version": f"{target.python}.0",
        "platform_machine": target.machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
        "os_name": "posix",
        "extra": "",
    }
    while wanted:
        requirement = Requirement(wanted.pop(0))
        name = canonical(requirement.name)
        if name in installed or (requirement.marker and not requirement.marker.evaluate(markers)):
            continue
        if name not in packed:
            packed[name] = _download(f"{name}{requirement.specifier}", folder, *target)
            print(packed[name].name, flush=True)
            wanted += NEEDED_OF.get(name) or _dependencies(packed[name])
        elif packed[name].name.split("-")[1] not in requirement.specifier:
            raise CannotPack(
                f"{packed[name].name} was packed, but another package needs {requirement}."
            )


def pack(folder: Path, target: Target, installed: set[str], max_bytes: float) -> None:
    """Download what Pretrainer and its GPU tests need, and the peers that fit in `max_bytes`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in read_manifest(folder).get("wheels", []):
        (folder / name).unlink(missing_ok=True)
    (folder / MANIFEST).unlink(missing_ok=True)

    packed: dict[str, Path] = {}
    _add(_project_requirements(), packed, folder, target, installed)
    for peer in PEERS:
        before = set(packed)
        try:
            _add([peer], packed, folder, target, installed)
            if packed_bytes(folder) > max_bytes:
                raise CannotPack("It does not fit.")
        except CannotPack as error:
            print(f"{peer} is left out, so its cases will not run. {error}", flush=True)
            for name in packed.keys() - before:
                packed.pop(name).unlink()

    manifest = target._asdict() | {"wheels": [path.name for path in packed.values()]}
    manifest |= describe_source({})
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return what `pack` recorded in `folder`, or nothing if it has not run."""
    path = folder / MANIFEST
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def packed_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def install(folder: Path, destination: Path) -> list[Path]:
    """Unpack the packed wheels into `destination`, and return the entries for PYTHONPATH.

    A wheel is a zip file that can be imported once unpacked, so the node needs no pip.
    """
    manifest = read_manifest(folder)
    if not manifest:
        return []
    here = f"{sys.version_info.major}.{sys.version_info.minor}", platform.machine()
    if sys.platform != "linux" or here != (manifest["python"], manifest["machine"]):
        print(
            f"The wheels in {folder} are for Python {manifest['python']} on Linux "
            f"{manifest['machine']}, so only the installed packages are used.",
            flush=True,
        )
        return []
    for name in manifest["wheels"]:
        with zipfile.ZipFile(folder / name) as archive:
            archive.extractall(destination)
    return [destination, *destination.glob("*.data/purelib"), *destination.glob("*.data/platlib")]
