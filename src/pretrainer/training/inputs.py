"""A config's tokenizer and prepared data: everything that comes before the model."""

from dataclasses import dataclass
from typing import Any

from pretrainer.core.config import chosen
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.locate import Located, locate
from pretrainer.data.prepare import Prepared, prepare_corpus
from pretrainer.data.shards import TokenStore
from pretrainer.data.vocabulary import learn_tokenizer
from pretrainer.hf.locate import Saved, find_model, resolve_run
from pretrainer.objectives.base import Objective, Source
from pretrainer.objectives.batches import Batches
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.load import load_tokenizer
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.sizing import largest_vocabulary


@dataclass(frozen=True)
class Inputs:
    tokenizer: Tokenizer
    base: Saved | None  # the model to start from
    train: list[Prepared]
    valid: list[Prepared]

    @property
    def held_out(self) -> list[TokenStore]:
        stores = [part.main for part in self.valid] or [part.held_out for part in self.train]
        return [store for store in stores if store.tokens]

    def summary(self) -> dict[str, Any]:
        train = [part.summary() for part in self.train]
        totals = {key: sum(part[key] for part in train) for key in ("records", "tokens", "skipped")}
        valid = [part.summary() for part in self.valid]
        return totals | {"vocab_size": self.tokenizer.size, "train": train, "valid": valid}

    def objective(self, config: Config, seq_len: int) -> Objective:
        kind = OBJECTIVES[config.objective.name]
        return kind(config.objective.options(), self.tokenizer, seq_len, config.data)

    def sources(self, objective: Objective) -> list[Source]:
        return [objective.source(part.main, part.located.corpus.path) for part in self.train]

    def batches(self, config: Config) -> Batches:
        """`config` must be resolved."""
        objective = self.objective(config, int(config.data.seq_len))
        weights = [weight for part in self.train if (weight := part.located.corpus.weight)]
        size, seed = int(config.train.batch_size), config.train.seed
        return Batches(objective, self.sources(objective), weights, size, seed)


def named_tokenizer(config: Config) -> Tokenizer | None:
    if not config.tokenizer.path:
        return None
    try:
        return load_tokenizer(
            resolve_run(config.tokenizer.path), config.tokenizer.trust_remote_code
        )
    except UserError as error:
        raise UserError(f"tokenizer.path: {error}") from None


def _existing_tokenizer(config: Config, base: Saved | None) -> Tokenizer | None:
    """Return the tokenizer that the config or the model brings, having checked it against both."""
    named = named_tokenizer(config)
    own = base.tokenizer(config.tokenizer.trust_remote_code) if base else None
    tokenizer = named or own
    if base and not tokenizer:
        raise UserError(f"model.path: {base.name} has no tokenizer. Name it with tokenizer.path.")
    if base and tokenizer and tokenizer.size > base.shape.vocab_size:
        raise UserError(
            f"tokenizer.path: a vocabulary of {tokenizer.size:,} tokens does not fit the "
            f"{base.shape.vocab_size:,} rows of {base.name}. Use the model's own tokenizer."
        )
    if base and named and own and not own.vocabulary.items() <= named.vocabulary.items():
        raise UserError(
            f"tokenizer.path: its vocabulary gives other ids than the one {base.name} was trained "
            "with. Remove tokenizer.path, or model.path to train from scratch."
        )
    if tokenizer and chosen(config.tokenizer.vocab_size, tokenizer.size) != tokenizer.size:
        raise UserError(
            f"tokenizer.vocab_size: the vocabulary of {config.tokenizer.path or config.model.path} "
            f"has {tokenizer.size:,} tokens and cannot be resized. Remove tokenizer.vocab_size."
        )
    if tokenizer and config.tokenizer.kind != "bpe":
        notice("Warning: tokenizer.kind is unused, since a tokenizer is loaded and not trained.")
    return tokenizer


def _base_model(config: Config) -> Saved | None:
    try:
        return find_model(config.model.path) if config.model.path else None
    except UserError as error:
        raise UserError(f"model.path: {error}") from None


def _locate(config: Config) -> tuple[list[Located], list[Located]]:
    train = [locate(corpus, "data.train") for corpus in config.data.corpora("train")]
    valid = [locate(corpus, "data.valid") for corpus in config.data.corpora("valid")]
    held_out = {file.path.resolve() for located in valid for file in located.files}
    for located in train if held_out else ():
        both = [file for file in located.files if file.path.resolve() in held_out]
        if len(both) == len(located.files):
            notice(f"Warning: {located.corpus.path} is also in data.valid, so it is not held out.")
        elif both:
            located.files = [file for file in located.files if file.path.resolve() not in held_out]
            notice(f"Not training on {len(both)} file(s) of data.valid (first: {both[0].name}).")
    return train, valid


def load_inputs(config: Config, resumed: Tokenizer | None = None) -> Inputs:
    """Prepare the data. A `resumed` run has its tokenizer, and no longer needs `model.path`."""
    train, valid = _locate(config)
    roles = OBJECTIVES[config.objective.name].special_tokens
    base = None if resumed else _base_model(config)
    tokenizer = resumed or _existing_tokenizer(config, base)
    if tokenizer is None:
        largest = min(largest_vocabulary(config), chosen(config.model.vocab_size, 2**31))
        tokenizer = learn_tokenizer(train, config.tokenizer, roles, largest)
    tokenizer.require(roles, config.objective.name)
    if chosen(config.model.vocab_size, tokenizer.size) < tokenizer.size:
        raise UserError(
            f"model.vocab_size: {config.model.vocab_size} rows do not fit a vocabulary of "
            f"{tokenizer.size:,} tokens. Raise it or remove it."
        )
    inputs = Inputs(
        tokenizer,
        base,
        [prepare_corpus(located, tokenizer, split=not valid) for located in train],
        [prepare_corpus(located, tokenizer, split=False) for located in valid],
    )
    for part in inputs.train + inputs.valid:
        part.announce()
    return inputs
