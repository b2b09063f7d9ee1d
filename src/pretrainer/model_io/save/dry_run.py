"""A dry run of the export before training starts, at a cost that does not grow with the model.

The configs and the tokenizer are written and checked in full. The weights and the logit check use a
miniature model with the same options.
"""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from pretrainer.core.console import warn
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import cache_folder, value_digest, write_json
from pretrainer.core.version import __version__
from pretrainer.model_io.inherited_files import Inheritance, token_ids
from pretrainer.model_io.mapping.hf_config import why_no_hf_class
from pretrainer.model_io.save.export import (
    exported_architecture,
    exported_config,
    write_auxiliary_files,
    write_weights,
)
from pretrainer.model_io.save.model_card import model_card
from pretrainer.model_io.weight_writer import SHARD_BYTES
from pretrainer.models.architecture import Architecture
from pretrainer.models.build import build_initialized, build_on_meta, random_weights
from pretrainer.models.costs import count_parameters
from pretrainer.tokenization.processor import Processor

# A miniature's upper limits.
LAYERS, HEADS, HEAD_DIM, FFN_WIDTH, VOCAB_SIZE, EXPERTS = 4, 2, 8, 16, 256, 4
MAX_PARAMETERS = 2 * 10**7  # a wrapped model's miniature is skipped above this size
_FFN_KEYS = re.compile(r"(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner)$")
_LAYER_KEYS = re.compile(r"(num_hidden|num|n|encoder|decoder|num_decoder)_layers?")
_HEAD_KEYS = re.compile(r"(\w+_attention|num_key_value|num|n)_heads?")
_WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "word_embed_proj_dim")


def _native_miniature(arch: Architecture) -> Architecture:
    """Shrink a native model, keeping the relations between sizes that an HF class may require."""
    attention = arch.attention
    kv_heads = min(attention.num_kv_heads, HEADS)
    heads = kv_heads * min(attention.num_heads // attention.num_kv_heads, 2)
    width = heads * HEAD_DIM
    if arch.hidden_size != attention.num_heads * attention.head_dim:
        width *= 2
    return arch.with_settings(
        layers=min(arch.layers, 2),
        decoder_layers=min(arch.decoder_layers, 2),
        local_layers=tuple(layer for layer in attention.local_layers if layer < 2),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_width=HEAD_DIM,
        ffn_width=4 * width,
        expert_width=arch.moe.intermediate_size and 4 * width,
        experts=min(arch.moe.num_experts, EXPERTS),
        active_experts=min(arch.moe.top_k, EXPERTS // 2),
        dense_layers=(0,) if arch.moe.dense_layers else (),
        embedding_width=arch.embedding.size and HEAD_DIM,
        vocab_size=min(arch.vocab_size, VOCAB_SIZE),
        first_new_token=None,
        second=arch.second and _native_miniature(arch.second),
    )


def _shrink_config(config: Mapping[str, Any], layers: int, head_dim: int) -> dict[str, Any]:
    """Shrink an HF config, recognising its sizes by their usual key names."""
    values = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            values[key] = _shrink_config(value, layers, head_dim)
        elif isinstance(value, list) and len(value) == layers and "token" not in key:
            values[key] = value[:LAYERS]  # it has an entry for each layer
        elif type(value) is int:
            limits = [
                (_FFN_KEYS.search(key), FFN_WIDTH),
                (_LAYER_KEYS.fullmatch(key), LAYERS),
                (_HEAD_KEYS.fullmatch(key), HEADS),
                (key in _WIDTH_KEYS, HEADS * head_dim),
                (key.endswith("vocab_size"), VOCAB_SIZE),
                (key.endswith("_token_id"), VOCAB_SIZE - 1),
            ]
            values[key] = min([value, *(limit for applies, limit in limits if applies)])
    return values


def _wrapped_miniature(arch: Architecture) -> Architecture | None:
    """Shrink a wrapped model, or return None if no small enough version of it runs.

    A class that fails at a small size may still export correctly, so that is not an error.
    """
    from pretrainer.models.hf_wrapper.config import describe_hf_model
    from pretrainer.models.hf_wrapper.model import hf_model_kind

    assert arch.hf_model is not None
    config = json.loads(arch.hf_model.config)
    try:
        head_dim = arch.hidden_size // arch.attention.num_heads
        small = describe_hf_model(
            _shrink_config(config, arch.layers, head_dim), hf_model_kind(arch)
        )
        if count_parameters(small) > MAX_PARAMETERS:
            return None
        tokens = torch.arange(4)[None] % small.vocab_size
        model = build_initialized(small, 0).eval()
        model({"inputs": tokens, "decoder_inputs": tokens}, returns="logits")
    except Exception:  # each class has rules of its own for its sizes
        return arch if count_parameters(arch) <= MAX_PARAMETERS else None
    return small


def _try_weights(
    arch: Architecture, ids: Mapping[str, int | None], dtype: torch.dtype, folder: Path
) -> None:
    if small := _wrapped_miniature(arch) if arch.hf_model else arch:
        model = build_on_meta(small)
        read = random_weights(model, 0)
        write_weights(model, read, ids, Inheritance(), dtype, folder, "the model", SHARD_BYTES)


def _try_once(cache_key: Any, attempt: Callable[[Path], None]) -> None:
    """Run `attempt` in a scratch folder, unless it has passed with this `cache_key` before."""
    versions = [__version__, *map(version, ("transformers", "tokenizers", "torch"))]
    passed = cache_folder("rehearsals") / value_digest(versions, cache_key)
    if passed.exists():
        return
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        try:
            with torch.no_grad():
                attempt(Path(scratch))
        except (OSError, MemoryError):
            raise
        except Exception as error:  # a class of `transformers` may raise anything
            reason = first_line(error).replace(scratch, "model").rstrip(".")
            raise UserError(
                f"The finished model could not be exported, so training has not begun: {reason}. "
                "The keys under `model` and `tokenizer` decide what is exported."
            ) from None
    passed.touch()


def dry_run_export(
    arch: Architecture,
    processor: Processor,
    training: Mapping[str, Any],
    base: Inheritance,
    dtype: torch.dtype,
    resumed: bool,
) -> None:
    """Raise a UserError now if `export_model` would fail on this model once it is trained."""
    planned = arch
    arch = exported_architecture(arch, processor)
    if arch.export_blocker != planned.export_blocker and not resumed:
        raise UserError(
            f"tokenizer: transformers puts its own tokenizer for {arch.family} in the place of "
            "this one, and would give the finished model other ids. Let a bpe tokenizer be "
            "trained, use that model type's own, or choose another model.family."
        )
    model_card(arch, count_parameters(arch), training, processor, base)
    if reason := why_no_hf_class(arch):
        if base.sentence_settings(processor.tokenizer):
            warn(
                f"transformers has no class for {reason}, so sentence-transformers will not load "
                "the finished model. `pretrainer embed` will."
            )
        return  # only Pretrainer reads this format, so there is nothing to compare
    ids = token_ids(arch, processor)
    if arch.hf_model:
        config, small = json.loads(arch.hf_model.config), arch
    else:
        config, small = exported_config(arch, ids, base, dtype), _native_miniature(arch)

    def try_companions(folder: Path) -> None:
        write_json(folder / "config.json", config)
        write_auxiliary_files(arch, processor, training, base, folder, "the model")

    contents = processor.files | base.sentence_files
    files = {name: sha256(content).hexdigest() for name, content in contents.items()}
    _try_once([json.dumps(config), base.generation, files], try_companions)
    small_ids = {key: id_ and min(id_, VOCAB_SIZE - 1) for key, id_ in ids.items()}
    cache_key = [small.model_dump(mode="json"), small_ids, str(dtype)]
    _try_once(cache_key, partial(_try_weights, small, small_ids, dtype))
