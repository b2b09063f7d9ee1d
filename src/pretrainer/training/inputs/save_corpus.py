"""`pretrainer prepare --save`: stores a config's tokens and their tokenizer as a corpus."""

from contextlib import ExitStack
from functools import cache
from typing import Any

from pretrainer.core import storage
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.secrets import without_url_secrets
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.saved.corpus import TOKENIZER_KEYS
from pretrainer.data.saved.in_place import tokenize_in_place
from pretrainer.data.saved.manifest import Part
from pretrainer.data.saved.save import open_writer, require_own_folder, require_replaceable
from pretrainer.data.schemas import schema_of
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.planning.scaling_rules import assuming_a_gpu


def _describe(prepared: PreparedCorpus) -> Part:
    corpus = prepared.corpus_files.corpus
    return Part(
        folder=prepared.main.folder.parent.name,
        source=without_url_secrets(corpus.path),
        name=corpus.name,
        weight=corpus.weight,
        is_examples=corpus.format == "examples",
        skip_records=corpus.skip_records,
        max_records=corpus.max_records,
        tokens=prepared.main.tokens,
        held_out_tokens=prepared.held_out.tokens,
        source_files=prepared.summary()["read_by_extension"],
    )


def _require_text(corpora: list[CorpusFiles]) -> None:
    for files in corpora:
        if isinstance(files, TokenCorpus):
            raise UserError(
                f"--save: {files.corpus.path} is already tokens, which data.train and data.valid "
                "take as they are. Name only text."
            )


def save_corpus(config: Config, name: str) -> dict[str, Any]:
    """Tokenize the config's data, store it at the path or URL `name`, and return its summary."""
    objective = config.objective.name
    layout = OBJECTIVES[objective].layout
    if schema_of(layout).is_media or schema_of(layout).is_task:
        raise UserError(
            f"--save: only the data of an objective on text can be saved, and not that of "
            f"{objective}. Remove --save to prepare it in the cache."
        )
    if not name:
        raise UserError("--save: the name is empty. Name a new or empty folder.")
    root = storage.locate(name)
    require_own_folder(root)
    corpora = (*config.data.corpora("train"), *config.data.corpora("valid"))
    require_replaceable(root, [corpus.path for corpus in corpora])
    with ExitStack() as stack:
        # The folder is only touched once there are tokens to write, so a mistake leaves no trace.
        get_writer = cache(lambda: stack.enter_context(open_writer(root)))

        def tokenize_on_cluster(files: CorpusFiles, **options: Any) -> PreparedCorpus:
            return tokenize_in_place(get_writer(), files, **options)

        tokenize = tokenize_on_cluster if config.engine.ray else None
        data = prepare_data(assuming_a_gpu(config), tokenize=tokenize, check_files=_require_text)
        folders = [corpus.main.folder.parent for corpus in (*data.train, *data.valid)]
        if not storage.is_remote(folders[0]):
            data.with_options(config)  # rejects data that the objective cannot use at any length
        writer = get_writer()
        if not config.engine.ray:
            for folder in folders:
                writer.copy(folder, folder.name)
        tokenizer = writer.add_tokenizer(data.processor)
        writer.commit(
            layout=layout,
            objective=objective,
            tokenizer=tokenizer,
            tokenizer_keys=config.tokenizer.model_dump(include=set(TOKENIZER_KEYS)),
            train=list(map(_describe, data.train)),
            valid=list(map(_describe, data.valid)),
        )
    notice(f"Saved the corpus. Train on it with data.train={name}")
    return data.summary() | {"path": without_url_secrets(name)}
