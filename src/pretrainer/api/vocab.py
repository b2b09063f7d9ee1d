"""Vocabulary lists, and the vectors of their tokens."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name, reading_keys
from pretrainer.core.errors import UserError
from pretrainer.core.files import new_file, require_unused, user_path, write_text

if TYPE_CHECKING:
    from pretrainer.model_io.load.pretrained import PretrainedSource


def build_vocabulary(
    data: Name | Sequence[Name],
    out: Name,
    *,
    kind: str = "space",
    min_count: int = 1,
    **reading: Any,
) -> dict[str, Any]:
    """List every word (`space`) or character (`char`) of `data`, after BERT's reserved tokens."""
    from pretrainer.data.config import DataConfig
    from pretrainer.tokenization.config import Counting

    options = Counting.parse({"kind": kind, "min_count": min_count})
    corpora = DataConfig.parse({"train": data, **reading_keys(reading)}, "data.").corpora("train")

    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.preprocess.count_vocabulary import counted_tokens

    located, path = [locate(corpus, "--data") for corpus in corpora], new_file(out, "OUT")
    tokens = counted_tokens(located, options.kind, options.min_count)
    write_text(path, "".join(f"{token}\n" for token in tokens))
    return {"path": str(path), "vocab_size": len(tokens)}


def _tokens(name: str) -> set[str]:
    from pretrainer.model_io.load.locate import resolve_run
    from pretrainer.tokenization.load import load_tokenizer
    from pretrainer.tokenization.vocab_files import read_vocabulary

    path = user_path(name)
    if path.is_file() and path.suffix != ".model" and path.name != "tokenizer.json":
        return set(read_vocabulary(path))
    return set(load_tokenizer(resolve_run(name)).vocabulary)


def compare_vocabularies(first: Name, second: Name) -> dict[str, Any]:
    """Count the tokens of two lists, tokenizers or models, and those that they share."""
    one, other = _tokens(os.fspath(first)), _tokens(os.fspath(second))
    sets = {"first": one, "second": other, "only_first": one - other, "only_second": other - one}
    return {name: len(tokens) for name, tokens in (sets | {"both": one & other}).items()}


def _with_tokens(model: Name, trusted: bool) -> "PretrainedSource":
    from pretrainer.model_io.load.pretrained import find_model

    saved = find_model(os.fspath(model), True, trusted)
    if not saved.arch.vocab_size or saved.arch.embedding.speech:
        raise UserError(f"{saved.name} reads {saved.arch.modality}. Name a model that reads text.")
    return saved


def adapt_vocabulary(
    model: Name, vocabulary: Name, out: Name, *, kind: str = "auto", trust_remote_code: bool = False
) -> dict[str, Any]:
    """Write `model` with another list or tokenizer. The tokens that both have keep their rows."""
    from pretrainer.tokenization.config import TokenizerConfig
    from pretrainer.training.inputs.tokenizer import named_tokenizer

    new = named_tokenizer(TokenizerConfig.parse({"path": vocabulary, "kind": kind}, "tokenizer."))
    saved = _with_tokens(model, trust_remote_code)
    require_unused(folder := user_path(out))

    from pretrainer.model_io.edit.replace_vocabulary import adapt_model

    assert new is not None
    return {"path": str(folder), "vocab_size": new.size, "kept": adapt_model(saved, new, folder)}


def _table(saved: "PretrainedSource") -> Any:
    from pretrainer.model_io.load.weights import open_weights

    model, read = open_weights(saved)
    return read(model.vocab_parameters()[0])


def write_vectors(model: Name, out: Name, *, trust_remote_code: bool = False) -> dict[str, Any]:
    """Write the table of a model's input tokens in word2vec's text format."""
    saved, path = _with_tokens(model, trust_remote_code), new_file(out, "OUT")

    from pretrainer.inference import word_vectors

    count = word_vectors.write_vectors(table := _table(saved), saved.require_tokenizer(), path)
    return {"path": str(path), "count": count, "width": table.shape[1]}


def nearest_words(
    model: Name,
    words: str | Sequence[str],
    *,
    context: str | None = None,
    candidates: Sequence[str] | None = None,
    top_k: int = 15,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Rank tokens by their cosine with each word: in the input table, or inside a `context`."""
    from pretrainer.api.inference import checked_texts
    from pretrainer.api.multimodal import loaded
    from pretrainer.inference.config import Filling

    top_k, words = Filling.parse({"top_k": top_k}).top_k, checked_texts(words)
    saved = _with_tokens(model, trust_remote_code)
    if context is not None and saved.arch.modality == "text with images":
        raise UserError(f"--context: {saved.name} reads no text without an image. Remove it.")

    from pretrainer.inference.word_vectors import candidate_ids, nearest_in_context, nearest_rows

    among = candidate_ids(tokenizer := saved.require_tokenizer(), candidates)
    if context is None:
        found = list(nearest_rows(_table(saved), tokenizer, words, among, top_k))
    else:
        network, (text,) = loaded(saved, device)[0], checked_texts(context)
        found = [nearest_in_context(network, tokenizer, x, text, among, top_k) for x in words]
    return {"words": words, "nearest": found}
