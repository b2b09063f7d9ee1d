"""Gives a stored model's weights their native names and forms, with LoRA adapters merged."""

import hashlib
import json
import re
from typing import Any

import numpy as np

from pretrainer.core.errors import UserError
from pretrainer.model_io.gguf.arrays import LazyArray, concatenate
from pretrainer.model_io.gguf.config_keys import require_plain_config
from pretrainer.model_io.gguf.layout import refusal
from pretrainer.model_io.gguf.stored import StoredArrays
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.expert_names import expert_names, name_in_file
from pretrainer.model_io.mapping.hf_config import from_hf_config
from pretrainer.model_io.mapping.weight_names import (
    candidate_names,
    first_match,
    match_names,
    pop_tied_head,
    require_matching_names,
    untied_head_error,
)
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.hf_wrapper.registry import uses_hf_implementation

TOKENS = "embedding.tokens.weight"
_ADAPTERS = (".lora_A", ".lora_B")


class NativeWeights:
    """A model's weights by their native names, such as `encoder.blocks.0.ffn.up.weight`.

    `arch` is the native architecture, even if the model was trained with the `transformers`
    implementation. Take each weight with `get`, and then call `require_all_taken`, so that no
    weight is silently left out.
    """

    def __init__(self, source: PretrainedSource) -> None:
        self.arch, self._place = source.arch, source.name
        self._lora = source.unmerged.finetuning.lora if source.unmerged else None
        self._stored = StoredArrays(source)
        self._keys = {
            key.removeprefix("inner."): key  # as the wrapper of a `transformers` class names it
            for key in self._stored.shapes
            if not (self._lora and key.endswith(_ADAPTERS))
        }
        for key in self._stored.shapes.keys() - self._keys.values():
            if f"{key.rpartition('.')[0]}.weight" not in self._stored.shapes:
                raise refusal(f"the LoRA adapter {key} is on a layer that shares its weight")
        self._untaken: dict[str, str] = {}  # native name -> stored name
        self._arrays: dict[str, LazyArray] = {}
        self._tied_head: str | None = None
        self._hf_names: dict[str, str] = {}  # by native name
        config = source.hf_config
        if wrapped := source.arch.hf_model:
            config = config or json.loads(wrapped.config)
            self._use_native_family(config)
        if config is None:
            self._arrays = {name: self._merged(name) for name in self._keys}
            self._untaken = {name: name for name in self._keys}
        else:
            require_plain_config(config, self.arch, source.name)
            self._read_hf_names(config)

    def _use_native_family(self, config: dict[str, Any]) -> None:
        family = self.arch.family
        if uses_hf_implementation(family, "auto") or "auto_map" in config:
            raise refusal(f"it is a {family} that is not one of Pretrainer's built-in families")
        self.arch = from_hf_config(config, list(self._keys), self._place)
        if self.arch.hf_model:
            raise refusal(f"its config has options that the built-in {family} family lacks")

    def _merged(self, name: str, transposed: bool = False) -> LazyArray:
        """Return a stored weight as (outputs, inputs), with its LoRA adapter added."""
        key = self._keys[name]
        base = self._stored.array(key, transposed)
        down_key, up_key = (key.removesuffix(".weight") + suffix for suffix in _ADAPTERS)
        if not self._lora or down_key not in self._stored.shapes:
            return base
        down, up = self._stored.array(down_key), self._stored.array(up_key).scaled(self._lora.scale)
        return LazyArray(base.shape, lambda rows: base.read(rows) + up.read(rows) @ down.whole())

    def _read_hf_names(self, config: dict[str, Any]) -> None:
        arch, family = self.arch, HF_FAMILIES[self.arch.family]
        candidates = dict(candidate_names(arch))
        names = match_names(arch, self._keys, set(candidates))
        self._tied_head = pop_tied_head(arch, names)
        self._take_experts(names)
        require_matching_names(
            (), [names[x] for x in names.keys() - candidates.keys()], self._place
        )
        for hf_name, key in names.items():
            storage, parts = first_match(family.storage, hf_name), candidates[hf_name]
            fused = self._merged(key, transposed=storage == "transposed")
            rows = np.arange(family.offset(config) if storage == "offset" else 0, fused.shape[0])
            groups = arch.attention.num_heads if storage == "by_head" else 1
            if len(rows) % (groups * len(parts)):
                raise self._shape_error(key)
            by_part = rows.reshape(groups, len(parts), -1)
            for index, name in enumerate(parts):
                indices = by_part[:, index].ravel()
                self._arrays[name] = (
                    fused if len(indices) == fused.shape[0] else fused.take(indices)
                )
                self._untaken[name] = key
        self._hf_names = {name: hf_name for hf_name, parts in candidates.items() for name in parts}

    def _take_experts(self, names: dict[str, str]) -> None:
        """Stack each layer's experts as the native model does, and remove them from `names`."""
        experts = expert_names(self.arch)
        needed = {name for x in experts for name in x.in_file(names)}
        missing = [name_in_file(self.arch, name) for name in needed - names.keys()]
        require_matching_names(missing, (), self._place)
        for x in experts:
            keys = [names[name] for name in x.in_file(names)]
            for key in keys:
                if self._stored.shapes[key] != (x.fused_shape if x.fused in names else x.shape):
                    raise self._shape_error(key)
            if x.fused in names:
                indices = range(len(x.separate))
                arrays = [self._stored.matrix(keys[0], index, x.fused_rows) for index in indices]
            else:
                arrays = [self._stored.array(key) for key in keys]
            self._arrays[x.native] = concatenate(*arrays)
            self._untaken[x.native] = keys[0]
        for name in needed:
            del names[name]

    def _shape_error(self, key: str) -> UserError:
        return UserError(
            f"{self._place}: {key} has another shape than the config gives it. Use these weights' "
            "config."
        )

    def get(self, name: str, *shape: int) -> LazyArray:
        """Return the weight `name`, which must exist and have this shape."""
        if name not in self._arrays:
            require_matching_names([self._hf_names.get(name, name)], (), self._place)
        key = self._untaken.pop(name, name)
        if self._arrays[name].shape != shape:
            raise self._shape_error(key)
        return self._arrays[name]

    def skip(self, pattern: str) -> None:
        """Leave out the weights whose native names match a regex, such as an unused head's."""
        self._untaken = {x: key for x, key in self._untaken.items() if not re.match(pattern, x)}

    def require_all_taken(self) -> None:
        """Raise if a weight is left over, or if a stored copy of a tied head differs."""
        require_matching_names((), set(self._untaken.values()), self._place)
        if self._tied_head:
            head, tokens = self._merged(self._tied_head), self._arrays[TOKENS]
            if head.shape != tokens.shape or _digest(head) != _digest(tokens):
                raise untied_head_error(self._tied_head, self._place)


def _digest(array: LazyArray) -> bytes:
    """Hash an array, so that two can be compared with only one of them in memory."""
    digest = hashlib.sha256()
    for rows in array.blocks():
        digest.update(array.read(rows).data)
    return digest.digest()
