"""Writing a folder that plain `transformers` loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards

from pretrainer.checkpoint.tensors import save_tensors
from pretrainer.core.console import quantity
from pretrainer.core.files import file_digest, new_folder, write_record
from pretrainer.hf.families import HF_FAMILIES, to_hf_config
from pretrainer.hf.load import INDEX
from pretrainer.hf.locate import STAMP, STAMP_VERSION
from pretrainer.hf.parity import check_logits
from pretrainer.hf.weights import to_hf_weights
from pretrainer.models.model import Model
from pretrainer.tokenization.tokenizer import Tokenizer

SHARD_BYTES = 5 * 10**9
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- pretrainer
---

# A {parameters}-parameter language model

Exported by Pretrainer. `transformers` loads it without remote code:

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder")
print(generate("Once upon a time")[0]["generated_text"])
```

| | |
|---|---|
{rows}

It continues text in the manner of its training data, whose licence and biases it inherits.
"""


def _card(model: Model, training: Mapping[str, Any]) -> str:
    shape = model.shape
    rows = {
        "Architecture": f"`{HF_FAMILIES[shape.family].class_name}`",
        "Layers, width, heads": f"{shape.layers}, {shape.width}, {shape.heads}",
        "Vocabulary": f"{shape.vocab_size:,}",
        "Context": f"{shape.max_positions:,} tokens",
    }
    if "step" in training:
        rows["Training"] = f"{training['tokens']:,} tokens in {training['step']:,} steps"
    for name, value in (training.get("valid") or {}).items():
        if isinstance(value, float):
            rows[f"Held-out {name.replace('_', ' ')}"] = f"{value:.4f}"
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())
    return CARD.format(parameters=quantity(model.size), rows=table)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _write_weights(model: Model, dtype: torch.dtype, folder: Path) -> None:
    weights = {name: tensor.to(dtype) for name, tensor in to_hf_weights(model).items()}
    split = split_torch_state_dict_into_shards(weights, max_shard_size=SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        save_tensors({name: weights[name] for name in names}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / INDEX, index)


def export_model(
    model: Model,
    tokenizer: Tokenizer,
    out: Path,
    training: Mapping[str, Any],
    dtype: torch.dtype = torch.float32,
) -> float:
    """Write `out` whole or not at all, and return the logit check's largest difference.

    A narrower `dtype` rounds the weights of `model` too, so that the check stays tight.
    """
    if dtype != torch.float32:
        for tensor in model.weights().values():
            tensor.copy_(tensor.to(dtype))
    ids = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    pad = tokenizer.special.get("pad")
    config = to_hf_config(model.shape) | ids | {"pad_token_id": pad}
    with new_folder(out) as folder:
        _write_weights(model, dtype, folder)
        _write_json(folder / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
        padding = {"pad_token_id": tokenizer.end_id if pad is None else pad}
        _write_json(folder / "generation_config.json", ids | padding)
        tokenizer.save(folder)
        (folder / "README.md").write_text(_card(model, training), encoding="utf-8")
        difference = check_logits(model, folder, str(out))
        stamp = {"config_sha256": file_digest(folder / "config.json"), "training": dict(training)}
        write_record(folder / STAMP, "model", STAMP_VERSION, stamp)
    return difference
