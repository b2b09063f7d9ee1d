"""Building, comparing and replacing vocabularies, and examining token embeddings."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name, check_reading_keys
from pretrainer.api.objects import Data, takes_objects
from pretrainer.core.errors import UserError
from pretrainer.core.files import require_new_file, require_unused, user_path, write_text

if TYPE_CHECKING:
    from pretrainer.model_io.load.pretrained import PretrainedSource


@takes_objects(model=None, data="data", use="train")
def build_vocabulary(
    data: Data,
    out: Name,
    *,
    kind: str = "space",
    min_count: int = 1,
    **reading: Any,
) -> dict[str, Any]:
    """Write the words or characters of a corpus as a vocabulary file, with one token per line.

    The file starts with BERT's reserved tokens.

    Args:
        data: The text, in any form that `data.train` takes.
        out: A new text file.
        kind: "space" for whitespace-separated words, or "char" for characters.
        min_count: Omit tokens that occur fewer times than this.
        **reading: Options for reading the data, as for `train_tokenizer`.

    Returns:
        A dict with `path` and `vocab_size`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.tokenization.config import CountOptions

    options = CountOptions.parse({"kind": kind, "min_count": min_count})
    corpora = DataConfig.parse({"train": data, **check_reading_keys(reading)}, "data.").corpora(
        "train"
    )

    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.preprocess.count_vocabulary import count_vocabulary

    files = [locate(corpus, "--data") for corpus in corpora]
    path = require_new_file(out, "OUT")
    tokens = count_vocabulary(files, options.kind, options.min_count)
    write_text(path, "".join(f"{token}\n" for token in tokens))
    return {"path": str(path), "vocab_size": len(tokens)}


def _read_tokens(name: str) -> set[str]:
    from pretrainer.model_io.load.locate import resolve_run
    from pretrainer.tokenization.load import load_tokenizer
    from pretrainer.tokenization.vocab_files import read_vocabulary

    path = user_path(name)
    if path.is_file() and path.suffix != ".model" and path.name != "tokenizer.json":
        return set(read_vocabulary(path))
    return set(load_tokenizer(resolve_run(name)).vocabulary)


def compare_vocabularies(first: Name, second: Name) -> dict[str, Any]:
    """Count the tokens of two vocabularies, each a vocabulary file, a tokenizer or a model.

    Returns a dict with the counts `first`, `second`, `only_first`, `only_second` and `both`.
    """
    first_tokens = _read_tokens(os.fspath(first))
    second_tokens = _read_tokens(os.fspath(second))
    return {
        "first": len(first_tokens),
        "second": len(second_tokens),
        "only_first": len(first_tokens - second_tokens),
        "only_second": len(second_tokens - first_tokens),
        "both": len(first_tokens & second_tokens),
    }


def _find_text_model(model: Name, trust_remote_code: bool) -> "PretrainedSource":
    from pretrainer.model_io.load.pretrained import find_model

    source = find_model(os.fspath(model), True, trust_remote_code)
    if not source.arch.vocab_size or source.arch.embedding.speech:
        modality = source.arch.modality
        raise UserError(f"{source.name} reads {modality}. Name a model that reads text.")
    return source


def adapt_vocabulary(
    model: Name, vocabulary: Name, out: Name, *, kind: str = "auto", trust_remote_code: bool = False
) -> dict[str, Any]:
    """Replace a model's vocabulary. Tokens that both vocabularies have keep their embeddings.

    Args:
        model: A run folder, a checkpoint, a model folder or a Hub name.
        vocabulary: The new vocabulary: a vocabulary file, a tokenizer or a model.
        out: A new or empty folder for the adapted model.
        kind: How a vocabulary file tokenizes text: "bert", "char" or "space".

    Returns:
        A dict with `path`, `vocab_size`, and the number of tokens `kept`.
    """
    from pretrainer.tokenization.config import TokenizerConfig
    from pretrainer.training.inputs.tokenizer import named_tokenizers

    config = TokenizerConfig.parse({"path": vocabulary, "kind": kind}, "tokenizer.")
    named = named_tokenizers(config)
    source = _find_text_model(model, trust_remote_code)
    folder = user_path(out)
    require_unused(folder)

    from pretrainer.model_io.edit.replace_vocabulary import export_with_vocabulary

    assert named is not None
    kept = export_with_vocabulary(source, named.input_tokenizer, folder)
    return {"path": str(folder), "vocab_size": named.vocab_size, "kept": kept}


def read_input_embeddings(source: "PretrainedSource") -> Any:
    """Read a model's input embedding matrix, without loading its other weights."""
    from pretrainer.model_io.load.weights import open_weights

    model, read = open_weights(source)
    return read(model.vocab_parameters()[0])


def write_vectors(model: Name, out: Name, *, trust_remote_code: bool = False) -> dict[str, Any]:
    """Write a model's input embeddings to the new file `out`, in word2vec's text format.

    Returns a dict with `path`, `count` (the number of tokens) and `width` (the embedding size).
    """
    source = _find_text_model(model, trust_remote_code)
    path = require_new_file(out, "OUT")

    from pretrainer.inference import word_vectors

    embeddings = read_input_embeddings(source)
    count = word_vectors.write_vectors(embeddings, source.require_tokenizer(), path)
    return {"path": str(path), "count": count, "width": embeddings.shape[1]}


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
    """Find the tokens with the highest cosine similarity to each word.

    Args:
        model: A run folder, a checkpoint, a model folder or a Hub name.
        words: One word or several.
        context: A text that contains the words. With it, each candidate is put in the word's place
            and the hidden states there are compared. Without it, input embeddings are
            compared.
        candidates: The tokens to choose from. The default is the whole vocabulary.
        top_k: The number of tokens to return for each word.

    Returns:
        A dict with `words` and `nearest`, which has a list of `token` and `score` for each word.
    """
    from pretrainer.api.inference import check_texts
    from pretrainer.api.multimodal import load_for_inference
    from pretrainer.inference.config import FillMaskOptions

    top_k = FillMaskOptions.parse({"top_k": top_k}).top_k
    words = check_texts(words)
    source = _find_text_model(model, trust_remote_code)
    if context is not None and source.arch.modality == "text with images":
        raise UserError(f"--context: {source.name} reads no text without an image. Remove it.")

    from pretrainer.inference.word_vectors import (
        candidate_ids,
        nearest_by_embedding,
        nearest_in_context,
    )

    tokenizer = source.require_tokenizer()
    ids = candidate_ids(tokenizer, candidates)
    if context is None:
        nearest = list(
            nearest_by_embedding(read_input_embeddings(source), tokenizer, words, ids, top_k)
        )
    else:
        module, _ = load_for_inference(source, device)
        (text,) = check_texts(context)
        nearest = [nearest_in_context(module, tokenizer, word, text, ids, top_k) for word in words]
    return {"words": words, "nearest": nearest}
