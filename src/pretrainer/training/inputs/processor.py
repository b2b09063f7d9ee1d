"""How a new run takes its images or audio: by its config, its model or its data."""

from collections.abc import Sequence

import numpy as np

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.index import MediaIndex, media_index
from pretrainer.data.media.prepare import TRAINED, item_sides
from pretrainer.data.schemas import schema_of
from pretrainer.media.config import (
    BICUBIC,
    AudioFeatureConfig,
    ImageConfig,
    ImageProcessorConfig,
    ImageTokenizerConfig,
    Patches,
)
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.tokenizer import CODEBOOK, IMAGE_WEIGHTS, Tokenizer
from pretrainer.training.config import Config

# The largest side for so many images: a few thousand cannot teach a model fine detail.
SIDES = {20_000: 64, 200_000: 128}
USUAL_SIDE = 224


def require_used_sections(config: Config) -> None:
    name, kind = config.objective.name, OBJECTIVES[config.objective.name]
    sees = schema_of(kind.layout).modality == "image"
    unused = {
        "image": not sees and config.image != ImageConfig(),
        "image_tokenizer": not kind.needs_image_tokenizer
        and config.image_tokenizer != ImageTokenizerConfig(),
        "audio": kind.modality != "speech" and config.audio is not None,
    }
    for key in filter(unused.get, unused):
        raise UserError(f"{key}: the objective {name} has no use for this section. Remove it.")


def patches_for(config: ImageConfig, side: int = USUAL_SIDE, fixed: int | None = None) -> Patches:
    """`side` suits the data, and an image tokenizer has `fixed` the size of a patch."""
    short = side if config.size == "auto" else min(config.size)
    usual = min(16, max(4, 1 << (-(-short // 8) - 1).bit_length()))  # up to 8 by 8 of them
    patch = value_or(config.patch_size, fixed or usual)
    if fixed and patch != fixed:
        raise UserError(f"image.patch_size: the image tokenizer's is {fixed}. Remove this key.")
    size = value_or(config.size, (max(2, side // patch) * patch,) * 2)
    if any(length % patch for length in size):
        raise UserError(
            f"image.size: {size[0]} by {size[1]} does not divide into patches of {patch}. "
            "Change it, or image.patch_size."
        )
    return Patches(size=size, patch_size=patch, channels=value_or(config.channels, 3))


def _suitable_side(corpora: Sequence[MediaIndex]) -> int:
    sides = np.concatenate([part.index[:, 2:4].min(1) for part in corpora])
    largest = next((side for count, side in SIDES.items() if len(sides) < count), USUAL_SIDE)
    return min(int(np.median(sides)), largest)


def _kept(
    config: Config, pictures: ImageProcessorConfig, fixed: int | None
) -> ImageProcessorConfig:
    has = pictures.patches.model_dump()
    for key, value in config.image.model_dump().items():
        if value not in ("auto", has[key]):
            raise UserError(f"image.{key}: {config.model.path} has {has[key]}. Remove this key.")
    if fixed not in (None, has["patch_size"]):
        raise UserError(
            f"image_tokenizer.path: it codes patches of {fixed}, and {config.model.path} has "
            f"{has['patch_size']}. Name another, or let one be trained."
        )
    return pictures


def with_media(
    tokenizer: Tokenizer, config: Config, own: Tokenizer | None, corpora: Sequence[CorpusFiles]
) -> Tokenizer:
    """`own` is the tokenizer of the model that the run starts from."""
    kind, section = OBJECTIVES[config.objective.name], config.image_tokenizer
    items, known = [media_index(x, kind.layout) for x in corpora], own.medium if own else None
    if schema_of(kind.layout).modality == "audio":
        if known and config.audio not in (None, known):
            raise UserError(f"audio: {config.model.path} has its own settings. Remove these.")
        return tokenizer.with_medium(known or config.audio or AudioFeatureConfig())
    files = {}
    if section.path:
        from pretrainer.model_io.load.vqgan import load_image_tokenizer

        files = load_image_tokenizer(section.path)
    elif kind.needs_image_tokenizer and own and own.codebook and section == ImageTokenizerConfig():
        files = {name: own.files[name] for name in (IMAGE_WEIGHTS, CODEBOOK)}
    codebook = tokenizer.with_medium(None, files).codebook
    fixed = codebook.patch_size if codebook else None
    if isinstance(known, ImageProcessorConfig):
        pictures = _kept(config, known, fixed)
    else:
        pictures = ImageProcessorConfig(
            patches=patches_for(config.image, _suitable_side(items), fixed)
        )
        height, width = pictures.patches.size
        if kind.keeps_aspect_ratio and height == width:
            pictures = pictures.replace(edge=height, resample=BICUBIC)
    if codebook and codebook.channels != pictures.patches.channels:
        raise UserError(f"image.channels: the image tokenizer has {codebook.channels}. Set that.")
    if kind.needs_image_tokenizer and not files:
        from pretrainer.data.media.image_tokenizer import learn_image_tokenizer
        from pretrainer.parallel.device import pick_device

        device = pick_device(config.train.device, "train.device")
        trained = [np.flatnonzero(item_sides(x, kind.layout) == TRAINED) for x in corpora]
        files = learn_image_tokenizer(items, trained, section, pictures, device)
    return tokenizer.with_medium(pictures, files)
