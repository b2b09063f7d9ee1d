"""Finds and opens the entries of `data.train` and `data.valid`, whether text or tokens."""

from collections.abc import Sequence

from pretrainer.core.errors import UserError
from pretrainer.core.objects import SCHEME
from pretrainer.core.secrets import is_redacted
from pretrainer.data.config import Corpus, Layout
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.discovery.locate import is_hub_dataset, locate, require_present
from pretrainer.data.io.formats import FORMAT_BY_EXTENSION, extension_of
from pretrainer.data.saved.corpus import SavedCorpus, SavedFolder, find_saved, saved_corpora
from pretrainer.data.saved.flat.corpus import FlatCorpus
from pretrainer.data.saved.flat.find import find_flat_corpus, is_megatron_prefix
from pretrainer.data.schemas import schema_of


def _names_files(path: str) -> bool:
    return not (
        path.startswith(("builtin://", SCHEME)) or is_hub_dataset(path) or is_redacted(path)
    )


def saved_at(path: str) -> SavedFolder | None:
    """Return the saved corpus that a value of `data.train` names, if it names one."""
    is_folder_name = _names_files(path) and not path.startswith(("http://", "https://"))
    return find_saved(path) if is_folder_name else None


def _locate_files(corpus: Corpus, key: str, layout: Layout) -> CorpusFiles:
    """Find the files of a corpus that is not a saved one, whether they hold token ids or not."""
    schema = schema_of(layout)
    is_text = corpus.format != "auto" or extension_of(corpus.path) in FORMAT_BY_EXTENSION
    if is_text or schema.is_media or schema.is_task or corpus.version == 1:
        return locate(corpus, key, layout)
    found, listing = find_flat_corpus(corpus, key) if _names_files(corpus.path) else (None, None)
    if found is None:
        return locate(corpus, key, layout, listing=listing)
    if layout != "documents":
        raise UserError(
            f"{key}: {corpus.path} holds the token ids of documents, and this objective reads "
            f"{layout}. Name the text, or use an objective such as lm, mlm or t5."
        )
    if corpus.skip_records or corpus.max_records:
        raise UserError(
            f"{key}: the token files of {corpus.path} are read whole. Remove data.skip_records and "
            "data.max_records, and limit the run with train.tokens."
        )
    return found


def locate_corpora(corpora: Sequence[Corpus], key: str, layout: Layout) -> list[CorpusFiles]:
    """Find the files of each corpus. A saved corpus gives one item for each of its parts."""
    located: list[CorpusFiles] = []
    for entry, corpus in enumerate(corpora):
        if not (saved := saved_at(corpus.path)):
            located.append(_locate_files(corpus, key, layout))
            located[-1].entry = entry
            continue
        parts = saved_corpora(saved, corpus, key, layout)
        if len(corpora) > 1 and corpus.weight is None:
            if key == "data.train" and len(parts) > 1 and parts[0].corpus.weight:
                raise UserError(
                    f"{key}: {corpus.path} is a mixture with weights. Give every entry a weight, "
                    f"as in '{key}=[{{path: {corpus.path}, weight: 3}}, ...]'."
                )
            for part in parts:
                part.corpus = part.corpus.replace(weight=None)
        for part in parts:
            part.entry = entry
        located += parts
    return located


def require_corpus_present(corpus: Corpus, key: str) -> None:
    """Raise an error if a local corpus does not exist. Remote corpora are not checked."""
    if not is_megatron_prefix(corpus.path):
        require_present(corpus, key)


def source_of_tokenizer(corpora: Sequence[CorpusFiles]) -> SavedFolder | None:
    """Return the saved corpus whose tokenizer a run uses, if no key and no model gives it one.

    Raise an error for flat token files, since a newly trained tokenizer cannot be theirs.
    """
    everything = [*corpora, *(other for corpus in corpora for other in corpus.validation)]
    for corpus in everything:
        if isinstance(corpus, FlatCorpus):
            raise UserError(
                f"tokenizer.path: {corpus.corpus.path} holds token ids. Name the tokenizer that "
                "made them, such as gpt2 for nanoGPT's files, or a model.path that has it."
            )
    return next((x.saved for x in everything if isinstance(x, SavedCorpus)), None)
