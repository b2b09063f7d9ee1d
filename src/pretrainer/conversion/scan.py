"""Identifying all the files of a checkpoint, and checking its shards against their indexes."""

import posixpath
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pretrainer.conversion import shard_index
from pretrainer.conversion.file_info import FileInfo, read_file_info
from pretrainer.conversion.sources import Origin
from pretrainer.core.errors import UserError
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import Unreadable

MAX_CONCURRENT_REQUESTS = 8


@dataclass(frozen=True)
class Scan:
    """What each file of an origin is, and the shard indexes among the files."""

    origin: Origin
    file_infos: dict[str, FileInfo]
    indexes: dict[str, shard_index.Index]

    @property
    def failed(self) -> list[str]:
        return [name for name, info in self.file_infos.items() if info.error]

    def error_message(self) -> str | None:
        """Return a message about the unreadable files, or None if there are none."""
        failed = self.failed
        if not failed:
            return None
        others = ", ".join(failed[1:4])
        if len(failed) > 4:
            others += f" and {len(failed) - 4} more"
        also = f" Also unreadable: {others}." if others else ""
        return f"{self.origin.display_path(failed[0])}: {self.file_infos[failed[0]].error}{also}"

    def require_readable(self, advice: str = "") -> None:
        if message := self.error_message():
            raise UserError(f"{message} {advice}".rstrip())


def _read_indexes(origin: Origin) -> tuple[dict[str, shard_index.Index], dict[str, FileInfo]]:
    """Return the shard indexes that could be read, and an error for each one that could not."""
    indexes, broken = {}, {}
    files = {} if origin.kind == "file" else origin.files
    for name, source in files.items():
        if shard_index.INDEX.search(name) and isinstance(source, Source):
            try:
                indexes[name] = shard_index.read_index(name, source)
            except Unreadable as error:
                broken[name] = FileInfo("index", source, error=str(error))
    return indexes, broken


def _drop_stale_indexes(origin: Origin, indexes: dict[str, shard_index.Index]) -> None:
    """Leave out an index that has none of its shards, if its folder has other weights.

    Downloading only one format of the weights still fetches the other format's index.
    """
    for name, index in list(indexes.items()):
        siblings = (file for file in origin.files if posixpath.dirname(file) == index.folder)
        has_weights = any(map(shard_index.WEIGHTS.search, siblings))
        if has_weights and origin.files.keys().isdisjoint(index.shards):
            del indexes[name], origin.files[name]
            origin.left_out.append(name)


def scan_files(origin: Origin) -> Scan:
    """Identify every file of `origin`, and report missing shards and indexes that are wrong."""
    indexes, broken = _read_indexes(origin)
    _drop_stale_indexes(origin, indexes)
    index_of = {shard: name for name, index in indexes.items() for shard in index.shards}

    def read_info(name: str) -> FileInfo:
        return read_file_info(name, origin.files[name], origin.kind == "file" or name in index_of)

    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS if origin.kind == "hub" else 1) as pool:
        map_files = pool.map if origin.kind == "hub" else map  # threads cannot be interrupted
        infos = dict(zip(origin.files, map_files(read_info, origin.files), strict=True))
    infos |= {name: info for name, info in broken.items() if infos[name].format == "other"}
    for shard, name in index_of.items():
        infos.setdefault(shard, shard_index.missing(f"{name} lists it"))
    if origin.kind != "file":
        for shard in shard_index.missing_shards(origin.files):
            infos.setdefault(shard, shard_index.missing("the names of the other shards count it"))
    for name, index in indexes.items():
        if error := shard_index.find_mismatch(index, infos):
            infos[name] = FileInfo("index", infos[name].source, error=error)
    return Scan(origin, dict(sorted(infos.items())), indexes)
