"""Builds a new run's tokenizer: from `tokenizer.path`, its pretrained model, or its data."""

from collections.abc import Sequence

from pretrainer.core.config import value_or
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.preprocess.train_tokenizer import BOTH_COLUMNS, learn_tokenizer
from pretrainer.data.schemas import schema_of
from pretrainer.model_io.load.locate import resolve_run
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.models.families import FAMILIES, NEED_PAD
from pretrainer.models.requirements import require_modality
from pretrainer.objectives.common.data_checks import accepts_target_tokenizer, require_one_tokenizer
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.load import load_configured_tokenizer, with_special_tokens
from pretrainer.tokenization.pipelines import required_pipeline
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.vocab_files import empty_tokenizer
from pretrainer.training.config import Config
from pretrainer.training.inputs.processor import require_used_sections, with_processor
from pretrainer.training.planning.scaling_rules import max_vocab_size


def named_tokenizer(section: TokenizerConfig, key: str = "tokenizer") -> Tokenizer | None:
    """Load the tokenizer at `section.path`, if that is set. Errors name the section as `key`."""
    if not section.path:
        return None
    try:
        name = resolve_run(section.path)
    except UserError as error:
        raise UserError(f"{key}.path: {error}") from None
    return load_configured_tokenizer(name, section, key)


def _base_model_tokenizer(section: TokenizerConfig, base: PretrainedSource) -> Tokenizer:
    """Return the pretrained model's tokenizer, or a compatible one that the config names."""
    named = named_tokenizer(section)
    original = base.tokenizer(section.trust_remote_code)
    tokenizer = named or original
    if tokenizer is None or not tokenizer.size:
        raise UserError(f"model.path: {base.name} has no tokenizer. Name it with tokenizer.path.")
    if tokenizer.size > base.arch.vocab_size:
        raise UserError(
            f"tokenizer.path: a vocabulary of {tokenizer.size:,} tokens does not fit the "
            f"{base.arch.vocab_size:,} rows of {base.name}. Use the model's own tokenizer."
        )
    if named and original and not original.vocabulary.items() <= named.vocabulary.items():
        raise UserError(
            f"tokenizer.path: its vocabulary gives other ids than the one {base.name} was trained "
            "with. Remove tokenizer.path, or model.path to train from scratch."
        )
    if not named and (section.kind, section.lowercase) != ("auto", "auto"):
        warn(f"tokenizer.kind is unused, since {base.name} brings its tokenizer.")
    return tokenizer


def _tokenizer_for_side(
    config: Config,
    key: str,
    base: PretrainedSource | None,
    corpora: Sequence[CorpusFiles],
    sides: Sequence[int],
) -> Tokenizer:
    """Load or train the tokenizer of the section `key`. `sides` are the text columns it reads."""
    section = getattr(config, key)
    objective = OBJECTIVES[config.objective.name]
    tokenizer = _base_model_tokenizer(section, base) if base else named_tokenizer(section, key)
    if tokenizer is None:
        max_size = min(max_vocab_size(config), value_or(config.model.vocab_size, 2**31))
        family = config.model.family  # of the native families, only Qwen2 dictates a tokenizer
        pipeline = None if family in {"auto", *FAMILIES} - {"qwen2"} else required_pipeline(family)
        tokenizer = learn_tokenizer(
            corpora,
            section,
            objective.tokenizer_roles(),
            max_size,
            objective.layout,
            sides,
            pipeline,
        )
    loaded_size = tokenizer.size
    tokenizer = with_special_tokens(tokenizer, section, key)
    roles = list(objective.special_tokens)
    if (
        objective.requirements.adds_special_tokens
        and (base.arch if base else config.model).family in NEED_PAD
    ):
        roles.append("pad")  # these families count their positions from the padding token
    tokenizer.require(roles, config.objective.name, key)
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
    return tokenizer


def _text_tokenizer(
    config: Config, base: PretrainedSource | None, corpora: Sequence[CorpusFiles]
) -> Tokenizer:
    name = config.objective.name
    separate_target = config.target_tokenizer is not None
    if separate_target and not accepts_target_tokenizer(OBJECTIVES[name]):
        raise UserError(f"target_tokenizer: {name} writes in the tokens that it reads. Remove it.")
    if separate_target and base:
        raise UserError(f"target_tokenizer: {base.name} has its own vocabulary. Remove it.")
    tokenizer = _tokenizer_for_side(
        config, "tokenizer", base, corpora, (0,) if separate_target else BOTH_COLUMNS
    )
    if separate_target:
        target = _tokenizer_for_side(config, "target_tokenizer", None, corpora, (1,)).target
        tokenizer = tokenizer.with_target(target)
    require_one_tokenizer(
        OBJECTIVES[name], tokenizer, name, str(config.tokenizer.path or config.model.path)
    )
    if value_or(config.model.vocab_size, tokenizer.size) < tokenizer.size:
        raise UserError(
            f"model.vocab_size: {config.model.vocab_size} rows do not fit a vocabulary of "
            f"{tokenizer.size:,} tokens. Raise it or remove it."
        )
    return tokenizer


def build_tokenizer(
    config: Config, base: PretrainedSource | None, corpora: Sequence[CorpusFiles]
) -> Tokenizer:
    """Return a new run's tokenizer, with its image or audio preprocessing if it needs any."""
    name = config.objective.name
    objective = OBJECTIVES[name]
    require_used_sections(config)
    if base:
        require_modality(
            base.arch.modality, objective.requirements.modality, name, f"model.path: {base.name}"
        )
    if objective.requirements.modality != "images":
        tokenizer = _text_tokenizer(config, base, corpora)
    else:
        tokenizer = empty_tokenizer()
        if config.tokenizer.replace(kind="auto") != TokenizerConfig() or config.target_tokenizer:
            warn(f"the tokenizer's keys have no effect, since {name} reads no text.")
    if not schema_of(objective.layout).is_media:
        return tokenizer.with_medium(None)
    return with_processor(tokenizer, config, base.tokenizer() if base else None, corpora)
