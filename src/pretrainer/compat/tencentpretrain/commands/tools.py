"""Runs the vocabulary, checkpoint and embedding tools in TencentPretrain's `scripts/` folder.

Tools that take no model config cannot import a checkpoint, so they work on its tensors directly.
"""

import random
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.api import checkpoints, vocab
from pretrainer.api.inference import embed
from pretrainer.api.multimodal import load_for_inference
from pretrainer.compat.tencentpretrain.commands import script_io, training_run
from pretrainer.compat.tencentpretrain.formats.checkpoint_reader import StateDict
from pretrainer.compat.tencentpretrain.formats.model_import import is_model_folder, resolve_model
from pretrainer.compat.tencentpretrain.formats.weight_mapping import OUTPUT_LAYERS, Prefixes
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.compat.tencentpretrain.tokenizer_keys import load_tokenizer
from pretrainer.core.errors import UserError
from pretrainer.core.files import PARTIAL, atomic, atomic_folder, user_path, write_text
from pretrainer.core.npy import save_vectors
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.readers.documents import read_all_lines
from pretrainer.inference import word_vectors
from pretrainer.model_io.edit.average import average_weight
from pretrainer.model_io.edit.replace_vocabulary import remap_embeddings
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.weight_writer import LazyTensor, write_shards
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.vocab_files import read_vocabulary

Shapes = dict[str, tuple[int, ...]]
_WORD_EMBEDDING = re.compile(r"\.(word|language_embedding)\.embedding\.weight$")


def build_vocab(settings: Settings) -> Keys:
    path = script_io.output_file(settings, "output_path")
    options = {"kind": settings.delimiter, "min_count": settings.min_count}
    with atomic(path) as temporary:
        result = vocab.build_vocabulary(
            settings.corpus_path, temporary, format="text", documents="line", **options
        )
    return result | {"path": str(path)}


def diff_vocab(settings: Settings) -> Keys:
    return vocab.compare_vocabularies(settings.vocab_1, settings.vocab_2)


def _write_folder(name: str, write: Callable[[Path], object]) -> Keys:
    """Write a folder under a temporary name, and then rename it, since `name` may be an input."""
    path = user_path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as scratch:
        complete = Path(scratch, path.name)
        with atomic_folder(complete) as folder:
            write(folder)
        complete.rename(training_run.vacate(path))
    return {"path": str(path)}


def _write_tensors(
    name: str, shapes: Shapes, read: Callable[[str], Tensor], shard_size: int | None = None
) -> Keys:
    """Write a safetensors folder with TencentPretrain's names. Flags accept it like a .bin file."""
    tensors = {
        key: LazyTensor(shape, torch.float32, partial(read, key)) for key, shape in shapes.items()
    }
    return _write_folder(name, lambda folder: write_shards(tensors, folder, shard_size))


def _shapes(state: StateDict) -> Shapes:
    return {key: state.shape(key) for key in state}


def average_models(settings: Settings) -> Keys:
    names, out = settings.model_list_path, settings.output_model_path
    if all(map(is_model_folder, names)):
        return _write_folder(out, partial(checkpoints.average, names))
    if folders := [name for name in names if is_model_folder(name)]:
        raise UserError(
            f"{folders[0]} is a model folder. Import the others too, with `tencentpretrain import`."
        )
    states = [StateDict(name, "--model_list_path") for name in names]
    shapes = _shapes(states[0])
    for other in states[1:]:
        if differing := shapes.items() ^ _shapes(other).items():
            key, _ = min(differing)
            raise UserError(
                f"{names[0]} and {other.name} differ in {key}. Name models with the same config."
            )
    return _write_tensors(
        out, shapes, partial(average_weight, [state.__getitem__ for state in states])
    )


def convert_into_blocks(settings: Settings) -> Keys:
    """Split a model into files of at most `--block_size` GB."""
    name, out = settings.input_model_path, settings.output_model_path
    shard_size = (settings.block_size or 10) * 10**9
    if is_model_folder(name):
        return _write_folder(out, partial(checkpoints.export, name, shard_size=shard_size))
    state = StateDict(name, "--input_model_path")
    return _write_tensors(out, _shapes(state), state.__getitem__, shard_size)


def _guess_tokenizer_kind(tokenizer: Tokenizer) -> str:
    if b"WordPiece" in tokenizer.files["tokenizer.json"]:
        return "bert"
    return "char" if len(tokenizer.encode("ab")) > 1 else "space"


def adapt_vocab(settings: Settings) -> Keys:
    """Rearrange the rows of a model's embeddings and output heads for a new vocabulary."""
    name, out = settings.old_model_path, settings.new_model_path
    old = read_vocabulary(user_path(settings.old_vocab_path))
    new = read_vocabulary(user_path(settings.new_vocab_path))
    fix = "Name the vocabulary that it was trained with."
    if is_model_folder(name):
        stored = find_model(name, False).require_tokenizer()
        if stored.vocabulary != old:
            raise UserError(f"--old_vocab_path: {name} has another vocabulary. {fix}")
        kind = settings.tokenizer if settings.is_set("tokenizer") else _guess_tokenizer_kind(stored)
        adapt = partial(vocab.adapt_vocabulary, name, settings.new_vocab_path, kind=kind)
        return _write_folder(out, adapt)
    state = StateDict(name, "--old_model_path")
    heads = tuple(f"{layer}." for layer in OUTPUT_LAYERS.values())
    resized = {
        key: (len(new), *shape[1:])
        for key, shape in _shapes(state).items()
        if (_WORD_EMBEDDING.search(key) or key.startswith(heads)) and shape[0] == len(old)
    }
    if not resized:
        raise UserError(f"--old_vocab_path: {name} has no embeddings of {len(old):,} tokens. {fix}")

    def read(key: str) -> Tensor:
        return remap_embeddings(state[key], old, new) if key in resized else state[key]

    return _write_tensors(out, _shapes(state) | resized, read)


def _load_embeddings(settings: Settings) -> tuple[Tensor, Tokenizer]:
    name = settings.load_model_path
    if is_model_folder(name):
        source = find_model(resolve_model(settings, "load_model_path"))
        model, read = open_weights(source)
        return read(model.vocab_parameters()[0]), source.require_tokenizer()
    state = StateDict(name, "--load_model_path")
    tokenizer = load_tokenizer(settings)
    key = Prefixes().word_embedding(None)
    if key not in state or state.num_rows(key) != tokenizer.size:
        raise UserError(
            f"{name} has no embeddings of {tokenizer.size:,} tokens. Give the vocabulary that it "
            "was trained with."
        )
    return state[key].float(), tokenizer


def extract_embeddings(settings: Settings) -> Keys:
    path = script_io.output_file(settings, "word_embedding_path")
    count = word_vectors.write_vectors(*_load_embeddings(settings), path)
    return {"path": str(path), "count": count}


def extract_features(settings: Settings) -> Keys:
    """Save one pooled vector for each line of `--test_path`."""
    path = script_io.output_file(settings, "prediction_path")
    texts = read_all_lines(settings.test_path, "--test_path")
    model = resolve_model(settings, "load_model_path")
    texts = script_io.truncate_texts(settings, find_model(model), texts)
    result = embed(model, texts, pooling=settings.pooling, whiten=settings.whitening_size)
    save_vectors(np.array(result.pop("embeddings"), np.float32), path)
    return result | {"path": str(path)}


def _format_neighbours(words: list[str], nearest: list[word_vectors.Neighbours]) -> Keys:
    lines = []
    for word, neighbours in zip(words, nearest, strict=True):
        lines += [f"Target word: {word}", *(f"{x['token']}\t{x['score']}" for x in neighbours), ""]
    return {"text": "\n".join(lines), "words": words, "nearest": nearest}


def topn_words_indep(settings: Settings) -> Keys:
    """Find each word's nearest neighbours by their input embeddings."""
    words = [line.split()[0] for line in script_io.read_lines(settings)]
    embeddings, tokenizer = _load_embeddings(settings)
    candidates = word_vectors.candidate_ids(tokenizer, None)
    nearest = word_vectors.nearest_by_embedding(
        embeddings, tokenizer, words, candidates, settings.topn
    )
    return _format_neighbours(words, list(nearest))


def topn_words_dep(settings: Settings) -> Keys:
    """Find each word's nearest neighbours in the context of a sentence."""
    words, texts = [], []
    for line in script_io.read_lines(settings):
        word, _, text = line.partition("\t")
        if not text:
            raise UserError(
                f"{settings.test_path}: expected a word, a tab and a sentence, not {word[:60]!r}. "
                "Correct it."
            )
        words.append(word)
        texts.append(text)
    source = find_model(resolve_model(settings, "load_model_path"))
    tokenizer = source.require_tokenizer()
    model, _ = load_for_inference(source, "auto")
    texts = script_io.truncate_texts(settings, source, texts)
    listed = settings.cand_vocab_path and list(read_vocabulary(user_path(settings.cand_vocab_path)))
    candidates = word_vectors.candidate_ids(tokenizer, listed)
    nearest = [
        word_vectors.nearest_in_context(model, tokenizer, word, text, candidates, settings.topn)
        for word, text in zip(words, texts, strict=True)
    ]
    return _format_neighbours(words, nearest)


def prepare_librispeech(settings: Settings) -> Keys:
    """List a folder's audio files in a TSV file. `--add_column` adds their transcripts."""
    from pretrainer.data.media.reader import MediaReader

    path = script_io.output_file(settings, "output_file")
    rng = random.Random(settings.seed)
    layout: Any = "transcribed" if settings.add_column else "recordings"
    reader = MediaReader(locate(Corpus(path=settings.input_path), "--input_path", layout), layout)
    rows = [("text", "wav_path")]
    for row in reader:
        if str(row.source).endswith(f".{settings.ext}") and rng.random() < settings.sample_ratio:
            rows.append((row.annotation, str(row.source)))
    lines = [f"{text}\t{audio}\n" if settings.add_column else f"{audio}\n" for text, audio in rows]
    write_text(path, "".join(lines))
    return {"path": str(path), "count": len(rows) - 1}
