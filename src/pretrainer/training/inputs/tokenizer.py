"""Builds a new run's tokenizers: from `tokenizer.path`, its pretrained model, or its data."""

from collections.abc import Sequence
from dataclasses import replace

from pretrainer.core.config import value_or
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.train_tokenizer import BOTH_COLUMNS, learn_tokenizer
from pretrainer.data.saved.sources import saved_at, source_of_tokenizer
from pretrainer.model_io.embedding_defaults import inherited_settings
from pretrainer.model_io.load.locate import resolve_run
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.models.config import choose_family
from pretrainer.models.families import FAMILIES, NEED_PAD
from pretrainer.objectives.common.data_checks import accepts_target_tokenizer, require_one_tokenizer
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.load import load_configured_tokenizers, with_special_tokens
from pretrainer.tokenization.pipelines import Pipeline, required_pipeline, runtime_pipeline
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.planning.scaling_rules import is_short_lm_run, max_vocab_size


def named_tokenizers(section: TokenizerConfig, key: str = "tokenizer") -> Processor | None:
    """Load the tokenizers at `section.path`, if that is set. Errors name the section as `key`."""
    if not section.path:
        return None
    if saved := saved_at(section.path):
        return saved.processor
    try:
        name = resolve_run(section.path)
    except UserError as error:
        raise UserError(f"{key}.path: {error}") from None
    return load_configured_tokenizers(name, section, key)


def _base_model_tokenizers(section: TokenizerConfig, base: PretrainedSource) -> Processor:
    """Return the pretrained model's tokenizers, or compatible ones that the config names."""
    named = named_tokenizers(section)
    original = base.processor(section.trust_remote_code)
    chosen = named or original
    if chosen is None or not chosen.vocab_size:
        raise UserError(f"model.path: {base.name} has no tokenizer. Name it with tokenizer.path.")
    tokenizer = chosen.input_tokenizer
    if tokenizer.size > base.arch.vocab_size:
        raise UserError(
            f"tokenizer.path: a vocabulary of {tokenizer.size:,} tokens does not fit the "
            f"{base.arch.vocab_size:,} rows of {base.name}. Use the model's own tokenizer."
        )
    old = original.tokenizer if original else None
    if named and old and not old.vocabulary.items() <= tokenizer.vocabulary.items():
        raise UserError(
            f"tokenizer.path: its vocabulary gives other ids than the one {base.name} was trained "
            "with. Remove tokenizer.path, or model.path to train from scratch."
        )
    if not named and (section.kind, section.lowercase) != ("auto", "auto"):
        warn(f"tokenizer.kind is unused, since {base.name} brings its tokenizer.")
    return Processor(tokenizer, chosen.target_tokenizer)


def new_pipeline(config: Config) -> Pipeline | None:
    """Return the pipeline that a new tokenizer needs to keep its ids in other programs."""
    family = choose_family(config.model.given(), OBJECTIVES[config.objective.name].family)
    if pipeline := runtime_pipeline(family, config.data.version):
        return pipeline
    # Of the native families, only Qwen2 has a tokenizer that `transformers` insists on.
    return None if family in FAMILIES and family != "qwen2" else required_pipeline(family)


def train_section_tokenizer(config: Config, key: str, corpora: Sequence[CorpusFiles]) -> Tokenizer:
    """Train the tokenizer of the section `key` on the columns that it reads, or find it cached."""
    objective = OBJECTIVES[config.objective.name]
    columns: Sequence[int] = BOTH_COLUMNS
    if config.target_tokenizer is not None:
        columns = (0,) if key == "tokenizer" else (1,)
    size = sum(corpus_files.size for corpus_files in corpora)
    return learn_tokenizer(
        corpora,
        getattr(config, key),
        objective.tokenizer_roles(),
        min(max_vocab_size(config, size), value_or(config.model.vocab_size, 2**31)),
        objective.layout,
        columns,
        new_pipeline(config),
        key,
        generous=is_short_lm_run(config, size),
    )


def _tokenizers_for_section(
    config: Config, key: str, base: PretrainedSource | None, corpora: Sequence[CorpusFiles]
) -> Processor:
    """Load or train the tokenizer of the section `key`."""
    section = getattr(config, key)
    objective = OBJECTIVES[config.objective.name]
    processor = _base_model_tokenizers(section, base) if base else named_tokenizers(section, key)
    if processor is None and (saved := source_of_tokenizer(corpora)):
        processor = saved.processor_for(section, objective.special_tokens, config.objective.name)
    if processor is None:
        processor = Processor(train_section_tokenizer(config, key, corpora))
    loaded_size = processor.vocab_size
    tokenizer = with_special_tokens(processor.input_tokenizer, section, key)
    roles = list(objective.special_tokens)
    if (
        objective.requirements.adds_special_tokens
        and (base.arch if base else config.model).family in NEED_PAD
    ):
        roles.append("pad")  # these families count their positions from the padding token
    Processor(tokenizer).require_text(roles, config.objective.name, key)
    if not inherited_settings(objective, base):
        tokenizer = objective.adapt_tokenizer(config.objective.options(), tokenizer)
    if (base or section.path) and section.vocab_size not in ("auto", loaded_size, tokenizer.size):
        raise UserError(
            f"{key}.vocab_size: the vocabulary of {section.path or config.model.path} has "
            f"{loaded_size:,} tokens and cannot be resized here. Remove {key}.vocab_size; "
            "`pretrainer tokenizer extend` adds tokens."
        )
    if tokenizer.size > loaded_size:
        notice(
            f"The template adds {tokenizer.size - loaded_size} special tokens to the vocabulary."
        )
    return replace(processor, tokenizer=tokenizer)


def build_tokenizers(
    config: Config, base: PretrainedSource | None, corpora: Sequence[CorpusFiles]
) -> Processor:
    """Return a processor with a new run's tokenizer, and its target tokenizer if it has one."""
    name = config.objective.name
    separate_target = config.target_tokenizer is not None
    if separate_target and not accepts_target_tokenizer(OBJECTIVES[name]):
        raise UserError(f"target_tokenizer: {name} writes in the tokens that it reads. Remove it.")
    if separate_target and base:
        raise UserError(f"target_tokenizer: {base.name} has its own vocabulary. Remove it.")
    processor = _tokenizers_for_section(config, "tokenizer", base, corpora)
    if separate_target:
        target = _tokenizers_for_section(config, "target_tokenizer", None, corpora)
        processor = replace(processor, target_tokenizer=target.output_tokenizer)
    require_one_tokenizer(
        OBJECTIVES[name], processor, name, str(config.tokenizer.path or config.model.path)
    )
    if value_or(config.model.vocab_size, processor.vocab_size) < processor.vocab_size:
        raise UserError(
            f"model.vocab_size: {config.model.vocab_size} rows do not fit a vocabulary of "
            f"{processor.vocab_size:,} tokens. Raise it or remove it."
        )
    return processor
