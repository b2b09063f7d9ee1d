"""Reading and checking the index of sharded weights, such as model.safetensors.index.json."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pretrainer.conversion.file_info import FileInfo
from pretrainer.conversion.sources import is_inside_folder
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import Unreadable, quoted

INDEX = re.compile(r"\.(bin|safetensors)\.index(\.\w+)?\.json$")
WEIGHTS = re.compile(r"(^|/)(pytorch_)?model[^/]*\.(bin|safetensors)$")
_NUMBERED = re.compile(r"(.*[-_])(\d{5})(-of-(\d{5})\.(?:bin|safetensors))")
_MAX_JSON_BYTES = 2**27


@dataclass(frozen=True)
class Index:
    """A parsed shard index, and the folder to which its file names are relative."""

    folder: str
    content: dict[str, Any]

    @property
    def tensor_files(self) -> dict[str, str]:
        """The path of each tensor's shard, by the tensor's name."""
        weight_map = self.content["weight_map"]
        return {key: posixpath.join(self.folder, shard) for key, shard in weight_map.items()}

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.tensor_files.values()))


def read_json_object(source: Source) -> dict[str, Any]:
    try:
        content = json.loads(source.read_up_to(0, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise Unreadable(
            f"it is not valid JSON ({error})", "Correct it, or fetch it again."
        ) from None
    return content if isinstance(content, dict) else {}


def read_index(name: str, source: Source) -> Index:
    content = read_json_object(source)
    if not isinstance(content.get("weight_map"), dict) or not content["weight_map"]:
        raise Unreadable("it is not a JSON object with a weight_map")
    for shard in content["weight_map"].values():
        if not is_inside_folder(shard):
            raise Unreadable(
                f"it names {quoted(str(shard))}, which is not a file inside its folder",
                "Correct it, or fetch it again.",
            )
    return Index(posixpath.dirname(name), content)


def missing(why: str) -> FileInfo:
    return FileInfo("missing", error=f"it is missing, though {why}. Fetch it.")


def missing_shards(names: Iterable[str]) -> Iterator[str]:
    """Yield the absent shards, up to 20 per set, that names like `x-00002-of-00006.bin` imply."""
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    groups: dict[tuple[str, str, int], set[int]] = {}
    for match in matches:
        groups.setdefault((match[1], match[3], int(match[4])), set()).add(int(match[2]))
    for (start, end, count), seen in groups.items():
        numbers = range(count) if 0 in seen else range(1, count + 1)
        absent = [number for number in numbers if number not in seen]
        yield from (f"{start}{number:05}{end}" for number in absent[:20])


def find_mismatch(index: Index, infos: Mapping[str, FileInfo]) -> str | None:
    """Describe how an index contradicts its readable shards, or return None if it does not."""
    file_of: dict[str, str] = {}
    readable = {name for name in index.shards if name in infos and not infos[name].error}
    fix = "Fetch the index and its shards from one and the same model."
    for name in sorted(readable):
        for key in infos[name].tensors:
            if file_of.setdefault(key, name) != name:
                return f"the tensor {quoted(key)} is in both {file_of[key]} and {name}. {fix}"
    for key, name in index.tensor_files.items():
        if name in readable and file_of.get(key) != name:
            return f"it puts the tensor {quoted(key)} in {name}, which lacks it. {fix}"
    return None
