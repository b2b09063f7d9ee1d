"""Building and growing a vocabulary."""

import os
from collections.abc import Sequence
from typing import Any

from pretrainer.api import Name, reading_keys
from pretrainer.core.files import new_folder, require_unused, user_path


def train_tokenizer(
    data: Name | Sequence[Name],
    out: Name,
    *,
    kind: str = "bpe",
    vocab_size: int | str = "auto",
    objective: str = "lm",
    **reading: Any,
) -> dict[str, Any]:
    """Train a tokenizer into the folder `out`, with the special tokens that `objective` needs.

    `reading` takes the keys of `data`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
    from pretrainer.tokenization.config import TokenizerConfig

    config = TokenizerConfig.parse({"kind": kind, "vocab_size": vocab_size}, "tokenizer.")
    served = OBJECTIVES[ObjectiveConfig.parse({"name": objective}, "objective.").name]
    corpora = DataConfig.parse({"train": data, **reading_keys(reading)}, "data.").corpora("train")
    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.preprocess.train_tokenizer import learn_tokenizer

    located = [locate(corpus, "data", served.layout) for corpus in corpora]
    require_unused(folder := user_path(out))
    tokenizer = learn_tokenizer(located, config, served.roles(), layout=served.layout)
    with new_folder(folder) as temporary:
        tokenizer.save(temporary)
    return {"path": str(folder), "vocab_size": tokenizer.size}


def extend_tokenizer(
    model: Name,
    data: Name | Sequence[Name],
    out: Name,
    *,
    add: int | str,
    trust_remote_code: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Write to `out` the model with up to `add` more tokens, which shorten the text in `data`.

    `reading` takes the keys of `data`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.tokenization.config import Extension

    count = Extension.parse({"add": add}).add
    corpora = DataConfig.parse({"train": data, **reading_keys(reading)}, "data.").corpora("train")
    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.preprocess.train_tokenizer import sample_text
    from pretrainer.model_io.load.pretrained import find_model

    located = [locate(corpus, "data") for corpus in corpora]
    require_unused(folder := user_path(out))
    saved = find_model(os.fspath(model), trust_remote_code=trust_remote_code)
    from pretrainer.model_io.edit.extend_vocabulary import extend_model

    return extend_model(saved, sample_text(located)[0], count, folder)
