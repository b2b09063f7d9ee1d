"""What planning needs to know about the data: measured for `train`, and assumed for `plan`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

from pretrainer.core.config import value_or
from pretrainer.core.errors import Outage, UserError
from pretrainer.data.saved.corpus import SavedFolder
from pretrainer.data.saved.sources import saved_at
from pretrainer.data.schemas import schema_of
from pretrainer.media.config import FRAMES_PER_SECOND, AudioFeatureConfig
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.models.costs import Workload
from pretrainer.models.requirements import ModelRequirements, require_modality
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.common.chat import input_lengths
from pretrainer.objectives.common.lengths import fitting_length
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.objectives.s2t import STRIDE
from pretrainer.objectives.sft import ChatTuning
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, objective_class
from pretrainer.training.inputs.processor import choose_patches
from pretrainer.training.inputs.teacher import TeacherSource, find_teacher
from pretrainer.training.inputs.tokenizer import named_tokenizers
from pretrainer.training.planning.scaling_rules import max_vocab_size
from pretrainer.training.stages import check_weight_counts

ENDLESS = 10**15  # examples
SCORED_FRACTIONS = {"lm": 1, "mlm": 0.15, "bilm": 2}  # labels per token, by head


@dataclass(frozen=True)
class ExampleStats:
    """Describes the training examples at one sequence length."""

    seq_len: int
    count: int  # in one epoch
    work: Workload  # of an average example
    max_tokens: float  # of the longest possible example
    requirements: Callable[[str], ModelRequirements]  # of the model, given the objective's name
    packs_documents: bool = False  # whether a causal model's examples span several documents
    isolates_documents: bool = False  # whether attention stops at document boundaries
    # For each source: its fingerprint, its examples, and its relative number of them in a batch.
    sources: tuple[str, ...] = ("",)
    sizes: tuple[int, ...] = (ENDLESS,)
    weights: tuple[float, ...] = (1.0,)

    @classmethod
    def from_sampler(cls, sampler: BatchSampler) -> Self:
        objective = sampler.objective
        packs = isinstance(objective, LanguageModeling) and objective.options.full_sentences
        return cls(
            seq_len=objective.seq_len,
            count=sampler.num_examples,
            work=sampler.workload,
            max_tokens=sampler.max_example_tokens,
            requirements=objective.model_requirements,
            packs_documents=packs,
            isolates_documents=objective.isolates_documents,
            sources=sampler.fingerprints,
            sizes=tuple(map(len, sampler.sources)),
            weights=sampler.example_weights,
        )


@dataclass(frozen=True)
class DataStats:
    """Describes the data before the sequence length is chosen."""

    vocab_size: int
    examples_for: Callable[[Config], ExampleStats]  # the config must have its `data.seq_len`
    auto_seq_len: Callable[[int], int]  # the objective's length, given a causal model's
    base: PretrainedSource | None = None  # the pretrained model to start from
    base_vocab_size: int | None = None  # of the tokenizer that `base` was trained with
    chat_length: Callable[[], int] | None = None  # for `sft`: what fits nearly all conversations
    teacher: TeacherSource | None = None


def measure_data(config: Config, data: PreparedData) -> DataStats:
    def examples_for(candidate: Config) -> ExampleStats:
        train = candidate.train.replace(batch_size=1)
        return ExampleStats.from_sampler(data.batch_sampler(candidate.replace(train=train)))

    @cache  # an objective may scan every record for this
    def auto_seq_len(default: int) -> int:
        return objective_class(config).auto_seq_len(default, data.datasets)

    vocab_size = data.processor.vocab_size
    stats = DataStats(vocab_size, examples_for, auto_seq_len, data.base, data.base_vocab_size)
    stats = replace(stats, teacher=data.teacher)
    if issubclass(objective_class(config), ChatTuning):
        return replace(stats, chat_length=partial(fitting_length, data.datasets, 0, input_lengths))
    return stats


def find_base_without_weights(config: Config) -> PretrainedSource | None:
    """Open `model.path` from its config alone. Return None for a new model."""
    model, name = config.model, config.objective.name
    if not model.path:
        return None
    base = find_model(model.path, False, model.trust_remote_code, model.requested_implementation)
    objective = OBJECTIVES[name]
    require_modality(
        base.arch.modality, objective.requirements.modality, name, f"model.path: {base.name}"
    )
    if base.hf_config is None or base.arch.head.kinds:
        return base
    # Only the weights would show which heads the model has, so assume the usual ones.
    heads = tuple(head for head in objective.heads if head in ("lm", "mlm"))
    return replace(base, arch=base.arch.with_settings(targets=heads))


def _assume_examples(
    config: Config,
    base: PretrainedSource | None,
    vocab_size: int,
    corpus_tokens: int | None,
    teacher: TeacherSource | None,
) -> ExampleStats:
    objective, seq_len = OBJECTIVES[config.objective.name], int(config.data.seq_len)
    schema = schema_of(objective.layout)
    patches = None
    input_tokens = seq_len
    if schema.modality == "image":
        patches = (base and base.arch.image_patches) or choose_patches(config.image)
        text_tokens = 0 if objective.requirements.modality == "images" else seq_len
        input_tokens = text_tokens + 1 + patches.count
    elif schema.is_media:
        input_tokens = round(config.data.max_seconds * FRAMES_PER_SECOND / STRIDE)
    decoder_tokens = seq_len if objective.decoder else 0
    scored = seq_len * sum(SCORED_FRACTIONS.get(head, 0) for head in objective.heads)
    work = Workload(
        input_tokens + decoder_tokens,
        decoder_tokens,
        scored,
        teacher.model.arch if teacher else None,
    )

    def requirements(name: str) -> ModelRequirements:
        labels = ("first", "second") if {"cls", "tag"} & set(objective.heads) else ()
        required = objective.static_model_requirements(name, vocab_size, seq_len, labels)
        if required.modality == "images":
            vq_tokens = vocab_size if objective.requirements.needs_image_tokenizer else None
            required = replace(required, vocab_size=0, target_vocab_size=vq_tokens)
        bins = AudioFeatureConfig().bins if required.modality == "speech" else None
        return replace(
            required, patches=patches if "images" in required.modality else None, bins=bins
        )

    count = corpus_tokens // seq_len if corpus_tokens else ENDLESS
    return ExampleStats(seq_len, count, work, work.tokens, requirements, sizes=(count,))


def saved_corpora(config: Config) -> list[SavedFolder | None]:
    """Return, for each entry of `data.train`, the saved corpus that it names."""
    try:
        return [saved_at(corpus.path) for corpus in config.data.corpora("train")]
    except Outage:  # a plan is often made away from the data
        return []


def assume_data(config: Config, corpus_tokens: int | None = None) -> DataStats:
    """Describe a corpus without reading it. It has no padding, and is endless unless saved."""
    saved = saved_corpora(config)
    if saved and all(saved):
        corpus_tokens = sum(part.tokens for x in saved if x for part in x.manifest.train)
    if saved:
        check_weight_counts(config, sum(len(x.manifest.train) if x else 1 for x in saved))
    if config.train.epochs and not corpus_tokens:
        raise UserError("train.epochs: `plan` reads no data. Give train.tokens instead.")
    base = find_base_without_weights(config)
    teacher = find_teacher(config, weights=False)
    size = value_or(config.model.vocab_size, value_or(config.tokenizer.vocab_size, 0))
    if base:
        size = base.arch.vocab_size
    elif teacher and teacher.tokenizer:
        size = value_or(config.model.vocab_size, teacher.tokenizer.size)
    elif not size and (named := named_tokenizers(config.tokenizer)):
        size = named.vocab_size
    elif config.model.vocab_size == "auto" and not config.tokenizer.path:
        size = next((x.processor.vocab_size for x in saved if x), size)
    vocab_size = size or max_vocab_size(config)
    return DataStats(
        vocab_size,
        lambda candidate: _assume_examples(candidate, base, vocab_size, corpus_tokens, teacher),
        lambda default: objective_class(config).auto_seq_len(default, ()),
        base,
        teacher=teacher,
    )
