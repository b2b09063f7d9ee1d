"""The other scripts of `scripts/`. Those that take no config work on a checkpoint's own tensors."""

import random
import re
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.api import checkpoints, vocab
from pretrainer.api.inference import embed
from pretrainer.api.multimodal import loaded
from pretrainer.compat.tencentpretrain import vocabulary
from pretrainer.compat.tencentpretrain.importing import is_ours, model_folder
from pretrainer.compat.tencentpretrain.launching import Keys
from pretrainer.compat.tencentpretrain.runs import make_room
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.states import State
from pretrainer.compat.tencentpretrain.tasks import output_file
from pretrainer.compat.tencentpretrain.weights import OUTPUTS, Home
from pretrainer.compat.tencentpretrain.writing import lines_of, shortened
from pretrainer.core.errors import UserError
from pretrainer.core.files import (
    PARTIAL,
    atomic,
    atomic_folder,
    user_path,
    write_text,
)
from pretrainer.core.npy import save_vectors
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.readers.documents import every_line
from pretrainer.inference import word_vectors as vectors
from pretrainer.model_io.edit.average import mean_of
from pretrainer.model_io.edit.replace_vocabulary import moved_rows
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import open_weights
from pretrainer.model_io.weight_writer import LazyTensor, write_shards
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.vocab_files import read_vocabulary

_BY_TOKEN = re.compile(r"\.(word|language_embedding)\.embedding\.weight$")


def build_vocab(settings: Settings) -> Keys:
    path, options = (
        output_file(settings, "output_path"),
        {"kind": settings.delimiter, "min_count": settings.min_count},
    )
    with atomic(path) as temporary:
        result = vocab.build_vocabulary(
            settings.corpus_path, temporary, format="text", documents="line", **options
        )
    return result | {"path": str(path)}


def diff_vocab(settings: Settings) -> Keys:
    return vocab.compare_vocabularies(settings.vocab_1, settings.vocab_2)


def _written(name: str, write: Callable[[Path], object]) -> Keys:
    """The output may have the name of an input, so it takes its place only once it is whole."""
    (path := user_path(name)).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as scratch:
        with atomic_folder(whole := Path(scratch, path.name)) as folder:
            write(folder)
        whole.rename(make_room(path))
    return {"path": str(path)}


def _tensors(
    name: str, sizes: Mapping[str, Any], read: Callable[[str], Tensor], most: int | None = None
) -> Keys:
    """Write safetensors under that tool's names, which every flag here takes for a .bin file."""
    promised = {
        key: LazyTensor(size, torch.float32, partial(read, key)) for key, size in sizes.items()
    }
    return _written(name, lambda folder: write_shards(promised, folder, most))


def _sizes(state: State) -> dict[str, tuple[int, ...]]:
    return {key: state.shape(key) for key in state}


def average_models(settings: Settings) -> Keys:
    names, out = settings.model_list_path, settings.output_model_path
    if all(map(is_ours, names)):
        return _written(out, partial(checkpoints.average, names))
    if mixed := [name for name in names if is_ours(name)]:
        raise UserError(
            f"{mixed[0]} is a model folder. Import the others too, with `tencentpretrain import`."
        )
    first, *others = states = [State(name, "--model_list_path") for name in names]
    for other in others:
        for key, _ in _sizes(first).items() ^ _sizes(other).items():
            raise UserError(
                f"{first.name} and {other.name} differ in {key}. Name models of one config."
            )
    return _tensors(out, _sizes(first), partial(mean_of, [state.__getitem__ for state in states]))


def into_blocks(settings: Settings) -> Keys:
    name, out, most = (
        settings.input_model_path,
        settings.output_model_path,
        (settings.block_size or 10) * 10**9,
    )
    if is_ours(name):
        return _written(out, partial(checkpoints.export, name, shard_size=most))
    state = State(name, "--input_model_path")
    return _tensors(out, _sizes(state), state.__getitem__, most)


def adapt_vocab(settings: Settings) -> Keys:
    name, out = settings.old_model_path, settings.new_model_path
    old, new = (
        read_vocabulary(user_path(x)) for x in (settings.old_vocab_path, settings.new_vocab_path)
    )
    if is_ours(name):
        if (own := find_model(name, False).require_tokenizer()).vocabulary != old:
            raise UserError(
                f"--old_vocab_path: {name} was trained with another vocabulary. Name that."
            )
        kind = settings.tokenizer if settings.given("tokenizer") else _kind_of(own)
        return _written(
            out, partial(vocab.adapt_vocabulary, name, settings.new_vocab_path, kind=kind)
        )
    state, outputs = State(name, "--old_model_path"), tuple(f"{x}." for x in OUTPUTS.values())
    tables = [key for key in state if _BY_TOKEN.search(key) or key.startswith(outputs)]
    if not (tables := [key for key in tables if state.shape(key)[0] == len(old)]):
        raise UserError(
            f"--old_vocab_path: {name} has no table of {len(old):,} tokens. Name its own "
            "vocabulary."
        )
    sizes = _sizes(state) | {key: (len(new), *state.shape(key)[1:]) for key in tables}
    return _tensors(
        out, sizes, lambda key: moved_rows(state[key], old, new) if key in tables else state[key]
    )


def _kind_of(tokenizer: Tokenizer) -> str:
    if b"WordPiece" in tokenizer.files["tokenizer.json"]:
        return "bert"
    return "char" if len(tokenizer.encode("ab")) > 1 else "space"


def _table(settings: Settings) -> tuple[Tensor, Tokenizer]:
    if is_ours(name := settings.load_model_path):
        model, read = open_weights(saved := find_model(model_folder(settings, "load_model_path")))
        return read(model.vocab_parameters()[0]), saved.require_tokenizer()
    state, tokenizer, key = (
        State(name, "--load_model_path"),
        vocabulary.load(settings),
        Home().words(None),
    )
    if key not in state or state.shape(key)[0] != tokenizer.size:
        raise UserError(
            f"{name} has no table of {tokenizer.size:,} tokens. Give the vocabulary that it was "
            "trained with."
        )
    return state[key].float(), tokenizer


def extract_embeddings(settings: Settings) -> Keys:
    path = output_file(settings, "word_embedding_path")
    return {"path": str(path), "count": vectors.write_vectors(*_table(settings), path)}


def extract_features(settings: Settings) -> Keys:
    path, texts = (
        output_file(settings, "prediction_path"),
        every_line(settings.test_path, "--test_path"),
    )
    model = model_folder(settings, "load_model_path")
    texts = shortened(settings, find_model(model), texts)
    found = embed(model, texts, pooling=settings.pooling, whiten=settings.whitening_size)
    save_vectors(np.array(found.pop("embeddings"), np.float32), path)
    return found | {"path": str(path)}


def _neighbours(targets: list[str], found: list[vectors.Neighbours]) -> Keys:
    lines = []
    for word, own in zip(targets, found, strict=True):
        lines += [f"Target word: {word}", *(f"{x['token']}\t{x['score']}" for x in own), ""]
    return {"text": "\n".join(lines), "words": targets, "nearest": found}


def topn_words_indep(settings: Settings) -> Keys:
    targets, (table, tokenizer) = [line.split()[0] for line in lines_of(settings)], _table(settings)
    among = vectors.candidate_ids(tokenizer, None)
    return _neighbours(
        targets, list(vectors.nearest_rows(table, tokenizer, targets, among, settings.topn))
    )


def topn_words_dep(settings: Settings) -> Keys:
    pairs = [line.partition("\t")[::2] for line in lines_of(settings)]
    for word in (word for word, text in pairs if not text):
        raise UserError(
            f"{settings.test_path}: expected a word, a tab and a sentence, not {word[:60]!r}. "
            "Correct it."
        )
    model, tokenizer = loaded(
        saved := find_model(model_folder(settings, "load_model_path")), "auto"
    )
    texts = shortened(settings, saved, [text for _, text in pairs])
    pairs = [(word, text) for (word, _), text in zip(pairs, texts, strict=True)]
    listed = settings.cand_vocab_path and list(read_vocabulary(user_path(settings.cand_vocab_path)))
    among = vectors.candidate_ids(tokenizer, listed)
    found = [
        vectors.nearest_in_context(model, tokenizer, *pair, among, settings.topn) for pair in pairs
    ]
    return _neighbours([word for word, _ in pairs], found)


def prepare_librispeech(settings: Settings) -> Keys:
    from pretrainer.data.media.reader import MediaReader

    path, lots = output_file(settings, "output_file"), random.Random(settings.seed)
    layout: Any = "transcribed" if settings.add_column else "recordings"
    found = MediaReader(locate(Corpus(path=settings.input_path), "--input_path", layout), layout)
    rows = [
        (row.about, str(row.source))
        for row in found
        if str(row.source).endswith(f".{settings.ext}")
    ]
    rows = [("text", "wav_path"), *(row for row in rows if lots.random() < settings.sample_ratio)]
    write_text(path, "".join("\t".join(row[not settings.add_column :]) + "\n" for row in rows))
    return {"path": str(path), "count": len(rows) - 1}
