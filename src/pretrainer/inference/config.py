"""How text is generated, filled in and embedded, and how images are classified."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, model_validator

from pretrainer.core.config import Auto, Count, Section, Whole
from pretrainer.model_io.generation_config import GenerationDefaults
from pretrainer.nn.config import Pooling


class Decoding(Section):
    """Greedy, unless a sampling option or more than one beam is given."""

    max_new_tokens: Count = 100
    temperature: NonNegativeFloat | None = None
    top_k: Count | None = None
    top_p: float | None = Field(default=None, gt=0, le=1)
    beams: Count = 1
    seed: Whole | None = Field(default=None, lt=2**63)
    batch_size: Count = 16

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None,) * 3

    @model_validator(mode="after")
    def _one_method(self) -> Self:
        if self.samples and self.beams > 1:
            raise ValueError("beams do not sample. Remove beams, or temperature, top-k and top-p.")
        return self


class ModelDecoding(Decoding):
    """The user's options, together with the model's own generation config."""

    defaults: GenerationDefaults


def with_defaults(options: Decoding, defaults: GenerationDefaults) -> ModelDecoding:
    """Add a model's defaults. The user chooses the method, and `do_sample` does not."""
    values = options.model_dump(exclude_unset=True)
    if options.samples:
        for key in ("temperature", "top_k", "top_p"):
            if values.get(key) is None and (value := getattr(defaults, key)) and value > 0:
                values[key] = value
    return ModelDecoding(**values, defaults=defaults)


def defaults_of(options: Decoding) -> GenerationDefaults:
    return options.defaults if isinstance(options, ModelDecoding) else GenerationDefaults()


class Filling(Section):
    top_k: Count = 5


class Predicting(Filling):
    labels: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    template: str = "{}"

    @model_validator(mode="after")
    def _template_used(self) -> Self:
        if "{}" not in self.template or (self.template != "{}" and not self.labels):
            raise ValueError("a template needs labels, and {} where each goes.")
        return self


class Embedding(Section):
    pooling: Pooling | Auto = "auto"
    normalize: bool = False
    whiten: Count | None = None
