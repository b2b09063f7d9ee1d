"""Reads a TencentPretrain checkpoint: one file, a folder of blocks, or a DeepSpeed folder."""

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
from pretrainer.model_io.pickled import Unpickled, untag

_INDEXES = ("tencentpretrain_model.bin.index.json", "model.safetensors.index.json")
# Patterns that turn the tensor names of older TencentPretrain versions into the current ones.
_LEGACY_NAMES = {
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


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def _list_tensors(path: Path) -> dict[str, _Entry]:
    with path.open("rb") as file:
        is_safetensors = file.read(10)[8:] == b'{"'
    if is_safetensors:
        stored = StoredTensors([path])
        return {key: _Entry(stored.shape(key), partial(stored.__getitem__, key)) for key in stored}
    pickled = Unpickled(path)
    content = untag(pickled.value)
    if not isinstance(content, dict):
        return {}
    return {
        str(key): _Entry(tuple(value["shape"]), partial(pickled.tensor, value["$tensor"]))
        for key, value in (content.get("module") or content).items()  # DeepSpeed uses `module`
        if isinstance(value, dict) and "$tensor" in value
    }


def weight_files(path: Path) -> list[Path]:
    """Return the files that hold the weights of the checkpoint at `path`."""
    if not path.is_dir():
        return [path]
    for index in (path / name for name in _INDEXES):
        if index.is_file():
            weight_map = read_json(index).get("weight_map")
            if not isinstance(weight_map, dict):
                raise UserError(f"{index} has no weight_map. Restore the file.")
            return [path / Path(name).name for name in sorted(set(map(str, weight_map.values())))]
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if (path / "latest").is_file():
        path /= Path((path / "latest").read_text(errors="replace").strip()).name
    if not (files := sorted(path.glob("*model_states.pt"))):
        raise UserError(
            f"{path} has neither {_INDEXES[0]} nor a DeepSpeed checkpoint. Name a .bin file."
        )
    if len(files) > 1 or files[0].name.startswith("zero"):
        raise UserError(
            f"{path} has weights that are sharded by rank. Join them first, with DeepSpeed's "
            "zero_to_fp32.py after ZeRO 3, or else with TencentPretrain's convert_llama_from_* "
            "scripts."
        )
    return files


def _current_name(name: str) -> str:
    for old, new in _LEGACY_NAMES.items():
        name = re.sub(old, new, name)
    return name


def _add_adapter(weight: _Entry, down: _Entry, up: _Entry, alpha: float) -> Tensor:
    return weight.read().float() + alpha / down.shape[0] * up.read().float() @ down.read().float()


class StateDict(Mapping[str, Tensor]):
    """A checkpoint's tensors under TencentPretrain's current names, each read when it is needed."""

    def __init__(self, name: str, flag: str) -> None:
        self.name = name
        self.duplicates: set[str] = set()  # see `is_tied`
        self._entries: dict[str, _Entry] = {}
        for path in weight_files(user_path(name)):
            if not path.is_file():
                raise UserError(f"{flag}: {path} does not exist. Check the path.")
            self._entries |= {_current_name(key): x for key, x in _list_tensors(path).items()}
        if not self._entries:
            raise UserError(f"{flag}: {name} holds no weights. See `pretrainer inspect`.")

    def merge_lora(self, adapters: "StateDict", alpha: float) -> None:
        """Merge the LoRA weights in `adapters`, which may be this state dict, into their layers."""
        layers = [key.removesuffix(".lora_A") for key in adapters if key.endswith(".lora_A")]
        if adapters is not self and not layers:
            raise UserError(f"{adapters.name} holds no LoRA weights. Name the file that does.")
        for layer in layers:
            down, up = (adapters._entries.pop(f"{layer}.lora_{x}", None) for x in "AB")
            weight = self._entries.get(f"{layer}.weight")
            if not (weight and down and up and weight.shape == (up.shape[0], down.shape[-1])):
                raise UserError(
                    f"{adapters.name} adapts {layer}, which {self.name} lacks in that shape. "
                    "Name the base model, and give the adapters as --lora_pretrained_model_path."
                )
            read = partial(_add_adapter, weight, down, up, alpha)
            self._entries[f"{layer}.weight"] = _Entry(weight.shape, read)
        if layers:
            notice(f"Merging {len(layers)} adapters of {adapters.name}, at --lora_alpha {alpha:g}.")

    def shape(self, key: str) -> tuple[int, ...]:
        return self._entries[key].shape

    def num_rows(self, key: str) -> int:
        """Return the size of a tensor's first dimension, or 0 if there is no such tensor."""
        return self.shape(key)[0] if key in self else 0

    def has_prefix(self, prefix: str | tuple[str, ...]) -> bool:
        return any(key.startswith(prefix) for key in self._entries)

    def is_tied(self, key: str, other: str) -> bool:
        """Return whether two tensors are equal. If so, note that `other` needs no import."""
        comparable = key in self and other in self and self.shape(key) == self.shape(other)
        equal = comparable and torch.equal(self[key], self[other])
        if equal:
            self.duplicates.add(other)
        return equal

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Tensor:
        return self._entries[key].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
