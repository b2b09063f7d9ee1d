"""Weights that are split over several files, and the index that lists them."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pretrainer.conversion.file_info import Finding
from pretrainer.conversion.sources import is_inner
from pretrainer.pickles.byte_sources import Source
from pretrainer.pickles.limits import Unreadable, quoted

INDEX = re.compile(r"\.(bin|safetensors)\.index(\.\w+)?\.json$")
WEIGHTS = re.compile(r"(^|/)(pytorch_)?model[^/]*\.(bin|safetensors)$")
_NUMBERED = re.compile(r"(.*[-_])(\d{5})(-of-(\d{5})\.(?:bin|safetensors))")
_LONGEST_INDEX = 2**27


@dataclass(frozen=True)
class Index:
    folder: str
    content: dict[str, Any]

    @property
    def homes(self) -> dict[str, str]:
        """The path of each tensor's file."""
        return {
            key: posixpath.join(self.folder, x) for key, x in self.content["weight_map"].items()
        }

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.homes.values()))


def read_object(source: Source) -> dict[str, Any]:
    try:
        content = json.loads(source.upto(0, _LONGEST_INDEX))
    except (ValueError, RecursionError) as error:
        raise Unreadable(
            f"it is not valid JSON ({error})", "Correct it, or fetch it again."
        ) from None
    return content if isinstance(content, dict) else {}


def read_index(name: str, source: Source) -> Index:
    content = read_object(source)
    if not isinstance(content.get("weight_map"), dict) or not content["weight_map"]:
        raise Unreadable("it is not a JSON object with a weight_map")
    for shard in content["weight_map"].values():
        if not is_inner(shard):
            raise Unreadable(
                f"it names {quoted(str(shard))}, which is not a file inside its folder",
                "Correct it, or fetch it again.",
            )
    return Index(posixpath.dirname(name), content)


def missing(why: str) -> Finding:
    return Finding("missing", error=f"it is missing, though {why}. Fetch it.")


def numbered_siblings(names: Iterable[str]) -> Iterator[str]:
    """Yield the names that a name such as `model-00002-of-00006.bin` implies."""
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    groups: dict[tuple[str, str, int], set[int]] = {}
    for match in matches:
        groups.setdefault((match[1], match[3], int(match[4])), set()).add(int(match[2]))
    for (start, end, count), seen in groups.items():
        numbers = range(count) if 0 in seen else range(1, count + 1)
        absent = [number for number in numbers if number not in seen]
        yield from (f"{start}{number:05}{end}" for number in absent[:20])


def disagreement(index: Index, findings: Mapping[str, Finding]) -> str | None:
    """Say how an index and those of its shards that could be read contradict one another."""
    holders: dict[str, str] = {}
    readable = {name for name in index.shards if name in findings and not findings[name].error}
    fix = "Fetch the index and its shards from one and the same model."
    for name in sorted(readable):
        for key in findings[name].tensors:
            if holders.setdefault(key, name) != name:
                return f"the tensor {quoted(key)} is in both {holders[key]} and {name}. {fix}"
    for key, name in index.homes.items():
        if name in readable and holders.get(key) != name:
            return f"it puts the tensor {quoted(key)} in {name}, which lacks it. {fix}"
    return None
