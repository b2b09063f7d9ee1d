"""The `image` and `image_tokenizer` config sections, and image and audio preprocessing settings."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Count, Location, Section

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".webp", ".gif"),
    *(".bmp", ".tif", ".tiff", ".avif", ".ppm"),
)
AUDIO_EXTENSIONS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".au", ".sph")
FRAMES_PER_SECOND = 100
STRIDE = 4  # audio frames per position of a speech encoder, which subsamples them
# CLIP's image mean and standard deviation, which TencentPretrain uses for every model.
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
BILINEAR, BICUBIC = 2, 3  # the resampling codes of Pillow and `transformers`


def _as_pair(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _check_channels(count: int) -> int:
    if count not in (1, 3):
        raise ValueError(f"expected 1 for grey or 3 for colour, not {count}.")
    return count


Sides = Annotated[tuple[Count, Count], BeforeValidator(_as_pair)]  # height, width
Channels = Annotated[Count, AfterValidator(_check_channels)]


class ImageConfig(Section):
    size: Auto | Sides = "auto"
    """The model's image size in pixels: one number for a square, or `[height, width]`."""
    patch_size: Count | Auto = "auto"
    """The side length of an image patch, in pixels."""
    channels: Channels | Auto = "auto"
    """The number of image channels (`num_channels`): 1 for grey, or 3 for colour."""


class ImageTokenizerConfig(Section):
    path: Location | None = None
    """The VQGAN to load: a taming-transformers checkpoint, or a model that includes one. By default
    the model's own VQGAN is used, or else one is trained."""
    vocab_size: Annotated[Count, Field(ge=2)] | Auto = "auto"
    """The codebook size (the number of distinct VQ tokens) when a VQGAN is trained."""
    steps: Count | Auto = "auto"
    """The number of optimizer steps for training the VQGAN."""
    width: Annotated[Count, Field(multiple_of=32)] | Auto = "auto"
    """The number of hidden channels when a VQGAN is trained. It must be a multiple of 32."""

    @model_validator(mode="after")
    def _check_loaded_or_trained(self) -> Self:
        if self.path and (self.vocab_size, self.steps, self.width) != ("auto",) * 3:
            raise ValueError("path names a VQGAN that is already trained. Remove the other keys.")
        return self


class Patches(Section):
    """The size of a model's input images, and of the square patches that they are cut into."""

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
    """How an image is prepared: resized, centre-cropped to `patches.size`, and normalised."""

    patches: Patches
    edge: Count | None = None  # resize the shortest edge to this, keeping the aspect ratio
    stretch: Sides | None = None  # without `edge`, resize to this; the default is `patches.size`
    resample: int = Field(default=BILINEAR, ge=0, le=5)
    mean: tuple[float, ...] = MEAN  # for pixel values in [0, 1]
    std: tuple[PositiveFloat, ...] = STD


class AudioFeatureConfig(Section):
    """How audio is converted to Kaldi's log-mel features."""

    sampling_rate: Annotated[Count, Field(ge=4000)] = 16_000
    """The sampling rate to which audio is resampled, in hertz."""
    bins: Count = 80
    """The number of mel bins in each frame (`num_mel_bins`)."""
    normalize_means: bool = True
    """Whether to subtract each mel bin's mean over the utterance."""
    normalize_vars: bool = True
    """Whether to scale each mel bin to unit variance over the utterance."""


class Codebook(Section):
    """Describes an image tokenizer, which maps each patch to one of `size` VQ tokens."""

    size: Count
    patch_size: Count
    channels: Channels
    digest: str  # a hash of the image tokenizer's weights
