"""Converting image and audio settings to and from `transformers`' preprocessor_config.json."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.media.config import (
    BICUBIC,
    BILINEAR,
    MEAN,
    STD,
    AudioFeatureConfig,
    ImageProcessorConfig,
    Patches,
)

PREPROCESSOR = "preprocessor_config.json"
Settings = Mapping[str, Any]


def _size_dict(height: int, width: int) -> dict[str, int]:
    return {"height": height, "width": width}


def write_audio_settings(config: AudioFeatureConfig) -> dict[str, Any]:
    return {
        "feature_extractor_type": "Speech2TextFeatureExtractor",
        **dict.fromkeys(("feature_size", "num_mel_bins"), config.bins),
        **config.model_dump(exclude={"bins"}),
    }


def write_image_settings(config: ImageProcessorConfig) -> dict[str, Any]:
    patches = config.patches
    crops = bool(config.edge or config.stretch)
    resized = _size_dict(*config.stretch or patches.size)
    return {
        "image_processor_type": "CLIPImageProcessor" if crops else "ViTImageProcessor",
        "size": {"shortest_edge": config.edge} if config.edge else resized,
        **({"do_center_crop": True, "crop_size": _size_dict(*patches.size)} if crops else {}),
        "resample": config.resample,
        "image_mean": config.mean[: patches.channels],
        "image_std": config.std[: patches.channels],
        "do_convert_rgb": patches.channels == 3,
        "patches": patches.model_dump(),  # transformers ignores this key
    }


def _read_audio_settings(settings: Settings) -> AudioFeatureConfig:
    normalize = settings.get("do_ceptral_normalize", True)  # misspelt in transformers
    values = {
        "normalize_means": normalize and settings.get("normalize_means", True),
        "normalize_vars": normalize and settings.get("normalize_vars", True),
        "sampling_rate": settings.get("sampling_rate", 16_000),
        "bins": settings.get("num_mel_bins", 80),
    }
    return AudioFeatureConfig.parse(values)


def _read_image_settings(settings: Settings, patches: Patches, name: str) -> ImageProcessorConfig:
    """Parse image settings. `name`, the processor's class or the family, decides the defaults."""
    is_clip = name.startswith("clip")
    size = settings.get("size") or patches.size[0]
    if isinstance(size, int):
        by_edge = is_clip or name.startswith("vilt")
        size = {"shortest_edge": size} if by_edge else _size_dict(size, size)
    values: dict[str, Any] = {"patches": patches, "edge": size.get("shortest_edge")}
    if not values["edge"] and settings.get("do_center_crop", is_clip):
        values["stretch"] = size["height"], size["width"]
    mean = settings.get("image_mean", MEAN if is_clip else 0.5)
    std = settings.get("image_std", STD if is_clip else 0.5)
    if not settings.get("do_normalize", True):
        mean, std = 0, 1
    rescale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    white = round(rescale * 255, 9)  # `ImageProcessorConfig` expects white to be 1
    for key, value in (("mean", mean), ("std", std)):
        per_channel = value if isinstance(value, list | tuple) else [value] * patches.channels
        values[key] = [number / white for number in per_channel][: patches.channels]
    values["resample"] = settings.get("resample", BILINEAR if name.startswith("vit") else BICUBIC)
    return ImageProcessorConfig.parse(values)


def read_settings(
    settings: Settings, patches: Patches | None = None, family: str = ""
) -> tuple[ImageProcessorConfig | None, AudioFeatureConfig | None]:
    """Parse the content of a preprocessor_config.json into (image, None) or (None, audio).

    A file that another tool wrote leaves some settings out, so it needs its model's `patches` and
    `family`.
    """
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or family
    try:
        if patches is None and "patches" not in settings:
            return None, _read_audio_settings(settings)
        patches = patches or Patches.parse(settings["patches"])
        return _read_image_settings(settings, patches, name.lower()), None
    except (UserError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{PREPROCESSOR} cannot be followed: {error}. Restore it.") from None
