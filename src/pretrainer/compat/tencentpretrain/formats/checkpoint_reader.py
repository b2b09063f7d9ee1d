"""The tensors of a checkpoint in any of its forms, under the names that it has today."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pretrainer.checkpoint.tensors import StoredTensors
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.model_io.pickled import Unpickled, plain

_INDEXES = ("tencentpretrain_model.bin.index.json", "model.safetensors.index.json")
_OLDER = {
    r"^module[./]": "",
    r"^target\.decoder\.": "decoder.",
    r"^target\.embedding\.": "tgt_embedding.",
    r"^embedding\.dual\.": "embedding.",
    r"\.word_embedding\.": ".word.embedding.",
    r"\.position_embedding\.": ".pos.embedding.",
    r"\.segment_embedding\.": ".seg.embedding.",
    r"\.sinusoidalpos\.pe$": ".pe",
    r"^target\.(mlm_)?(linear_[12]|layer_norm)\.": r"target.mlm.\2.",
    r"^target\.(sp|nsp|sop)_(linear_[12])\.": r"target.sp.\2.",
    r"^target\.output_layer\.": "target.lm.output_layer.",
}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def _of_file(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        safe = file.read(10)[8:] == b'{"'
    if safe:
        stored = StoredTensors([path])
        return {key: Entry(stored.shape(key), partial(stored.__getitem__, key)) for key in stored}
    content = plain((pickled := Unpickled(path)).value)
    content = content.get("module") or content if isinstance(content, dict) else {}
    return {
        str(key): Entry(tuple(x["shape"]), partial(pickled.tensor, x["$tensor"]))
        for key, x in content.items()
        if isinstance(x, dict) and "$tensor" in x
    }


def files_of(path: Path) -> list[Path]:
    """Return a file, the blocks of a folder, or the file with a DeepSpeed checkpoint's weights."""
    if not path.is_dir():
        return [path]
    for index in (path / name for name in _INDEXES if (path / name).is_file()):
        if not isinstance(homes := read_json(index).get("weight_map"), dict):
            raise UserError(f"{index} has no weight_map. Restore the file.")
        return [path / Path(str(name)).name for name in sorted(set(map(str, homes.values())))]
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if (path / "latest").is_file():
        path /= Path((path / "latest").read_text(errors="replace").strip()).name
    if not (found := sorted(path.glob("*model_states.pt"))):
        raise UserError(
            f"{path} has neither {_INDEXES[0]} nor a checkpoint of DeepSpeed. Name a .bin file."
        )
    if len(found) > 1 or found[0].name.startswith("zero"):
        raise UserError(
            f"{path} has the weights in pieces, one for each rank. Join them first: with its "
            "zero_to_fp32.py after ZeRO 3, or else with TencentPretrain's convert_llama_from_* "
            "scripts."
        )
    return found


def _today(name: str) -> str:
    for old, new in _OLDER.items():
        name = re.sub(old, new, name)
    return name


def _with_adapter(weight: Entry, down: Entry, up: Entry, alpha: float) -> Tensor:
    return weight.read().float() + alpha / down.shape[0] * up.read().float() @ down.read().float()


class State(Mapping[str, Tensor]):
    """Only the list of tensors is read at first, and then one at a time."""

    def __init__(self, name: str, flag: str) -> None:
        self.name, self._entries = name, dict[str, Entry]()
        for path in files_of(user_path(name)):
            if not path.is_file():
                raise UserError(f"{flag}: {path} does not exist. Check the path.")
            self._entries |= {_today(key): entry for key, entry in _of_file(path).items()}
        if not self._entries:
            raise UserError(f"{flag}: {name} holds no weights. See `pretrainer inspect`.")
        self.compared: set[str] = set()

    def merge(self, adapters: "State", alpha: float) -> None:
        """Add LoRA's weights, which may be among these, to the layers that they adapt."""
        layers = [key.removesuffix(".lora_A") for key in adapters if key.endswith(".lora_A")]
        if adapters is not self and not layers:
            raise UserError(f"{adapters.name} holds no weights of LoRA. Name the file that does.")
        for layer in layers:
            down, up = (adapters._entries.pop(f"{layer}.lora_{x}", None) for x in "AB")
            weight = self._entries.get(f"{layer}.weight")
            if not (weight and down and up and weight.shape == (up.shape[0], down.shape[-1])):
                raise UserError(
                    f"{adapters.name} adapts {layer}, which {self.name} lacks in that shape. "
                    "Name the model that it was trained on, and the adapters apart from it."
                )
            self._entries[f"{layer}.weight"] = Entry(
                weight.shape, partial(_with_adapter, weight, down, up, alpha)
            )
        if layers:
            notice(f"Merging {len(layers)} adapters of {adapters.name}, at --lora_alpha {alpha:g}.")

    def shape(self, key: str) -> tuple[int, ...]:
        return self._entries[key].shape

    def has(self, prefix: str | tuple[str, ...]) -> bool:
        return any(key.startswith(prefix) for key in self._entries)

    def same(self, key: str, other: str) -> bool:
        """Say whether two tensors are equal, so that the second needs no place of its own."""
        both = key in self and other in self and self.shape(key) == self.shape(other)
        if equal := both and torch.equal(self[key], self[other]):
            self.compared.add(other)
        return equal

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Tensor:
        return self._entries[key].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
