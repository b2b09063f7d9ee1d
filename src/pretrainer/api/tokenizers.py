"""Training a tokenizer, and extending a model's vocabulary."""

import os
from typing import Any

from pretrainer.api import Name, check_reading_keys
from pretrainer.api.objects import Data, Model, takes_objects
from pretrainer.core.files import new_folder, require_unused, user_path


@takes_objects(model=None, data="data", use="train")
def train_tokenizer(
    data: Data,
    out: Name,
    *,
    kind: str = "bpe",
    vocab_size: int | str = "auto",
    objective: str = "lm",
    **reading: Any,
) -> dict[str, Any]:
    """Train a tokenizer that `transformers` loads.

    Args:
        data: The text to train on, in any form that `data.train` takes.
        out: A new or empty folder.
        kind: "bpe", "wordpiece", "unigram", "bert", "char" or "space".
        vocab_size: The number of tokens. "auto" chooses it from the size of the data.
        objective: The training objective, which decides the special tokens and how text is split.
        **reading: Options for reading the data, from the config's `data` section, such as
            `encoding` or `text_field`.

    Returns:
        A dict with `path` and `vocab_size`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig
    from pretrainer.tokenization.config import TokenizerConfig

    config = TokenizerConfig.parse({"kind": kind, "vocab_size": vocab_size}, "tokenizer.")
    objective_class = OBJECTIVES[ObjectiveConfig.parse({"name": objective}, "objective.").name]
    corpora = DataConfig.parse({"train": data, **check_reading_keys(reading)}, "data.").corpora(
        "train"
    )
    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.preprocess.train_tokenizer import learn_tokenizer
    from pretrainer.tokenization.pipelines import runtime_pipeline

    files = [locate(corpus, "data", objective_class.layout) for corpus in corpora]
    folder = user_path(out)
    require_unused(folder)
    tokenizer = learn_tokenizer(
        files,
        config,
        objective_class.tokenizer_roles(),
        layout=objective_class.layout,
        pipeline=runtime_pipeline(objective_class.family, corpora[0].version),
    )
    with new_folder(folder) as temporary:
        tokenizer.save(temporary)
    return {"path": str(folder), "vocab_size": tokenizer.size}


@takes_objects(data="data", use="train")
def extend_tokenizer(
    model: Model,
    data: Data,
    out: Name,
    *,
    add: int | str,
    init: str = "mean",
    trust_remote_code: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Add tokens to a model's tokenizer and embeddings, so that new text needs fewer tokens.

    Args:
        model: A run folder, a checkpoint, a model folder or a Hub name.
        data: The text to learn the new tokens from, in any form that `data.train` takes.
        out: A new or empty folder for the extended model.
        add: The maximum number of tokens to add.
        init: How the new embeddings start. `mean` averages the subwords that each token replaces.
            `bigrams` adds what the text's bigram counts say, and runs the model in fp32 to do so.
        **reading: Options for reading the data, as for `train_tokenizer`.

    Returns:
        A dict with `path`, `vocab_size`, the number of tokens `added`, and
            `tokens_per_character_before` and `tokens_per_character_after`.
    """
    from pretrainer.data.config import DataConfig
    from pretrainer.tokenization.config import ExtendOptions

    options = ExtendOptions.parse({"add": add, "init": init})
    corpora = DataConfig.parse({"train": data, **check_reading_keys(reading)}, "data.").corpora(
        "train"
    )
    from pretrainer.data.discovery.locate import locate
    from pretrainer.data.preprocess.train_tokenizer import sample_text
    from pretrainer.model_io.load.pretrained import find_model

    files = [locate(corpus, "data") for corpus in corpora]
    folder = user_path(out)
    require_unused(folder)
    source = find_model(os.fspath(model), trust_remote_code=trust_remote_code)
    from pretrainer.model_io.edit.extend_vocabulary import extend_model

    return extend_model(source, sample_text(files)[0], options, folder)
