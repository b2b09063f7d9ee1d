"""The `objective` config section, and the registry of objectives and tasks."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from pretrainer.core.config import Section
from pretrainer.core.registry import Registry

if TYPE_CHECKING:
    from pretrainer.objectives.base import Objective

# The prefixes of the objectives' options that validation does not use.
_TRAINING_OPTIONS = (
    *("label_smoothing", "full_sentences", "packing"),
    *("crop", "flip", "frequency_mask", "time_mask"),
)
TASKS = {
    "classifier": "classifier:Classifier",
    "multi_label": "multi_label:MultiLabel",
    "multi_task": "multi_task:MultiTask",
    "siamese": "classifier:Siamese",
    "prompt": "prompt:Prompt",
    "regression": "regression:Regression",
    "ranking": "classifier:Ranking",
    "simcse": "simcse:SimCse",
    "retrieval": "retrieval:Retrieval",
    "ner": "ner:Tagging",
    "extractive_qa": "extractive_qa:ExtractiveQa",
    "multiple_choice": "multiple_choice:MultipleChoice",
    "cloze": "multiple_choice:Cloze",
    "text2text": "text2text:TextToText",
    "image_classifier": "multimodal:ImageClassifier",
    "speech2text": "multimodal:SpeechToText",
}
OBJECTIVES: "Registry[type[Objective]]" = Registry(
    "objective",
    albert="pretrainer.objectives.albert:SentenceOrder",
    bart="pretrainer.objectives.bart:Denoising",
    beit="pretrainer.objectives.beit:MaskedImages",
    bert="pretrainer.objectives.bert:NextSentence",
    bilm="pretrainer.objectives.bilm:BidirectionalModeling",
    clip="pretrainer.objectives.clip:Contrastive",
    cls="pretrainer.objectives.cls:Classification",
    cls_mlm="pretrainer.objectives.cls_mlm:MaskedClassification",
    dalle="pretrainer.objectives.dalle:TextToImage",
    distill="pretrainer.objectives.distill:Distillation",
    dpo="pretrainer.objectives.dpo:Preferences",
    gsg="pretrainer.objectives.gsg:GapSentences",
    lm="pretrainer.objectives.lm:LanguageModeling",
    mlm="pretrainer.objectives.mlm:MaskedModeling",
    mt="pretrainer.objectives.mt:Translation",
    prefixlm="pretrainer.objectives.prefixlm:PrefixModeling",
    s2t="pretrainer.objectives.s2t:Transcription",
    sft="pretrainer.objectives.sft:ChatTuning",
    t5="pretrainer.objectives.t5:SpanCorruption",
    tokenized="pretrainer.objectives.sft:Tokenized",
    vilt="pretrainer.objectives.vilt:ImageTextMatching",
    vit="pretrainer.objectives.vit:ImageClassification",
    **{name: f"pretrainer.tasks.{path}" for name, path in TASKS.items()},
)
ALIASES = {  # TencentPretrain's names
    "llm_pretrain": "lm",
    "llm_sft": "sft",
    "classifier_mt": "multi_task",
    **{f"classifier_{name}": name for name in ("multi_label", "siamese", "prompt")},
    "dbqa": "ranking",
    "cmrc": "extractive_qa",
    "c3": "multiple_choice",
    "chid": "cloze",
}


class SmoothingOptions(Section):
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The label smoothing. For `dpo`, it is the probability that a preference is wrong."""


def validation_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of an objective's options that can change its validation loss."""
    used = {key: x for key, x in options.items() if not key.startswith(_TRAINING_OPTIONS)}
    if isinstance(used.get("mask_rate"), list):  # the rates of training and of validation
        used["mask_rate"] = used["mask_rate"][1]
    return used


class ObjectiveConfig(Section):
    """An objective's name. The other keys are the options that this objective declares."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, AfterValidator(OBJECTIVES.check)] = "lm"
    """The training objective. `objective: lm` is short for `objective.name: lm`."""

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        alias = isinstance(value, dict) and ALIASES.get(str(value.get("name")))
        return value | {"name": alias} if alias else value

    def model_post_init(self, context: Any) -> None:
        if self.model_extra:  # normalise the values, so that two spellings compare equal
            self.model_extra.update(self.options().model_dump(mode="json", exclude_unset=True))

    def options(self) -> Section:
        """Parse the other keys with the objective's `Options` class."""
        return OBJECTIVES[self.name].Options.parse(self.model_extra or {}, "objective.")

    @property
    def teacher_name(self) -> str | None:
        """`objective.teacher`, if the objective learns from a teacher."""
        name = (self.model_extra or {}).get("teacher")
        return name if name and OBJECTIVES[self.name].requirements.has_teacher else None

    def with_teacher(self, name: str) -> "ObjectiveConfig":
        return ObjectiveConfig.parse(self.model_dump(mode="json") | {"teacher": name})

    def with_options(self, options: Section) -> "ObjectiveConfig":
        return ObjectiveConfig.parse({"name": self.name, **options.model_dump(mode="json")})


def find_objective(name: str | None) -> "type[Objective] | None":
    """Return the objective that a saved model names, or None.

    The model may name none, or a custom one that this process has not registered.
    """
    return OBJECTIVES[name] if name and name in OBJECTIVES.names() else None


def register_objective(name: str) -> "Callable[[type[Objective]], type[Objective]]":
    """Return a class decorator that makes an Objective available as `objective=NAME`."""
    return OBJECTIVES.register(name)
