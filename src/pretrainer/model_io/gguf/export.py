"""Exports a stored model as one GGUF file, with an Ollama Modelfile beside it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import atomic, locked, remove_partial, user_path, writable_folder
from pretrainer.core.hub import public_model_name
from pretrainer.model_io.generation_config import read_generation_config
from pretrainer.model_io.gguf.chat import add_chat
from pretrainer.model_io.gguf.decoders import decoder_layout
from pretrainer.model_io.gguf.embedding_models import embedding_layout, embedding_settings
from pretrainer.model_io.gguf.logit_cap import replace_cap
from pretrainer.model_io.gguf.modelfile import write_modelfile
from pretrainer.model_io.gguf.vocabulary import add_vocabulary
from pretrainer.model_io.gguf.vocabulary.load import tokenizer_of
from pretrainer.model_io.gguf.weights import NativeWeights
from pretrainer.model_io.gguf.writer import new_writer, write_file
from pretrainer.model_io.load.locate import unrounded_weights
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.models.compose import apply_position_keys
from pretrainer.models.config import ModelConfig


def _generation_config(source: PretrainedSource) -> Mapping[str, Any]:
    if store.is_checkpoint(source.folder):
        return source.inheritance.generation
    return read_generation_config(source.folder, source.hf_config or {})


def _require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} already exists. Name a new file, or delete it.")


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success, unless that name is taken by then.

    A killed export leaves a hidden file of up to the model's size, so the next one deletes it.
    """
    lock = path.with_name(f".{path.name}.lock")
    with locked(lock, f"Another export is writing {path}. Name a new file.", wait=False):
        try:
            remove_partial(path.parent, f"{path.name}-")
            with atomic(path) as temporary:
                yield temporary
                _require_new(path)
        finally:
            lock.unlink(missing_ok=True)


def export_gguf(
    name: str,
    out: str | os.PathLike[str],
    file_type: str,
    config: ModelConfig,
    tokenizer_name: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write the model `name` to the new file `out`. `config` may change its RoPE scaling."""
    if "://" in os.fspath(out):
        raise UserError("A GGUF file is written to a local disk. Name a path, and upload the file.")
    path = user_path(out)
    _require_new(path)
    weights_name = unrounded_weights(name, "fp32") if file_type == "f32" else name
    source = find_model(weights_name, True, trust_remote_code)
    weights = NativeWeights(source)
    arch = apply_position_keys(config, weights.arch)
    if embedding := embedding_settings(source, arch):
        arch = arch.with_settings(logit_cap=None)  # it computes no logits
        layout = embedding_layout(arch, weights, embedding)
    else:
        layout = decoder_layout(arch, weights)
    weights.require_all_taken()
    tokenizer = tokenizer_of(source, tokenizer_name)
    result: dict[str, Any] = {"path": str(path), "step": source.training.get("step")}

    writer = new_writer(layout, public_model_name(name), file_type)
    embeds = embedding is not None
    differences = add_vocabulary(writer, tokenizer, arch.vocab_size, embeds=embeds).differences
    if embedding:
        result |= {"pooling": embedding.pooling, "prompts": dict(embedding.prompts)}
    else:
        add_chat(writer, tokenizer, _generation_config(source))
    metadata = dict(writer.kv_data[0])
    writable_folder(path.absolute().parent, "Name a file in a folder that you can write to.")
    if (cap := arch.head.logit_cap) and not embedding:
        result["logit_cap"] = asdict(replace_cap(arch, layout, cap, tokenizer.start_id or 0))
    with _new_file(path) as temporary:
        write_file(writer, layout, file_type, temporary)
    modelfile = write_modelfile(path, metadata, tokenizer, source.seq_len)
    notes = [*layout.notes, *differences]
    for note in notes:
        warn(note)
    return result | {
        "modelfile": modelfile and str(modelfile),
        "architecture": layout.architecture,
        "type": file_type,
        "bytes": path.stat().st_size,
        "context_length": layout.context_length,
        "notes": notes,
    }
