"""Reads another tool's pickle without executing it, or the files that `convert` made from it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.conversion.file_info import read_file_info
from pretrainer.conversion.output_plan import VERSION
from pretrainer.conversion.sources import open_source
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_versioned
from pretrainer.model_io.weight_reader import read_pickled_tensor

if TYPE_CHECKING:
    from torch import Tensor


def untag(value: Any) -> Any:
    """Convert a pickle's tagged tree to plain values.

    An enum becomes its value, and an object its fields. References to tensors stay as they are.
    """
    if isinstance(value, list):
        return list(map(untag, value))
    if not isinstance(value, dict) or "$tensor" in value:
        return value
    if "$object" in value:
        return untag(value.get("state") or next(iter(value.get("args", ())), None))
    if "$tuple" in value:
        return untag(value["$tuple"])
    pairs = value.get("$dict", value.items())
    return {key: untag(item) for key, item in pairs if isinstance(key, str | int)}


class Unpickled:
    """The values and tensors of the pickle at `path`, or of its converted copy beside it.

    `value` is None if neither exists.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree = None
        self.extras = {}
        if path.is_file():
            finding = read_file_info(path.name, open_source(path), expected=True)
            if finding.error or not finding.pickled or not finding.pickled.tree:
                raise UserError(f"{path}: {finding.error or 'it is not a pickle. Restore it.'}")
            self.tree = finding.pickled.tree
            self.value: Any = self.tree.value
        elif (converted := path.with_suffix(".json")).is_file():
            self.extras = read_versioned(converted, "pickle", VERSION)
            self.value = self.extras["value"]
        else:
            self.value = None

    def tensor(self, key: str) -> "Tensor":
        """Read the tensor that `value` refers to as `{"$tensor": key}`."""
        if self.tree:
            return read_pickled_tensor(self.tree.tensors[key], str(self.path))
        from pretrainer.checkpoint.tensors import StoredTensors

        return StoredTensors([self.path.with_suffix(".safetensors")])[key]
