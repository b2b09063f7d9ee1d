"""The sections `image` and `image_tokenizer`, and how a model takes its images or its audio."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Count, Location, Section

IMAGE_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".ppm",
)
AUDIO_EXTENSIONS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".au", ".sph")
FRAMES_PER_SECOND = 100
STRIDE = 4  # frames for each position of a speech encoder
# CLIP's, which TencentPretrain uses for every model.
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
BILINEAR, BICUBIC = 2, 3  # as Pillow and `transformers` number them


def _both_sides(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _grey_or_colour(count: int) -> int:
    if count not in (1, 3):
        raise ValueError(f"expected 1 for grey or 3 for colour, not {count}.")
    return count


Sides = Annotated[tuple[Count, Count], BeforeValidator(_both_sides)]  # height, width
Channels = Annotated[Count, AfterValidator(_grey_or_colour)]


class ImageConfig(Section):
    size: Auto | Sides = "auto"
    """A side, or `[height, width]`, in pixels."""
    patch_size: Count | Auto = "auto"
    """The side of a patch, in pixels."""
    channels: Channels | Auto = "auto"
    """1 for grey, or 3 for colour."""


class ImageTokenizerConfig(Section):
    path: Location | None = None
    """A checkpoint of taming-transformers, or a model that has one. The default is the model's own,
    or else one is trained."""
    vocab_size: Annotated[Count, Field(ge=2)] | Auto = "auto"
    """The codes of one that is trained."""
    steps: Count | Auto = "auto"
    """The updates that train it."""
    width: Annotated[Count, Field(multiple_of=32)] | Auto = "auto"
    """Its width, a multiple of 32."""

    @model_validator(mode="after")
    def _loaded_or_trained(self) -> Self:
        if self.path and (self.vocab_size, self.steps, self.width) != ("auto",) * 3:
            raise ValueError("path names one that is trained already. Remove the other keys.")
        return self


class Patches(Section):
    """The squares that an image is cut into."""

    size: Sides
    patch_size: Count
    channels: Channels = 3

    @property
    def grid(self) -> tuple[int, int]:
        return self.size[0] // self.patch_size, self.size[1] // self.patch_size

    @property
    def count(self) -> int:
        return math.prod(self.grid)


class ImageProcessorConfig(Section):
    """An image is resized, to a shorter side of `edge` or to `stretch`, and its middle is cut."""

    patches: Patches
    edge: Count | None = None
    stretch: Sides | None = None  # the size of `patches`, if it is left out
    resample: int = Field(default=BILINEAR, ge=0, le=5)
    mean: tuple[float, ...] = MEAN  # of values from 0 to 1
    std: tuple[PositiveFloat, ...] = STD


class AudioFeatureConfig(Section):
    """Audio becomes Kaldi's log-mel frames, in which each bin is normalised over the recording."""

    sampling_rate: Annotated[Count, Field(ge=4000)] = 16_000
    """In hertz."""
    bins: Count = 80
    """Mel bins in a frame."""
    normalize_means: bool = True
    """Centre each bin over the recording."""
    normalize_vars: bool = True
    """Scale each bin to a variance of 1 over the recording."""


class Codebook(Section):
    """What an image tokenizer turns each square of `patch_size` pixels into."""

    size: Count
    patch_size: Count
    channels: Channels
    digest: str  # of its weights
