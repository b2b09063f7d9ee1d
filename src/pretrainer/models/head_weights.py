"""Parses the name of a parameter in a native model's output head."""

import re
from typing import NamedTuple

_NAME = re.compile(r"heads\.(\w+)\.(?:tasks\.\d+\.)?(\w+)(?:\.(.+))?")
_PARTS = {"dense": "pooler", "transform": "transform"}
_PARTS |= dict.fromkeys(("output", "transitions", "weight", "bias"), "scorer")


class HeadWeight(NamedTuple):
    """The parts of a parameter's name. All three are empty for a parameter outside the heads."""

    head: str = ""
    part: str = ""  # `scorer` gives the logits; a `pooler` or a `transform` comes before it
    key: str = ""  # the name within that part, such as `weight`, if there is one

    @classmethod
    def from_name(cls, name: str) -> "HeadWeight":
        match = _NAME.fullmatch(name)
        return cls(match[1], _PARTS.get(match[2], ""), match[3] or "") if match else cls()
