"""Another tool's pickle, read without running it, or as `convert` wrote it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.conversion.file_info import examine
from pretrainer.conversion.output_plan import VERSION
from pretrainer.conversion.sources import opened
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_record
from pretrainer.model_io.weight_reader import pickled_tensor

if TYPE_CHECKING:
    from torch import Tensor


def plain(value: Any) -> Any:
    """Take the tags off a pickle's tree: an enum becomes its value, and an object its fields."""
    if isinstance(value, list):
        return list(map(plain, value))
    if not isinstance(value, dict) or "$tensor" in value:
        return value
    if "$object" in value:
        return plain(value.get("state") or next(iter(value.get("args", ())), None))
    if "$tuple" in value:
        return plain(value["$tuple"])
    pairs = value.get("$dict", value.items())
    return {key: plain(item) for key, item in pairs if isinstance(key, str | int)}


class Unpickled:
    """One pickle's tree of values, and its tensors."""

    def __init__(self, path: Path) -> None:
        self.path, self.tree, self.extras = path, None, {}
        if path.is_file():
            finding = examine(path.name, opened(path), expected=True)
            if finding.error or not finding.pickled or not finding.pickled.tree:
                raise UserError(f"{path}: {finding.error or 'it is not a pickle. Restore it.'}")
            self.tree = finding.pickled.tree
            self.value: Any = self.tree.value
        elif (converted := path.with_suffix(".json")).is_file():
            self.extras = read_record(converted, "pickle", VERSION)
            self.value = self.extras["value"]
        else:
            self.value = None

    def tensor(self, key: str) -> "Tensor":
        if self.tree:
            return pickled_tensor(self.tree.tensors[key], str(self.path))
        from pretrainer.checkpoint.tensors import StoredTensors

        return StoredTensors([self.path.with_suffix(".safetensors")])[key]
