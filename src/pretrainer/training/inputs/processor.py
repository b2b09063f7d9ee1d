"""Builds a new run's processor, from its config, its pretrained model or its data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pretrainer.core.config import value_or
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.index import MediaIndex, media_index
from pretrainer.data.media.prepare import TRAINED, item_splits
from pretrainer.data.schemas import schema_of
from pretrainer.media.config import (
    BICUBIC,
    AudioFeatureConfig,
    ImageConfig,
    ImageProcessorConfig,
    ImageTokenizerConfig,
    Patches,
)
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.models.requirements import require_modality
from pretrainer.objectives.config import OBJECTIVES
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.processor import Processor
from pretrainer.training.config import Config
from pretrainer.training.inputs.tokenizer import build_tokenizers

# The largest side in pixels for a corpus below each size. A few images cannot teach fine detail.
MAX_IMAGE_SIZES = {20_000: 64, 200_000: 128}
DEFAULT_IMAGE_SIZE = 224


def _require_used_sections(config: Config) -> None:
    """Raise if the config sets image or audio keys that the objective would ignore."""
    name = config.objective.name
    objective = OBJECTIVES[name]
    reads_images = schema_of(objective.layout).modality == "image"
    unused = {
        "image": not reads_images and config.image != ImageConfig(),
        "image_tokenizer": not objective.requirements.needs_image_tokenizer
        and config.image_tokenizer != ImageTokenizerConfig(),
        "audio": objective.requirements.modality != "speech" and config.audio is not None,
    }
    for key, is_unused in unused.items():
        if is_unused:
            raise UserError(f"{key}: the objective {name} has no use for this section. Remove it.")


def choose_patches(
    config: ImageConfig, side: int = DEFAULT_IMAGE_SIZE, vq_patch_size: int | None = None
) -> Patches:
    """Choose the image and patch sizes. `side` suits the data; a VQGAN dictates the patch size."""
    short_side = side if config.size == "auto" else min(config.size)
    auto_patch = min(16, max(4, 1 << (-(-short_side // 8) - 1).bit_length()))  # up to 8 x 8 patches
    patch = value_or(config.patch_size, vq_patch_size or auto_patch)
    if vq_patch_size and patch != vq_patch_size:
        raise UserError(
            f"image.patch_size: the image tokenizer's is {vq_patch_size}. Remove this key."
        )
    size = value_or(config.size, (max(2, side // patch) * patch,) * 2)
    if any(length % patch for length in size):
        raise UserError(
            f"image.size: {size[0]} by {size[1]} does not divide into patches of {patch}. "
            "Change it, or image.patch_size."
        )
    return Patches(size=size, patch_size=patch, channels=value_or(config.channels, 3))


def _auto_image_size(corpora: Sequence[MediaIndex]) -> int:
    sides = np.concatenate([corpus.index[:, 2:4].min(1) for corpus in corpora])
    largest = next(
        (side for count, side in MAX_IMAGE_SIZES.items() if len(sides) < count),
        DEFAULT_IMAGE_SIZE,
    )
    return min(int(np.median(sides)), largest)


def _check_base_image_config(
    config: Config, image_config: ImageProcessorConfig, vq_patch_size: int | None
) -> ImageProcessorConfig:
    """Return the pretrained model's preprocessing, or raise if the config contradicts it."""
    base = image_config.patches.model_dump()
    for key, value in config.image.model_dump().items():
        if value not in ("auto", base[key]):
            raise UserError(f"image.{key}: {config.model.path} has {base[key]}. Remove this key.")
    if vq_patch_size not in (None, base["patch_size"]):
        raise UserError(
            f"image_tokenizer.path: it encodes patches of {vq_patch_size}, and "
            f"{config.model.path} has {base['patch_size']}. Name another, or let one be trained."
        )
    return image_config


def with_media(
    processor: Processor, config: Config, base: Processor, corpora: Sequence[CorpusFiles]
) -> Processor:
    """Add the image or audio settings to `processor`, and an image tokenizer if one is needed.

    `base` is the processor of the pretrained model that the run starts from, or an empty one.
    """
    objective = OBJECTIVES[config.objective.name]
    needs_image_tokenizer = objective.requirements.needs_image_tokenizer
    section = config.image_tokenizer
    indexes = [media_index(corpus, objective.layout) for corpus in corpora]
    if schema_of(objective.layout).modality == "audio":
        if base.audio_config and config.audio not in (None, base.audio_config):
            raise UserError(f"audio: {config.model.path} has its own settings. Remove these.")
        audio_config = base.audio_config or config.audio or AudioFeatureConfig()
        return replace(processor, audio_config=audio_config)
    image_tokenizer = None
    if section.path:
        from pretrainer.model_io.load.vqgan import load_image_tokenizer

        image_tokenizer = load_image_tokenizer(section.path)
    elif needs_image_tokenizer and section == ImageTokenizerConfig():
        image_tokenizer = base.image_tokenizer
    codebook = image_tokenizer.codebook if image_tokenizer else None
    vq_patch_size = codebook.patch_size if codebook else None
    if base.image_config:
        image_config = _check_base_image_config(config, base.image_config, vq_patch_size)
    else:
        patches = choose_patches(config.image, _auto_image_size(indexes), vq_patch_size)
        image_config = ImageProcessorConfig(patches=patches)
        height, width = patches.size
        if objective.requirements.keeps_aspect_ratio and height == width:
            image_config = image_config.replace(edge=height, resample=BICUBIC)
    if codebook and codebook.channels != image_config.patches.channels:
        raise UserError(f"image.channels: the image tokenizer has {codebook.channels}. Set that.")
    if needs_image_tokenizer and not image_tokenizer:
        from pretrainer.data.media.image_tokenizer import train_image_tokenizer
        from pretrainer.parallel.device import pick_device

        device = pick_device(config.train.device, "train.device")
        trained = [np.flatnonzero(item_splits(x, objective.layout) == TRAINED) for x in corpora]
        image_tokenizer = train_image_tokenizer(indexes, trained, section, image_config, device)
    return replace(processor, image_config=image_config, image_tokenizer=image_tokenizer)


def build_processor(
    config: Config, base: PretrainedSource | None, corpora: Sequence[CorpusFiles]
) -> Processor:
    """Return a new run's processor, with the parts that its objective needs."""
    name = config.objective.name
    objective = OBJECTIVES[name]
    modality = objective.requirements.modality
    _require_used_sections(config)
    if base:
        require_modality(base.arch.modality, modality, name, f"model.path: {base.name}")
    if modality != "images":
        processor = build_tokenizers(config, base, corpora)
    else:
        processor = Processor()
        if config.tokenizer.replace(kind="auto") != TokenizerConfig() or config.target_tokenizer:
            warn(f"the tokenizer's keys have no effect, since {name} reads no text.")
    if not schema_of(objective.layout).is_media:
        return processor
    base_processor = base.processor() if base else None
    return with_media(processor, config, base_processor or Processor(), corpora)
