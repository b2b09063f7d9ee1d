"""Between our preprocessing and the `preprocessor_config.json` of `transformers`."""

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


def _sides(height: int, width: int) -> dict[str, int]:
    return {"height": height, "width": width}


def write_settings(medium: ImageProcessorConfig | AudioFeatureConfig) -> dict[str, Any]:
    if isinstance(medium, AudioFeatureConfig):
        return {
            "feature_extractor_type": "Speech2TextFeatureExtractor",
            **dict.fromkeys(("feature_size", "num_mel_bins"), medium.bins),
            **medium.model_dump(exclude={"bins"}),
        }
    patches = medium.patches
    cuts = bool(medium.edge or medium.stretch)
    resized = _sides(*medium.stretch or patches.size)
    return {
        "image_processor_type": "CLIPImageProcessor" if cuts else "ViTImageProcessor",
        "size": {"shortest_edge": medium.edge} if medium.edge else resized,
        **({"do_center_crop": True, "crop_size": _sides(*patches.size)} if cuts else {}),
        "resample": medium.resample,
        "image_mean": medium.mean[: patches.channels],
        "image_std": medium.std[: patches.channels],
        "do_convert_rgb": patches.channels == 3,
        "patches": patches.model_dump(),  # a key of our own
    }


def _sounds(settings: Settings) -> AudioFeatureConfig:
    normalized = settings.get("do_ceptral_normalize", True)
    values = {
        key: normalized and settings.get(key, True) for key in ("normalize_means", "normalize_vars")
    }
    values |= {"sampling_rate": settings.get("sampling_rate", 16_000)}
    return AudioFeatureConfig.parse(values | {"bins": settings.get("num_mel_bins", 80)})


def _pictures(settings: Settings, patches: Patches, kind: str) -> ImageProcessorConfig:
    by_edge, size = kind.startswith(("clip", "vilt")), settings.get("size") or patches.size[0]
    if isinstance(size, int):
        size = {"shortest_edge": size} if by_edge else _sides(size, size)
    values: dict[str, Any] = {"patches": patches, "edge": size.get("shortest_edge")}
    if not values["edge"] and settings.get("do_center_crop", kind.startswith("clip")):
        values["stretch"] = size["height"], size["width"]
    usual = (MEAN, STD) if kind.startswith("clip") else (0.5, 0.5)
    given = settings.get("image_mean", usual[0]), settings.get("image_std", usual[1])
    unit = (
        settings.get("rescale_factor", 1 / 255) * 255 if settings.get("do_rescale", True) else 255
    )
    for key, numbers, plain in zip(("mean", "std"), given, (0, 1), strict=True):
        numbers = numbers if settings.get("do_normalize", True) else plain
        numbers = numbers if isinstance(numbers, list | tuple) else [numbers] * patches.channels
        values[key] = [number / round(unit, 9) for number in numbers][: patches.channels]
    values["resample"] = settings.get("resample", BILINEAR if kind[:3] == "vit" else BICUBIC)
    return ImageProcessorConfig.parse(values)


def read_settings(
    settings: Settings, patches: Patches | None = None, family: str = ""
) -> ImageProcessorConfig | AudioFeatureConfig:
    """Anyone else's settings need their model's `patches` and `family`, for what they leave out."""
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or family
    try:
        if patches is None and "patches" not in settings:
            return _sounds(settings)
        return _pictures(settings, patches or Patches.parse(settings["patches"]), kind.lower())
    except (UserError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{PREPROCESSOR} cannot be followed: {error}. Restore it.") from None
