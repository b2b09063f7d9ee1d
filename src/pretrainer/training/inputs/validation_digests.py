"""Identifies a run's validation data, so that `compare` knows which scores it may rank."""

from pretrainer.core.config import Section
from pretrainer.core.errors import UserError
from pretrainer.core.files import value_digest
from pretrainer.data.preprocess.summary import PreparedCorpus
from pretrainer.data.saved.base import TokenCorpus
from pretrainer.data.schemas import schema_of
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, objective_class

_PROBE = "The  end, at last\nof It."


class ValidationDigests(Section):
    tokens: str  # equal for the same token ids
    text: str | None  # equal for the same text under any tokenizer; None if the data is not text
    lossless: bool  # whether the tokens hold all of the text, without which bits per byte flatter


def _keeps_case_and_spaces(tokenizer: Tokenizer) -> bool:
    try:
        return tokenizer.decode(tokenizer.encode(_PROBE)).strip() == _PROBE
    except UserError:  # its vocabulary lacks these characters
        return False


def _text_key(corpus: PreparedCorpus, is_slice: bool) -> list[object]:
    files = corpus.corpus_files
    if is_slice:
        fold = [files.corpus.folds, files.corpus.fold]
        return [files.digest, files.split_key(), fold]
    return [files.digest, corpus.main.bytes]


def describe_validation(config: Config, data: PreparedData) -> ValidationDigests:
    sliced = [corpus for corpus in data.train if data.scores_slices and corpus.held_out.tokens]
    corpora = [*data.valid, *sliced]
    datasets = [corpus.main for corpus in data.valid] + [corpus.held_out for corpus in sliced]
    tokens = value_digest(sorted(dataset.fingerprint for dataset in datasets))
    has_token_files = any(isinstance(x.corpus_files, TokenCorpus) for x in corpora)
    if has_token_files or schema_of(objective_class(config).layout).is_media:
        return ValidationDigests(tokens=tokens, text=None, lossless=False)
    keys = [_text_key(x, False) for x in data.valid] + [_text_key(x, True) for x in sliced]
    has_unknown = any(corpus.counts["unknown"] for corpus in corpora)
    lossless = not has_unknown and _keeps_case_and_spaces(data.processor.input_tokenizer)
    text = value_digest(sorted(map(value_digest, keys)))
    return ValidationDigests(tokens=tokens, text=text, lossless=lossless)
