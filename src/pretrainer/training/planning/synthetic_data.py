"""Stand-ins for a config's data, so that a run can be planned before any of it is read."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.data.schemas import schema_of
from pretrainer.media.config import FRAMES_PER_SECOND, AudioFeatureConfig, Patches
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model
from pretrainer.models.costs import Workload
from pretrainer.models.requirements import ModelRequirements, require_modality
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.objectives.s2t import STRIDE
from pretrainer.training.config import Config
from pretrainer.training.inputs.processor import patches_for
from pretrainer.training.inputs.tokenizer import named_tokenizer
from pretrainer.training.planning.scaling_rules import largest_vocabulary

ENDLESS = 10**15  # examples


class _Vocabulary(NamedTuple):
    size: int


@dataclass(frozen=True)
class _Objective:
    kind: Any
    vocab_size: int
    seq_len: int
    patches: Patches | None = None

    @property
    def is_contrastive(self) -> bool:
        return self.kind.is_contrastive

    def needs(self, name: str) -> ModelRequirements:
        labels = ("first", "second") * bool({"cls", "tag"} & set(self.kind.heads))
        needs = self.kind.declared(name, self.vocab_size, self.seq_len, labels)
        if needs.modality == "images":
            codes = self.vocab_size if self.kind.needs_image_tokenizer else None
            needs = replace(needs, vocab_size=0, target_vocab_size=codes)
        bins = AudioFeatureConfig().bins if needs.modality == "speech" else None
        return replace(
            needs, patches=self.patches if "images" in needs.modality else None, bins=bins
        )


class _Batches(NamedTuple):
    objective: _Objective
    work: Workload
    longest: float
    examples: int = ENDLESS


def _with_heads(base: PretrainedSource, wanted: tuple[str, ...]) -> PretrainedSource:
    """Only its weights, which are not fetched, would show a model's heads: assume the usual."""
    if base.hf_config is None or base.arch.head.kinds:
        return base
    heads = tuple(head for head in wanted if head in ("lm", "mlm"))
    return replace(base, arch=base.arch.with_settings(targets=heads))


class Sketch:
    """Like Inputs, for an endless corpus whose examples fill their length on every side."""

    records, known_tokens = (), None

    def __init__(self, config: Config) -> None:
        if config.train.epochs:
            raise UserError("train.epochs: `plan` reads no data. Give train.tokens instead.")
        self.base: PretrainedSource | None = None
        if (model := config.model).path:
            base = find_model(model.path, False, model.trust_remote_code, model.implementation)
            kind = OBJECTIVES[name := config.objective.name]
            require_modality(base.arch.modality, kind.modality, name, f"model.path: {base.name}")
            self.base = _with_heads(base, kind.heads)
        size = value_or(config.model.vocab_size, value_or(config.tokenizer.vocab_size, 0))
        if self.base:
            size = self.base.arch.vocab_size
        elif not size and (named := named_tokenizer(config.tokenizer)):
            size = named.size
        self.tokenizer = _Vocabulary(size or largest_vocabulary(config))

    def with_options(self, config: Config) -> Config:
        return config

    def batches(self, config: Config) -> _Batches:
        kind, length = OBJECTIVES[config.objective.name], int(config.data.seq_len)
        shares = {"lm": 1, "mlm": 0.15, "bilm": 2}
        scored = length * sum(shares.get(head, 0) for head in kind.heads)
        patches, read = None, length
        if schema_of(kind.layout).modality == "image":
            patches = (self.base and self.base.arch.image_patches) or patches_for(config.image)
            read = length * (kind.modality != "images") + 1 + patches.count
        elif schema_of(kind.layout).is_media:
            read = round(config.data.max_seconds * FRAMES_PER_SECOND / STRIDE)
        work = Workload(read + length * kind.decoder, length * kind.decoder, scored)
        return _Batches(_Objective(kind, self.tokenizer.size, length, patches), work, work.tokens)
