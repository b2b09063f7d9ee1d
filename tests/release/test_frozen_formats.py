"""Files that a release stored still open in every later release.

scripts/freeze_formats.py creates the samples in tests/frozen.
"""

import ast
import importlib
import json
import re
import shlex
import shutil
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import pytest

import pretrainer
from pretrainer.core.config import flatten
from pretrainer.core.errors import UserError
from pretrainer.data.media.index import MediaIndex

from freeze_formats import FROZEN, PREPARED, RUNS, logits, mend_checksums, outcome
from support import refused

RELEASES = {
    path.parent.name: json.loads(path.read_text()) for path in FROZEN.glob("*/expected.json")
}
NEWEST = max(RELEASES, key=lambda name: list(map(int, re.findall(r"\d+", name))))
GROUPS = [(name, group) for name in sorted(RELEASES) for group in RELEASES[name]["commands"]]
# Measurements, indexes, results of tasks and records of the cache's use, which can be made again.
DISPOSABLE = {
    *("machine", "index", "digests", "parts", "token-scan", "token-index", "curation-task"),
    *("cache-entry", "cache-run"),
}


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    def enter(release, with_cache=False):
        folder = shutil.copytree(FROZEN / release, tmp_path / "moved here")
        monkeypatch.chdir(folder)
        if with_cache:
            monkeypatch.setenv("PRETRAINER_CACHE", str(folder / "cache"))

    return enter


def leaves(value):
    """Flatten lists as well, since `approx` takes nothing nested."""

    def keyed(inner):
        pairs = dict(enumerate(inner)) if isinstance(inner, list) else inner
        return {str(k): keyed(x) for k, x in pairs.items()} if isinstance(pairs, dict) else inner

    return flatten(keyed(value))


def assert_still_has(actual, stored):
    actual, stored = leaves(actual), leaves(stored)
    rounded = {k: pytest.approx(x, 1e-4, 1e-5) for k, x in stored.items() if isinstance(x, float)}
    assert {key: actual.get(key) for key in stored} == stored | rounded


def with_upgrade_steps(line, release):
    """Add the keys that the changelog names to a command that has no stored run to give them."""
    line = line.replace("preview objective=mlm", "preview objective=mlm objective.mask_rate=0.15")
    starts = r"^(preview|train converted)"
    return re.sub(starts, r"\1 data.version=1", line) if release == "0.1.0" else line


@pytest.mark.integration
@pytest.mark.parametrize(("release", "group"), GROUPS)
def test_commands_on_the_samples_give_their_recorded_results(copy_of, release, group):
    copy_of(release, with_cache=group == "prepared")
    prepared = set(Path("cache").glob("*/*/manifest.json"))
    for line, stored in RELEASES[release]["commands"][group].items():
        assert_still_has(outcome(with_upgrade_steps(line, release), list(stored)), stored)
    if group == "prepared":
        again = set(Path("cache").glob("*/*/manifest.json")) - prepared
        # A media index is keyed by the location of its files, so a moved copy builds a new one.
        assert [path for path in again if path.parts[1] != "media"] == []


@pytest.mark.parametrize("release", sorted(RELEASES))
def test_stored_models_give_their_logits_in_transformers(copy_of, release):
    copy_of(release)
    stored = RELEASES[release]["logits"]
    assert stored["adapter"] != pytest.approx(stored["llama"], abs=1e-3)
    assert_still_has({name: logits(name) for name in stored}, stored)


@pytest.mark.parametrize("release", sorted(RELEASES))
def test_a_stored_media_index_holds_its_audio(release):
    (folder,) = (FROZEN / release / "cache" / "media").iterdir()
    index = MediaIndex(folder)
    with tarfile.open(FROZEN / release / "sources" / "tones.tar") as archive:
        files = [archive.extractfile(entry).read() for entry in archive]
    held = [x for item, text, _ in index.rows() for x in (index.data(item), text.encode())]
    assert held == files


@cache
def current_versions():
    """Return the kind and the version of every format that the source reads or writes."""
    root, versions = Path(pretrainer.__file__).parent, {}
    for path in root.rglob("*.py"):
        if "_versioned(" not in (text := path.read_text(encoding="utf-8")) or path.name in (
            "files.py",
            "task_files.py",
        ):
            continue
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for call in (x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Call)):
            name = getattr(call.func, "id", None)
            if first := {"read_versioned": 1, "write_versioned": 1, "parse_versioned": 2}.get(name):
                names = vars(importlib.import_module(module))
                kind, version = (eval(ast.unparse(x), names) for x in call.args[first : first + 2])
                assert versions.setdefault(kind, version) == version, f"{path}: {kind}"
    return versions


def versioned_files(folder):
    """Yield the path, format name and content of each versioned file in `folder`."""
    texts = {path: path.read_bytes() for path in folder.rglob("*.json")}
    for path in folder.rglob("dataset.pt"):
        with zipfile.ZipFile(path) as archive:
            texts[path] = archive.read("dataset.json")
    for path, text in texts.items():
        if str((content := json.loads(text)).get("format")).startswith("pretrainer-"):
            yield path, content["format"].removeprefix("pretrainer-"), content


def test_the_current_version_of_every_format_has_a_sample():
    stored = {(kind, content["version"]) for _, kind, content in versioned_files(FROZEN)}
    assert {kind for kind, _ in stored} <= current_versions().keys(), "A format lost its reader."
    missing = [x for x in current_versions().items() if x not in stored and x[0] not in DISPOSABLE]
    assert not missing, (
        "Later versions must open what this one stores. Have scripts/freeze_formats.py make a "
        "sample of each of these, and run it."
    )


def test_the_manual_lists_every_format_with_its_version(request):
    manual = (request.config.rootpath / "docs/reference/formats.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `pretrainer-([\w-]+)` \| (\d+) \|", manual, re.MULTILINE)
    assert {kind: int(version) for kind, version in listed} == current_versions()


def first_command(group):
    return next(iter(RELEASES[NEWEST]["commands"][group]))


OPENED_BY = {
    "run": RUNS["run"],
    "checkpoint": RUNS["run"],
    "state": "export run/checkpoints/step-3 out",
    "model": "generate llama The",
    "architecture": "generate lstm The",
    "search": "predict folds --data sources/reviews.tsv",
    "scaling-law": "plan --fit ladder",
    "codebook": "eval beit --data sources/pictures.tar",
    "pickle": first_command("converted"),
    "tencentpretrain-dataset": first_command("dataset"),
    "curation": "prepare data.train=curated",
    "quality-classifier": "curate data.train=sources/story.txt curate.classifier=curated out=out",
    "corpus": "prepare data.train=saved",
    "tokens": f"prepare {PREPARED[0]}",
    "task": f"prepare {PREPARED[2]}",
    "media-records": f"prepare {PREPARED[3]}",
    "derived": f"prepare {PREPARED[3]}",
}


def set_future_version(kind):
    for path, stored_kind, content in list(versioned_files(Path())):
        text = json.dumps(content | {"version": 99})
        if stored_kind == kind and path.suffix == ".pt":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("dataset.json", text)
        elif stored_kind == kind:
            path.write_text(text)
    mend_checksums(Path())


@pytest.mark.parametrize("kind", OPENED_BY)
def test_a_newer_version_is_refused_and_left_alone(copy_of, kind):
    copy_of(NEWEST, with_cache=OPENED_BY[kind].startswith("prepare"))
    set_future_version(kind)
    before = {path: content for path, _, content in versioned_files(Path())}
    message = refused(*shlex.split(OPENED_BY[kind]))
    assert "format version 99" in message and "Upgrade Pretrainer" in message
    assert before.items() <= {path: content for path, _, content in versioned_files(Path())}.items()


def test_a_newer_media_index_is_refused(copy_of):
    copy_of(NEWEST)
    set_future_version("media")
    with pytest.raises(UserError, match="format version 99"):
        MediaIndex(next(Path("cache/media").iterdir()))
