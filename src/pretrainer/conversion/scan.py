"""All the files of an origin, each examined, and checked against the indexes among them."""

import posixpath
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pretrainer.conversion import shard_index
from pretrainer.conversion.file_info import Finding, examine
from pretrainer.conversion.sources import Origin
from pretrainer.core.errors import UserError
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import Unreadable

REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Survey:
    origin: Origin
    findings: dict[str, Finding]
    indexes: dict[str, shard_index.Index]

    @property
    def failed(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.error]

    def complaint(self) -> str | None:
        if not (failed := self.failed):
            return None
        others = ", ".join(failed[1:4]) + f" and {len(failed) - 4} more" * (len(failed) > 4)
        also = f" Also unreadable: {others}." if others else ""
        return f"{self.origin.place(failed[0])}: {self.findings[failed[0]].error}{also}"

    def require_readable(self, advice: str = "") -> None:
        if complaint := self.complaint():
            raise UserError(f"{complaint} {advice}".rstrip())


def _indexes(origin: Origin) -> tuple[dict[str, shard_index.Index], dict[str, Finding]]:
    indexes, broken = {}, {}
    for name, source in origin.files.items() if origin.kind != "file" else ():
        if shard_index.INDEX.search(name) and isinstance(source, Source):
            try:
                indexes[name] = shard_index.read_index(name, source)
            except Unreadable as error:
                broken[name] = Finding("index", source, error=str(error))
    return indexes, broken


def _drop_leftovers(origin: Origin, indexes: dict[str, shard_index.Index]) -> None:
    """A download that chooses one format of the weights still brings the other's index."""
    for name, index in list(indexes.items()):
        others = (x for x in origin.files if posixpath.dirname(x) == index.folder)
        if origin.files.keys().isdisjoint(index.shards) and any(
            map(shard_index.WEIGHTS.search, others)
        ):
            del indexes[name], origin.files[name]
            origin.left_out.append(name)


def survey(origin: Origin) -> Survey:
    indexes, broken = _indexes(origin)
    _drop_leftovers(origin, indexes)
    listed = {shard: name for name, index in indexes.items() for shard in index.shards}

    def one(name: str) -> Finding:
        return examine(name, origin.files[name], origin.kind == "file" or name in listed)

    with ThreadPoolExecutor(REQUESTS_AT_ONCE if origin.kind == "hub" else 1) as pool:
        each = pool.map if origin.kind == "hub" else map  # a thread would not hear Ctrl-C
        findings = dict(zip(origin.files, each(one, origin.files), strict=True))
    findings |= {name: x for name, x in broken.items() if findings[name].format == "other"}
    for shard, name in listed.items():
        findings.setdefault(shard, shard_index.missing(f"{name} lists it"))
    for shard in shard_index.numbered_siblings(origin.files) if origin.kind != "file" else ():
        findings.setdefault(shard, shard_index.missing("the names of the other shards count it"))
    for name, index in indexes.items():
        if error := shard_index.disagreement(index, findings):
            findings[name] = Finding("index", findings[name].source, error=error)
    return Survey(origin, dict(sorted(findings.items())), indexes)
