"""What a weight of one of our heads is for, which its name says."""

import re
from typing import NamedTuple

_NAME = re.compile(r"heads\.(\w+)\.(?:tasks\.\d+\.)?(\w+)(?:\.(.+))?")
_PARTS = {"dense": "pooler", "transform": "transform"}
_PARTS |= dict.fromkeys(("output", "transitions", "weight", "bias"), "scorer")


class HeadWeight(NamedTuple):
    """All three are empty for a weight outside the heads."""

    head: str = ""
    part: str = ""  # a scorer has a row for each answer; a pooler or a transform comes before it
    key: str = ""  # its name within its layer, if it has one

    @classmethod
    def named(cls, name: str) -> "HeadWeight":
        found = _NAME.fullmatch(name)
        return cls(found[1], _PARTS.get(found[2], ""), found[3] or "") if found else cls()
