"""The options of generation, mask filling, embedding and image classification."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, model_validator

from pretrainer.core.config import Auto, Count, Section, Whole
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.nn.config import Pooling


class GenerationOptions(Section):
    """Generation options. Decoding is greedy without a sampling option or several beams."""

    max_new_tokens: Count = 100
    temperature: NonNegativeFloat | None = None
    top_k: Count | None = None
    top_p: float | None = Field(default=None, gt=0, le=1)
    beams: Count = 1
    seed: Whole | None = Field(default=None, lt=2**63)
    batch_size: Count = 16

    @property
    def do_sample(self) -> bool:
        """Whether tokens are sampled. A temperature of 0 means greedy decoding."""
        sampling = self.temperature, self.top_k, self.top_p
        return self.temperature != 0 and any(value is not None for value in sampling)

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.do_sample and self.beams > 1:
            raise ValueError("beams do not sample. Remove beams, or temperature, top-k and top-p.")
        return self


class ModelGenerationOptions(GenerationOptions):
    """The user's options, together with the model's own generation config."""

    defaults: GenerationDefaults


def with_defaults(
    options: GenerationOptions, defaults: GenerationDefaults
) -> ModelGenerationOptions:
    """Add a model's generation config. Its `do_sample` is ignored: the user picks the method."""
    values = options.model_dump(exclude_unset=True)
    if options.do_sample:
        for key in ("temperature", "top_k", "top_p"):
            value = getattr(defaults, key)
            if values.get(key) is None and value and value > 0:
                values[key] = value
    return ModelGenerationOptions(**values, defaults=defaults)


def defaults_of(options: GenerationOptions) -> GenerationDefaults:
    return options.defaults if isinstance(options, ModelGenerationOptions) else GenerationDefaults()


class FillMaskOptions(Section):
    """The options of mask filling."""

    top_k: Count = 5


class PredictOptions(FillMaskOptions):
    """The options of image classification. `labels` and `template` are for zero-shot use."""

    labels: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    template: str = "{}"

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if "{}" not in self.template or (self.template != "{}" and not self.labels):
            raise ValueError("a template needs labels, and {} where each goes.")
        return self


class EmbedOptions(Section):
    """The options for embedding texts and images."""

    pooling: Pooling | Auto = "auto"
    normalize: bool = False
    whiten: Count | None = None
    prompt_name: str | None = None
    prompt: str | None = None

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.prompt is not None and self.prompt_name is not None:
            raise ValueError("give either a prompt or a prompt's name.")
        return self
